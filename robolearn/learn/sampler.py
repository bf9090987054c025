"""Owns the replay, and fills the tensor queue at the pace that the algorithm allows."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from robolearn.core.process import Shutdown
from robolearn.core.step import Step
from robolearn.data.replay import Batch, Fresh, Needs, Replay
from robolearn.learn.settings import Schedule
from robolearn.learn.transfer import Transfer
from robolearn.telemetry.meters import Returns

ROUND = 20  # steps between two refreshes of the normaliser and, in lockstep, of the policy
_TENSOR_QUEUE = 2
_INBOX_BYTES = 2**28


@dataclass(frozen=True)
class Milestone:
    """Goes through the tensor queue after the batches that the first `steps` steps have earned."""

    steps: int
    fresh: Fresh[Tensor]  # since the last one
    score: float | None


class Term(NamedTuple):
    valid_until: int
    binds_realtime: bool


Work = Batch[Tensor] | Milestone
T = TypeVar("T")


class Sampler:
    """Each step past the warm-up earns `updates_per_step` batches.

    Usually steps join the replay as they come, and unspent batches carry over. In lockstep, and on
    the inline schedule, robot and learner take turns: a step joins only when the last one's batches
    are drawn, and the server waits for each round's policy. That makes a seeded run repeatable.
    """

    def __init__(
        self,
        replay: Replay,
        needs: Needs,
        transfer: Transfer,
        rng: np.random.Generator,
        step_bytes: int,
        schedule: Schedule = "free",
    ) -> None:
        if schedule != "free":
            needs = replace(needs, updates_per_step=1)
        self._inline = schedule == "inline"
        self._replay, self._needs, self._transfer, self._rng = replay, needs, transfer, rng
        self._inbox: queue.Queue[tuple[int, Step]] = queue.Queue(
            min(4096, _INBOX_BYTES // step_bytes)
        )
        self._credit = 0.0
        self._milestone_steps = self._milestone_rows = 0
        self._stopped = False
        self.takes_turns = self._inline
        self.tensor_queue: queue.Queue[Work] = queue.Queue(_TENSOR_QUEUE)
        self.returns = Returns()
        self.steps = 0

    @property
    def is_idle(self) -> bool:
        """Whether every batch that the steps taken in so far have earned has been trained on."""
        return self._credit < 1 and not self.tensor_queue.unfinished_tasks

    def set_lockstep(self, lockstep: bool) -> None:
        if lockstep and not self.takes_turns:
            self._credit = 0.0  # or the simulator would wait for all that real time left unspent
        self.takes_turns = lockstep or self._inline

    def term(self, steps: int) -> Term:
        """Return how long the server may act with a policy that has learned from `steps` steps."""
        # Inline, each answer waits for the update that the step before it earned.
        return Term(steps + 2, binds_realtime=True) if self._inline else Term(steps + ROUND, False)

    def deliver(self, stream: int, step: Step) -> None:
        """Called by the ingest thread, which waits here if the sampler falls far behind."""
        _put(self._inbox, (stream, step), lambda: self._stopped)

    def run(self, shutdown: Shutdown) -> None:
        try:
            while not shutdown.requested:
                work = self._next_work()
                if work and _put(self.tensor_queue, work, lambda: shutdown.requested):
                    self._credit -= isinstance(work, Batch)
        finally:
            self._stopped = True

    def _next_work(self) -> Work | None:
        if not (self.takes_turns and self._credit >= 1):
            if milestone := self.milestone(1 if self._inline else ROUND):
                return milestone
            self._take(wait=self._credit < 1)
        if self._credit < 1:
            return None
        batch = self._replay.sample(self._needs, self._rng)
        if batch is None:
            self._credit = 0.0
            return None
        return self._transfer.send(batch)

    def _take(self, wait: bool) -> None:
        try:
            for _ in range(1 if self.takes_turns else self._inbox.qsize() or 1):
                stream, step = self._inbox.get(wait, 0.05)
                if step.is_transition and self.steps >= self._needs.warmup_steps:
                    self._credit = round(self._credit + self._needs.updates_per_step, 9)
                self.add(stream, step)
                wait = False
        except queue.Empty:
            pass

    def add(self, stream: int, step: Step) -> None:
        self._replay.add(stream, step)
        self.returns.add(stream, step)
        self.steps += step.is_transition

    def milestone(self, after: int) -> Milestone | None:
        """Close the round if it has at least that many steps."""
        rows = self._replay.rows_added - self._milestone_rows
        if self.steps - self._milestone_steps < after or not rows:
            return None
        self.skip_round()
        fresh = self._transfer.send(self._replay.newest(rows))
        return Milestone(self.steps, fresh, self.returns.recent_mean)

    def skip_round(self) -> None:
        self._milestone_steps, self._milestone_rows = self.steps, self._replay.rows_added

    def remainder(self) -> Iterator[Milestone]:
        """Once the threads have ended: yield the milestones that bring the run to its last step."""
        yield from (work for work in self.tensor_queue.queue if isinstance(work, Milestone))
        for stream, step in self._inbox.queue:
            self.add(stream, step)
        if milestone := self.milestone(0):
            yield milestone


def _put(into: queue.Queue[T], item: T, give_up: Callable[[], bool]) -> bool:
    while not give_up():
        try:
            into.put(item, timeout=0.05)
        except queue.Full:
            continue
        return True
    return False
