"""Teleoperators, with which a person intervenes: the keyboard, a gamepad, a leader arm, a script.

The command line and the dashboard call an intervention a takeover.
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robolearn.core import plugins
from robolearn.core.errors import InputError, RobolearnError, describe
from robolearn.core.plugins import suggestion
from robolearn.core.spec import Array, Box, Limits, Spec
from robolearn.core.step import Step
from robolearn.robot.driver import Driver
from robolearn.robot.drivers.so101 import So101
from robolearn.robot.settings import DriverSettings

log = logging.getLogger(__name__)

INPUT_TIMEOUT = 0.25  # seconds without input, after which an intervention ends
_DEVICES = ("keyboard", "gamepad", "leader")
_SWEEP_SECONDS = 4.0  # to cross a position's whole range, if the robot has no speed limit

# SDL gives every known gamepad one layout: the left stick's x and y, then the right stick's.
_STICK_AXES = 4
_DEFAULT_AXES = (-2, -1, -4, -3)  # forwards, left, up, left
_DEAD_ZONE = 0.1
_DEAD_MAN = "RIGHTSHOULDER"  # The sticks count only while this button is held.
_BUTTONS = {"A": "success", "B": "failure", "X": "redo", "START": "arm", "BACK": "estop"}

_GAMEPAD_POLL, _LEADER_POLL, _LEADER_RETRY = 0.01, 0.015, 0.25  # seconds
_MAX_LEADER_JUMP = 45.0  # degrees between two readings; a larger jump means that one is wrong


class Teleoperation:
    """A robot's teleoperators. The dashboard's keyboard always works, and overrides `--teleop`."""

    def __init__(self, robot: Driver, settings: DriverSettings, recording: bool = False) -> None:
        self.on_button: Callable[[str], object] = str
        self._keyboard = Joystick(robot.spec, robot.limits)
        self._device = self._open(robot, settings)
        if isinstance(self._device, LeaderArm):
            self._device.is_active = recording
            log.info("the key t has the leader arm take over, and let go")

    def _open(self, robot: Driver, settings: DriverSettings) -> Teleoperator | None:
        match name := (settings.teleop or "keyboard").lower():
            case "keyboard":
                return None
            case "gamepad":
                axes = settings.gamepad_axes
                return Gamepad(robot.spec, robot.limits, axes, lambda verb: self.on_button(verb))
            case "leader":
                return LeaderArm(robot, settings)
        if ":" in name and (function := settings.load_function("teleop")):
            return ScriptedTeleoperator(function, robot.spec)
        raise InputError(
            f"There is no --teleop '{settings.teleop}'{suggestion(name, _DEVICES)}",
            f"Choose one of {', '.join(_DEVICES)}, or give a script as module:function",
        )

    def command(self, verb: str, detail: str) -> str:
        """Handle `steer` with the keyboard's axes, or `takeover`, which toggles the leader arm."""
        if verb == "steer":
            try:
                self._keyboard.set_axes([float(word) for word in detail.split()] or None)
            except ValueError as error:
                raise InputError(f"The axes cannot be '{detail}'", "Give numbers") from error
            return "steered"
        if not isinstance(self._device, LeaderArm):
            raise InputError("There is no leader arm to hand over to", "Give --teleop leader")
        self._device.is_active = not self._device.is_active
        return "the leader arm steers" if self._device.is_active else "the leader arm has let go"

    def action(self, step: Step, still: Array) -> ArrayLike | None:
        """Return the person's action, or None if nobody intervenes."""
        from_keyboard = self._keyboard.action(step, still)
        if self._device is None:
            return from_keyboard
        if from_keyboard is not None:
            self._device.reset()
            return from_keyboard
        return self._device.action(step, still)

    def close(self) -> None:
        if self._device:
            self._device.close()


class Teleoperator(ABC):
    @abstractmethod
    def action(self, step: Step, still: Array) -> ArrayLike | None:
        """Return the person's action, or None. `still` is the action that moves nothing."""

    def reset(self) -> None:  # noqa: B027 - most keep no state between ticks
        """Forget any state, because something else has moved the robot on this tick."""

    def close(self) -> None:  # noqa: B027 - only devices have something to release
        """Release the device."""


class Joystick(Teleoperator):
    """Has an axis from -1 to 1 for each action. It sets a speed, even in position control."""

    def __init__(self, spec: Spec, limits: Limits) -> None:
        self._space, self._max_step = spec.action, None
        self._input: tuple[Array | None, float] = (None, -math.inf)
        if isinstance(spec.action, Box) and limits.control == "position":
            default = np.subtract(spec.action.high, spec.action.low) / _SWEEP_SECONDS
            speed = default if limits.max_speed is None else np.asarray(limits.max_speed)
            self._max_step = speed * spec.period

    def set_axes(self, axes: Sequence[float] | None) -> None:
        """Set the axes, from any thread, until they time out. None ends the intervention."""
        if not isinstance(self._space, Box):
            raise InputError("Axes cannot steer discrete actions", "Give --teleop a function")
        if axes is not None and (len(axes) != len(self._space.low) or not np.isfinite(axes).all()):
            remedy = f"Give {len(self._space.low)} numbers from -1 to 1"
            raise InputError(f"The axes cannot be {list(axes)}", remedy)
        self._input = (None if axes is None else np.clip(axes, -1, 1)), time.monotonic()

    def action(self, step: Step, still: Array) -> Array | None:
        axes, since = self._input
        if axes is None or time.monotonic() - since > INPUT_TIMEOUT:
            return None
        assert isinstance(self._space, Box)
        if self._max_step is not None:
            return still + axes * self._max_step
        return still + abs(axes) * (np.where(axes > 0, self._space.high, self._space.low) - still)


