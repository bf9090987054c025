"""The layers of `PolicyNetwork` in numpy, for acting.

For one observation, torch spends several times longer on calls than on arithmetic. Here all that
does not depend on the observation is worked out once, when the weights arrive. An export is
traced from this code, so it keeps to what `tracing.py` covers.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise

import numpy as np

from robolearn.core.interfaces import EncoderPreview
from robolearn.core.spec import Array, Image
from robolearn.data.preprocessing import Inputs, Preprocessor
from robolearn.nets import layout
from robolearn.nets.settings import PolicySettings

_NORM_EPSILON = 1e-5  # torch's


class Weights:
    """Hands out a checkpoint's tensors. Raises ValueError if one is missing or misshapen."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self._tensors, self.unused = tensors, dict.fromkeys(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __call__(self, name: str, *shape: int) -> Array:
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != shape:
            raise ValueError(f"there is no '{name}' of the shape {shape}")
        self.unused.pop(name, None)
        return tensor.astype(np.float32)  # a copy, or it would keep a whole checkpoint in memory


class Features:
    """The normaliser and the encoder."""

    def __init__(
        self, preprocessor: Preprocessor, settings: PolicySettings, weights: Weights
    ) -> None:
        self.cameras = [
            _Camera(index, image, settings, weights)
            for index, image in enumerate(preprocessor.cameras.values())
        ]
        state = [
            weights(f"normaliser.state.{name}", preprocessor.state_size)
            for name in ("mean", "scale")
        ]
        scalings = [*(camera.scaling for camera in self.cameras), state]
        self._mean, self._scale = map(np.concatenate, zip(*scalings, strict=True))
        self.size = len(self._mean)

    def __call__(self, inputs: Inputs[Array]) -> Array:
        points = [see(frames) for see, frames in zip(self.cameras, inputs.frames, strict=True)]
        values = (np.concatenate([*points, inputs.state], 1) - self._mean) * self._scale
        return np.minimum(np.maximum(values, -layout.CLIP), layout.CLIP)

    def sights(self, inputs: Inputs[Array]) -> list[EncoderPreview]:
        """For the first of a batch."""
        return [
            camera.sight(each[:1]) for camera, each in zip(self.cameras, inputs.frames, strict=True)
        ]


class Mlp:
    """An actor's `layers`."""

    def __init__(
        self, inputs: int, outputs: int, settings: PolicySettings, weights: Weights
    ) -> None:
        shapes = pairwise([inputs, *[settings.width] * settings.depth, outputs])
        *self._hidden, self._last = [
            (
                weights(f"actor.layers.weights.{index}", 1, *shape)[0],
                weights(f"actor.layers.biases.{index}", 1, 1, shape[1])[0],
            )
            for index, shape in enumerate(shapes)
        ]
        self._layer_norm = settings.layer_norm
        self._average = np.full((settings.width, 1), 1 / settings.width, np.float32)

    def __call__(self, values: Array) -> Array:
        for weight, bias in self._hidden:
            values = values @ weight + bias
            if self._layer_norm:
                values -= values @ self._average
                values /= np.sqrt((values * values) @ self._average + _NORM_EPSILON)
            values = np.maximum(values, 0)
        return values @ self._last[0] + self._last[1]


