"""Asynchronous Advantage Actor-Critic (Mnih et al. 2016), with V-trace for the workers' lag.

The workers are robots that send trajectory segments, as in IMPALA. In the paper they send
gradients.
"""

from __future__ import annotations

from torch import Tensor

from robolearn.algos.base import BatchSize, Metrics
from robolearn.algos.on_policy import (
    OnPolicySettings,
    RolloutAlgorithm,
    SegmentSteps,
    TraceDecay,
    importance_ratio,
    rollout_metrics,
)
from robolearn.algos.optim import minimise
from robolearn.algos.returns import vtrace
from robolearn.core.settings import Natural, Rate, Weight
from robolearn.data.batch import Rollout
from robolearn.nets.distributions import Distribution


class A3cConfig(OnPolicySettings):
    rollout_steps: BatchSize = 80
    max_lag: Natural = 100
    trace_decay: TraceDecay = 1.0
    entropy_weight: Weight = 0.01
    actor_rate: Rate = 3e-4
    critic_rate: Rate = 3e-3
    segment_steps: SegmentSteps = 20
    """The most steps in a robot's trajectory segment, and so the n of the n-step returns."""


class A3c(RolloutAlgorithm):
    Config = A3cConfig
    config: A3cConfig
    shares_updates = True
    value_weight = 0.5

    def train_on_rollout(self, rollout: Rollout[Tensor]) -> Metrics:
        return self.update_on(rollout, self.policy(rollout.seen), self.critic(rollout.seen)[:, 0])

    def update_on(self, rollout: Rollout[Tensor], policy: Distribution, value: Tensor) -> Metrics:
        """Take one gradient step, given the networks' outputs for each row of the rollout."""
        loss, metrics = self.loss(rollout, policy, value)
        minimise([loss], self.actor_optimiser, self.critic_optimiser)
        return metrics | {"loss": loss.detach()}

    def loss(
        self, rollout: Rollout[Tensor], policy: Distribution, value: Tensor
    ) -> tuple[Tensor, Metrics]:
        """Add up the policy-gradient loss, the entropy bonus and the value loss."""
        config, (reward, discount) = self.config, self.rewards_and_discounts(rollout)
        log_prob, entropy = policy.log_prob(rollout.sample), policy.entropy()
        ratio = importance_ratio(log_prob, rollout)
        target, advantage = vtrace(reward, discount, value.detach(), ratio, config.trace_decay)
        value_error = value - target
        objective = ratio.clamp(max=1) * advantage * log_prob + config.entropy_weight * entropy
        losses = self.value_weight * value_error.square() - objective
        return losses[rollout.drawn].mean(), rollout_metrics(rollout, ratio, value, entropy)
