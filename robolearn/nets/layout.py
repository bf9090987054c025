"""The sizes and constants that the trained network and the acting one must agree on."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from robolearn.core.spec import Array, Image
from robolearn.nets.settings import PolicySettings

CLIP = 5.0  # deviations from the mean, for the state and for blobs
BLOB_FLOOR = 0.005  # the mass at which a fading blob is drawn halfway to the frame's centre
BLOB_SCALE = 0.45  # blobs are many and alike, and at full scale would drown the state
VARIANCE_FLOOR = 1e-4
LOG_STD_MIN, LOG_STD_MAX = -10.0, 2.0
# Added to the actor's raw spread, so that an untrained one has a deviation of 1.
UNIT_STD = math.atanh(2 * -LOG_STD_MIN / (LOG_STD_MAX - LOG_STD_MIN) - 1)


class Layer(NamedTuple):
    """A 3x3 convolution, with the size of what it gives."""

    inputs: int
    stride: int
    padding: int
    height: int
    width: int


def margins(image: Image, share: float) -> tuple[int, int]:
    """Return the pixels that cropping takes off each side, vertically and horizontally."""

    def margin(side: int) -> int:
        return min(max(1, round(share * side)), side // 4) if share else 0

    return margin(image.height), margin(image.width)


def layers(image: Image, settings: PolicySettings, margin: tuple[int, int]) -> list[Layer]:
    top, left = margin
    height, width = image.height - 2 * top, image.width - 2 * left
    inputs, found = image.channels * settings.frame_stack, []
    for stride in settings.strides:
        padding = int(settings.padding or min(height, width) < 3)
        height, width = ((side + 2 * padding - 3) // stride + 1 for side in (height, width))
        found.append(Layer(inputs, stride, padding, height, width))
        inputs = settings.channels
    return found


def places(last: Layer) -> Array:
    """Return three rows with a column for each place in the last map: its y, its x, and 1."""
    ys, xs = (np.linspace(-1, 1, side) for side in (last.height, last.width))
    rows = ys.repeat(len(xs)), np.tile(xs, len(ys)), np.ones(len(xs) * len(ys))
    return np.array(rows, np.float32)


def keypoint_size(last: Layer, settings: PolicySettings) -> int:
    each = {"blobs": 3, "softmax": 2, "maps": last.height * last.width}[settings.keypoints]
    return settings.channels * each
