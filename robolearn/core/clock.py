"""Timers for real-time loops. Ticks follow absolute deadlines, so late wake-ups never add up."""

from __future__ import annotations

import time
from typing import Protocol


class Clock(Protocol):
    """The `time` module, or a test's stand-in for it."""

    def monotonic(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


class Ticker:
    """Paces a loop in real time. After a stall it skips ahead, and never catches up in a burst."""

    def __init__(self, period: float, answer_share: float, clock: Clock = time) -> None:
        self._period, self._answer_share, self._clock = period, answer_share, clock
        self.restart()

    def restart(self) -> None:
        """Count ticks from now."""
        self._tick = self._clock.monotonic()

    @property
    def deadline(self) -> float:
        """The time at which this tick's action is due."""
        return self._tick + self._answer_share * self._period

    def wait(self) -> int:
        """Sleep until the next tick, and return how many were skipped on the way.

        A tick is skipped when more than half of the time for its answer has already gone.
        """
        self._tick += self._period
        skipped = 0
        while True:
            self._clock.sleep(max(0.0, self._tick - self._clock.monotonic()))
            late = self._clock.monotonic() - self._tick - self._answer_share * self._period / 2
            if late <= 0:
                return skipped
            ahead = int(late // self._period) + 1
            self._tick += ahead * self._period
            skipped += ahead


class Every:
    """A timer to poll: `due()` is true at most once per interval."""

    def __init__(self, seconds: float, at_once: bool = True) -> None:
        self._seconds = seconds
        self._next = time.monotonic() + (0.0 if at_once else seconds)

    def due(self) -> bool:
        now = time.monotonic()
        if now < self._next:
            return False
        self._next = now + self._seconds
        return True
