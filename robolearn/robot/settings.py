"""Settings of the commands that run a robot."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from robolearn.core import plugins
from robolearn.core.compatibility import AcceptSettings
from robolearn.core.errors import InputError, SettingsError
from robolearn.core.rewards import GoalSettings
from robolearn.core.settings import (
    AS_WORDS,
    REPEATED,
    Assignments,
    Count,
    Numbers,
    Positive,
    Seed,
    Settings,
    Share,
    Weight,
    as_list,
    flag,
    plain_key,
)
from robolearn.core.spec import MAX_ROBOTS, Array, Control
from robolearn.core.step import Pace
from robolearn.data.run import TELEOP_KEYS
from robolearn.wire.endpoint import DEFAULT_SERVER, JpegQuality, ListenerSettings

MOST_IN_A_PROCESS = 64  # Each copy has a socket, and select() takes only 1,024 descriptors.
_NAMED = re.compile(r"([\w-]+)=(.+)")
_FUNCTION_PARAMETERS = {
    "reward_function": ("observation", "action", "reward"),
    "success_function": ("observation",),
    "end_function": ("observation", "steps"),
    "reset_function": ("move_to", "rng"),
    "teleop": ("observation", "steps"),
}

ServoId = Annotated[int, Field(ge=0, le=252)]
Reset = Literal["home", "random", "wait", "none"]


def _as_sources(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [f"{name}={source}" for name, source in value.items()]
    return [str(source) for source in as_list(value)]


class DeviceSettings(Settings):
    """What only some drivers take. The others refuse these, instead of ignoring them."""

    port: str | None = None
    """The serial port. A path in /dev/serial/by-id stays the same after replugging."""
    baud: Count | None = None
    """The port's speed, if it is not the device's usual one."""
    host: str | None = None
    """The address of a UR controller."""
    servos: Annotated[list[ServoId], BeforeValidator(as_list), Field(min_length=1)] | None = None
    """The IDs of the Dynamixel servos. The default is all that answer."""
    calibration: str | None = None
    """A file from `robolearn calibrate` or LeRobot. The default is the ranges in the servos."""
    joints: Annotated[list[str], AS_WORDS, Field(min_length=1)] | None = None
    """The joints that the policy moves and sees. The others stay at home."""
    move_tip: bool | None = None
    """Make actions move the gripper's tip in x, y and z, inside the workspace."""
    workspace: Annotated[list[float], Field(min_length=6, max_length=6)] | None = None
    """The box that the tip stays in, in metres from the base: lowest x y z, then highest."""
    home: Numbers | None = None
    """The pose to reset to, for all joints. The default is the calibration's, or the first seen."""
    max_load: Share | None = None
    """A joint that stands still under this share of its full load has stalled. Default: 0.6."""
    max_temperature: Positive | None = None
    """Stop at this many degrees Celsius. Default: 60."""


class TaskSettings(GoalSettings):
    """What a `Task` adds to a robot: cameras, a reward, the end of an episode, and a reset."""

    camera: Annotated[list[str], BeforeValidator(_as_sources), REPEATED] = Field([])
    """A camera, as NAME=SOURCE: a device, its number, a video file or a URL. Repeat it for more."""
    camera_crop: Assignments = Field([])
    """The part of a camera's frame to keep, as NAME=[left,top,width,height] in its pixels."""
    camera_size: Annotated[list[Count], Field(min_length=2, max_length=2)] | None = None
    """The width and height that frames are sent at. The default is 160 wide, in their own shape."""
    camera_repeats: bool = False
    """Accept identical frames in a row, which otherwise mean that a camera is frozen."""
    key_reward: bool = False
    """Let the keys s and f, or `robolearn mark`, end an episode as a success or a failure."""
    success_ends: bool = False
    """End the episode at a success that the robot senses itself."""
    classifier: str | None = None
    """A reward classifier from `robolearn reward fit`. A success that it sees ends the episode."""
    classifier_frames: Count = 3
    """How many frames in a row the classifier must take for a success."""
    classifier_threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The probability at which a frame counts as a success. The default is the fitted one."""
    reset: Annotated[list[Reset], AS_WORDS, Field(min_length=1)] | None = None
    """How episodes start. Add wait to hold until `arm`. The default is home, if there is one."""
    reset_spread: Share = 0.1
    """How far from home a random pose may be, as a share of each joint's range."""
    reward_function: str | None = None
    """Your module:function(observation, action, reward), which returns the reward."""
    success_function: str | None = None
    """Your module:function(observation), which returns whether the task is done."""
    end_function: str | None = None
    """Your module:function(observation, steps), which returns whether time is up."""
    reset_function: str | None = None
    """Your module:function(move_to, rng), which makes the reset by calling move_to(pose)."""
    screen: Literal["reach", "track"] | None = None
    """Serve a page for a monitor, with a disc of --colour that stands still or drifts."""
    screen_port: Annotated[int, Field(ge=0, le=65535)] = 7543
    """The loopback port of that page."""

    @property
    def sources(self) -> dict[str, str]:
        """Each camera's source by its name. A camera with no name is called "camera"."""
        sources: dict[str, str] = {}
        for text in self.camera:
            named = _NAMED.fullmatch(text)
            name, source = (plain_key(named[1]), named[2]) if named else ("camera", text)
            if name in sources:
                raise SettingsError(f"Two cameras are named '{name}'", "Give each as NAME=SOURCE")
            sources[name] = source
        return sources


