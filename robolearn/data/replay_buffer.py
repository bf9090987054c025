"""Recent experience in memory: each frame once, with stacks and returns built on sampling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from robolearn.core.spec import Array, Discrete
from robolearn.core.step import Source, Step
from robolearn.data.batch import Batch, NewData, Transitions
from robolearn.data.preprocessing import Inputs, Preprocessor, ProcessedReading

_DRAWS = 32
_WIDEST_ACTION = 10.0  # half ranges; more is a robot's mistake, and would swamp a critic


class FrameStore(Protocol):
    """Where one camera's frames are kept: an array, or the like on a GPU."""

    def __setitem__(self, slot: int, frame: Array, /) -> None: ...
    def take(self, slots: Array, axis: int, /) -> Any: ...


Allocate = Callable[[tuple[int, ...]], FrameStore]


def in_memory(shape: tuple[int, ...]) -> FrameStore:
    return np.empty(shape, np.uint8)


class _Tail(NamedTuple):
    step: Step
    moment: ProcessedReading
    row: int


class ReplayBuffer:
    """A ring with one row for each reading, shared by all robots. For use by one thread.

    Rows are numbered for ever and stored at their number modulo the size. Each names its
    neighbours in its trajectory, or itself where that is cut, so walking off an end stays there.
    """

    def __init__(
        self, preprocessor: Preprocessor, size: int, allocate: Allocate = in_memory
    ) -> None:
        self._preprocessor, self._size = preprocessor, size
        self._frames = [allocate((size, *image.shape)) for image in preprocessor.cameras.values()]
        self._state = np.empty((size, preprocessor.state_size), np.float32)
        self._action = np.empty(
            (size, preprocessor.action_size), np.float32
        )  # which led to this row
        self._reward = np.empty(size, np.float32)
        self._terminated = np.empty(size, np.bool_)
        self._ended = np.empty(size, np.bool_)
        self._is_shown = np.empty(size, np.bool_)
        self._previous = np.empty(size, np.int64)
        self._next = np.empty(size, np.int64)
        self._tails: dict[int, _Tail] = {}
        self.rows_added = 0

    @staticmethod
    def row_bytes(preprocessor: Preprocessor) -> int:
        pixels = sum(math.prod(image.shape) for image in preprocessor.cameras.values())
        return pixels + 4 * (preprocessor.state_size + preprocessor.action_size + 1) + 3 + 2 * 8

    def __len__(self) -> int:
        return min(self.rows_added, self._size)

    @property
    def _oldest(self) -> int:
        return self.rows_added - len(self)

    def add(self, stream: int, step: Step) -> int | None:
        """Append the next step of the robot `stream`. Return the row that it continues, if any."""
        row, slot = self.rows_added, self.rows_added % self._size
        self.rows_added += 1
        tail = self._tails.pop(stream, None)
        if tail is not None and not self._continues(tail, step):
            tail = None
        moment = self._preprocessor.prepare(step, tail.moment if tail else None)
        for frames, frame in zip(self._frames, moment.frames, strict=True):
            frames[slot] = frame
        self._state[slot] = moment.state
        action = 0.0 if step.applied is None else self._preprocessor.scaled(step.applied)
        self._action[slot] = np.minimum(np.maximum(action, -_WIDEST_ACTION), _WIDEST_ACTION)
        self._reward[slot], self._terminated[slot] = step.reward, step.terminated
        self._ended[slot] = step.is_last and not step.partial
        self._is_shown[slot] = step.source is Source.HUMAN
        self._previous[slot], self._next[slot] = tail.row if tail else row, row
        if tail:
            self._next[tail.row % self._size] = row
        if not step.is_last:
            self._tails[stream] = _Tail(step, moment, row)
        if slot == 0:  # once a lap, forget robots that vanished in mid-episode
            self._tails = {key: t for key, t in self._tails.items() if t.row >= self._oldest}
        return tail.row if tail else None

    def set_shown(self, rows: Sequence[int], shown: bool) -> None:
        """Say whether the actions that led to these rows are to be imitated."""
        self._is_shown[[row % self._size for row in rows if row >= self._oldest]] = shown

    def _continues(self, tail: _Tail, step: Step) -> bool:
        # A simulator stands still while its loop stalls. The world does not.
        stalled = step.skipped_ticks > 0 and not self._preprocessor.spec.simulated
        return step.follows(tail.step) and tail.row >= self._oldest and not stalled

    def newest(self, count: int) -> NewData[Array]:
        rows = np.arange(max(self._oldest, self.rows_added - count), self.rows_added)
        slots = rows % self._size
        earned = slots[self._previous[slots] != rows]
        return NewData(self._gather(slots[:, None]), self._reward[earned], self._ended[slots])

    def rewards(self) -> Array:
        """Return those of all its transitions."""
        rows = np.arange(self._oldest, self.rows_added)
        return self._reward[rows[self._previous[rows % self._size] != rows] % self._size]

    def sample(self, needs: Transitions, rng: np.random.Generator) -> Batch[Array] | None:
        """Draw a batch, or return None if there is next to nothing to draw from."""
        start = self._draw(needs.batch_size, needs.recency, rng)
        return None if start is None else self.transitions(start, needs)

    def transitions(self, start: Array, needs: Transitions) -> Batch[Array]:
        """Return those that begin at these rows, each of which must have a successor."""
        path = [start]
        for _ in range(needs.n_step):
            path.append(self._next[path[-1] % self._size])
        rows, end = np.array(path), path[-1]
        moved, slots = (rows[1:] != rows[:-1]).astype(np.float32), rows[1:] % self._size
        length, powers = moved.sum(0), needs.discount ** np.arange(needs.n_step, dtype=np.float32)
        reward = powers @ (moved * self._reward[slots])
        discount = needs.discount**length * ~self._terminated[slots[-1]]
        action = first = self._actions(slots[0])
        if not isinstance(self._preprocessor.spec.action, Discrete):
            if needs.mean_action:
                action = (moved[..., None] * self._action[slots]).sum(0) / length[:, None]
            first = first.clip(-1, 1)  # a policy cannot imitate what is beyond its range
        ending = needs.discount ** (length - 1) * self._ended[slots[-1]]
        shown = first, self._is_shown[slots[0]].astype(np.float32)
        before, after = self.readings(start), self.readings(end)
        return Batch(before, action, reward, discount, after, ending, *shown)

    def holds(self, row: int) -> bool:
        """Whether `row` and the rest of its frame stack have not been overwritten."""
        for _ in range(self._preprocessor.frame_stack - 1):
            if row >= self._oldest:
                row = self._previous[row % self._size]
        return row >= self._oldest

    def readings(self, rows: Array) -> Inputs[Array]:
        return self._gather(self._stack(rows) % self._size)

    def outcomes(self, rows: Array) -> tuple[Array, Array, Array, Array]:
        """Return the action and reward that led to each row, and if it terminated, and ended."""
        slots = rows % self._size
        action = self._actions(slots)
        return action, self._reward[slots], self._terminated[slots], self._ended[slots]

    def _actions(self, slots: Array) -> Array:
        """Return them scaled, or as choices."""
        is_discrete = isinstance(self._preprocessor.spec.action, Discrete)
        return (
            self._preprocessor.from_unit(self._action[slots])
            if is_discrete
            else self._action[slots]
        )

    def _draw(self, count: int, recency: float, rng: np.random.Generator) -> Array | None:
        """Choose rows that have a successor, and whose stack has not been overwritten."""
        chosen = np.zeros(0, np.int64)
        for _ in range(_DRAWS if len(self) else 0):
            places = len(self) * rng.random(2 * count) ** (1 / (1 + recency))
            rows = self._oldest + np.minimum(places.astype(np.int64), len(self) - 1)
            whole = (self._stack(rows) >= self._oldest).all(1)
            chosen = np.append(chosen, rows[whole & (self._next[rows % self._size] != rows)])
            if len(chosen) >= count:
                return chosen[:count]
        return None

    def _stack(self, rows: Array) -> Array:
        """Return each row with those before it, oldest first. An episode's first is repeated."""
        stack = [rows]
        for _ in range(self._preprocessor.frame_stack - 1):
            stack.insert(0, self._previous[stack[0] % self._size])
        return np.stack(stack, 1)

    def _gather(self, slots: Array) -> Inputs[Array]:
        frames = tuple(frames.take(slots, 0) for frames in self._frames)
        return Inputs(frames, self._state[slots[:, -1]])
