"""Turns steps into the batches that an algorithm needs: one feed for each kind of need."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from robolearn.algos.base import Algorithm
from robolearn.core.spec import Array
from robolearn.core.step import Behaviour, Source, Step
from robolearn.data.batch import (
    WAITING_ROUNDS,
    ArrayGroup,
    Batch,
    Replayed,
    Rollout,
    Rollouts,
    Transitions,
)
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.data.rollout_buffer import Segment, SegmentBuffer
from robolearn.learn.demonstrations import DemonstrationBuffer, ImitationGate
from robolearn.learn.settings import Schedule

ROUND = 20  # steps, for transitions
_LEAST_SHARE = 0.25  # of a rollout that must be usable for an update


class Sampler(ABC):
    """After each round of steps the normaliser is refreshed and, in lockstep, the policy."""

    credit = 0.0  # draws from the replay that have been earned

    def __init__(self, replay: ReplayBuffer, rng: np.random.Generator) -> None:
        self.replay, self._rng = replay, rng

    @property
    def owes(self) -> bool:
        return self.credit >= 1

    @abstractmethod
    def ask(self, needs: Any) -> None:
        """Go by these needs from now on."""

    @abstractmethod
    def round_end(self, steps: int) -> int:
        """Return the run's count of steps at the end of the round that begins at `steps`."""

    @abstractmethod
    def add(self, stream: int, step: Step, steps: int) -> None:
        """Take in a step that brings the run's count to `steps`."""

    @abstractmethod
    def draw(self) -> ArrayGroup[Array] | None:
        """Return the next batch that is owed."""

    def settle(self, updates: int) -> None:
        """After old steps were read back: owe nothing that those `updates` have learned from."""
        self.credit = 0.0

    def admit(self, batch: Any, updates: int) -> ArrayGroup[Tensor] | None:
        """Called by the update loop, last thing. Return what may still be trained on."""
        return batch

    def report(self) -> dict[str, float]:
        return {}


class TransitionSampler(Sampler):
    """Each step past the warm-up earns `updates_per_step` batches. Unspent ones carry over."""

    def __init__(
        self,
        replay: ReplayBuffer,
        rng: np.random.Generator,
        needs: Transitions,
        schedule: Schedule,
        lessons: DemonstrationBuffer | None = None,
    ) -> None:
        super().__init__(replay, rng)
        self._schedule, self._lessons = schedule, lessons
        self._needs, self._imitation = needs, ImitationGate(replay)
        self.ask(needs)

    def ask(self, needs: Transitions) -> None:
        if needs.updates_per_step < self._needs.updates_per_step:
            self.credit = min(self.credit, 1)  # or a lower cap would not bite until all is spent
        self._needs = needs if self._schedule == "free" else replace(needs, updates_per_step=1)

    def round_end(self, steps: int) -> int:
        return steps + (1 if self._schedule == "inline" else ROUND)

    def add(self, stream: int, step: Step, steps: int) -> None:
        previous = self.replay.add(stream, step)
        self._imitation.add(stream, step)
        if self._lessons is not None and previous is not None and step.source is Source.HUMAN:
            self._lessons.add_takeover(previous)
        if step.is_transition and steps > self._needs.warmup_steps:
            self.credit = round(self.credit + self._needs.updates_per_step, 9)

    def draw(self) -> Batch[Array] | None:
        batch = (self._lessons or self.replay).sample(self._needs, self._rng)
        self.credit = 0.0 if batch is None else self.credit - 1
        return batch


