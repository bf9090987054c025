"""Whether the robot may move: only while it is armed, and while someone could stop it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from robolearn.core.errors import InputError, RobolearnError, describe
from robolearn.core.process import HeartbeatReceiver, is_main_thread

EMERGENCY = "emergency stop"


class Latch:
    """Shared by the control loop and the thread that takes the user's commands."""

    def __init__(self, simulated: bool, estop: Callable[[], None]) -> None:
        self._simulated, self._estop = simulated, estop
        self._lock = threading.RLock()
        self._needs_reset = True
        self.held_by: str | None = None if simulated else "not armed yet"
        # These outlast `arm`, so that the loop notices a hold that has already been lifted.
        self.holds = self.estops = 0
        self.last_cause = ""

    def trip(self, cause: str) -> None:
        """Report a fault. Hardware stays stopped until armed; a simulator resets and goes on."""
        with self._lock:
            self._needs_reset = True
            if not self._simulated:
                self._hold(cause, "stopped: ")

    def trip_if_armed(self, cause: str) -> None:
        """Report trouble that does not concern a robot at rest."""
        with self._lock:
            if self.held_by is None:
                self.trip(cause)

    def pause(self, cause: str = "paused") -> None:
        """Hold without asking for a reset. It does not soften a stop."""
        with self._lock:
            if self.held_by is None:
                self._hold(cause)

    def require_reset(self) -> None:
        with self._lock:
            self._needs_reset = True

    def take_reset(self) -> bool:
        """Whether anything has asked for a reset since the last call."""
        with self._lock:
            needed, self._needs_reset = self._needs_reset, False
        return needed

    def command(self, verb: str) -> str:
        with self._lock:
            match verb:
                case "arm":
                    self.held_by = None
                case "pause":
                    self.pause()
                case "stop" | "estop":
                    self._needs_reset = True
                    self._hold(EMERGENCY if verb == "estop" else "stopped by the user")
                case _:
                    raise InputError(f"A robot cannot '{verb}'", "Use pause, stop, estop or arm")
            state = self.held_by or "armed"
        if verb == "estop":
            self.call_estop()
        return state

    def call_estop(self) -> None:
        self.estops += 1
        try:
            self._estop()
        except Exception as error:
            cause = f"The robot's estop() raised {describe(error)}"
            raise RobolearnError(cause, "Cut its power") from error

    def _hold(self, cause: str, prefix: str = "") -> None:
        if self.held_by != EMERGENCY:  # the faults that it causes must not hide it
            self.held_by, self.last_cause = prefix + cause, cause
        self.holds += 1


_STALL = 0.4  # seconds; a shorter stop or sleep counts as missed ticks, like a busy machine's
_FREEZE = 1.0  # seconds of stall that count as a freeze even when the system reports none
_AFTERMATH = 0.5  # seconds in which commands from before the trouble's end may still arrive


class Interlock:
    """Someone must `check` it many times a second, since a gap between checks is a stall."""

    def __init__(self, period: float, heartbeat: HeartbeatReceiver | None) -> None:
        self._longest_stall, self._heartbeat = max(_FREEZE, 3 * period), heartbeat
        self._lock = threading.Lock()
        self._checked, self._wall_clock = time.monotonic(), time.time()
        self._stalled = self._troubled = -math.inf
        self._trouble = ""
        self._was_continued = self._is_suspending = False
        self._hears_sigcont = is_main_thread()
        self.is_in_robots_code = False

    def on_sigcont(self, *_: object) -> None:
        self._was_continued = True

    @contextmanager
    def suspending(self) -> Iterator[None]:
        self._is_suspending = True
        try:
            yield
        finally:
            self.check()
            self._is_suspending = False

    @contextmanager
    def in_robots_code(self) -> Iterator[None]:
        """A maker's library may keep the interpreter throughout a long move. That is no freeze."""
        self.is_in_robots_code = True
        try:
            yield
        finally:
            self.check()
            self.is_in_robots_code = False

    def check(self) -> str | None:
        """Return why hardware must not move, until a little after the trouble is over."""
        with self._lock:
            if self._was_frozen() or self._is_suspending:
                self._trouble, self._troubled = "its process was suspended", self._checked
            elif self._heartbeat and self._heartbeat.until() < self._checked:
                self._trouble, self._troubled = "its supervisor did not respond", self._checked
            return self._trouble if self._checked - self._troubled < _AFTERMATH else None

    def _was_frozen(self) -> bool:
        if was_continued := self._was_continued:
            self._was_continued = False
        now, wall_clock = time.monotonic(), time.time()
        gap = now - self._checked
        slept = wall_clock - self._wall_clock - gap  # the monotonic clock stops with the machine
        self._checked, self._wall_clock = now, wall_clock
        if gap > _STALL:
            self._stalled = now
        if slept > _STALL:
            return True
        if self.is_in_robots_code and self._hears_sigcont:
            return was_continued
        # The signal's handler may run a moment after another thread has seen the gap.
        return gap > self._longest_stall or (was_continued and now - self._stalled < _STALL)
