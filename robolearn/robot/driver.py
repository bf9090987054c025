"""Opens the robot that a user named, and checks everything that comes out of its code."""

from __future__ import annotations

import inspect
import math
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from robolearn.core import plugins
from robolearn.core.errors import InputError, RobolearnError, describe
from robolearn.core.interfaces import Reading, Robot
from robolearn.core.settings import read_assignments
from robolearn.core.spec import Array, Limits, Spec, as_frame, conform
from robolearn.core.step import MAX_REWARD
from robolearn.robot.drivers.hardware import HardwareRobot, closing_on_error
from robolearn.robot.rewards import reward_definition
from robolearn.robot.settings import DeviceSettings, DriverSettings
from robolearn.robot.task import Task, needs_task

BUILT_IN = {
    "so101": "robolearn.robot.drivers.so101:So101",
    "so100": "robolearn.robot.drivers.so101:So100",
    "dynamixel": "robolearn.robot.drivers.dynamixel:Dynamixel",
    "create2": "robolearn.robot.drivers.create2:Create2",
    "serial": "robolearn.robot.drivers.serial_robot:SerialRobot",
    "ur": "robolearn.robot.drivers.ur:Ur",
    "sim-reach": "robolearn.robot.simulators:Reach",
    "sim-track": "robolearn.robot.simulators:Track",
    "sim-clutter": "robolearn.robot.simulators:Clutter",
    "sim-marker": "robolearn.robot.simulators:Marker",
    "sim-draw": "robolearn.robot.simulators:Draw",
}

T = TypeVar("T")


class Driver(Robot):
    """Wraps any robot. It checks readings against the spec, and says where an exception arose."""

    def __init__(self, robot: Robot, settings: DriverSettings) -> None:
        self._options = read_assignments(settings.reset_option)
        self.skilled_return = robot.skilled_return
        self.success: bool | None = None  # from the last reading
        _check_arguments(robot.reset, "--reset-option", None, **self._options)
        if not isinstance(getattr(robot, "spec", None), Spec):
            raise InputError(
                f"The robot '{settings.robot}' has no spec", "Give it a `spec = Spec(...)`"
            )
        simulated = robot.spec.simulated and not settings.hardware
        if settings.pace == "lockstep" and not simulated:
            raise InputError(
                "Hardware cannot run in lockstep, because the world does not wait",
                "Use --pace realtime, or set simulated=True in the spec of a simulator",
            )
        self.hardware = robot if isinstance(robot, HardwareRobot) else None
        self.limits = robot.limits if self.hardware else _tighten(robot.limits, settings)
        self.task = Task(robot, self.limits, settings) if needs_task(robot, settings) else None
        self._robot = robot = self.task or robot
        self._steps, self._max_steps = 0, settings.episode_steps or math.inf
        self.waits_for_user = "wait" in (settings.reset or ())
        period = settings.period or robot.spec.period
        reward = reward_definition(settings, self.limits)
        provenance = replace(robot.spec.provenance, reward=reward, accepted=settings.accept_changes)
        self.spec = replace(robot.spec, period=period, simulated=simulated, provenance=provenance)

    @classmethod
    def open(
        cls, settings: DriverSettings, default_period: float | None = None, filmed: bool = False
    ) -> Driver:
        """Open `settings.robot`. `default_period` serves an environment that declares no period."""
        robot = _construct(settings, default_period, filmed)
        with closing_on_error(robot.close):
            return cls(robot, settings)

    def halt_when(self, halted: Callable[[], bool]) -> None:
        """Make a built-in driver stop moving, even during a reset, as soon as `halted()`."""
        if self.hardware:
            self.hardware.halted = halted

    def label(self, success: bool) -> str:
        """Label the current episode as a success or a failure. Any thread may call this."""
        if self.task is None or self.task.reward.labels is None:
            raise InputError("This robot's task takes no marks", "Start it with --key-reward")
        return self.task.reward.labels.put(success)

    def engage(self) -> None:
        _call("engage", self._robot.engage)

    def reset(self, seed: int | None) -> Reading:
        self._steps = 0
        return _call("reset", lambda: self._checked(self._robot.reset(seed, **self._options)))

    def read(self) -> Reading:
        return _call("read", lambda: self._checked(self._robot.read()))

    def apply(self, action: Array) -> Array:
        applied = _call("apply", lambda: self._robot.apply(action))
        self._steps += 1
        if applied is None:
            raise InputError("The robot's apply() returned None", "Return the action that it sent")
        return conform("The action that apply() returned", self.spec.action, applied)

    def stop(self) -> None:
        _call("stop", self._robot.stop)

    def estop(self) -> None:
        self._robot.estop()

    def render(self) -> Array | None:
        frame = _call("render", self._robot.render)
        return None if frame is None else as_frame(frame)

    def close(self) -> None:
        _call("close", self._robot.close)

    def _checked(self, reading: Reading) -> Reading:
        if not isinstance(reading, Reading):
            raise InputError(
                f"The robot returned a {type(reading).__name__}",
                "Return a Reading from reset() and read()",
            )
        reward = float(np.asarray(reading.reward).item())
        if not abs(reward) <= MAX_REWARD:
            raise InputError(f"The reward is {reward}", "Fix the robot's code: keep it within ±1e9")
        observation = self.spec.conform(reading.observation)
        age = math.inf if math.isnan(reading.age) else reading.age
        truncated = bool(reading.truncated) or self._steps >= self._max_steps
        self.success = None if reading.success is None else bool(reading.success)
        terminated, intervened = bool(reading.terminated), bool(reading.intervened)
        return Reading(observation, reward, terminated, truncated, age, self.success, intervened)


