"""The base class of the built-in hardware drivers."""

from __future__ import annotations

import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from robolearn.core.clock import Ticker
from robolearn.core.errors import Fault, InputError
from robolearn.core.interfaces import Reading, Robot
from robolearn.core.spec import Array
from robolearn.robot.settings import DriverSettings

if TYPE_CHECKING:
    from robolearn.robot.drivers.serial_port import Line

MAX_TEMPERATURE = 60.0  # °C

Reset = Callable[[np.random.Generator], None]


@contextmanager
def closing_on_error(close: Callable[[], None]) -> Iterator[None]:
    """Release a device whose set-up fails, since nobody else has a reference to it yet."""
    try:
        yield
    except BaseException:
        close()
        raise


class HardwareRobot(Robot):
    """A robot that opens without moving, and ignores actions until it is engaged.

    Its limits come from the settings, so the user may widen its cautious defaults.
    """

    takes: ClassVar[tuple[str, ...]]  # the fields of DeviceSettings that apply to it
    default_reset = "none"
    default_period: ClassVar[float] = 0.04
    line: Line | None = None  # for a device that answers requests on a serial line

    def __init__(self, settings: DriverSettings) -> None:
        self.settings, self.period = settings, settings.period or self.default_period
        self.halted: Callable[[], bool] = lambda: False
        self._lock = threading.RLock()  # an emergency stop comes from another thread
        self._engaged = self._needs_stop = False
        self.resets: dict[str, Reset] = {}  # the moves that it can start an episode with
        if settings.positions is not None:
            raise InputError(f"{settings.robot} knows its positions", "Leave out --positions")

    @abstractmethod
    def _engage(self) -> None:
        """Reconnect if need be, and switch the motors on without a jump."""

    @abstractmethod
    def _read(self) -> Reading: ...

    @abstractmethod
    def _apply(self, action: Array) -> Array: ...

    @abstractmethod
    def _stop(self) -> None: ...

    def _idle_action(self) -> Array:
        """Return the action to report as applied while the robot is stopped."""
        return np.zeros(self.spec.action.shape)

    def engage(self) -> None:
        with self._lock:
            self._needs_stop = True
            try:
                self._engage()
            except InputError as error:  # it opened once, so this may pass, and the run can wait
                raise Fault(error.cause, error.remedy) from error
            self._engaged = True

    def reset(self, seed: int | None) -> Reading:
        """Only read the sensors, because the task makes the moves of a reset."""
        return self.read()

    def read(self) -> Reading:
        with self._lock:
            return self._read()

    def apply(self, action: Array) -> Array:
        with self._lock:
            if self._may_move:
                return self._apply(action)
            self.stop()  # if it is only halted so far, its last action is still in force
            return self._idle_action()

    def stop(self) -> None:
        with self._lock:
            self._engaged = False
            if self._needs_stop:
                self._stop()
                self._needs_stop = False

    def move_to(self, pose: Sequence[float]) -> None:
        raise InputError(f"{self.settings.robot} has no pose to move to", "Do not call move_to")

    def _ticks(self, seconds: float) -> Iterator[None]:
        """Yield once per period for at most that long, or until the robot is stopped or paused."""
        ticker, end = Ticker(self.period, 1.0), time.monotonic() + seconds
        while self._may_move and time.monotonic() < end:
            yield
            ticker.wait()

    @property
    def _may_move(self) -> bool:
        return self._engaged and not self.halted()

    @property
    def _sensor_age(self) -> float:
        return self.settings.max_sensor_age or Robot.limits.max_sensor_age
