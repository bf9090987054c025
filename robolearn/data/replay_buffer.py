"""The replay buffer, and the rollout buffer through which on-policy algorithms read it.

Each frame is stored once. Frame stacks and n-step returns are built when a batch is sampled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from robolearn.core.spec import Array, Discrete
from robolearn.core.step import Behaviour, Source, Step
from robolearn.data.batch import Batch, NewData, Rollout, Transitions
from robolearn.data.preprocessing import Inputs, Preprocessor, ProcessedReading
from robolearn.data.shots import Shot, shot_of

_SAMPLING_ATTEMPTS = 32
_CANDIDATES = 16  # rows drawn for each one that is then chosen by its priority
_MAX_ACTION = 10.0  # where the range is ±1; more is a robot's mistake, and would swamp a critic


def n_step_returns(rewards: Array, valid: Array, gamma: float) -> tuple[Array, Array]:
    """Compute each transition's n-step return, and count the steps that it spans.

    Both arrays are (n, batch). `valid` is 0 past the end of a trajectory, so a return there sums
    fewer than n rewards. `robolearn.algos.returns.n_step_td_target` adds the bootstrapped value.
    """
    discounts = gamma ** np.arange(len(rewards), dtype=np.float32)
    return discounts @ (valid * rewards), valid.sum(0)


class FrameStore(Protocol):
    """Where one camera's frames are kept: a numpy array, or a tensor on a GPU."""

    def __setitem__(self, slot: int, frame: Array, /) -> None: ...
    def take(self, slots: Array, axis: int, /) -> Any: ...


def in_memory(shape: tuple[int, ...]) -> FrameStore:
    return np.empty(shape, np.uint8)


class _LastStep(NamedTuple):
    step: Step
    reading: ProcessedReading
    row: int
    shots: list[Shot]  # of each camera


