"""Settings of the robot process."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from robolearn.core.compatibility import AcceptSettings
from robolearn.core.settings import (
    Assignments,
    Count,
    Numbers,
    Positive,
    Seed,
    Settings,
    Share,
    as_list,
)
from robolearn.core.spec import MAX_ROBOTS, Control
from robolearn.core.step import Pace
from robolearn.robot.cameras import CameraSettings
from robolearn.robot.drivers.hardware import DeviceSettings
from robolearn.robot.tasks.settings import TaskSettings
from robolearn.wire.endpoint import DEFAULT_SERVER, JpegQuality, ListenerSettings

MOST_IN_A_PROCESS = 64  # each copy has a socket, and select() takes only 1,024 descriptors


class TeleopSettings(Settings):
    teleop: str | None = None
    """What else a person steers with: gamepad, leader, or a script's module:function."""
    gamepad_axes: Annotated[list[int], BeforeValidator(as_list), Field(min_length=1)] | None = None
    """The gamepad's axis for each action, counted from 1. Negative reverses it, and 0 is none."""
    leader_port: str | None = None
    """The serial port of the SO-101 leader arm."""
    leader_calibration: str | None = None
    """The leader's calibration file. The default is the ranges in its servos."""


class MotionSettings(Settings):
    """Which robot, at what pace, and within which limits."""

    robot: str
    """A driver such as so101, a simulator such as sim-reach, gym:ID, or your own module:Class."""
    env_arg: Assignments = Field([])
    """An argument for making the environment or the robot. Repeat it for more."""
    reset_option: Assignments = Field([])
    """An option for every reset. Repeat it for more."""
    episode_steps: Count | None = None
    """Cut episodes short after this many steps. The built-in drivers allow five seconds."""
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
    """What an action is to its joint. The default is velocity, and delta for servos."""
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


class DriverSettings(
    AcceptSettings, TeleopSettings, TaskSettings, CameraSettings, DeviceSettings, MotionSettings
):
    """All that it takes to open a robot."""


class FleetSettings(DriverSettings):
    """How many robots run, and for how long. With no budget, they run until interrupted."""

    robots: Annotated[int, Field(ge=1, le=MAX_ROBOTS)] = 1
    """How many copies of the robot to run."""
    seconds: Positive | None = None
    """End this many seconds after the first tick."""
    steps: Count | None = None
    """End after this many steps, over all robots."""

    @property
    def is_vector(self) -> bool:
        """Whether the copies can be one Gymnasium vector environment."""
        plain = MotionSettings.model_fields | AcceptSettings.model_fields
        extras = DriverSettings.model_fields.keys() - plain.keys()
        is_plain = self.render == "off" and not self.model_dump(
            include=extras, exclude_defaults=True
        )
        return is_plain and self.pace == "lockstep" and self.robot.lower().startswith("gym:")


class RobotSettings(ListenerSettings, FleetSettings):
    name: str | None = None
    """What status and the dashboard call this robot. The default is --robot."""
    server: str = DEFAULT_SERVER
    """The policy server's endpoint."""
    seed: Seed | None = None
    """The seed of the first reset."""
    jpeg: JpegQuality | None = None
    """Send images as JPEG of this quality."""
    run: str | None = None
    """The run on this machine to join, and whose `pause`, `stop` and `arm` commands to obey."""

    def shares(self, most: int = 1) -> list[dict[str, Any]]:
        """Divide the copies into groups of at most that many. Return what differs in each."""
        count, shares = min(self.robots, self.steps or self.robots), []
        for first in range(0, count, most):
            share: dict[str, Any] = {"robots": min(most, count - first)}
            if count > most:
                number = first // most + 1
                share["name"] = f"{self.name or self.robot} {number}"
            if self.seed is not None:
                share["seed"] = self.seed + first
            if self.steps is not None:
                indices = range(first, first + share["robots"])
                share["steps"] = sum(len(range(index, self.steps, count)) for index in indices)
            shares.append(share)
        return shares
