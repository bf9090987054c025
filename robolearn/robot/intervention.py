"""Whether a person is steering, and what they want."""

from __future__ import annotations

import logging
from collections.abc import Callable

from numpy.typing import ArrayLike

from robolearn.core.errors import InputError
from robolearn.core.plugins import suggestion
from robolearn.core.spec import Array
from robolearn.core.step import Step
from robolearn.robot.driver import Driver
from robolearn.robot.settings import DriverSettings
from robolearn.robot.tasks.functions import find_function
from robolearn.robot.teleoperators import Gamepad, Leader, Script, Stick, Teleoperator

log = logging.getLogger(__name__)

_DEVICES = ("keyboard", "gamepad", "leader")


class Takeover:
    """The dashboard's keyboard can always steer, and goes before the `teleop` device."""

    def __init__(self, robot: Driver, settings: DriverSettings, recording: bool = False) -> None:
        self.on_button: Callable[[str], object] = str
        self._keyboard = Stick(robot.spec, robot.limits)
        self._device = self._open(robot, settings)
        if isinstance(self._device, Leader):
            self._device.is_steering = recording
            log.info("the key t has the leader arm take over, and let go")

    def _open(self, robot: Driver, settings: DriverSettings) -> Teleoperator | None:
        match name := (settings.teleop or "keyboard").lower():
            case "keyboard":
                return None
            case "gamepad":
                axes = settings.gamepad_axes
                return Gamepad(robot.spec, robot.limits, axes, lambda verb: self.on_button(verb))
            case "leader":
                return Leader(robot, settings)
        if ":" in name and (function := find_function("teleop", settings)):
            return Script(function, robot.spec)
        raise InputError(
            f"There is no --teleop '{settings.teleop}'{suggestion(name, _DEVICES)}",
            f"Choose one of {', '.join(_DEVICES)}, or give a script as module:function",
        )

    def command(self, verb: str, detail: str) -> str:
        """Take `steer` with its axes, or with none to let go; or `takeover`, for a leader arm."""
        if verb == "steer":
            try:
                self._keyboard.put([float(word) for word in detail.split()] or None)
            except ValueError as error:
                raise InputError(f"The axes cannot be '{detail}'", "Give numbers") from error
            return "steered"
        if not isinstance(self._device, Leader):
            raise InputError("There is no leader arm to hand over to", "Give --teleop leader")
        self._device.is_steering = not self._device.is_steering
        return "the leader arm steers" if self._device.is_steering else "the leader arm has let go"

    def action(self, step: Step, still: Array) -> ArrayLike | None:
        typed = self._keyboard.action(step, still)
        if self._device is None:
            return typed
        if typed is not None:
            self._device.let_go()
            return typed
        return self._device.action(step, still)

    def close(self) -> None:
        if self._device:
            self._device.close()