class _Camera:
    """An imported network brings its own `margins` and `places`."""

    def __init__(
        self, index: int, image: Image, settings: PolicySettings, weights: Weights
    ) -> None:
        prefix, channels, colours = f"encoder.cameras.{index}", settings.channels, image.channels
        margin = layout.margins(image, settings.crop)
        if f"{prefix}.margins" in weights:
            margin = tuple(weights(f"{prefix}.margins", 2).astype(int).tolist())
        self.margin, layers = margin, layout.layers(image, settings, margin)
        size = layout.keypoint_size(layers[-1], settings)
        mean = weights(f"normaliser.colours.{index}.mean", colours)
        mix = weights(f"normaliser.colours.{index}.mix", colours, colours)
        self._convolutions = []
        source = (settings.frame_stack, image.height, image.width)
        for depth, layer in enumerate(layers):
            name = f"{prefix}.convolutions.{depth}"
            weight = weights(f"{name}.weight", channels, layer.inputs, 3, 3).transpose(2, 3, 1, 0)
            bias = weights(f"{name}.bias", channels)
            if depth == 0:  # take raw pixels: whiten the weights, and pad with the mean colour
                weight = mix.T @ weight.reshape(-1, colours, channels)
                bias, border = bias - (mean @ weight).sum(0), mean
                windows = _windows(source, margin, layer)
            else:
                windows, border = _windows(source, (0, 0), layer), np.zeros(channels, np.float32)
            self._convolutions.append(_Convolution(windows, weight, bias, border))
            source = (1, layer.height, layer.width)
        self._places, self._reports = layout.places(layers[-1]), settings.keypoints
        if f"{prefix}.places" in weights:
            self._places = weights(f"{prefix}.places", *self._places.shape)
        self.scaling = [np.zeros(size, np.float32), np.ones(size, np.float32)]
        if self._reports != "softmax":
            self._places /= self._places.shape[1]
            variance = weights(f"{prefix}.standardise.variance", size) + layout.VARIANCE_FLOOR
            scale = layout.BLOB_SCALE / np.sqrt(variance)
            self.scaling = [weights(f"{prefix}.standardise.mean", size), scale]

    def sight(self, frames: Array) -> EncoderPreview:
        [maps], (top, left), frame = self._maps(frames), self.margin, frames[0, -1]
        weights = np.exp(maps - maps.max(0)) if self._reports == "softmax" else _relu(maps)
        y, x, mass = self._places @ weights
        strength = weights.max(0) / (weights.sum(0) if self._reports == "softmax" else 1)
        mass, strength = np.maximum(mass, 1e-9), strength / max(strength.max(), 1e-9)
        cropped = frame[top : len(frame) - top, left : frame.shape[1] - left]
        return EncoderPreview(
            cropped, np.stack([y / mass, x / mass, strength], 1).astype(np.float32)
        )

    def _maps(self, frames: Array) -> Array:
        first, *others = self._convolutions
        maps = first(frames.reshape(len(frames), -1, frames.shape[-1]))
        for convolution in others:
            maps = convolution(_relu(maps))
        return maps

    def __call__(self, frames: Array) -> Array:
        maps = self._maps(frames)
        if self._reports == "maps":
            return _relu(maps).reshape(len(maps), -1)
        if self._reports == "blobs":
            means = self._places @ _relu(maps)
            mass = means[:, 2:] + layout.BLOB_FLOOR
            return np.concatenate([means[:, :2] / mass, np.sqrt(mass)], 1).reshape(len(maps), -1)
        sums = self._places @ np.exp(maps - maps.max(1, keepdims=True))
        return (sums[:, :2] / sums[:, 2:]).swapaxes(1, 2).reshape(len(maps), -1)


class _Convolution:
    """Gathers each 3x3 window into a row, and multiplies. Maps are (batch, places, channels)."""

    def __init__(self, windows: Array, weight: Array, bias: Array, border: Array) -> None:
        self._windows, self._border = windows, border[None, None]
        self._weight = np.ascontiguousarray(weight.reshape(-1, len(bias)))
        self._bias = np.tile(bias, (len(windows), 1))  # broadcasting over short rows is slow

    def __call__(self, maps: Array) -> Array:
        batch = len(maps)
        padded = np.concatenate([maps, self._border.repeat(batch, 0)], 1)
        rows = padded.take(self._windows, 1).reshape(batch, len(self._windows), -1)
        maps = rows @ self._weight
        maps += self._bias
        return maps


@lru_cache(maxsize=64)
def _windows(source: tuple[int, int, int], margin: tuple[int, int], layer: layout.Layer) -> Array:
    """For each window, the places in a stack of frames that it covers. The border comes last."""
    stack, height, width = source
    numbers = np.arange(stack * height * width).reshape(source)
    numbers = numbers[:, margin[0] : height - margin[0], margin[1] : width - margin[1]]
    border = ((0, 0), (layer.padding,) * 2, (layer.padding,) * 2)
    numbers = np.pad(numbers, border, constant_values=stack * height * width)
    every = np.lib.stride_tricks.sliding_window_view(numbers, (3, 3), (1, 2))
    chosen = every[:, :: layer.stride, :: layer.stride]
    return np.moveaxis(chosen, 0, -1).reshape(layer.height * layer.width, -1).copy()


def _relu(values: Array) -> Array:
    return np.maximum(values, 0, out=values)
