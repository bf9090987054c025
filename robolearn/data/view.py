"""The one preprocessing path, from a robot's units to a network's, for training and acting."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
import PIL.Image

from robolearn.core.spec import Array, Box, Discrete, Image, Spec
from robolearn.core.step import Step

A = TypeVar("A")
B = TypeVar("B")


@dataclass(frozen=True)
class Inputs(Generic[A]):
    """What a network sees, for a batch of moments.

    frames: for each camera, uint8 of shape (batch, stack, height, width, channels), oldest first.
    state: float32 of shape (batch, values), not yet normalised.
    """

    frames: tuple[A, ...]
    state: A

    def map(self, convert: Callable[[A], B]) -> Inputs[B]:
        return Inputs(tuple(map(convert, self.frames)), convert(self.state))


@dataclass(frozen=True)
class Moment:
    """One step, prepared: a shrunk frame for each camera, and the state with its action history."""

    frames: tuple[Array, ...]
    state: Array


@dataclass(frozen=True)
class View:
    """How a policy looks at a robot."""

    spec: Spec
    image_size: int
    frame_stack: int
    action_history: int

    @cached_property
    def cameras(self) -> dict[str, Image]:
        return {name: fit(image, self.image_size) for name, image in self.spec.cameras.items()}

    @property
    def action_size(self) -> int:
        return self.spec.action.shape[0]

    @cached_property
    def state_size(self) -> int:
        return self.spec.state_size + self.action_history * self.action_size

    def prepare(self, step: Step, previous: Moment | None) -> Moment:
        """`previous` is the moment before in the same episode, if there is one."""
        parts = [np.zeros(0, np.float32)]
        for name, space in self.spec.observations.items():
            if isinstance(space, Box):
                parts.append(step.observation[name])
            elif isinstance(space, Discrete):
                parts += map(_one_hot, step.observation[name], space.counts)
        if self.action_history:
            history = np.zeros((self.action_history, self.action_size), np.float32)
            if previous is not None:
                history[:-1] = previous.state[-history.size :].reshape(history.shape)[1:]
            if step.applied is not None:
                history[-1] = self.to_unit(step.applied)
            parts.append(history.ravel())
        frames = (shrink(step.observation[name], image) for name, image in self.cameras.items())
        return Moment(tuple(frames), np.concatenate(parts))

    def to_unit(self, action: Array) -> Array:
        """Map an action from the robot's range to [-1, 1]."""
        low, high = self._action_range
        share = (action - low) / np.where(high > low, high - low, 1)
        return (2 * np.minimum(np.maximum(share, 0), 1) - 1).astype(np.float32)

    def from_unit(self, action: Array) -> Array:
        low, high = self._action_range
        return np.minimum(low + (action + 1) / 2 * (high - low), high).astype(np.float32)

    @cached_property
    def _action_range(self) -> tuple[Array, Array]:
        action = self.spec.action
        if isinstance(action, Discrete):
            return np.zeros(action.shape), np.subtract(action.counts, 1.0)
        return np.array(action.low), np.array(action.high)


def fit(image: Image, size: int) -> Image:
    """Return `image` with about `size` squared pixels at most, in the same proportions."""
    scale = min(1.0, size / math.sqrt(image.height * image.width))
    height, width = (max(1, round(side * scale)) for side in (image.height, image.width))
    return Image(height, width, image.channels)


def shrink(frame: Array, to: Image) -> Array:
    """Average over areas, so that a small target dims instead of flickering."""
    if frame.shape == to.shape:
        return frame
    image = PIL.Image.fromarray(frame if to.channels == 3 else frame[..., 0])
    small = image.resize((to.width, to.height), PIL.Image.Resampling.BOX)
    return np.asarray(small).reshape(to.shape)


def _one_hot(choice: int, count: int) -> Array:
    values = np.zeros(count, np.float32)
    values[choice] = 1
    return values
