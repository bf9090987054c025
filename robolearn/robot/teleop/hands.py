"""Ways to steer that need no device of their own: axes, and a script."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robolearn.core.errors import InputError, RobolearnError, describe
from robolearn.core.limits import Limits
from robolearn.core.spec import Array, Box, Spec
from robolearn.core.step import Step

SILENCE = 0.25  # seconds without input, after which a takeover ends
_SWEEP_SECONDS = 4.0  # across a position's whole range, if the robot has no limit on its speed


class Hand(ABC):
    @abstractmethod
    def action(self, step: Step, still: Array) -> ArrayLike | None:
        """Return what the person wants after `step`, or None. `still` would move nothing."""

    def let_go(self) -> None:  # noqa: B027 - most keep nothing from one tick to the next
        """Take note that someone else has moved the robot on this tick."""

    def close(self) -> None:  # noqa: B027 - only devices have something to release
        """Release the device."""


class Stick(Hand):
    """An axis from -1 to 1 for each action. It sets a speed, also where actions are positions."""

    def __init__(self, spec: Spec, limits: Limits) -> None:
        self._space, self._reach = spec.action, None
        self._held: tuple[Array | None, float] = (None, -math.inf)
        if isinstance(spec.action, Box) and limits.control == "position":
            usual = np.subtract(spec.action.high, spec.action.low) / _SWEEP_SECONDS
            speed = usual if limits.max_speed is None else np.asarray(limits.max_speed)
            self._reach = speed * spec.period

    def put(self, axes: Sequence[float] | None) -> None:
        """Call from any thread, again and again while the person steers. None lets go."""
        if not isinstance(self._space, Box):
            raise InputError("Choices cannot be steered with axes", "Give --teleop a function")
        if axes is not None and (len(axes) != len(self._space.low) or not np.isfinite(axes).all()):
            remedy = f"Give {len(self._space.low)} numbers from -1 to 1"
            raise InputError(f"The axes cannot be {list(axes)}", remedy)
        self._held = (None if axes is None else np.clip(axes, -1, 1)), time.monotonic()

    def action(self, step: Step, still: Array) -> Array | None:
        axes, since = self._held
        if axes is None or time.monotonic() - since > SILENCE:
            return None
        assert isinstance(self._space, Box)
        if self._reach is not None:
            return still + axes * self._reach
        return still + abs(axes) * (np.where(axes > 0, self._space.high, self._space.low) - still)


class Script(Hand):
    def __init__(self, function: Callable[..., Any], spec: Spec) -> None:
        self._function, self._shape = function, spec.action.shape

    def action(self, step: Step, still: Array) -> ArrayLike | None:
        try:
            wanted = self._function(step.observation, step.index)
            return None if wanted is None else np.asarray(wanted, float).reshape(self._shape)
        except Exception as error:
            remedy = f"Have it return None, or an action of {self._shape[0]} numbers"
            raise RobolearnError(
                f"The --teleop function failed: {describe(error)}", remedy
            ) from error
