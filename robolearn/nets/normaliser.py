"""Brings observations in any units to a scale that networks learn from quickly."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robolearn.data.preprocessing import Inputs, Preprocessor
from robolearn.nets.crop import crop
from robolearn.nets.layout import CLIP, margins
from robolearn.nets.settings import PolicySettings

_COLOUR_FLOOR = 8.0  # of 255: differences as small as a camera's noise are not blown up
_GLITCH, _LEAST_SPREAD = 1000, 0.1  # deviations, or units if that is more
_PIECE = 2**20  # pixel values


class Moments(nn.Module):
    """A running mean and variance in float64, merged a batch at a time (Chan et al. 1979)."""

    count: Tensor
    mean: Tensor
    squares: Tensor

    def __init__(self, size: int, covariance: bool = False) -> None:
        super().__init__()
        self._products = "ni,nj->ij" if covariance else "ni,ni->i"
        shape = (size, size) if covariance else (size,)
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("squares", torch.zeros(shape, dtype=torch.float64))

    def add(self, rows: Tensor) -> None:
        rows = rows.double()
        mean = rows.mean(0)
        spread, shift = rows - mean, (mean - self.mean)[None]
        share = len(rows) / (self.count + len(rows))
        self.squares += torch.einsum(self._products, spread, spread)
        self.squares += torch.einsum(self._products, shift, shift) * self.count * share
        self.mean += shift[0] * share
        self.count += len(rows)

    @property
    def variance(self) -> Tensor:
        return self.squares / (self.count - 1).clamp(min=1)


class ZFilter(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.moments = Moments(size)
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def add(self, rows: Tensor) -> None:
        self.moments.add(self._without_glitches(rows))
        self.mean.copy_(self.moments.mean)
        self.scale.copy_(1 / (self.moments.variance.sqrt() + 1e-8))

    def _without_glitches(self, rows: Tensor) -> Tensor:
        """One absurd reading would flatten a value for good. Lasting ones still widen its scale."""
        median = rows.median(0).values
        centre = torch.where(self.moments.count > 0, self.mean, median)
        spread = torch.maximum(self.moments.variance.sqrt().float(), (median - centre).abs())
        spread = torch.maximum(spread, (rows - median).abs().median(0).values)
        is_glitch = (rows - centre).abs() > _GLITCH * spread.clamp(min=1)
        drawn_in = centre + (rows - centre).sign() * CLIP * spread.clamp(min=_LEAST_SPREAD)
        return torch.where(is_glitch, drawn_in, rows)

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.scale).clamp(-CLIP, CLIP)


class Picture(NamedTuple):
    """A batch of one camera's stacks, and the colour transform that is still to be applied.

    Multiplying the first convolution's few weights by `mix` is far cheaper than every pixel.
    """

    pixels: Tensor  # uint8 (batch, height, width, stack * channels)
    mean: Tensor | None  # (channels,)
    mix: Tensor  # (channels, channels)

    def pieces(self, dtype: torch.dtype) -> Iterator[Tensor]:
        """Yield the batch less its mean, channels first, in parts that a CPU's cache holds."""
        batch, height, width, planes = self.pixels.shape
        size = batch if self.pixels.is_cuda else max(1, _PIECE // (height * width * planes))
        for piece in self.pixels.split(size):
            values = piece.to(dtype)
            if self.mean is not None:  # a whole row of means at once keeps the inner loop long
                row = self.mean.repeat(width * planes // len(self.mean))
                values.flatten(2).sub_(row.to(dtype))
            yield values.permute(0, 3, 1, 2)


class Colours(nn.Module):
    """One camera's ZCA whitening. Until it has seen a frame, it only divides by 255."""

    mean: Tensor
    mix: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.moments = Moments(channels, covariance=True)
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("mix", torch.eye(channels) / 255)

    def add(self, frames: Tensor) -> None:
        self.moments.add(frames.flatten(end_dim=-2))
        variances, axes = torch.linalg.eigh(self.moments.variance)
        self.mean.copy_(self.moments.mean)
        self.mix.copy_(axes * (variances + _COLOUR_FLOOR**2).rsqrt() @ axes.T)


class Normaliser(nn.Module):
    def __init__(self, preprocessor: Preprocessor, settings: PolicySettings) -> None:
        super().__init__()
        images = preprocessor.cameras.values()
        self._whiten = settings.whiten
        self._margins = [margins(image, settings.crop) for image in images]
        self.state = ZFilter(preprocessor.state_size)
        self.colours = nn.ModuleList(Colours(image.channels) for image in images)

    def add(self, fresh: Inputs[Tensor], colours: bool) -> None:
        self.state.add(fresh.state)
        if colours and self._whiten:
            for camera, frames in zip(self.colours, fresh.frames, strict=True):
                assert isinstance(camera, Colours)
                camera.add(frames)

    def forward(self, inputs: Inputs[Tensor], augment: bool) -> tuple[list[Picture], Tensor]:
        pictures = []
        for camera, frames, margin in zip(self.colours, inputs.frames, self._margins, strict=True):
            assert isinstance(camera, Colours)
            mean = camera.mean if self._whiten else None
            pictures.append(Picture(crop(frames, margin, augment), mean, camera.mix))
        return pictures, self.state(inputs.state)
