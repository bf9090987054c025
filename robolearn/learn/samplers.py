"""Samplers turn steps into batches: transitions for off-policy algorithms, or else rollouts.

Steps are counted in rounds. After each round the algorithm updates its running statistics and, in
lockstep, the server gets the new policy.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from robolearn.algos.base import Algorithm
from robolearn.core.spec import Array
from robolearn.core.step import Behaviour, Source, Step
from robolearn.data.batch import (
    MAX_QUEUED_ROLLOUTS,
    ArrayGroup,
    Batch,
    ReplayedRollout,
    Rollout,
    Rollouts,
    Transitions,
)
from robolearn.data.replay_buffer import ReplayBuffer, RolloutBuffer, Segment
from robolearn.learn.demonstrations import DemonstrationBuffer, ImitationGate
from robolearn.learn.settings import Schedule

_ROUND_STEPS = 20  # for off-policy algorithms; an on-policy round is one rollout
_MIN_USABLE_SHARE = 0.25  # a rollout with fewer usable steps is dropped whole


class Sampler(ABC):
    updates_due = 0.0  # batches from the replay buffer that the update-to-data ratio still allows

    def __init__(self, replay: ReplayBuffer, rng: np.random.Generator) -> None:
        self.replay, self._rng = replay, rng

    @property
    def is_batch_due(self) -> bool:
        return self.updates_due >= 1

    @abstractmethod
    def set_needs(self, needs: Any) -> None:
        """Follow the algorithm's new needs, after `robolearn set` has changed its settings."""

    @abstractmethod
    def round_end(self, steps: int) -> int:
        """Return the run's step count at the end of the round that begins at `steps`."""

    @abstractmethod
    def add(self, stream: int, step: Step, steps: int) -> None:
        """Store a step of the robot `stream`, which brings the run's step count to `steps`."""

    @abstractmethod
    def draw(self) -> ArrayGroup[Array] | None:
        """Return the next batch that is due."""

    def resume(self, updates: int) -> None:
        """After old steps were read back, cancel the batches that `updates` have already used."""
        self.updates_due = 0.0

    def drop_stale(self, batch: Any, updates: int) -> ArrayGroup[Tensor] | None:
        """Return what can still be trained on. The update loop calls this just before it trains."""
        return batch

    def report(self) -> dict[str, float]:
        return {}


class TransitionSampler(Sampler):
    """Samples the replay buffer at the update-to-data ratio, `updates_per_step`.

    Batches that the learner has had no time for stay due.
    """

    def __init__(
        self,
        replay: ReplayBuffer,
        rng: np.random.Generator,
        needs: Transitions,
        schedule: Schedule,
        demonstrations: DemonstrationBuffer | None = None,
    ) -> None:
        super().__init__(replay, rng)
        self._schedule, self._demonstrations = schedule, demonstrations
        self._needs, self._imitation_gate = needs, ImitationGate(replay)
        self.set_needs(needs)

    def set_needs(self, needs: Transitions) -> None:
        if needs.updates_per_step < self._needs.updates_per_step:
            self.updates_due = min(self.updates_due, 1)  # so that a lower ratio applies at once
        self._needs = needs if self._schedule == "free" else replace(needs, updates_per_step=1)

    def round_end(self, steps: int) -> int:
        return steps + (1 if self._schedule == "inline" else _ROUND_STEPS)

    def add(self, stream: int, step: Step, steps: int) -> None:
        previous = self.replay.add(stream, step)
        self._imitation_gate.add(stream, step)
        if self._demonstrations and previous is not None and step.source is Source.HUMAN:
            self._demonstrations.add_intervention(previous)
        if step.is_transition and steps > self._needs.warmup_steps:
            self.updates_due = round(self.updates_due + self._needs.updates_per_step, 9)

    def draw(self) -> Batch[Array] | None:
        batch = (self._demonstrations or self.replay).sample(self._needs, self._rng)
        self.updates_due = 0.0 if batch is None else self.updates_due - 1
        return batch