class RolloutSampler(Sampler):
    """The trajectory queue: each round's segments wait here, and the oldest go if too many do."""

    def __init__(
        self, replay: ReplayBuffer, rng: np.random.Generator, needs: Rollouts, blank: Behaviour
    ) -> None:
        super().__init__(replay, rng)
        self._needs, self._cutter = needs, SegmentBuffer(replay, needs.segment_steps, blank)
        self._waiting: deque[list[Segment]] = deque()
        self._past: deque[Segment] = deque()
        self._offered = self._overflowed = self._refused = 0  # steps
        self._lag = 0.0

    @property
    def owes(self) -> bool:
        return bool(self._waiting) or self.credit >= 1

    def ask(self, needs: Rollouts) -> None:
        self._needs = needs

    def round_end(self, steps: int) -> int:
        """Rounds end at fixed counts, so that a resumed run completes the one that it was in."""
        warmup, size = self._needs.warmup_steps, self._needs.batch_size
        return warmup if steps < warmup else steps + size - (steps - warmup) % size

    def add(self, stream: int, step: Step, steps: int) -> None:
        self._cutter.add(stream, step, self.replay.add(stream, step))
        if not (step.is_transition and steps == self.round_end(steps - 1)):
            return
        segments = self._take()
        if segments and steps > self._needs.warmup_steps:
            self._waiting.append(segments)
            self._offered += _steps(segments)
            if len(self._waiting) > WAITING_ROUNDS:
                self._overflowed += _steps(self._waiting.popleft())

    def _take(self) -> list[Segment]:
        segments = self._cutter.take()
        if self._needs.replay_size:
            self._past += segments
            while self._past and not self._cutter.is_whole(self._past[0]):
                self._past.popleft()
        return segments

    def draw(self) -> Rollout[Array] | None:
        if self.credit >= 1:
            self.credit -= 1
            return self._join(self._remembered(), Replayed)
        self.credit += self._needs.replay_ratio
        segments = self._waiting.popleft()
        self._overflowed += _steps([each for each in segments if not self._cutter.is_whole(each)])
        return self._join(segments, Rollout)

    def _remembered(self) -> list[Segment]:
        chosen, steps = [], 0
        while self._past and steps < self._needs.batch_size:
            chosen.append(self._past[int(self._rng.integers(len(self._past)))])
            steps += chosen[-1].steps
        return chosen

    def _join(self, segments: list[Segment], kind: type[Rollout[Array]]) -> Rollout[Array] | None:
        whole = list(filter(self._cutter.is_whole, segments))
        return self._cutter.join(whole, kind) if whole else None

    def settle(self, updates: int) -> None:
        """What the saved weights drew, or later ones, cannot have been learned from yet."""

        def is_new(segments: list[Segment]) -> bool:
            drawn = (each for segment in segments for each in segment.behaviours if each)
            return any(each.updates >= updates for each in drawn)

        self._waiting = deque(filter(is_new, self._waiting))
        self._offered, self._overflowed = sum(map(_steps, self._waiting)), 0

    def admit(self, batch: Rollout[Tensor], updates: int) -> Rollout[Tensor] | None:
        if isinstance(batch, Replayed):
            return batch
        lags, limit = (updates - batch.updates).clamp(min=0), self._needs.max_lag
        if batch.drawn.any():
            self._lag = float(lags[batch.drawn].float().mean())
        if limit is not None:
            batch = replace(batch, drawn=batch.drawn & (lags <= limit))
        steps, usable = int(batch.moved.sum()), int(batch.drawn.sum())
        if usable < max(2, _LEAST_SHARE * steps):
            usable = 0
        self._refused += steps - usable
        return batch if usable else None

    def report(self) -> dict[str, float]:
        dropped = (self._overflowed + self._refused) / max(1, self._offered)
        return {"lag": round(self._lag, 3), "dropped_share": round(dropped, 4)}


def make_sampler(
    algorithm: Algorithm,
    replay: ReplayBuffer,
    rng: np.random.Generator,
    schedule: Schedule = "free",
    lessons: DemonstrationBuffer | None = None,
) -> Sampler:
    if isinstance(needs := algorithm.needs, Transitions):
        return TransitionSampler(replay, rng, needs, schedule, lessons)
    return RolloutSampler(replay, rng, needs, algorithm.policy.actor.blank_behaviour())


def _steps(segments: list[Segment]) -> int:
    return sum(segment.steps for segment in segments)
