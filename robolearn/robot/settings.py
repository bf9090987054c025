"""Settings of the robot process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from robolearn.core.limits import Control
from robolearn.core.network import JpegQuality, KeySettings
from robolearn.core.settings import (
    REPEATED,
    Count,
    Positive,
    Seed,
    Settings,
    Share,
    read_assignments,
)
from robolearn.core.step import Pace
from robolearn.wire.endpoint import DEFAULT_SERVER


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Numbers = Annotated[list[float], BeforeValidator(_as_list), Field(min_length=1)]


def _as_assignments(value: Any) -> Any:
    """Take a mapping too, from a config file or from Python."""
    if isinstance(value, Mapping):
        return [f"{key}={item!r}" for key, item in value.items()]
    read_assignments(map(str, _as_list(value)))
    return _as_list(value)


Assignments = Annotated[list[str], BeforeValidator(_as_assignments), REPEATED]


class DriverSettings(Settings):
    """Which robot, at what pace, and within which limits."""

    robot: str
    """gym:ID for a Gymnasium environment, sim-reach, sim-track, sim-draw, or a module:Class."""
    env_arg: Assignments = Field([])
    """An argument for making the environment or the robot. Repeat it for more."""
    reset_option: Assignments = Field([])
    """An option for every reset. Repeat it for more."""
    episode_steps: Count | None = None
    """Cut episodes short after this many steps."""
    targets: str | None = None
    """A folder of target images."""
    pace: Pace = "realtime"
    """Keep time, or have a simulator wait for every answer and for the learner."""
    period: Positive | None = None
    """Seconds per step, in place of the robot's own."""
    deadline: Share = 0.8
    """The share of a period within which an answer must come."""
    watchdog: Positive = 1.0
    """Seconds without any timely answer after which the robot stops; at least three periods."""
    render: Literal["off", "add", "only"] = "off"
    """Use an environment's rendered frame as a camera, beside its observation or in its place."""
    render_size: Count = 120
    """Shrink rendered frames to about this many pixels squared."""
    hardware: bool = False
    """Treat a Gymnasium environment as a real machine, which moves only once armed."""
    control: Control | None = None
    """What an action is to its joint, for the limits below. The default is velocity."""
    positions: str | None = None
    """The observation that starts with the joints' positions, one for each action."""
    min_position: Numbers | None = None
    """The lowest position that a joint may be driven to: one number, or one for each."""
    max_position: Numbers | None = None
    """The highest position that a joint may be driven to."""
    max_speed: Numbers | None = None
    """The fastest that a joint may be told to move, per second."""
    max_change: Numbers | None = None
    """The most that an action may change from one tick to the next."""
    max_sensor_age: Positive | None = None
    """Stop when a reading is older than this many seconds. Robots allow 0.5 by default."""


class BudgetSettings(Settings):
    """When to end. With neither, the robot runs until interrupted."""

    seconds: Positive | None = None
    """End this many seconds after the first tick."""
    steps: Count | None = None
    """End after this many steps, over all robots."""


class RobotSettings(KeySettings, BudgetSettings, DriverSettings):
    server: str = DEFAULT_SERVER
    """The policy server's endpoint."""
    seed: Seed | None = None
    """The seed of the first reset."""
    jpeg: JpegQuality | None = None
    """Send images as JPEG of this quality."""
    run: str | None = None
    """The run whose `pause`, `stop` and `arm` commands apply here. The default is the server's."""
