"""A robot may move only while it is armed (`Latch`) and someone could stop it (`Interlock`)."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from robolearn.core.errors import InputError, RobolearnError, describe
from robolearn.core.process import HeartbeatReceiver, is_main_thread

EMERGENCY = "emergency stop"
_STALL = 0.4  # seconds; a shorter stop or sleep counts as missed ticks, like a busy machine's
_FREEZE = 1.0  # seconds of stall that count as a freeze even when the system reports none
_COOLDOWN = 0.5  # seconds after a fault in which commands sent during it may still arrive


class Latch:
    """Records whether the robot is armed or held, for the control loop and the command thread."""

    def __init__(self, simulated: bool, estop: Callable[[], None]) -> None:
        self._simulated, self._estop = simulated, estop
        self._lock = threading.RLock()
        self._needs_reset = True
        self.held_by: str | None = None if simulated else "not armed yet"
        # `arm` does not clear these, so that the loop notices a hold that has already been lifted.
        self.holds = self.estops = 0
        self.last_cause = ""

    def trip(self, cause: str) -> None:
        """Report a fault. Hardware stays stopped until armed; a simulator resets and goes on."""
        with self._lock:
            self._needs_reset = True
            if not self._simulated:
                self._hold(cause, "stopped: ")

    def trip_if_armed(self, cause: str) -> None:
        """Report a fault that matters only if the robot is armed."""
        with self._lock:
            if self.held_by is None:
                self.trip(cause)

    def pause(self, cause: str = "paused") -> None:
        """Hold the robot without asking for a reset. An earlier stop stays in force."""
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
        if self.held_by != EMERGENCY:  # The faults that follow it must not hide it.
            self.held_by, self.last_cause = prefix + cause, cause
        self.holds += 1


class Interlock:
    """Detects that this process or its supervisor is frozen, and so could not stop the robot.

    Call `check` many times a second, because a gap between checks counts as a stall.
    """

    def __init__(self, period: float, heartbeat: HeartbeatReceiver | None) -> None:
        self._max_stall, self._heartbeat = max(_FREEZE, 3 * period), heartbeat
        self._lock = threading.Lock()
        self._checked, self._wall_clock = time.monotonic(), time.time()
        self._stalled = self._fault_time = -math.inf
        self._fault = ""
        self._was_continued = self._is_suspending = False
        self._gets_sigcont = is_main_thread()
        self.is_in_robot_code = False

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
    def in_robot_code(self) -> Iterator[None]:
        """Tolerate stalls, since a vendor's library may hold the GIL throughout a long move."""
        self.is_in_robot_code = True
        try:
            yield
        finally:
            self.check()
            self.is_in_robot_code = False

    def check(self) -> str | None:
        """Return why hardware must not move, until shortly after the cause is gone."""
        with self._lock:
            if self._was_frozen() or self._is_suspending:
                self._fault, self._fault_time = "its process was suspended", self._checked
            elif self._heartbeat and self._heartbeat.until() < self._checked:
                self._fault, self._fault_time = "its supervisor did not respond", self._checked
            return self._fault if self._checked - self._fault_time < _COOLDOWN else None

    def _was_frozen(self) -> bool:
        if was_continued := self._was_continued:
            self._was_continued = False
        now, wall_clock = time.monotonic(), time.time()
        gap = now - self._checked
        slept = wall_clock - self._wall_clock - gap  # The monotonic clock stops during sleep.
        self._checked, self._wall_clock = now, wall_clock
        if gap > _STALL:
            self._stalled = now
        if slept > _STALL:
            return True
        if self.is_in_robot_code and self._gets_sigcont:
            return was_continued
        # The signal's handler may run a moment after another thread has seen the gap.
        return gap > self._max_stall or (was_continued and now - self._stalled < _STALL)
