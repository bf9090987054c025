"""Observation normalisation, colour whitening, and random crops (the augmentation of RAD)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from robolearn.data.preprocessing import Inputs, Preprocessor
from robolearn.data.start_views import thumbnail
from robolearn.nets.settings import PolicySettings

CLIP = 5.0  # normalised values are clipped to this many standard deviations
_COLOUR_FLOOR = 8.0  # of 255: differences as small as a camera's noise are not blown up
_GLITCH, _LEAST_SPREAD = 1000, 0.1  # deviations, or units if that is more
_PIECE = 2**20  # pixel values
_BALANCED_LEVEL, _LIGHT_STRIDE = 160.0, 5


class Moments(nn.Module):
    """A running mean and variance in float64, merged a batch at a time (Chan et al. 1979).

    A Mac's GPU (mps) has no float64, so these stay on the CPU when their network moves there.
    """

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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`Module.to` calls this on each submodule, with a function that moves a tensor."""
        is_for_mps = fn(torch.zeros(1, device=self.mean.device)).is_mps
        return self if is_for_mps else super()._apply(fn, recurse)

    def add(self, rows: Tensor) -> None:
        rows = rows.to(self.mean.device).double()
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
    """Normalises the state by its running mean and standard deviation."""

    mean: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.moments = Moments(size)
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def add(self, rows: Tensor) -> None:
        self.moments.add(self._without_glitches(rows.to(self.moments.mean.device)))
        self.mean.copy_(self.moments.mean.float())
        self.scale.copy_((1 / (self.moments.variance.sqrt() + 1e-8)).float())

    def _without_glitches(self, rows: Tensor) -> Tensor:
        """Pull outliers in, because one absurd reading would inflate a variance for good."""
        median = rows.median(0).values
        centre = torch.where(self.moments.count > 0, self.mean.to(rows.device), median)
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

    frames: Tensor  # uint8 (batch, stack, height, width, channels)
    mean: Tensor | None  # (channels,)
    mix: Tensor  # (channels, channels)
    stack: int  # as a number, because a trace sees sizes as tensors

    @property
    def pixels(self) -> Tensor:
        """The frames as (batch, height, width, stack * channels)."""
        if self.stack == 1:
            return self.frames[:, 0]
        if torch.onnx.is_in_onnx_export():
            return torch.cat(self.frames.unbind(1), 3)
        # Plane by plane is five times faster than one copy, whose inner loop is one pixel long.
        batch, stack, height, width, channels = self.frames.shape
        pixels = self.frames.new_empty((batch, height, width, stack * channels))
        for plane in range(stack * channels):
            pixels[..., plane] = self.frames[:, plane // channels, :, :, plane % channels]
        return pixels

    def pieces(self, dtype: torch.dtype) -> Iterator[Tensor]:
        """Yield the batch less its mean, channels first, in parts that a CPU's cache holds."""
        pixels, mean = self.pixels, None if self.mean is None else self.mean.repeat(self.stack)
        if torch.onnx.is_in_onnx_export():  # a graph must take a batch of any size whole
            values = pixels.permute(0, 3, 1, 2).to(dtype)
            yield values if mean is None else values - mean.view(-1, 1, 1)
            return
        batch, height, width, planes = pixels.shape
        size = batch if not pixels.is_cpu else max(1, _PIECE // (height * width * planes))
        for piece in pixels.split(size):
            values = piece.to(dtype)
            if mean is not None:  # a whole row of means at once keeps the inner loop long
                values.flatten(2).sub_(mean.repeat(width).to(dtype))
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
        self.mean.copy_(self.moments.mean.float())
        self.mix.copy_((axes * (variances + _COLOUR_FLOOR**2).rsqrt() @ axes.T).float())


class Normaliser(nn.Module):
    """Turns a batch of observations into what the encoder takes."""

    def __init__(self, preprocessor: Preprocessor, settings: PolicySettings) -> None:
        super().__init__()
        images = preprocessor.cameras.values()
        self._whiten, self._stack = settings.whiten, settings.frame_stack
        self._balance = settings.encoder == "heatmaps"
        self._margins = [settings.margins(image) for image in images]
        self.state = ZFilter(preprocessor.state_size)
        self.colours = nn.ModuleList(Colours(image.channels) for image in images)
        blanks = (np.zeros(image.shape, np.uint8) for image in images if self._balance)
        self.start_views = nn.ModuleList(Moments(thumbnail(blank).size) for blank in blanks)

    def add_starts(self, fresh: Inputs[Tensor], began: Tensor) -> None:
        """Remember how episodes look as they begin. Only policies with heat maps store that."""
        for moments, frames in zip(self.start_views, fresh.frames, strict=False):
            assert isinstance(moments, Moments)
            if thumbnails := list(map(thumbnail, frames[began, 0].cpu().numpy())):
                moments.add(torch.from_numpy(np.array(thumbnails)))

    def add(self, fresh: Inputs[Tensor], colours: bool) -> None:
        self.state.add(fresh.state)
        if colours and self._whiten:
            for camera, frames in zip(self.colours, fresh.frames, strict=True):
                assert isinstance(camera, Colours)
                frames = frames.flatten(0, 1)
                gain = white_balance_gain(frames)[:, None, None] if self._balance else 1
                camera.add(frames * gain)

    def forward(self, inputs: Inputs[Tensor], augment: bool) -> tuple[list[Picture], Tensor]:
        pictures = []
        for camera, frames, margin in zip(self.colours, inputs.frames, self._margins, strict=True):
            assert isinstance(camera, Colours)
            mean = camera.mean if self._whiten else None
            crop = random_crop if augment and any(margin) else centre_crop
            pictures.append(Picture(crop(frames, margin), mean, camera.mix, self._stack))
        return pictures, self.state(inputs.state)


def white_balance_gain(frames: Tensor) -> Tensor:
    """Return factors, as (frames, channels), that undo the strength and the tint of the light.

    The estimate is the "shades of grey" of Finlayson and Trezzi (2004). Its fourth power leans on
    the bright parts of a frame, so a dark wall that comes into view hardly moves it.
    """
    sample = frames[:, ::_LIGHT_STRIDE, ::_LIGHT_STRIDE].float()
    return _BALANCED_LEVEL / (sample.square().square().mean((1, 2)).sqrt().sqrt() + _COLOUR_FLOOR)


def centre_crop(frames: Tensor, margin: tuple[int, int]) -> Tensor:
    top, left = margin
    return frames[:, :, top : -top or None, left : -left or None]


def random_crop(frames: Tensor, margin: tuple[int, int]) -> Tensor:
    """Crop each stack of (batch, stack, height, width, channels) at an offset of its own.

    Gathering whole rows of pixels is several times faster than indexing single bytes.
    """
    batch, stack, full_height, full_width, channels = frames.shape
    height, width = full_height - 2 * margin[0], full_width - 2 * margin[1]
    top, left = (torch.randint(2 * m + 1, (batch,), device=frames.device) for m in margin)
    every_row = frames.reshape(-1).unfold(0, width * channels, channels)  # one from each pixel on
    frame = torch.arange(batch * stack, device=frames.device).view(batch, stack, 1)
    row = frame * full_height + top.view(-1, 1, 1) + torch.arange(height, device=frames.device)
    first_pixel = row * full_width + left.view(-1, 1, 1)
    rows = every_row.index_select(0, first_pixel.flatten())
    return rows.view(batch, stack, height, width, channels)
