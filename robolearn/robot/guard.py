"""The safety guard, through which every action passes on its way to the motors."""

from __future__ import annotations

from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from robolearn.core.errors import InputError
from robolearn.core.spec import Array, Box, Discrete, Limits, Observation, PerAction, Spec
from robolearn.core.step import Source


class Guard:
    """Replaces an action by the nearest one that the robot's limits allow.

    Where limits conflict, the action's range wins over speed, speed over position, and position
    over change per tick. Velocity and delta commands brake early enough that they do not.
    """

    def __init__(self, spec: Spec, limits: Limits) -> None:
        self._space, self._limits = spec.action, limits
        self._size, self._by_position = spec.action.shape[0], limits.control == "position"
        self._min_position = self._per_action("min_position", limits.min_position, -np.inf)
        self._max_position = self._per_action("max_position", limits.max_position, np.inf)
        self._max_speed = self._per_action("max_speed", limits.max_speed, np.inf)
        self._max_change = self._per_action("max_change", limits.max_change, np.inf)
        self._fallback = self._per_action("fallback", limits.fallback, 0.0)
        self._has_range = limits.min_position is not None or limits.max_position is not None
        self._has_rate = limits.max_speed is not None or limits.max_change is not None
        self._low = np.array(spec.action.low if isinstance(spec.action, Box) else 0.0)
        self._high = np.array(
            spec.action.high if isinstance(spec.action, Box) else np.subtract(spec.action.counts, 1)
        )
        self._check(spec)
        self._period = spec.period
        self._last: Array | None = None

    def reset(self) -> None:
        """Forget the last action, because the robot has been stopped or reset."""
        self._last = None

    def filter(self, command: ArrayLike | None, observation: Observation) -> tuple[Array, Source]:
        """Return the action to apply and its source, or the fallback for an unusable command."""
        action, source = self._usable(command), Source.POLICY
        if action is None:
            action = self.still(observation) if self._limits.fallback is None else self._fallback
            source = Source.FALLBACK
        safe = self.nearest(action, observation)
        self._last = safe.astype(np.float64)
        return safe, source

    def nearest(self, action: Array, observation: Observation) -> Array:
        """Return what `filter` would make of a usable action, without recording it as applied."""
        if self._has_range or self._has_rate:
            limit = self._limit_target if self._by_position else self._limit_move
            last = self.still(observation) if self._last is None else self._last
            action = limit(action, last, self._positions(observation))
        return _clip(action, self._low, self._high).astype(self._space.dtype)

    def still(self, observation: Observation) -> Array:
        """Return the action that moves nothing."""
        if not self._by_position:
            return self._fallback
        return cast(Array, self._positions(observation)) if self._last is None else self._last

    def _positions(self, observation: Observation) -> Array | None:
        name = self._limits.positions
        return None if name is None else observation[name][: self._size].astype(np.float64)

    def _usable(self, command: ArrayLike | None) -> Array | None:
        if command is None:
            return None
        action = np.asarray(command, np.float64)
        if action.shape != self._space.shape or not np.isfinite(action).all():
            return None
        if isinstance(self._space, Discrete) and (_clip(action, 0, self._high) != action).any():
            return None  # A discrete action is not clipped, since its neighbour is no safer.
        return action

    def _limit_target(self, action: Array, last: Array, positions: Array | None) -> Array:
        max_step = np.minimum(self._max_speed * self._period, self._max_change)
        action = _clip(action, self._min_position, self._max_position)
        return _clip(action, last - max_step, last + max_step)

    def _limit_move(self, action: Array, last: Array, positions: Array | None) -> Array:
        # This is how far a joint goes in one tick for an action of 1.
        stride = self._period if self._limits.control == "velocity" else 1.0
        action = _clip(action, last - self._max_change, last + self._max_change)
        if self._has_range and positions is not None:
            down = _braking_speed((positions - self._min_position) / stride, self._max_change)
            up = _braking_speed((self._max_position - positions) / stride, self._max_change)
            action = _clip(action, -down, up)
        fastest = self._max_speed * self._period / stride
        return _clip(action, -fastest, fastest)

    def _per_action(self, name: str, value: PerAction | None, default: float) -> Array:
        values = np.ravel(np.asarray(default if value is None else value, np.float64))
        if len(values) not in (1, self._size) or np.isnan(values).any():
            raise InputError(
                f"The limit {name} is {value}, but the robot has {self._size} actions",
                "Give one number for all of them, or one for each",
            )
        return np.broadcast_to(values, self._size)

    def _check(self, spec: Spec) -> None:
        limits, by_position = self._limits, self._by_position
        limited = self._has_range or self._has_rate
        if limits.control not in ("velocity", "position", "delta"):
            raise InputError(f"control is '{limits.control}'", "Use velocity, position or delta")
        if limited and isinstance(spec.action, Discrete):
            raise InputError("Discrete actions cannot have limits on motion", "Leave them out")
        if min(self._max_speed.min(), self._max_change.min(), limits.max_sensor_age) <= 0:
            raise InputError("A limit on speed, change or age is not positive", "Raise it above 0")
        if (self._min_position > self._max_position).any():
            raise InputError("min_position is above max_position", "Swap them")
        if not np.isfinite(self._fallback).all():
            raise InputError("The fallback action is not finite", "Give an action that is safe")
        if limited and not by_position and ((self._low > 0) | (self._high < 0)).any():
            raise InputError(
                f"A {limits.control} cannot be limited if the action's range leaves out zero",
                "If the actions are positions, set control to position",
            )
        if self._has_range or by_position or limits.positions is not None:
            space = spec.observations.get(limits.positions or "")
            if not isinstance(space, Box) or space.shape[0] < self._size:
                raise InputError(
                    f"The guard needs {self._size} joint positions, but `positions` is "
                    f"{limits.positions!r}",
                    f"Name the one of {list(spec.observations)} that starts with them",
                )


def _braking_speed(room: Array, max_change: Array) -> Array:
    """Return the largest v for which v + (v - c) + (v - 2c) + ..., down to 0, fits in `room`."""
    room = _clip(room, 0.0, 1e30)
    change = np.minimum(max_change, 1e30)
    ticks = np.floor((np.sqrt(1 + 8 * room / change) - 1) / 2)
    return room / (ticks + 1) + change * ticks / 2


def _clip(value: Array, low: Array | float, high: Array | float) -> Array:
    return np.minimum(np.maximum(value, low), high)  # This is several times faster than np.clip.
