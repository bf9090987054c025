"""Owns the feed, and fills the tensor queue at the pace that the algorithm allows."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from torch import Tensor

from robolearn.core.outliers import RewardClipper
from robolearn.core.process import Shutdown
from robolearn.core.step import Step
from robolearn.data.batch import ArrayGroup, NewData
from robolearn.learn.samplers import Sampler
from robolearn.learn.settings import Schedule
from robolearn.learn.transfer import Transfer
from robolearn.telemetry.metrics import Returns

_TENSOR_QUEUE = 2
_INBOX_BYTES = 2**28


@dataclass(frozen=True)
class StepMarker:
    """Goes through the tensor queue after the batches that the first `steps` steps have earned."""

    steps: int
    fresh: NewData[Tensor]  # since the last one
    score: float | None


class PolicyValidity(NamedTuple):
    valid_until: int
    binds_realtime: bool


Work = ArrayGroup[Tensor] | StepMarker
T = TypeVar("T")


class Prefetcher:
    """Usually steps join the feed as they come.

    In lockstep, and on the inline schedule, robot and learner take turns: a step joins only when
    the last one's batches are drawn, and the server waits for each round's policy. That makes a
    seeded run repeatable.
    """

    def __init__(
        self, feed: Sampler, transfer: Transfer, step_bytes: int, schedule: Schedule = "free"
    ) -> None:
        self.feed, self._transfer, self._inline = feed, transfer, schedule == "inline"
        self._inbox: queue.Queue[tuple[int, Step]] = queue.Queue(
            min(4096, _INBOX_BYTES // step_bytes)
        )
        self._milestone_steps = self._milestone_rows = 0
        self._stopped = self._drawing = False
        self.takes_turns = self._inline
        self.tensor_queue: queue.Queue[Work] = queue.Queue(_TENSOR_QUEUE)
        self.returns, self._clipper = Returns(), RewardClipper()
        self.steps = 0

    @property
    def is_idle(self) -> bool:
        """Whether every batch that the steps taken in so far have earned has been trained on."""
        return not (self.feed.owes or self._drawing or self.tensor_queue.unfinished_tasks)

    def set_lockstep(self, lockstep: bool) -> None:
        if lockstep and not self.takes_turns:
            self.feed.credit = 0.0  # or the simulator would wait for all that was left unspent
        self.takes_turns = lockstep or self._inline

    def term(self, steps: int) -> PolicyValidity:
        """Return how long the server may act with a policy that has learned from `steps` steps."""
        # Inline, each answer waits for the update that the step before it earned.
        return PolicyValidity(
            self.feed.round_end(steps) + self._inline, binds_realtime=self._inline
        )

    def deliver(self, stream: int, step: Step) -> None:
        """Called by the ingest thread, which waits here if the sampler falls far behind."""
        _put(self._inbox, (stream, step), lambda: self._stopped)

    def take(self, timeout: float) -> Work | None:
        """Called by the update loop, which calls the queue's `task_done` for what it gets."""
        try:
            return self.tensor_queue.get(timeout=timeout)
        except queue.Empty:
            return None

    def run(self, shutdown: Shutdown) -> None:
        try:
            while not shutdown.requested:
                if work := self._next_work():
                    _put(self.tensor_queue, work, lambda: shutdown.requested)
                self._drawing = False
        finally:
            self._stopped = True

    def _next_work(self) -> Work | None:
        if not (self.takes_turns and self.feed.owes):
            if milestone := self.finished_round():
                return milestone
            self._take_in(wait=not self.feed.owes)
        if not self.feed.owes:
            return None
        self._drawing = True
        batch = self.feed.draw()
        return self._transfer.send(batch) if batch else None

    def _take_in(self, wait: bool) -> None:
        try:
            for _ in range(1 if self.takes_turns else self._inbox.qsize() or 1):
                self.add(*self._inbox.get(wait, 0.05))
                wait = False
        except queue.Empty:
            pass

    def add(self, stream: int, step: Step) -> None:
        step = self._clipper.clip_step(step)
        self.feed.add(stream, step, self.steps + step.is_transition)
        self.returns.add(stream, step)
        self.steps += step.is_transition

    def finished_round(self) -> StepMarker | None:
        is_over = self.steps >= self.feed.round_end(self._milestone_steps)
        return self.milestone() if is_over else None

    def milestone(self) -> StepMarker | None:
        """Close the round here, if it has any steps."""
        rows = self.feed.replay.rows_added - self._milestone_rows
        if not rows:
            return None
        self.skip_round()
        fresh = self._transfer.send(self.feed.replay.newest(rows))
        return StepMarker(self.steps, fresh, self.returns.recent_mean)

    def skip_round(self) -> None:
        self._milestone_steps, self._milestone_rows = self.steps, self.feed.replay.rows_added

    def remainder(self) -> Iterator[StepMarker]:
        """Once the threads have ended: yield the milestones that bring the run to its last step."""
        yield from (work for work in self.tensor_queue.queue if isinstance(work, StepMarker))
        for stream, step in self._inbox.queue:
            self.add(stream, step)
        if milestone := self.milestone():
            yield milestone


def _put(into: queue.Queue[T], item: T, give_up: Callable[[], bool]) -> bool:
    while not give_up():
        try:
            into.put(item, timeout=0.05)
        except queue.Full:
            continue
        return True
    return False
