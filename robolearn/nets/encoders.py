"""Image encoders, which turn each camera's frames into features that join the state.

An encoder is a plain `nn.Module`, like examples/encoder.py; `EncoderAdapter` says what it gets. To
build one in, write it here and add its name to `ENCODERS` in `settings.py`. Do not copy `Keypoints`
or `Heatmaps`, which have a special interface in order to fold whitening into their weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robolearn.core import plugins
from robolearn.core.errors import InputError
from robolearn.core.spec import Image
from robolearn.data.preprocessing import Preprocessor
from robolearn.nets.heatmaps import Heatmaps
from robolearn.nets.mlp import build_user_network
from robolearn.nets.pooling import Blobs, SpatialSoftmax, Standardise, WholeMaps
from robolearn.nets.preprocessing import Picture
from robolearn.nets.settings import ENCODERS, PolicySettings

_POOLS = {"blobs": Blobs, "softmax": SpatialSoftmax, "maps": WholeMaps}
_BLOB_SCALE = 0.45  # blobs are many and alike, and at full scale would drown the state
_RAREST = 3.0  # deviations from the mean colour at which the last channel starts to respond


class Encoder(nn.Module):
    """One image encoder for each camera. Their features and the state make `size` values."""

    def __init__(self, preprocessor: Preprocessor, settings: PolicySettings) -> None:
        super().__init__()
        kind = plugins.find("encoder", settings.encoder, ENCODERS)
        if kind is not Keypoints and not preprocessor.cameras:
            cause = "--encoder is for cameras, and the robot has none"
            raise InputError(cause, "Leave it out; --actor and --critic take networks for a state")
        cameras = [
            kind(image, settings)
            if kind in (Keypoints, Heatmaps)
            else EncoderAdapter(kind, image, settings)
            for image in preprocessor.cameras.values()
        ]
        self.cameras = nn.ModuleList(cameras)
        self.size = sum(camera.size for camera in cameras) + preprocessor.state_size

    def forward(self, pictures: list[Picture], state: Tensor, learning: bool = False) -> Tensor:
        """Running statistics change, and dropout applies, only in the pass that is `learning`."""
        pairs = zip(self.cameras, pictures, strict=True)
        return torch.cat([*(camera(picture, learning) for camera, picture in pairs), state], 1)


class EncoderAdapter(nn.Module):
    """Runs a plain `nn.Module`, which is built as `kind((channels, height, width))`.

    It gets a batch of such images, from 0 to 1, with the frame stack in the channels.
    """

    def __init__(self, kind: Any, image: Image, settings: PolicySettings) -> None:
        super().__init__()
        shape = (settings.frame_stack * image.channels, *settings.cropped(image))
        self.module, outputs = build_user_network("encoder", settings.encoder, kind, [shape], shape)
        self.size = math.prod(outputs)

    def forward(self, picture: Picture, learning: bool) -> Tensor:
        images = picture.pixels.permute(0, 3, 1, 2).float().contiguous() / 255
        return self.module.train(learning)(images).flatten(1)


class Keypoints(nn.Module):
    """Convolutions, and then where in the frame each channel responds. RL's own losses train it."""

    precision = torch.float32  # of the convolutions

    def __init__(self, image: Image, settings: PolicySettings) -> None:
        super().__init__()
        self._colours, self._channels = image.channels, settings.channels
        self.convolutions = nn.ModuleList()
        inputs, (height, width) = settings.frame_stack * image.channels, settings.cropped(image)
        for stride in settings.strides:
            padding = int(settings.padding or min(height, width) < 3)
            self.convolutions.append(nn.Conv2d(inputs, settings.channels, 3, stride, padding))
            height, width = ((side + 2 * padding - 3) // stride + 1 for side in (height, width))
            inputs = settings.channels
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.pool = _POOLS[settings.keypoints](height, width)
        self.size = settings.channels * self.pool.size
        is_bounded = isinstance(self.pool, SpatialSoftmax)
        self.standardise = None if is_bounded else Standardise(self.size, 1e-4, _BLOB_SCALE, 0.05)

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
        first, *others = self._kernels(picture.mix)
        pieces = []
        for pixels in picture.pieces(self.precision):
            maps = first(pixels)
            for kernel in others:
                is_training = maps.requires_grad and not torch.onnx.is_in_onnx_export()
                maps = kernel(_InPlaceRelu.apply(maps) if is_training else maps.relu_())
            pieces.append(self.pool(maps.flatten(2).float()))
        found = (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).flatten(1)
        return found if self.standardise is None else self.standardise(found, learning)

    def _kernels(self, mix: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
        """Yield the convolutions, with the colour whitening folded into the first one's weights."""
        for index, layer in enumerate(self.convolutions):
            assert isinstance(layer, nn.Conv2d) and layer.bias is not None
            weight: Tensor = layer.weight
            if index == 0:
                mixed = weight.permute(0, 2, 3, 1).reshape(-1, self._colours) @ mix
                weight = mixed.view(self._channels, 3, 3, -1).permute(0, 3, 1, 2)
            yield partial(
                functional.conv2d,
                weight=weight.to(self.precision),
                bias=layer.bias.to(self.precision),
                stride=layer.stride,
                padding=layer.padding,
            )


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
