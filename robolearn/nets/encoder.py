"""From pictures to keypoints, joined to the state."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robolearn.core.spec import Image
from robolearn.data.view import View
from robolearn.nets.crop import margins
from robolearn.nets.normaliser import Picture
from robolearn.nets.settings import PolicySettings

_MOMENTUM = 0.05
_FEATURE_SCALE = 0.3  # keypoints are many and alike, and at full scale would drown the state


class Keypoints(nn.Module):
    """Convolutions and a spatial softmax: where in the frame each channel responds most."""

    grid: Tensor

    def __init__(self, image: Image, settings: PolicySettings) -> None:
        super().__init__()
        margin = margins(image, settings.crop)
        sides = [image.height - 2 * margin[0], image.width - 2 * margin[1]]
        channels = image.channels * settings.frame_stack
        self.convolutions = nn.ModuleList()
        for stride in settings.strides:
            padding = int(settings.padding or min(sides) < 3)
            self.convolutions.append(nn.Conv2d(channels, settings.channels, 3, stride, padding))
            sides = [(side + 2 * padding - 3) // stride + 1 for side in sides]
            channels = settings.channels
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        axes = (torch.linspace(-1, 1, side) for side in sides)
        self.register_buffer("grid", torch.cartesian_prod(*axes), persistent=False)
        self._sharpness = settings.sharpness
        self.size = channels * (3 if settings.contrast else 2)
        self.standardise = Standardise(self.size) if settings.contrast else None

    @torch.no_grad()
    def initialise(self) -> None:
        """Start each layer as an orthogonal mix of channels that leaves the picture in place.

        A strided layer also blurs, or a target a few pixels wide could fall between its samples.
        """
        for layer in self.convolutions:
            assert isinstance(layer, nn.Conv2d) and layer.bias is not None
            taps = torch.tensor([0.0, 1, 0] if layer.stride == (1, 1) else [0.25, 0.5, 0.25])
            mix = nn.init.orthogonal_(torch.empty(layer.weight.shape[:2]), math.sqrt(2))
            layer.weight.copy_(mix[:, :, None, None] * taps.outer(taps))
            layer.bias.zero_()

    def forward(self, picture: Picture, learning: bool) -> Tensor:
        first, *others = self.convolutions
        assert isinstance(first, nn.Conv2d)
        by_colour = first.weight.permute(0, 2, 3, 1).unflatten(3, (-1, len(picture.mix)))
        weight = (by_colour @ picture.mix).flatten(3).permute(0, 3, 1, 2)
        maps = functional.conv2d(picture.pixels, weight, first.bias, first.stride, first.padding)
        for layer in others:
            maps = layer(_InPlaceRelu.apply(maps) if learning else maps.relu_())
        maps = maps.flatten(2).contiguous()
        if self.standardise is None:
            return self._locate(maps)
        contrast = (maps - maps.mean(2, keepdim=True)).abs()
        strength = torch.linalg.vector_norm(contrast, dim=2) / math.sqrt(maps.shape[2])
        return self.standardise(torch.cat([self._locate(contrast), strength], 1), learning)

    def _locate(self, maps: Tensor) -> Tensor:
        return ((maps * self._sharpness).softmax(2) @ self.grid).flatten(1)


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
        return torch.ops.aten.threshold_backward(gradient, maps, 0, grad_input=gradient)


class Standardise(nn.Module):
    """Scales each feature by running figures, which only the learning pass updates.

    Unlike batch normalisation, learning and acting then compute the same function.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def forward(self, values: Tensor, learning: bool) -> Tensor:
        if learning:
            variance, mean = torch.var_mean(values.detach(), 0)
            self.mean.lerp_(mean, _MOMENTUM)
            self.variance.lerp_(variance, _MOMENTUM)
        return (values - self.mean) * (_FEATURE_SCALE * (self.variance + 1e-4).rsqrt())


class Encoder(nn.Module):
    def __init__(self, view: View, settings: PolicySettings) -> None:
        super().__init__()
        cameras = [Keypoints(image, settings) for image in view.cameras.values()]
        self.cameras = nn.ModuleList(cameras)
        self.size = sum(camera.size for camera in cameras) + view.state_size

    def forward(self, pictures: list[Picture], state: Tensor, learning: bool = False) -> Tensor:
        pairs = zip(self.cameras, pictures, strict=True)
        return torch.cat([*(camera(picture, learning) for camera, picture in pairs), state], 1)
