"""Whether the robot may move. Anything can take that away; only the user can give it back."""

from __future__ import annotations

import threading
from collections.abc import Callable

from robolearn.core.errors import InputError, RobolearnError, describe


class Latch:
    """Shared by the control loop and the thread that takes the user's commands."""

    def __init__(self, simulated: bool, estop: Callable[[], None]) -> None:
        self._simulated, self._estop = simulated, estop
        self._lock = threading.Lock()
        self._holds = 0
        self._paused = False
        self._needs_reset = True
        self.held_by: str | None = None if simulated else "not armed yet"

    @property
    def holds(self) -> int:
        """Grows with every hold, so that the loop notices one that `arm` has already lifted."""
        return self._holds

    def trip(self, reason: str) -> None:
        """Report a fault. Hardware stays stopped until armed; a simulator goes on by itself."""
        if not self._simulated:
            self._hold(f"stopped: {reason}")

    def await_scene(self) -> None:
        """Hold between a reset and its episode, for the user to put things in place."""
        self._hold("waiting for the scene to be set", pause=True)
        self.carry_on()

    def take_reset(self) -> bool:
        """Whether the next episode starts with a reset: always, except straight after a pause."""
        with self._lock:
            needed, self._needs_reset = self._needs_reset, True
        return needed

    def carry_on(self) -> None:
        """Say that the episode was cut in the middle. If by a pause, the next needs no reset."""
        with self._lock:
            self._needs_reset = not self._paused

    def command(self, verb: str) -> str:
        match verb:
            case "arm":
                self.held_by = None
                return "armed"
            case "pause":
                self._hold("paused", pause=True)
            case "stop":
                self._hold("stopped by the user")
            case "estop":
                self._hold("emergency stop")
                try:
                    self._estop()
                except Exception as error:
                    cause = f"The robot's estop() raised {describe(error)}"
                    raise RobolearnError(cause, "Cut its power") from error
            case _:
                raise InputError(f"A robot cannot '{verb}'", "Use pause, stop, estop or arm")
        return self.held_by or "armed"

    def _hold(self, reason: str, pause: bool = False) -> None:
        with self._lock:
            if pause and self.held_by is not None:
                return  # a pause does not soften a stop
            self.held_by, self._paused, self._needs_reset = reason, pause, True
            self._holds += 1
