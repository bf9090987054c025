"""A robot's physical limits, which the guard holds every command to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

PerAction = float | Sequence[float]
Control = Literal["velocity", "position", "delta"]


@dataclass(frozen=True)
class Limits:
    """Limits in the robot's own units: one number for all actions, or one for each.

    control: what an action is to its joint: a speed, a position to go to, or a move per tick.
    positions: the observation whose first values are the joints' positions, one for each action.
    min_position, max_position: the range that no command may take a joint out of.
    max_speed: the fastest a joint may be told to move, per second.
    max_change: the most an action may differ from the one before it.
    max_sensor_age: the oldest a reading may be, in seconds, for the robot to act on it.
    fallback: the action for when no answer comes. By default, the one that holds the robot still.
    """

    control: Control = "velocity"
    positions: str | None = None
    min_position: PerAction | None = None
    max_position: PerAction | None = None
    max_speed: PerAction | None = None
    max_change: PerAction | None = None
    max_sensor_age: float = 0.5
    fallback: PerAction | None = None
