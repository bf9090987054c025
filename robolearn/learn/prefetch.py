"""The prefetching thread. It adds steps to the sampler, and queues batches for the update loop."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from torch import Tensor

from robolearn.core.process import Shutdown
from robolearn.core.rewards import RewardClipper
from robolearn.core.step import Step
from robolearn.data.batch import ArrayGroup, NewData
from robolearn.learn.gpu import Transfer
from robolearn.learn.samplers import Sampler
from robolearn.learn.settings import Schedule
from robolearn.telemetry.metrics import Returns
from robolearn.telemetry.stalls import StallDetector

_TENSOR_QUEUE_SIZE = 2
_INBOX_STEPS, _INBOX_BYTES = 4096, 2**28


@dataclass(frozen=True)
class StepMarker:
    """Marks the end of a round in the tensor queue, after the batches that were due by then."""

    steps: int
    new_data: NewData[Tensor]  # since the previous marker
    score: float | None  # the mean return of recent episodes


class PolicyValidity(NamedTuple):
    valid_until: int  # a step count
    binds_realtime: bool  # whether a real-time robot must wait for the next policy too


Work = ArrayGroup[Tensor] | StepMarker
T = TypeVar("T")


class Prefetcher:
    """Owns the sampler, and fills the bounded tensor queue with the batches that are due.

    Usually steps are added as they arrive. In lockstep, and on the inline schedule, it is
    synchronous: a step is added only after the previous step's batches are sampled, and the server
    waits for each round's policy. That makes a seeded run repeatable.
    """

    def __init__(
        self, sampler: Sampler, transfer: Transfer, step_bytes: int, schedule: Schedule = "free"
    ) -> None:
        self.sampler, self._inline = sampler, schedule == "inline"
        self._transfer = transfer.for_another_thread()
        inbox_size = min(_INBOX_STEPS, _INBOX_BYTES // step_bytes)
        self._inbox: queue.Queue[tuple[int, Step]] = queue.Queue(inbox_size)
        self._round_start_steps = self._round_start_rows = 0
        self._stopped = self._sampling = False
        self.is_synchronous = self._inline
        self.tensor_queue: queue.Queue[Work] = queue.Queue(_TENSOR_QUEUE_SIZE)
        self.returns, self.stalls, self._clipper = Returns(), StallDetector(), RewardClipper()
        self.steps = 0

    @property
    def is_idle(self) -> bool:
        """Whether every batch that is due has been trained on."""
        # The order follows a batch's way, so that one which moves on meanwhile is still seen.
        busy = self.sampler.is_batch_due or self._sampling or self.tensor_queue.unfinished_tasks
        return not busy

    def set_lockstep(self, lockstep: bool) -> None:
        if lockstep and not self.is_synchronous:
            self.sampler.updates_due = 0.0  # or the simulator would wait for the whole backlog
        self.is_synchronous = lockstep or self._inline

    def policy_validity(self, steps: int) -> PolicyValidity:
        """Return how long the server may act with a policy that has learned from `steps` steps."""
        # On the inline schedule, each action waits for the update of the step before it.
        valid_until = self.sampler.round_end(steps) + self._inline
        return PolicyValidity(valid_until, binds_realtime=self._inline)

    def deliver(self, stream: int, step: Step) -> None:
        """Accept a step from the ingest thread, which waits here if the inbox is full."""
        _put(self._inbox, (stream, step), lambda: self._stopped)

    def take(self, timeout: float) -> Work | None:
        """Give the update loop its next work. It must call the queue's `task_done` afterwards."""
        try:
            return self.tensor_queue.get(timeout=timeout)
        except queue.Empty:
            return None

    def run(self, shutdown: Shutdown) -> None:
        try:
            while not shutdown.requested:
                if work := self._next_work():
                    _put(self.tensor_queue, work, lambda: shutdown.requested)
                self._sampling = False
        finally:
            self._stopped = True

    def _next_work(self) -> Work | None:
        if not (self.is_synchronous and self.sampler.is_batch_due):
            if marker := self.finished_round():
                return marker
            self._read_inbox(wait=not self.sampler.is_batch_due)
        if not self.sampler.is_batch_due:
            return None
        self._sampling = True
        batch = self.sampler.draw()
        return self._transfer.send(batch) if batch else None

    def _read_inbox(self, wait: bool) -> None:
        with suppress(queue.Empty):
            for _ in range(1 if self.is_synchronous else self._inbox.qsize() or 1):
                self.add(*self._inbox.get(wait, 0.05))
                wait = False

    def add(self, stream: int, step: Step) -> None:
        step = self._clipper.clip_step(step)
        self.sampler.add(stream, step, self.steps + step.is_transition)
        self.stalls.add(stream, step, self.returns.add(stream, step))
        self.steps += step.is_transition

    def finished_round(self) -> StepMarker | None:
        """End the round if it has all of its steps."""
        is_over = self.steps >= self.sampler.round_end(self._round_start_steps)
        return self.end_round() if is_over else None

    def end_round(self) -> StepMarker | None:
        """End the round now, unless it is empty."""
        rows = self.sampler.replay.rows_added - self._round_start_rows
        if not rows:
            return None
        self.skip_round()
        new_data = self._transfer.send(self.sampler.replay.newest(rows))
        return StepMarker(self.steps, new_data, self.returns.recent_mean)

    def skip_round(self) -> None:
        """Start a new round without showing the current one's steps to the algorithm."""
        self._round_start_steps, self._round_start_rows = self.steps, self.sampler.replay.rows_added

    def remainder(self) -> Iterator[StepMarker]:
        """After the threads have ended, yield the markers that bring the run to its last step."""
        yield from (work for work in self.tensor_queue.queue if isinstance(work, StepMarker))
        for stream, step in self._inbox.queue:
            self.add(stream, step)
        if marker := self.end_round():
            yield marker


def _put(into: queue.Queue[T], item: T, give_up: Callable[[], bool]) -> None:
    while not give_up():
        with suppress(queue.Full):
            into.put(item, timeout=0.05)
            return
