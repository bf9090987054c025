"""The rollout buffer. It cuts each robot's steps into segments, and joins those into rollouts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from robolearn.core.spec import Array
from robolearn.core.step import Behaviour, Step
from robolearn.data.batch import Rollout
from robolearn.data.replay_buffer import ReplayBuffer


@dataclass
class Segment:
    """Consecutive rows of a trajectory, with the behaviour policy's record of each step."""

    rows: list[int]
    behaviours: list[Behaviour | None] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return len(self.behaviours)


class RolloutBuffer:
    """Keeps only row numbers and behaviours. The steps themselves are in the replay buffer.

    `blank` is a behaviour of zeros with the shapes that this run's policy gives. A step whose
    behaviour has other shapes came from another policy, and is treated as if none had sampled it.
    """

    def __init__(self, replay: ReplayBuffer, length: int | None, blank: Behaviour) -> None:
        self._replay, self._length, self._blank = replay, length, blank
        self._open: dict[int, Segment] = {}
        self._closed: list[Segment] = []

    def add(self, stream: int, step: Step, previous: int | None) -> None:
        """Add the replay buffer's newest row, which continues the row `previous`, if any."""
        if previous is None:
            self._close(stream)
            return
        segment = self._open.setdefault(stream, Segment([previous]))
        segment.rows.append(self._replay.rows_added - 1)
        fits = step.behaviour is not None and step.behaviour.shapes == self._blank.shapes
        segment.behaviours.append(step.behaviour if fits else None)
        if step.is_last or segment.steps == self._length:
            self._close(stream)

    def take(self) -> list[Segment]:
        """Remove and return the complete segments. Without a segment length, all are complete."""
        for stream, segment in list(self._open.items()):
            # An open segment that has been overwritten belongs to a robot that has left.
            if self._length is None or not self.is_intact(segment):
                self._close(stream)
        closed, self._closed = self._closed, []
        return closed

    def is_intact(self, segment: Segment) -> bool:
        return self._replay.holds(segment.rows[0])

    def join(
        self, segments: Sequence[Segment], kind: type[Rollout[Array]]
    ) -> Rollout[Array] | None:
        """Make a rollout of those segments that have not been overwritten, if there are any."""
        if not (segments := list(filter(self.is_intact, segments))):
            return None
        rows = np.array([row for segment in segments for row in segment.rows])
        moved = np.ones(len(rows), np.bool_)
        moved[np.cumsum([len(segment.rows) for segment in segments]) - 1] = False
        action, reward, terminated, ended = self._replay.outcomes(np.roll(rows, -1))
        behaviours = [each for segment in segments for each in (*segment.behaviours, None)]
        filled = [each or self._blank for each in behaviours]
        return kind(
            seen=self._replay.readings(rows),
            moved=moved,
            action=action,
            reward=reward * moved,
            continues=np.asarray(moved & ~terminated, np.float32),
            ending=np.asarray(moved & ended, np.float32),
            drawn=np.array([each is not None for each in behaviours]),
            sample=np.array([each.sample for each in filled]),
            log_prob=np.array([each.log_prob for each in filled], np.float32),
            distribution=np.array([each.distribution for each in filled]),
            memory=np.array([each.memory for each in filled]),
            updates=np.array([each.updates for each in filled]),
        )

    def _close(self, stream: int) -> None:
        if segment := self._open.pop(stream, None):
            self._closed.append(segment)
