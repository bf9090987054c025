"""A policy in the robot's own process, for evaluation."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor

from robolearn.core.policy import Memory, Policy
from robolearn.core.spec import Array
from robolearn.core.step import Step


class LocalLink:
    """Acts deterministically, in a thread, so that the control loop still keeps its deadlines."""

    connected = True

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._memory: Memory | None = None
        self._thread = ThreadPoolExecutor(1)
        self._answer: Future[Array] = Future()

    def connect(self, timeout: float) -> None:
        self.connected = True

    def send(self, step: Step) -> None:
        if not step.is_last:
            self._answer = self._thread.submit(self._act, step)

    def receive(self, timeout: float) -> Array | None:
        try:
            return self._answer.result(timeout)
        except TimeoutError:
            return None

    def idle(self, reason: str) -> None:
        """There is nobody else to tell."""

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _act(self, step: Step) -> Array:
        self._memory = self._policy.observe(self._memory if step.index else None, step)
        return self._policy.act([self._memory], None)[0].action
