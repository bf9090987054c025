"""What a person steers with: the dashboard's keys, a gamepad, a leader arm or a script."""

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
from robolearn.core.spec import Array, Box, Limits, Spec
from robolearn.core.step import Step
from robolearn.robot.driver import Driver
from robolearn.robot.drivers.so101 import So101
from robolearn.robot.settings import DriverSettings

log = logging.getLogger(__name__)


SILENCE = 0.25  # seconds without input, after which a takeover ends
_SWEEP_SECONDS = 4.0  # across a position's whole range, if the robot has no limit on its speed


class Teleoperator(ABC):
    @abstractmethod
    def action(self, step: Step, still: Array) -> ArrayLike | None:
        """Return what the person wants after `step`, or None. `still` would move nothing."""

    def let_go(self) -> None:  # noqa: B027 - most keep nothing from one tick to the next
        """Take note that someone else has moved the robot on this tick."""

    def close(self) -> None:  # noqa: B027 - only devices have something to release
        """Release the device."""


class Stick(Teleoperator):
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


class Script(Teleoperator):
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


# SDL gives every known pad one layout. Its axes are the left stick's x and y, then the right's.
_STICK_AXES, _USUAL_AXES = 4, (-2, -1, -4, -3)  # forwards, left, up, left
_DEAD_ZONE, _GAMEPAD_POLL = 0.1, 0.01
_DEAD_MAN = "RIGHTSHOULDER"
_VERBS = {"A": "success", "B": "failure", "X": "redo", "START": "arm", "BACK": "estop"}


class Gamepad(Stick):
    """All of SDL's work is done in one thread, and none on the tick."""

    def __init__(
        self, spec: Spec, limits: Limits, axes: Sequence[int] | None, obey: Callable[[str], object]
    ) -> None:
        super().__init__(spec, limits)
        [size], self._obey = spec.action.shape, obey
        self._axes = list(axes or [*_USUAL_AXES, *[0] * size][:size])
        if len(self._axes) != size or max(map(abs, self._axes)) > _STICK_AXES:
            remedy = f"Give {size} numbers from -{_STICK_AXES} to {_STICK_AXES}, one an action"
            raise InputError(f"--gamepad-axes cannot be {self._axes}", remedy)
        self.put(None)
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
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # its events need no window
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
        before = {_DEAD_MAN, *_VERBS}  # a button that is down at the start has not been pressed
        while not self._closed.wait(_GAMEPAD_POLL):
            self._pygame.event.clear()
            if pad is None or not pad.attached():
                pad, before = self._find(), {_DEAD_MAN, *_VERBS}
                continue
            down = {name for name in (_DEAD_MAN, *_VERBS) if self._is_down(pad, name)}
            self.put([_lean(pad, axis) for axis in self._axes] if _DEAD_MAN in down else None)
            for name in (down - before) & _VERBS.keys():
                try:
                    log.info("%s", self._obey(_VERBS[name]))
                except RobolearnError as error:
                    log.warning("%s", error)
            before = down

    def _is_down(self, pad: Any, button: str) -> bool:
        return bool(pad.get_button(getattr(self._pygame, f"CONTROLLER_BUTTON_{button}")))


def _lean(pad: Any, axis: int) -> float:
    lean = pad.get_axis(abs(axis) - 1) / 32767 if axis else 0.0
    size = max(0.0, abs(lean) - _DEAD_ZONE) / (1 - _DEAD_ZONE)
    return size if lean * axis > 0 else -size


_LEADER_POLL, _RETRY = 0.015, 0.25  # seconds
_LEAP = 45.0  # degrees between two readings; no hand is that quick, so one of them is wrong


class Leader(Teleoperator):
    """The follower copies how the leader moves from where each was, so neither has to jump."""

    def __init__(self, robot: Driver, settings: DriverSettings) -> None:
        if not isinstance(robot.machine, So101):
            raise InputError("A leader arm steers only an so101 or so100", "Use another --teleop")
        if settings.leader_port is None:
            raise InputError("The leader arm has no port", "Give --leader-port")
        own = {"port": settings.leader_port, "calibration": settings.leader_calibration}
        self._follower, self._arm = robot.machine, So101(DriverSettings(robot="so101", **own))
        self._newest: tuple[Array, float] = (self._arm.measure(), -math.inf)
        self._offset: Array | None = None
        self.is_steering = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="leader", daemon=True)
        self._thread.start()

    def action(self, step: Step, still: Array) -> Array | None:
        (lead, since), pose = self._newest, self._follower.pose
        if not self.is_steering or time.monotonic() - since > SILENCE:
            self.let_go()
            return None
        if self._offset is None or step.index == 0:
            self._offset = pose - lead
        return self._follower.action_between(pose, lead + self._offset)

    def let_go(self) -> None:
        self._offset = None

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._arm.close()

    def _poll(self) -> None:
        before, is_lost = self._newest[0], False
        while not self._closed.wait(_RETRY if is_lost else _LEADER_POLL):
            try:
                lead, is_lost = self._arm.measure(), False
            except RobolearnError as error:
                if not is_lost:
                    log.warning("the leader arm is silent: %s", error)
                is_lost = True
                continue
            if abs(lead - before).max() < _LEAP:
                self._newest = lead, time.monotonic()
            before = lead
