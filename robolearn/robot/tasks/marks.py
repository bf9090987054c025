"""A person's verdicts on episodes, which come from another thread and a little late."""

from __future__ import annotations

import threading
import time

from robolearn.core.errors import RobolearnError

GRACE = 0.5  # seconds that it takes someone to see what happened and press a key


class Marks:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._opened: float | None = None
        self._mark: bool | None = None

    def open(self) -> None:
        """Say that the robot is at work on an episode."""
        if self._opened is None:
            self._opened = time.monotonic()

    def close(self) -> None:
        with self._changed:
            self._opened = self._mark = None

    def put(self, success: bool) -> str:
        with self._changed:
            if self._opened is None or time.monotonic() < self._opened + GRACE:
                remedy = f"Mark it while it runs, or up to {GRACE:g} s after its end"
                raise RobolearnError("The mark came too late for its episode", remedy)
            self._mark = success
            self._changed.notify()
        return f"marked as a {'success' if success else 'failure'}"

    def take(self, is_over: bool) -> bool | None:
        """Return the episode's one mark. If the episode is over, wait a moment for it."""
        with self._changed:
            if is_over:
                self._changed.wait_for(lambda: self._mark is not None, GRACE)
            mark = self._mark
            if is_over or mark is not None:
                self.close()
        return mark
