"""What an algorithm can ask the learner for, and the batches that it then gets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from robolearn.data.preprocessing import A, Inputs

WAITING_ROUNDS = 4  # of rollouts that may wait for the learner


@dataclass(frozen=True)
class Transitions:
    """Asks for a `Batch` from the replay, `updates_per_step` times for each step.

    mean_action: give the mean of a transition's continuous actions, in place of the first. That,
        and not the first alone, is what led to `after`.
    """

    batch_size: int
    n_step: int
    discount: float
    replay_size: int
    warmup_steps: int
    updates_per_step: float
    recency: float = 0.0
    mean_action: bool = False


@dataclass(frozen=True)
class Rollouts:
    """Asks for a `Rollout` of new steps, whenever the robots have taken `batch_size` together.

    segment_steps: a robot's steps count once they fill a segment or end an episode. With None,
        all count at once.
    max_lag: leave out steps whose policy was more updates behind than this.
    replay_ratio: after each, that many rollouts of segments from the last `replay_size` readings.
    """

    batch_size: int
    warmup_steps: int = 0
    segment_steps: int | None = None
    max_lag: int | None = None
    replay_ratio: float = 0.0
    replay_size: int = 0


Needs = Transitions | Rollouts


class ArrayGroup(Generic[A]):
    """Arrays that travel together."""

    def map(self, convert: Callable[[A], Any]) -> Any:
        parts = vars(self).values()
        return type(self)(*(p.map(convert) if isinstance(p, Inputs) else convert(p) for p in parts))

    @property
    def parts(self) -> list[A]:
        parts: list[A] = []
        self.map(parts.append)
        return parts


@dataclass(frozen=True)
class Batch(ArrayGroup[A]):
    """Transitions of up to n steps. The target of each is `reward + discount * value(after)`.

    action: the first of those steps', with its range scaled to ±1, or the choices.
    ending: the weight in `reward` of an episode's last reward, or 0 if none ends at `after`.
    shown: that action within ±1, if a person chose it.
    is_shown: 1 if so, and otherwise 0.
    """

    before: Inputs[A]
    action: A
    reward: A
    discount: A
    after: Inputs[A]
    ending: A
    shown: A
    is_shown: A

    @property
    def rows(self: Batch[Any]) -> int:
        return len(self.reward)


@dataclass(frozen=True)
class Rollout(ArrayGroup[A]):
    """Segments of trajectories, end to end. A row is a reading, and the step taken from there.

    moved: false in a segment's last row, which only holds the reading that the segment ended on.
    action: what was applied; from -1 to 1, or the choices.
    continues: 0 if the step terminated the task, and otherwise 1.
    ending: 1 if the step ended an episode in any way, and otherwise 0.
    drawn: whether a policy drew the action. If so, the rest is that draw's `Behaviour`.
    """

    seen: Inputs[A]
    moved: A
    action: A
    reward: A
    continues: A
    ending: A
    drawn: A
    sample: A
    log_prob: A
    distribution: A
    memory: A
    updates: A

    @property
    def rows(self: Rollout[Any]) -> int:
        """Those that count in a loss."""
        return int(self.drawn.sum())


class Replayed(Rollout[A]):
    """A rollout of old segments."""


@dataclass(frozen=True)
class NewData(ArrayGroup[A]):
    """What is new in the replay: readings, each with a stack of one frame, and the rewards.

    ended: for each reading, whether it is the last of an episode.
    """

    readings: Inputs[A]
    rewards: A
    ended: A
