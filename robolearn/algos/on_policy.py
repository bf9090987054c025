"""The parts that the algorithms which learn from rollouts are put together from."""

from __future__ import annotations

import copy
import math
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from robolearn.algos.base import Algorithm, AlgorithmSettings, BatchSize, Metrics
from robolearn.algos.optim import Adam, AllReduce, initialise, minimise
from robolearn.algos.returns import effective_share, vtrace
from robolearn.core.settings import Natural, Weight
from robolearn.data.batch import Rollout
from robolearn.data.preprocessing import Inputs
from robolearn.nets.distributions import Distribution
from robolearn.nets.mlp import MlpEnsemble
from robolearn.nets.network import PolicyNetwork
from robolearn.nets.settings import Width

_LARGEST_LOG_RATIO = 20.0


class RolloutSettings(AlgorithmSettings):
    width: Width = 64
    rollout_steps: BatchSize = 2048
    """New steps, over all robots, for each update."""
    entropy_weight: Weight = 0.0
    """The bonus for keeping the policy random."""
    gradient_clip: Weight = 0.5
    """The longest that a network's gradient may be. 0 is no limit."""
    weight_decay: Weight = 0.0
    """The L2 penalty on the networks' weights. The log deviation is exempt."""

    def optimiser(self, network: nn.Module, rate: float) -> Adam:
        return Adam(network.parameters(), rate, clip=self.gradient_clip, l2=self.weight_decay)


class OnPolicySettings(RolloutSettings):
    max_lag: Natural = 2
    """Drop steps whose policy is more updates behind the learner's than this."""
    trace_decay: Annotated[float, Field(ge=0, le=1)] = 0.95
    """The λ of the advantages: 1 trusts the rewards alone, and 0 the value function."""


class Critic(nn.Module):
    """A network beside the policy, which shares only its normaliser."""

    def __init__(self, policy: PolicyNetwork, outputs: int = 1) -> None:
        super().__init__()
        self._normalise = policy.normaliser.forward
        self.encoder = copy.deepcopy(policy.encoder)
        self.layers = MlpEnsemble(1, self.encoder.size, outputs, policy.settings)
        initialise(self)

    def forward(self, inputs: Inputs[Tensor], learning: bool = False) -> Tensor:
        features = self.encoder(*self._normalise(inputs, augment=False), learning=learning)
        return self.layers(features).squeeze(0)


class Lesson(NamedTuple):
    """A rollout's usable steps, as judged by the policy that the update starts from."""

    seen: Inputs[Tensor]
    sample: Tensor
    start: Distribution
    log_prob: Tensor
    weight: Tensor  # corrects for lag
    advantage: Tensor  # normalised
    target: Tensor  # for the value function

    def rows(self, chosen: Tensor | slice) -> Lesson:
        seen, rest = self.seen.map(lambda part: part[chosen]), (p[chosen] for p in self[3:])
        return Lesson(seen, self.sample[chosen], self.start.rows(chosen), *rest)

    def shuffled(self, size: int, pool: AllReduce) -> list[Lesson]:
        """Split into parts of about `size` steps."""
        order = torch.randperm(len(self.sample), device=self.sample.device)
        count = pool.least(max(1, len(order) // size))
        return [self.rows(part) for part in order.tensor_split(count)]

    def ratio(self, now: Distribution) -> Tensor:
        return (now.log_prob(self.sample) - self.log_prob).clamp(max=_LARGEST_LOG_RATIO).exp()

    def surrogate(self, now: Distribution) -> Tensor:
        return (self.weight * self.ratio(now) * self.advantage).mean()


@torch.no_grad()
def appraise(
    agent: Algorithm, critic: Critic, rollout: Rollout[Tensor], trace_decay: float
) -> tuple[Lesson, Metrics]:
    start, value = agent.policy(rollout.seen), critic(rollout.seen)[:, 0]
    log_prob = start.log_prob(rollout.sample)
    ratio = lag_ratio(log_prob, rollout)
    target, advantage = vtrace(*earnings(agent, rollout), value, ratio, trace_decay)
    whole = Lesson(
        rollout.seen, rollout.sample, start, log_prob, ratio.clamp(max=1), advantage, target
    )
    lesson = whole.rows(rollout.drawn)
    deviation, mean = agent.pool.std_mean(lesson.advantage)
    lesson = lesson._replace(advantage=(lesson.advantage - mean) / (deviation + 1e-8))
    return lesson, summary(rollout, ratio, value, start.entropy())


def lag_ratio(log_prob: Tensor, rollout: Rollout[Tensor]) -> Tensor:
    """Return π/μ, and 0 where no policy drew the action."""
    log_ratio = (log_prob.detach() - rollout.log_prob).clamp(max=_LARGEST_LOG_RATIO)
    return log_ratio.exp() * rollout.drawn


def earnings(agent: Algorithm, rollout: Rollout[Tensor]) -> tuple[Tensor, Tensor]:
    """Return each step's reward and discount. Scaled, a value is a few units at any horizon."""
    config, reward = agent.config, rollout.reward
    if config.scale_rewards and agent.reward_source is None:
        reward = reward * agent.reward_scale() * math.sqrt(max(1 - config.discount, 1e-3))
    return reward, config.discount * rollout.continues


def summary(rollout: Rollout[Tensor], ratio: Tensor, value: Tensor, entropy: Tensor) -> Metrics:
    return {
        "effective_sample_share": effective_share(ratio[rollout.drawn]),
        "value": value.detach()[rollout.moved].mean(),
        "entropy": entropy.detach()[rollout.moved].mean(),
    }


def fit_values(critic: Critic, optimiser: Adam, lesson: Lesson, epochs: int, size: int) -> Metrics:
    for _ in range(epochs):
        for part in lesson.shuffled(size, optimiser.pool):
            loss = (critic(part.seen)[:, 0] - part.target).square().mean()
            minimise([loss], optimiser)
    return {"critic_loss": loss.detach()}


def actor_critic_loss(
    log_prob: Tensor,
    ratio: Tensor,
    advantage: Tensor,
    value_error: Tensor,
    entropy: Tensor,
    value_weight: float,
    entropy_weight: float,
) -> Tensor:
    """Return the loss of each step."""
    gain = ratio.clamp(max=1) * advantage * log_prob + entropy_weight * entropy
    return value_weight * value_error.square() - gain


@torch.no_grad()
def rescale_keypoints(agent: Algorithm, critic: Critic | None, seen: Inputs[Tensor]) -> None:
    """Refresh the encoders' running figures. Only after an update, so that ratios start at 1."""
    if seen.frames and not agent.config.freeze_actor:
        agent.policy.encoder(*agent.policy.normaliser(seen, augment=False), learning=True)
    if seen.frames and critic and not agent.config.freeze_critic:
        critic(seen, learning=True)