class ScriptedTeleoperator(Teleoperator):
    """Calls the user's function in place of a person."""

    def __init__(self, function: Callable[..., Any], spec: Spec) -> None:
        self._function, self._shape = function, spec.action.shape

    def action(self, step: Step, still: Array) -> ArrayLike | None:
        try:
            action = self._function(step.observation, step.index)
            return None if action is None else np.asarray(action, float).reshape(self._shape)
        except Exception as error:
            remedy = f"Have it return None, or an action of {self._shape[0]} numbers"
            cause = f"The --teleop function failed: {describe(error)}"
            raise RobolearnError(cause, remedy) from error


class Gamepad(Joystick):
    """Polls a gamepad. SDL is used from a single thread, and never on the tick."""

    def __init__(
        self,
        spec: Spec,
        limits: Limits,
        axes: Sequence[int] | None,
        on_button: Callable[[str], object],
    ) -> None:
        super().__init__(spec, limits)
        [size], self._on_button = spec.action.shape, on_button
        self._axes = list(axes or [*_DEFAULT_AXES, *[0] * size][:size])
        if len(self._axes) != size or max(map(abs, self._axes)) > _STICK_AXES:
            remedy = f"Give {size} numbers from -{_STICK_AXES} to {_STICK_AXES}, one an action"
            raise InputError(f"--gamepad-axes cannot be {self._axes}", remedy)
        self.set_axes(None)
        self._closed, self._thread = threading.Event(), ThreadPoolExecutor(1)
        if (pad := self._thread.submit(self._start).result()) is None:
            raise InputError("No gamepad is plugged in", "Plug one in, or leave out --teleop")
        self._polling = self._thread.submit(self._poll, pad)

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown()
        self._polling.result()

    def _start(self) -> Any:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Its events need no window.
        os.environ.setdefault("SDL_JOYSTICK_ALLOW_BACKGROUND_EVENTS", "1")
        os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
        self._pygame = plugins.extra("pygame", "gamepad", "A gamepad", "pygame-ce")
        self._pads = plugins.extra("pygame._sdl2.controller", "gamepad", "A gamepad", "pygame-ce")
        self._pygame.display.init()
        self._pads.init()
        return self._find()

    def _find(self) -> Any:
        known = filter(self._pads.is_controller, range(self._pads.get_count()))
        return next(map(self._pads.Controller, known), None)

    def _poll(self, pad: Any) -> None:
        before = {_DEAD_MAN, *_BUTTONS}  # A button that starts down has not been pressed.
        while not self._closed.wait(_GAMEPAD_POLL):
            self._pygame.event.clear()
            if pad is None or not pad.attached():
                pad, before = self._find(), {_DEAD_MAN, *_BUTTONS}
                continue
            down = {name for name in (_DEAD_MAN, *_BUTTONS) if self._is_down(pad, name)}
            axes = [_read_axis(pad, axis) for axis in self._axes]
            self.set_axes(axes if _DEAD_MAN in down else None)
            for name in (down - before) & _BUTTONS.keys():
                try:
                    log.info("%s", self._on_button(_BUTTONS[name]))
                except RobolearnError as error:
                    log.warning("%s", error)
            before = down

    def _is_down(self, pad: Any, button: str) -> bool:
        return bool(pad.get_button(getattr(self._pygame, f"CONTROLLER_BUTTON_{button}")))


def _read_axis(pad: Any, axis: int) -> float:
    """Read an axis, counted from 1 and reversed if negative, and remove the dead zone."""
    value = pad.get_axis(abs(axis) - 1) / 32767 if axis else 0.0
    size = max(0.0, abs(value) - _DEAD_ZONE) / (1 - _DEAD_ZONE)
    return size if value * axis > 0 else -size


class LeaderArm(Teleoperator):
    """The follower copies the leader's motion relative to where each began, so it never jumps."""

    def __init__(self, robot: Driver, settings: DriverSettings) -> None:
        if not isinstance(robot.hardware, So101):
            raise InputError("A leader arm steers only an so101 or so100", "Use another --teleop")
        if settings.leader_port is None:
            raise InputError("The leader arm has no port", "Give --leader-port")
        leader = {"port": settings.leader_port, "calibration": settings.leader_calibration}
        self._follower, self._arm = robot.hardware, So101(DriverSettings(robot="so101", **leader))
        self._newest: tuple[Array, float] = (self._arm.measure(), -math.inf)
        self._offset: Array | None = None
        self.is_active = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="leader", daemon=True)
        self._thread.start()

    def action(self, step: Step, still: Array) -> Array | None:
        (leader_pose, since), pose = self._newest, self._follower.pose
        if not self.is_active or time.monotonic() - since > INPUT_TIMEOUT:
            self.reset()
            return None
        if self._offset is None or step.index == 0:
            self._offset = pose - leader_pose
        return self._follower.action_between(pose, leader_pose + self._offset)

    def reset(self) -> None:
        self._offset = None

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._arm.close()

    def _poll(self) -> None:
        before, is_lost = self._newest[0], False
        while not self._closed.wait(_LEADER_RETRY if is_lost else _LEADER_POLL):
            try:
                leader_pose, is_lost = self._arm.measure(), False
            except RobolearnError as error:
                if not is_lost:
                    log.warning("the leader arm is silent: %s", error)
                is_lost = True
                continue
            if abs(leader_pose - before).max() < _MAX_LEADER_JUMP:
                self._newest = leader_pose, time.monotonic()
            before = leader_pose
