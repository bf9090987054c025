"""The batches that an algorithm learns from, and the requests with which it asks for them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic

from robolearn.data.preprocessing import A, Inputs

MAX_QUEUED_ROLLOUTS = 4  # if the learner falls further behind, the oldest is dropped


@dataclass(frozen=True)
class Transitions:
    """An off-policy algorithm's request for `Batch`es of n-step transitions.

    replay_size: the capacity of the replay buffer.
    updates_per_step: the update-to-data ratio, which is the number of batches for each robot step.
    recency: sample a step by its place in the replay buffer to this power. 0 is uniform.
    lookahead: pair each transition with one up to this many steps later in the same shot.
    reward_priority: how much more often to sample a step, for each standard deviation that the
        later one's reward lies from the mean. 0 is uniform.
    mean_action: give the mean of a transition's n continuous actions in place of the first, since
        all of them led to `after`.
    """

    batch_size: int
    n_step: int
    discount: float
    replay_size: int
    warmup_steps: int
    updates_per_step: float
    recency: float = 0.0
    mean_action: bool = False
    lookahead: int = 0
    reward_priority: float = 0.0


@dataclass(frozen=True)
class Rollouts:
    """An on-policy algorithm's request for a `Rollout` whenever there are `batch_size` new steps.

    segment_steps: a robot's steps are used once they fill a segment of this length or end an
        episode. With None, all are used at once.
    max_lag: leave out steps from a policy that was more than this many updates behind.
    replay_ratio: follow each new rollout with this many of old segments, which are sampled from
        the last `replay_size` readings.
    """

    batch_size: int
    warmup_steps: int = 0
    segment_steps: int | None = None
    max_lag: int | None = None
    replay_ratio: float = 0.0
    replay_size: int = 0


Needs = Transitions | Rollouts


class ArrayGroup(Generic[A]):
    """The base of dataclasses whose fields are all arrays, or all tensors."""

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
    """Transitions of up to n steps. The n-step TD target is `reward + discount * value(after)`."""

    before: Inputs[A]  # the observation
    action: A  # continuous actions scaled to ±1, or discrete choices
    reward: A  # the n-step return
    discount: A  # gamma to the power of n, or 0 if the episode terminated
    after: Inputs[A]  # the next observation, n steps later
    ending: A  # the weight in `reward` of the episode's last reward, or 0 if the episode goes on
    shown: A  # the target of behaviour cloning: the first action, clipped to ±1
    is_shown: A  # 1 if that came from a demonstration or an intervention, and otherwise 0
    weight: A  # the importance weight that undoes `reward_priority`; 1 without it
    later_reward: A  # the n-step return of the later transition; `reward` without a `lookahead`
    later_state: A  # the state in which that one ends

    @property
    def rows(self: Batch[Any]) -> int:
        return len(self.reward)

    def with_reward(self, reward: A) -> Batch[A]:
        """Replace the returns of a batch that was sampled without a `lookahead`."""
        return replace(self, reward=reward, later_reward=reward)


@dataclass(frozen=True)
class Rollout(ArrayGroup[A]):
    """Trajectory segments, end to end. Each row is an observation and the step taken from it."""

    seen: Inputs[A]  # the observation
    moved: A  # false in a segment's last row, which holds only the observation to bootstrap from
    action: A  # the applied action: continuous and scaled to ±1, or discrete choices
    reward: A
    continues: A  # 0 if the step terminated the episode, and otherwise 1
    ending: A  # 1 if the step terminated or truncated the episode, and otherwise 0
    drawn: A  # whether a policy sampled the action; only then do the fields below mean anything
    sample: A  # the action as that behaviour policy sampled it, before clipping
    log_prob: A
    distribution: A
    memory: A  # a recurrent policy's hidden state
    updates: A  # how many updates the behaviour policy had had

    @property
    def rows(self: Rollout[Any]) -> int:
        """The number of rows that count in a loss."""
        return int(self.drawn.sum())

    def with_reward(self, reward: A) -> Rollout[A]:
        return replace(self, reward=reward)


class ReplayedRollout(Rollout[A]):
    """A rollout of old segments from the replay buffer."""


@dataclass(frozen=True)
class NewData(ArrayGroup[A]):
    """The newest rows of the replay buffer, from which an algorithm updates running statistics."""

    readings: Inputs[A]  # with a frame stack of one
    rewards: A  # of those readings that are not the first of an episode
    ended: A  # for each reading, whether it is the last of an episode
    began: A  # and whether it is the first
    cut: A  # and for each camera, whether its view has changed so far that a new shot begins
