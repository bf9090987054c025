"""The first two stages of a frozen ResNet-18, in numpy: for acting and for training alike.

They keep where things are, to eight pixels, and take a sixteenth of the whole network's weights.
Each channel reports where it responds and how much, as the trained encoder's do.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from robolearn.core.spec import Array, Image
from robolearn.data.preprocessing import fit, shrink
from robolearn.nets import layout

PREFIX = "frozen."
IMAGE_SIZE = 96
MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)  # ImageNet's
DEVIATION = 255 * np.array([0.229, 0.224, 0.225], np.float32)


class Layer(NamedTuple):
    side: int
    inputs: int
    outputs: int
    stride: int


BLOCKS = ("layer1_0", "layer1_1", "layer2_0", "layer2_1")
LAYERS = {
    "conv1": Layer(7, 3, 64, 2),
    **{f"layer1_{block}_conv{n}": Layer(3, 64, 64, 1) for block in (0, 1) for n in (1, 2)},
    "layer2_0_conv1": Layer(3, 64, 128, 2),
    "layer2_0_downsample_0": Layer(1, 64, 128, 2),
    **{f"layer2_{n}": Layer(3, 128, 128, 1) for n in ("0_conv2", "1_conv1", "1_conv2")},
}


class ResNet:
    """Implements `view.Frozen`. A layer's tensor is (side, side, inputs, outputs), with a bias."""

    size = 3 * 128

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self.weights, checksum = dict[str, tuple[Array, Array]](), 0
        for name, (side, inputs, outputs, _) in LAYERS.items():
            weight, bias = tensors.get(name), tensors.get(f"{name}_bias")
            shapes = [getattr(each, "shape", None) for each in (weight, bias)]
            if shapes != [(side, side, inputs, outputs), (outputs,)]:
                raise ValueError(f"its pretrained encoder lacks '{name}'")
            self.weights[name] = np.array(weight, np.float32), np.array(bias, np.float32)
            checksum = zlib.crc32(self.weights[name][1].tobytes(), checksum)
        self.name = f"resnet18/2/{IMAGE_SIZE}/{checksum:08x}"

    @classmethod
    def within(cls, policy: Mapping[str, Array]) -> ResNet:
        return cls({name.removeprefix(PREFIX): tensor for name, tensor in policy.items()})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ResNet) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __call__(self, frame: Array) -> Array:
        maps = self.maps(shrink(frame, fit(Image(*frame.shape), IMAGE_SIZE)))
        means = places(*maps.shape[:2]) @ maps.reshape(-1, maps.shape[2])
        mass = means[2:] + layout.BLOB_FLOOR
        return np.concatenate([means[:2] / mass, np.sqrt(mass)]).ravel()

    def maps(self, frame: Array) -> Array:
        stem = np.maximum(self._convolve("conv1", (frame - MEAN) / DEVIATION), 0)
        maps = _windows(stem, 3, 2).max(2)
        for block in BLOCKS:
            inner = np.maximum(self._convolve(f"{block}_conv1", maps), 0)
            if (shortcut := f"{block}_downsample_0") in LAYERS:
                maps = self._convolve(shortcut, maps)
            maps = np.maximum(maps + self._convolve(f"{block}_conv2", inner), 0)
        return maps

    def _convolve(self, name: str, maps: Array) -> Array:
        (weight, bias), layer = self.weights[name], LAYERS[name]
        windows = _windows(maps, layer.side, layer.stride)
        height, width = windows.shape[:2]
        sums = windows.reshape(height * width, -1) @ weight.reshape(-1, layer.outputs) + bias
        return sums.reshape(height, width, -1)


def places(height: int, width: int) -> Array:
    return layout.places(layout.Layer(0, 1, 0, height, width)) / (height * width)


def _windows(maps: Array, side: int, stride: int) -> Array:
    """Return (height, width, side * side, channels), with zeros around the edges."""
    height, width, channels = maps.shape
    padded = np.concatenate([maps.reshape(-1, channels), np.zeros((1, channels), np.float32)])
    return padded.take(_covered(height, width, side, stride), 0)


@lru_cache(maxsize=64)
def _covered(height: int, width: int, side: int, stride: int) -> Array:
    numbers = np.arange(height * width).reshape(height, width)
    numbers = np.pad(numbers, side // 2, constant_values=height * width)
    chosen = np.lib.stride_tricks.sliding_window_view(numbers, (side, side))[::stride, ::stride]
    return chosen.reshape(*chosen.shape[:2], -1)
