"""Resamples an episode to a robot's control rate, and its frames to the camera's crop and size."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np
import PIL.Image

from robolearn.core.errors import InputError
from robolearn.core.settings import read_settings
from robolearn.core.spec import Array, Box, Crop, Image, Space
from robolearn.robot.settings import TaskSettings

Merge = Literal["last", "mean", "sum"]

_ROUNDING = 1e-6
_SAME_SHAPE = 0.02
_WHOLE_PIXEL = 0.01
Window = tuple[int, int, int, int]  # left, top, right and bottom, in pixels


def ticks(durations: Array) -> Array:
    """Return each observation's time in rows, given how many steps each row's action lasts.

    Times are counted back from the end, so that the step with the final reward is a whole step.
    """
    elapsed = np.concatenate([[0], np.cumsum(durations)])
    wanted = elapsed[-1] - np.arange(int(elapsed[-1] + _ROUNDING), -1, -1)
    times = np.interp(wanted, elapsed, np.arange(len(elapsed)))
    return np.where(abs(times - times.round()) < _ROUNDING, times.round(), times)


def observations(rows: Array, times: Array, space: Space) -> Array:
    """Interpolate continuous values. Take the nearest row for images and discrete values."""
    times = np.minimum(times, len(rows) - 1)
    nearest = rows[times.round().astype(int)]
    if not isinstance(space, Box):
        return nearest
    before, after = rows[np.floor(times).astype(int)], rows[np.ceil(times).astype(int)]
    # Do not interpolate across a flag that flips or an angle that wraps.
    jumps = abs(after - before) > np.subtract(space.high, space.low) * 0.75
    return np.where(jumps, nearest, before + (times % 1)[:, None] * (after - before))


def actions(rows: Array, times: Array, space: Space, merge: Merge) -> Array:
    """Merge each step's rows: the last for positions, the mean for speeds, the sum for moves."""
    if not isinstance(space, Box):
        return middles(rows, times)
    if merge == "last":
        return observations(rows, times[1:] - 1, space)
    return _sums(rows, times) / (np.diff(times)[:, None] if merge == "mean" else 1)


def middles(rows: Array, times: Array) -> Array:
    """Return the row that acts in the middle of each step."""
    return rows[((times[:-1] + times[1:]) / 2).astype(int)]


def rewards(rows: Array, times: Array) -> Array:
    """Resample rewards, keeping their sum. Dense rewards are split by time, sparse ones never."""
    if is_sparse(rows) or len(times) == len(rows) + 1 == times[-1] + 1:
        return totals(rows, times)
    return _sums(rows[:, None], np.append(0, times[1:]))[:, 0]


def is_sparse(rows: Array) -> bool:
    return bool(np.count_nonzero(rows) <= len(rows) / 2)


def totals(rows: Array, times: Array) -> Array:
    """Add each row to the step in which its action ends."""
    steps = np.searchsorted(times[1:], np.arange(1, len(rows) + 1))
    return np.bincount(steps, rows, len(times) - 1)


def _sums(rows: Array, times: Array) -> Array:
    running = np.vstack([np.zeros(rows.shape[1]), np.cumsum(rows, 0)])
    at_ticks = [np.interp(times, np.arange(len(running)), column) for column in running.T]
    return np.diff(np.transpose(at_ticks), axis=0)


class FrameTransform(NamedTuple):
    """Crops a frame to `box`, and resizes it to `size`."""

    size: Image
    box: Window | None = None

    def apply(self, image: PIL.Image.Image) -> Array:
        to = self.size
        image = image.crop(self.box) if self.box else image
        image = image.convert("L" if to.channels == 1 else "RGB")
        image = image.resize((to.width, to.height), PIL.Image.Resampling.BOX)
        return np.asarray(image).reshape(to.shape)


def crop_window(
    name: str, crop: Crop, shape: tuple[int, ...], settings: TaskSettings
) -> Window | None:
    """Return the crop that gives the robot's view in frames of `shape`, or None for no crop.

    LeRobot records whole frames, but its HIL-SERL tools crop them afterwards.
    """
    height, width = shape[:2]
    crops = read_settings(settings.camera_crop)
    has_shape = math.isclose(crop.width / crop.height, width / height, rel_tol=_SAME_SHAPE)
    if name in crops or crop.height < 1 or crop.left > 0:
        pixels = height * np.array(crop)
        left, top, across, down = box = list(map(round, pixels))
        fits = abs(pixels - box).max() < _WHOLE_PIXEL and left + across <= width
        if fits and (box == crops.get(name) or not has_shape):
            return left, top, left + across, top + down
    elif has_shape:
        return None
    raise InputError(
        f"The dataset's frames for '{name}' are {width}x{height}, and may not show the robot's "
        f"view, which is {crop.width:.2f} by {crop.height:.2f} of its camera's frame height",
        "Give the camera the resolution and the --camera-crop that show the same view, or "
        "--accept-changes cameras to take the frames whole",
    )