class RolloutSampler(Sampler):
    """Queues each round's segments as a rollout, and drops the oldest if too many are waiting."""

    def __init__(
        self, replay: ReplayBuffer, rng: np.random.Generator, needs: Rollouts, blank: Behaviour
    ) -> None:
        super().__init__(replay, rng)
        self._needs, self._buffer = needs, RolloutBuffer(replay, needs.segment_steps, blank)
        self._queue: deque[list[Segment]] = deque()
        self._replayable: deque[Segment] = deque()
        self._queued_steps = self._overflowed_steps = self._stale_steps = 0
        self._lag = 0.0

    @property
    def is_batch_due(self) -> bool:
        return bool(self._queue) or self.updates_due >= 1

    def set_needs(self, needs: Rollouts) -> None:
        self._needs = needs

    def round_end(self, steps: int) -> int:
        """Rounds end at fixed counts, so that a resumed run completes the one that it was in."""
        warmup, size = self._needs.warmup_steps, self._needs.batch_size
        return warmup if steps < warmup else steps + size - (steps - warmup) % size

    def add(self, stream: int, step: Step, steps: int) -> None:
        self._buffer.add(stream, step, self.replay.add(stream, step))
        if not (step.is_transition and steps == self.round_end(steps - 1)):
            return
        segments = self._buffer.take()
        if self._needs.replay_size:
            self._replayable += segments
            while self._replayable and not self._buffer.is_intact(self._replayable[0]):
                self._replayable.popleft()
        if segments and steps > self._needs.warmup_steps:
            self._queue.append(segments)
            self._queued_steps += _count_steps(segments)
            if len(self._queue) > MAX_QUEUED_ROLLOUTS:
                self._overflowed_steps += _count_steps(self._queue.popleft())

    def draw(self) -> Rollout[Array] | None:
        if self.updates_due >= 1:
            self.updates_due -= 1
            return self._buffer.join(self._sample_old_segments(), ReplayedRollout)
        self.updates_due += self._needs.replay_ratio
        segments = self._queue.popleft()
        self._overflowed_steps += _count_steps(s for s in segments if not self._buffer.is_intact(s))
        return self._buffer.join(segments, Rollout)

    def _sample_old_segments(self) -> list[Segment]:
        chosen, steps = [], 0
        while self._replayable and steps < self._needs.batch_size:
            chosen.append(self._replayable[int(self._rng.integers(len(self._replayable)))])
            steps += chosen[-1].steps
        return chosen

    def resume(self, updates: int) -> None:
        """Keep only rollouts from the restored policy or a later one. Older ones have been used."""

        def is_new(segments: list[Segment]) -> bool:
            behaviours = (each for segment in segments for each in segment.behaviours if each)
            return any(behaviour.updates >= updates for behaviour in behaviours)

        self._queue = deque(filter(is_new, self._queue))
        self._queued_steps, self._overflowed_steps = sum(map(_count_steps, self._queue)), 0

    def drop_stale(self, batch: Rollout[Tensor], updates: int) -> Rollout[Tensor] | None:
        if isinstance(batch, ReplayedRollout):
            return batch
        lags, max_lag = (updates - batch.updates).clamp(min=0), self._needs.max_lag
        if batch.drawn.any():
            self._lag = float(lags[batch.drawn].float().mean())
        if max_lag is not None:
            batch = replace(batch, drawn=batch.drawn & (lags <= max_lag))
        steps, usable = int(batch.moved.sum()), int(batch.drawn.sum())
        if usable < max(2, _MIN_USABLE_SHARE * steps):
            usable = 0
        self._stale_steps += steps - usable
        return batch if usable else None

    def report(self) -> dict[str, float]:
        dropped = (self._overflowed_steps + self._stale_steps) / max(1, self._queued_steps)
        return {"lag": round(self._lag, 3), "dropped_share": round(dropped, 4)}


def make_sampler(
    algorithm: Algorithm,
    replay: ReplayBuffer,
    rng: np.random.Generator,
    schedule: Schedule = "free",
    demonstrations: DemonstrationBuffer | None = None,
) -> Sampler:
    if isinstance(needs := algorithm.needs, Transitions):
        return TransitionSampler(replay, rng, needs, schedule, demonstrations)
    return RolloutSampler(replay, rng, needs, algorithm.policy.actor.blank_behaviour())


def _count_steps(segments: Iterable[Segment]) -> int:
    return sum(segment.steps for segment in segments)
