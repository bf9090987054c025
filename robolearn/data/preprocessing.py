"""The one preprocessing path, from a robot's units to a network's, for training and acting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Generic, Protocol, TypeVar

import numpy as np

from robolearn.core.spec import Array, Box, Discrete, Image, Spec
from robolearn.core.step import Features, Step

A = TypeVar("A")
B = TypeVar("B")

FROZEN_IMAGE_SIZE, FROZEN_FEATURES = 96, 3 * 128
_NO_VALUES = np.zeros(0, np.float32)


@dataclass(frozen=True)
class Inputs(Generic[A]):
    """What a network sees, for a batch of steps.

    frames: for each camera, uint8 of shape (batch, stack, height, width, channels), oldest first.
    state: float32 of shape (batch, values), not yet normalised.
    """

    frames: tuple[A, ...]
    state: A

    def map(self, convert: Callable[[A], B]) -> Inputs[B]:
        return Inputs(tuple(map(convert, self.frames)), convert(self.state))


@dataclass(frozen=True)
class ProcessedReading:
    """One step, prepared: a shrunk frame for each camera, and the state with its action history."""

    frames: tuple[Array, ...]
    state: Array


class FrozenEncoder(Protocol):
    """A pretrained encoder. Its features join the state, so they are computed once for a step."""

    @property
    def name(self) -> str:
        """Two encoders with the same name give the same features."""

    def encode(self, frames: Sequence[Array]) -> Array:
        """Map each camera's frame, at `FROZEN_IMAGE_SIZE`, to `FROZEN_FEATURES` values for each."""


@dataclass(frozen=True)
class Preprocessor:
    """Resizes frames, joins the state into one vector, and scales actions."""

    spec: Spec
    image_size: int
    frame_stack: int
    action_history: int
    frozen: FrozenEncoder | None = None

    @cached_property
    def cameras(self) -> dict[str, Image]:
        return {name: fit(image, self.image_size) for name, image in self.spec.cameras.items()}

    @cached_property
    def frozen_cameras(self) -> dict[str, Image]:
        return {name: fit(image, FROZEN_IMAGE_SIZE) for name, image in self.spec.cameras.items()}

    @property
    def action_size(self) -> int:
        return self.spec.action.shape[0]

    @cached_property
    def state_size(self) -> int:
        return self.spec.state_size + self._feature_size + self.action_history * self.action_size

    @property
    def _feature_size(self) -> int:
        return FROZEN_FEATURES * len(self.cameras) if self.frozen else 0

    def with_features(self, step: Step) -> Step:
        frozen, known = self.frozen, step.features
        if frozen is None or (
            known and (known.encoder, len(known.values)) == (frozen.name, self._feature_size)
        ):
            return step
        cameras = self.frozen_cameras.items()
        values = frozen.encode([shrink(step.observation[name], to) for name, to in cameras])
        return replace(step, features=Features(frozen.name, values))

    def prepare(self, step: Step, previous: ProcessedReading | None) -> ProcessedReading:
        """`previous` is the reading before in the same episode, if there is one."""
        parts = [_NO_VALUES]
        for name, space in self.spec.observations.items():
            if isinstance(space, Box):
                parts.append(step.observation[name])
            elif isinstance(space, Discrete):
                parts += map(_one_hot, step.observation[name], space.counts)
        if self.frozen and (features := self.with_features(step).features):
            parts.append(features.values)
        if self.action_history:
            nothing = np.zeros(self.action_size, np.float32)
            if kept := (self.action_history - 1) * self.action_size:
                parts.append(previous.state[-kept:] if previous else np.zeros(kept, np.float32))
            parts.append(nothing if step.applied is None else self.to_unit(step.applied))
        frames = (shrink(step.observation[name], image) for name, image in self.cameras.items())
        return ProcessedReading(tuple(frames), np.concatenate(parts))

    def to_unit(self, action: Array) -> Array:
        """Map an action from the robot's range to [-1, 1]."""
        return np.minimum(np.maximum(self.scaled(action), -1), 1, dtype=np.float32)

    def scaled(self, action: Array) -> Array:
        """Like `to_unit`, but a move that was made under wider limits keeps its true size."""
        middle, scale = self.middle_and_scale
        return (action - middle) * scale

    def from_unit(self, action: Array) -> Array:
        (low, half, high), space = self._low_half_and_high, self.spec.action
        action = np.minimum(low + (action + 1) * half, high)
        action = action.round() if isinstance(space, Discrete) else action
        return action.astype(space.dtype, copy=False)

    @cached_property
    def action_range(self) -> tuple[Array, Array]:
        action = self.spec.action
        if isinstance(action, Discrete):
            return np.zeros(action.shape), np.subtract(action.counts, 1.0)
        return np.array(action.low), np.array(action.high)

    @cached_property
    def _low_half_and_high(self) -> tuple[Array, ...]:
        low, high = self.action_range
        return tuple(each.astype(np.float32) for each in (low, (high - low) / 2, high))

    @cached_property
    def middle_and_scale(self) -> tuple[Array, Array]:
        low, high = self.action_range
        return (low + high) / 2, 2 / np.where(high > low, high - low, 1)


def fit(image: Image, size: int) -> Image:
    """Return `image` with about `size` squared pixels at most, in the same proportions."""
    scale = min(1.0, size / math.sqrt(image.height * image.width))
    height, width = (max(1, round(side * scale)) for side in (image.height, image.width))
    return Image(height, width, image.channels)


def shrink(frame: Array, to: Image) -> Array:
    """Average over boxes that leave no pixel out, so that a small target dims but never vanishes.

    Adding up whole rows is three times faster than Pillow's box filter.
    """
    if frame.shape == to.shape:
        return frame
    rows, columns = boxes(frame.shape, to)
    count = len(rows) * len(columns)
    wide_enough = np.uint16 if count < 256 else np.uint64
    strips = np.add.reduce(frame.take(rows, 0), 0, wide_enough).reshape(to.height, -1)
    sums = np.add.reduce(strips.T.take(columns, 0), 0, wide_enough, initial=count // 2)
    return (sums // count).T.astype(np.uint8, order="C").reshape(to.shape)


@lru_cache(maxsize=64)
def boxes(shape: tuple[int, ...], to: Image) -> tuple[Array, Array]:
    """Return each box's rows, and its bytes within a row, along the first axis."""

    def spans(side: int, count: int) -> Array:
        span = math.ceil(side / count)
        return np.linspace(0, side - span, count).round().astype(np.intp) + np.arange(span)[:, None]

    columns = spans(shape[1], to.width)[..., None] * to.channels + np.arange(to.channels)
    return spans(shape[0], to.height), columns.reshape(len(columns), -1)


def _one_hot(choice: int, count: int) -> Array:
    return (np.arange(count) == choice).astype(np.float32)