def _construct(settings: DriverSettings, default_period: float | None, filmed: bool) -> Robot:
    name = settings.robot
    if name.lower().startswith("gym:"):
        from robolearn.robot.gym import GymRobot

        settings.refuse(*DeviceSettings.model_fields)
        return GymRobot.make(name[len("gym:") :], settings, default_period, filmed)
    if settings.render != "off":
        raise InputError("--render is for Gymnasium environments", "Leave it out")
    try:
        kind = plugins.find("robot", name if ":" in name else name.lower(), BUILT_IN)
    except InputError as error:
        raise InputError(error.cause, f"{error.remedy}; an environment is gym:ID") from error
    if not (isinstance(kind, type) and issubclass(kind, Robot)):
        raise InputError(
            f"'{name}' is not a subclass of robolearn.Robot",
            "Subclass it, or register a Gymnasium environment and give gym:module:ID",
        )
    arguments = read_assignments(settings.env_arg)
    if issubclass(kind, HardwareRobot):
        settings.refuse(*(key for key in DeviceSettings.model_fields if key not in kind.takes))
        if arguments:
            raise InputError(f"{name} takes no --env-arg", "Leave it out")
        return kind(settings)
    takes = inspect.signature(kind).parameters
    settings.refuse(*(key for key in DeviceSettings.model_fields if key not in takes))
    for key in ("targets", *DeviceSettings.model_fields):
        if key in takes and (value := getattr(settings, key)) is not None:
            arguments[key] = value
    _check_arguments(kind, "--env-arg", **arguments)
    return _call("__init__", lambda: kind(**arguments), InputError)


def _check_arguments(call: Callable[..., object], flag: str, /, *args: Any, **named: Any) -> None:
    signature = inspect.signature(call)
    try:
        signature.bind(*args, **named)
    except TypeError as error:
        names = ", ".join(list(signature.parameters)[len(args) :])
        raise InputError(
            f"The robot's {call.__name__}() cannot take these arguments: {error}",
            f"With {flag} it takes {names}" if names else f"Leave out {flag}",
        ) from error


def _call(method: str, call: Callable[[], T], kind: type[RobolearnError] = RobolearnError) -> T:
    """Call the robot's code, and report any exception with the line that raised it."""
    try:
        return call()
    except RobolearnError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise kind(
            f"The robot's {method}() raised {describe(error)}",
            f"See {frame.filename}, line {frame.lineno}",
        ) from error


def _tighten(limits: Limits, settings: DriverSettings) -> Limits:
    """Apply the settings' limits, which can narrow the robot's own but never widen them."""
    changes: dict[str, Any] = {
        "control": settings.control or limits.control,
        "positions": settings.positions or limits.positions,
        "max_sensor_age": min(settings.max_sensor_age or math.inf, limits.max_sensor_age),
    }
    for name in ("min_position", "max_position", "max_speed", "max_change"):
        declared, asked = getattr(limits, name), getattr(settings, name)
        if asked is not None and declared is not None:
            if 1 not in (len(asked), np.size(declared)) and len(asked) != np.size(declared):
                raise InputError(f"{name} has {len(asked)} values", "Give one, or one per action")
            asked = (np.maximum if name == "min_position" else np.minimum)(asked, declared).tolist()
        changes[name] = declared if asked is None else asked
    return replace(limits, **changes)