class DriverSettings(AcceptSettings, TaskSettings, DeviceSettings):
    """Everything that is needed to open a robot."""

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
    """What an action means for its joint. The default is velocity, and delta for servos."""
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
    teleop: str | None = None
    """The teleoperator for takeovers (interventions): gamepad, leader, or a module:function."""
    gamepad_axes: Annotated[list[int], BeforeValidator(as_list), Field(min_length=1)] | None = None
    """The gamepad's axis for each action, counted from 1. Negative reverses it, and 0 is none."""
    leader_port: str | None = None
    """The serial port of the SO-101 leader arm."""
    leader_calibration: str | None = None
    """The leader's calibration file. The default is the ranges in its servos."""

    def refuse(self, *keys: str) -> None:
        """Refuse settings that the robot would ignore, since the user may rely on them."""
        for key in keys:
            if getattr(self, key) is not None:
                raise InputError(f"The robot '{self.robot}' takes no {flag(key)}", "Leave it out")

    def limit(self, key: str, names: Sequence[str], default: float | Array) -> Array:
        """Return a limit's setting, or else `default`, with one value for each of `names`."""
        given = getattr(self, key)
        if given is not None and len(given) not in (1, len(names)):
            remedy = f"Give one, or one for each of {', '.join(names)}"
            raise InputError(f"{flag(key)} has {len(given)} values", remedy)
        return np.array(np.broadcast_to(default if given is None else given, len(names)), float)

    def load_function(self, key: str) -> Callable[..., Any] | None:
        """Import the function that a setting names, if any, and check its signature now."""
        if (name := getattr(self, key)) is None:
            return None
        parameters = _FUNCTION_PARAMETERS[key]
        remedy = f"Give {flag(key)} the module:name of a function({', '.join(parameters)})"
        if ":" not in name:
            raise InputError(f"'{name}' names no module", remedy)
        function = plugins.find("function", name, {})
        try:
            inspect.signature(function).bind(*parameters)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} has the wrong signature: {error}", remedy) from error
        return function


class EvalSettings(DriverSettings):
    episodes: Count = 10
    """How many episodes to run."""
    seed: Seed = 0
    """The first episode's seed; each later one gets the next number."""
    sample: bool = False
    """Sample actions as in training, instead of acting deterministically."""
    parameter_noise: Weight = 0.0
    """Add noise of this deviation to the actor's weights, anew for each episode."""
    noise_distance: Positive | None = None
    """Adapt that deviation until actions, scaled to ±1, are this far from the clean ones."""
    success_return: float | None = None
    """Count an episode with at least this return as a success, whatever the robot says."""
    log: str | None = None
    """Write every step into this file, as JSON Lines."""
    video: str | None = None
    """Film the episodes into this .gif or .mp4 file."""
    encoder: str | None = None
    """Allow a policy that has no ONNX graph to import this encoder, which torch then runs."""
    actor: str | None = None
    """Allow it to import this network of its actor."""
    follow: bool = False
    """Evaluate each checkpoint of the run REF as it appears, on a simulator, for RUN@best."""


class FleetSettings(DriverSettings):
    """How many robots run, and for how long. With no budget, they run until interrupted."""

    robots: Annotated[int, Field(ge=1, le=MAX_ROBOTS)] = 1
    """How many copies of the robot to run."""
    seconds: Positive | None = None
    """End this many seconds after the first step."""
    steps: Count | None = None
    """End after this many steps, over all robots."""

    @property
    def is_vector(self) -> bool:
        """Whether the copies can be one Gymnasium vector environment."""
        extras = {*TaskSettings.model_fields, *DeviceSettings.model_fields, *TELEOP_KEYS, "render"}
        is_plain = not self.model_dump(include=extras, exclude_defaults=True)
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

    def shares(self, size: int = 1) -> list[dict[str, Any]]:
        """Divide the copies into groups of up to `size`, and return each group's own settings."""
        count, shares = min(self.robots, self.steps or self.robots), []
        for first in range(0, count, size):
            share: dict[str, Any] = {"robots": min(size, count - first)}
            if count > size:
                number = first // size + 1
                share["name"] = f"{self.name or self.robot} {number}"
            if self.seed is not None:
                share["seed"] = self.seed + first
            if self.steps is not None:
                indices = range(first, first + share["robots"])
                share["steps"] = sum(len(range(index, self.steps, count)) for index in indices)
            shares.append(share)
        return shares