class ReplayBuffer:
    """A ring buffer that all robots share. It is not thread-safe.

    A row holds a reading, with the action and the reward that led to it. Row numbers only grow,
    and a row's slot is its number modulo the size. Each row links to the previous and the next row
    of its trajectory, or to itself at either end, so following the links past an end stays there.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        size: int,
        allocate: Callable[[tuple[int, ...]], FrameStore] = in_memory,
    ) -> None:
        self._preprocessor, self._size = preprocessor, size
        self._is_discrete = isinstance(preprocessor.spec.action, Discrete)
        self._frames = [allocate((size, *image.shape)) for image in preprocessor.cameras.values()]
        self._state = np.empty((size, preprocessor.state_size), np.float32)
        self._action = np.empty((size, preprocessor.action_size), np.float32)
        self._reward = np.empty(size, np.float32)
        self._terminated = np.empty(size, np.bool_)
        self._began, self._ended = np.empty((2, size), np.bool_)
        self._imitate = np.empty(size, np.bool_)
        self._previous = np.empty(size, np.int64)
        self._next = np.empty(size, np.int64)
        self._shots = np.empty((size, len(self._frames)), np.int64)  # where each camera's began
        self._last_steps: dict[int, _LastStep] = {}  # of each robot that is in an episode
        self.rows_added = 0

    @staticmethod
    def row_bytes(preprocessor: Preprocessor) -> int:
        pixels = sum(math.prod(image.shape) for image in preprocessor.cameras.values())
        floats = preprocessor.state_size + preprocessor.action_size + 1
        return pixels + 4 * floats + 4 + 8 * (2 + len(preprocessor.cameras))

    def __len__(self) -> int:
        return min(self.rows_added, self._size)

    @property
    def oldest_row(self) -> int:
        return self.rows_added - len(self)

    def add(self, stream: int, step: Step) -> int | None:
        """Append the next step of the robot `stream`. Return the row that it continues, if any."""
        row, slot = self.rows_added, self.rows_added % self._size
        self.rows_added += 1
        last = self._last_steps.pop(stream, None)
        if last is not None and not self._continues(last, step):
            last = None
        reading = self._preprocessor.prepare(step, last.reading if last else None)
        for frames, frame in zip(self._frames, reading.frames, strict=True):
            frames[slot] = frame
        self._state[slot] = reading.state
        action = 0.0 if step.applied is None else self._preprocessor.scaled(step.applied)
        self._action[slot] = np.minimum(np.maximum(action, -_MAX_ACTION), _MAX_ACTION)
        self._reward[slot], self._terminated[slot] = step.reward, step.terminated
        self._began[slot], self._ended[slot] = step.index == 0, step.is_last and not step.partial
        self._imitate[slot] = step.source is Source.HUMAN
        self._previous[slot], self._next[slot] = last.row if last else row, row
        shots = [
            shot_of(frame, row, last.shots[camera] if last else None)
            for camera, frame in enumerate(reading.frames)
        ]
        self._shots[slot] = [shot.first_row for shot in shots]
        if last:
            self._next[last.row % self._size] = row
        if not step.is_last:
            self._last_steps[stream] = _LastStep(step, reading, row, shots)
        if slot == 0:  # each time that the ring wraps, forget robots that left in mid-episode
            kept = self._last_steps.items()
            self._last_steps = {key: each for key, each in kept if each.row >= self.oldest_row}
        return last.row if last else None

    def _continues(self, last: _LastStep, step: Step) -> bool:
        # A skipped tick cuts a real robot's trajectory, because the world moved on meanwhile.
        stalled = step.skipped_ticks > 0 and not self._preprocessor.spec.simulated
        return step.follows(last.step) and last.row >= self.oldest_row and not stalled

    def set_imitated(self, rows: Sequence[int], imitate: bool) -> None:
        """Set whether the actions that led to these rows are targets for behaviour cloning."""
        self._imitate[[row % self._size for row in rows if row >= self.oldest_row]] = imitate

    def sample(self, needs: Transitions, rng: np.random.Generator) -> Batch[Array] | None:
        """Sample a batch of n-step transitions, or return None if there are hardly any."""
        candidates = needs.batch_size * (_CANDIDATES if needs.reward_priority else 1)
        if (rows := self._sample_rows(candidates, needs.recency, rng)) is None:
            return None
        later, weight = rows, np.ones(candidates)
        if needs.lookahead:
            later = self._later(rows, rng.integers(needs.lookahead + 1, size=candidates))
        if needs.reward_priority:
            rewards = self._reward[self._next[later % self._size] % self._size].astype(np.float64)
            surprise = abs(rewards - rewards.mean()) / (rewards.std() or 1)
            priority = 1 + needs.reward_priority * surprise
            chosen = rng.choice(candidates, needs.batch_size, p=priority / priority.sum())
            rows, later, weight = rows[chosen], later[chosen], priority.mean() / priority[chosen]
        return replace(self.transitions(rows, needs, later), weight=weight.astype(np.float32))

    def transitions(
        self, start: Array, needs: Transitions, later: Array | None = None
    ) -> Batch[Array]:
        """Return the n-step transitions that begin at these rows. Each must have a next row."""
        rows, valid, returns, steps = self._follow(start, needs)
        later_rows, later_returns = rows, returns
        if later is not None and needs.lookahead:
            later_rows, _, later_returns, _ = self._follow(later, needs)
        slots = rows % self._size
        action = first_action = self._actions(slots[0])
        if not self._is_discrete:
            if needs.mean_action:
                action = (valid[..., None] * self._action[slots]).sum(0) / steps[:, None]
            first_action = first_action.clip(-1, 1)  # a policy cannot imitate beyond its range
        return Batch(
            before=self.readings(start),
            action=action,
            reward=returns,
            discount=needs.discount**steps * ~self._terminated[slots[-1]],
            after=self.readings(rows[-1]),
            ending=needs.discount ** (steps - 1) * self._ended[slots[-1]],
            shown=first_action,
            is_shown=self._imitate[slots[0]].astype(np.float32),
            weight=np.ones(len(start), np.float32),
            later_reward=later_returns,
            later_state=self._state[later_rows[-1] % self._size],
        )

    def _follow(self, start: Array, needs: Transitions) -> tuple[Array, Array, Array, Array]:
        """Return the n rows after each start, which are steps, their return, and their count."""
        path = [start]
        for _ in range(needs.n_step):
            path.append(self._next[path[-1] % self._size])
        rows = np.array(path)
        valid, rewards = (rows[1:] != rows[:-1]).astype(np.float32), self._reward[rows % self._size]
        return rows[1:], valid, *n_step_returns(rewards[1:], valid, needs.discount)

    def _later(self, start: Array, steps: Array) -> Array:
        """Move each row on by its `steps`, but no further than its trajectory's last transition.

        A row that would arrive in another shot stays where it is.
        """
        rows = start
        for step in range(steps.max()):
            rows = np.where(step < steps, self._next[rows % self._size], rows)
        slots = rows % self._size
        rows = np.where(self._next[slots] == rows, self._previous[slots], rows)
        is_same_view = (self._shots[rows % self._size] == self._shots[start % self._size]).all(1)
        return np.where(is_same_view, rows, start)

    def newest(self, count: int) -> NewData[Array]:
        rows = np.arange(max(self.oldest_row, self.rows_added - count), self.rows_added)
        slots = rows % self._size
        readings = self._gather(slots[:, None])
        cut = (self._shots[slots] == rows[:, None]) & (self._previous[slots] != rows)[:, None]
        return NewData(readings, self._rewards(rows), self._ended[slots], self._began[slots], cut)

    def rewards(self) -> Array:
        """Return the reward of every stored transition."""
        return self._rewards(np.arange(self.oldest_row, self.rows_added))

    def holds(self, row: int) -> bool:
        """Return whether `row` and the rest of its frame stack have not been overwritten."""
        for _ in range(self._preprocessor.frame_stack - 1):
            if row >= self.oldest_row:
                row = self._previous[row % self._size]
        return row >= self.oldest_row

    def readings(self, rows: Array) -> Inputs[Array]:
        """Return the observations at these rows, with their frame stacks."""
        return self._gather(self._frame_stack(rows) % self._size)

    def outcomes(self, rows: Array) -> tuple[Array, Array, Array, Array]:
        """Return the action, reward, terminated and ended of the step that led to each row."""
        slots = rows % self._size
        action = self._actions(slots)
        return action, self._reward[slots], self._terminated[slots], self._ended[slots]

    def _rewards(self, rows: Array) -> Array:
        """Leave out the first row of each trajectory, which no step led to."""
        slots = rows % self._size
        return self._reward[slots[self._previous[slots] != rows]]

    def _actions(self, slots: Array) -> Array:
        actions = self._action[slots]
        return self._preprocessor.from_unit(actions) if self._is_discrete else actions

    def _sample_rows(self, count: int, recency: float, rng: np.random.Generator) -> Array | None:
        """Choose rows that have a next row, and whose frame stack has not been overwritten."""
        chosen = np.zeros(0, np.int64)
        for _ in range(_SAMPLING_ATTEMPTS if len(self) else 0):
            places = len(self) * rng.random(2 * count) ** (1 / (1 + recency))
            rows = self.oldest_row + np.minimum(places.astype(np.int64), len(self) - 1)
            intact = (self._frame_stack(rows) >= self.oldest_row).all(1)
            chosen = np.append(chosen, rows[intact & (self._next[rows % self._size] != rows)])
            if len(chosen) >= count:
                return chosen[:count]
        return None

    def _frame_stack(self, rows: Array) -> Array:
        """Return each row with those before it, oldest first. An episode's first is repeated."""
        stack = [rows]
        for _ in range(self._preprocessor.frame_stack - 1):
            stack.insert(0, self._previous[stack[0] % self._size])
        return np.stack(stack, 1)

    def _gather(self, slots: Array) -> Inputs[Array]:
        frames = tuple(frames.take(slots, 0) for frames in self._frames)
        return Inputs(frames, self._state[slots[:, -1]])


@dataclass
class Segment:
    """Consecutive rows of a trajectory, with the behaviour policy's record of each step."""

    rows: list[int]
    behaviours: list[Behaviour | None] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return len(self.behaviours)


class RolloutBuffer:
    """Cuts each robot's steps into segments, and joins those into rollouts.

    It keeps only row numbers and behaviours. The steps themselves are in the replay buffer.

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
