"""A gamepad, which steers only while its right shoulder button is held."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from robolearn.core import plugins
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.limits import Limits
from robolearn.core.spec import Spec
from robolearn.robot.teleop.hands import Stick

log = logging.getLogger(__name__)

# SDL gives every known pad one layout. Its axes are the left stick's x and y, then the right's.
_STICK_AXES, _USUAL_AXES = 4, (-2, -1, -4, -3)  # forwards, left, up, left
_DEAD_ZONE, _POLL = 0.1, 0.01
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
        while not self._closed.wait(_POLL):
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
