"""A policy in the robot's own process, for evaluation."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from robolearn.core.spec import Array
from robolearn.core.step import Step


class LocalLink:
    """Acts in a thread, so that the control loop still keeps its deadlines."""

    connected = True

    def __init__(self, act: Callable[[Step], Array], watch: Callable[[Step], None]) -> None:
        self._act, self._watch = act, watch
        self._thread = ThreadPoolExecutor(1)
        self._answer: Future[Array] = Future()

    def connect(self, timeout: float) -> None:
        self.connected = True

    def send(self, step: Step) -> None:
        if not step.is_last:
            self._answer = self._thread.submit(self._act, step)
        self._watch(step)

    def receive(self, timeout: float) -> Array | None:
        try:
            return self._answer.result(timeout)
        except TimeoutError:
            return None

    def idle(self, reason: str) -> None:
        """There is nobody else to tell."""

    def drain(self) -> None:
        """Wait for answers that came too late to be used."""
        self._thread.submit(lambda: None).result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
