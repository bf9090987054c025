"""From pictures to keypoints, joined to the state."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robolearn.core.spec import Image
from robolearn.data.preprocessing import Preprocessor
from robolearn.nets import layout
from robolearn.nets.normaliser import Picture
from robolearn.nets.settings import PolicySettings

_MOMENTUM = 0.05
_RAREST = 3.0  # deviations from the mean colour at which the last channel starts to respond


class Keypoints(nn.Module):
    """Convolutions, and then where in the frame each channel responds."""

    places: Tensor
    precision = torch.float32  # of the convolutions

    def __init__(self, image: Image, settings: PolicySettings) -> None:
        super().__init__()
        layers = layout.layers(image, settings, layout.margins(image, settings.crop))
        self._colours, self._reports = image.channels, settings.keypoints
        self.convolutions = nn.ModuleList(
            nn.Conv2d(each.inputs, settings.channels, 3, each.stride, each.padding)
            for each in layers
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        places = torch.from_numpy(layout.places(layers[-1]))
        self.register_buffer("places", places, persistent=False)
        self.size = layout.keypoint_size(layers[-1], settings)
        self.standardise = Standardise(self.size) if self._reports != "softmax" else None

    @torch.no_grad()
    def initialise(self) -> None:
        """Start each layer as a mix of channels that leaves the picture in place.

        A strided layer also blurs, or a target a few pixels wide could fall between its samples.
        """
        for index, layer in enumerate(self.convolutions):
            assert isinstance(layer, nn.Conv2d) and layer.bias is not None
            channels, inputs = layer.weight.shape[:2]
            layer.bias.zero_()
            if self.standardise is None:
                mix = nn.init.orthogonal_(torch.empty(channels, inputs), math.sqrt(2))
            elif index == 0:
                mix = self._colour_detectors(channels, inputs // self._colours)
                layer.bias.copy_(torch.linspace(0, -_RAREST, channels))
            else:
                mix = torch.eye(channels)
            taps = torch.tensor([0.0, 1, 0] if layer.stride == (1, 1) else [0.25, 0.5, 0.25])
            layer.weight.copy_(mix[:, :, None, None] * taps.outer(taps))

    def _colour_detectors(self, channels: int, stack: int) -> Tensor:
        """Random colours, each looked for in every frame of the stack by a channel of its own."""
        colours = functional.normalize(torch.randn(math.ceil(channels / stack), self._colours))
        frames = torch.eye(stack).flip(0)  # the newest first
        return torch.einsum("nc,fg->nfgc", colours, frames).flatten(2).flatten(0, 1)[:channels]

    def forward(self, picture: Picture, learning: bool) -> Tensor:
        kernels = list(self._kernels(picture.mix))
        pieces = [self._locate(piece, kernels) for piece in picture.pieces(self.precision)]
        found = torch.cat(pieces)
        return found if self.standardise is None else self.standardise(found, learning)

    def _kernels(self, mix: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
        for index, layer in enumerate(self.convolutions):
            assert isinstance(layer, nn.Conv2d) and layer.bias is not None
            weight: Tensor = layer.weight
            if index == 0:
                by_colour = weight.permute(0, 2, 3, 1).unflatten(3, (-1, self._colours))
                weight = (by_colour @ mix).flatten(3).permute(0, 3, 1, 2)
            yield partial(
                functional.conv2d,
                weight=weight.to(self.precision),
                bias=layer.bias.to(self.precision),
                stride=layer.stride,
                padding=layer.padding,
            )

    def _locate(self, pixels: Tensor, kernels: list[Callable[[Tensor], Tensor]]) -> Tensor:
        maps = kernels[0](pixels)
        for kernel in kernels[1:]:
            maps = kernel(_InPlaceRelu.apply(maps) if maps.requires_grad else maps.relu_())
        maps = maps.flatten(2).float()
        if self._reports == "softmax":
            return (maps.contiguous().softmax(2) @ self.places[:2].T).flatten(1)
        maps = maps.mT.relu()
        return self._blobs(maps) if self._reports == "blobs" else maps.flatten(1)

    def _blobs(self, maps: Tensor) -> Tensor:
        """Map (batch, places, channels) to each channel's centre of mass, and its size."""
        means = (self.places / maps.shape[1]).expand(len(maps), -1, -1).bmm(maps)
        moments, mass = means.split(2, 1)
        mass = mass + layout.BLOB_FLOOR
        return torch.cat([moments / mass, mass.sqrt()], 1).flatten(1)


class _InPlaceRelu(torch.autograd.Function):
    """A ReLU whose backward pass is in place too, for a result that only one layer uses.

    Writing that gradient to a new tensor took up to a third of an update on an AMD EPYC.
    """

    @staticmethod
    def forward(context: Any, maps: Tensor) -> Tensor:
        context.mark_dirty(maps.relu_())
        context.save_for_backward(maps)
        return maps

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        [gradient], [maps] = gradients, context.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative
            return gradient * (maps > 0)
        return torch.ops.aten.threshold_backward(gradient, maps, 0, grad_input=gradient)


class Standardise(nn.Module):
    """Scales each feature by running figures, which only the learning pass updates.

    Unlike batch normalisation, learning and acting then compute the same function.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def forward(self, values: Tensor, learning: bool) -> Tensor:
        if learning:
            variance, mean = torch.var_mean(values.detach(), 0)
            share = self.count.add_(1).reciprocal().clamp_(min=_MOMENTUM)
            self.mean.lerp_(mean, share)
            self.variance.lerp_(variance, share)
        scale = layout.BLOB_SCALE * (self.variance + layout.VARIANCE_FLOOR).rsqrt()
        return ((values - self.mean) * scale).clamp(-layout.CLIP, layout.CLIP)


class Encoder(nn.Module):
    def __init__(self, preprocessor: Preprocessor, settings: PolicySettings) -> None:
        super().__init__()
        cameras = [Keypoints(image, settings) for image in preprocessor.cameras.values()]
        self.cameras = nn.ModuleList(cameras)
        self.size = sum(camera.size for camera in cameras) + preprocessor.state_size

    def forward(self, pictures: list[Picture], state: Tensor, learning: bool = False) -> Tensor:
        pairs = zip(self.cameras, pictures, strict=True)
        return torch.cat([*(camera(picture, learning) for camera, picture in pairs), state], 1)
