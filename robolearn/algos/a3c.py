"""Advantage actor-critic from many workers (Mnih et al. 2016), with V-trace for their lag.

The workers are robots, which send segments. In the paper they send gradients, without a lock.
"""

from __future__ import annotations

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from robolearn.algos.base import Algorithm, BatchSize, Metrics
from robolearn.algos.on_policy import (
    Critic,
    OnPolicySettings,
    actor_critic_loss,
    earnings,
    lag_ratio,
    rescale_keypoints,
    summary,
)
from robolearn.algos.optim import initialise, minimise
from robolearn.algos.returns import vtrace
from robolearn.core.settings import Natural, Rate, Weight
from robolearn.core.spec import Spec
from robolearn.data.batch import Rollout, Rollouts


class A3cConfig(OnPolicySettings):
    rollout_steps: BatchSize = 80
    max_lag: Natural = 100
    trace_decay: Annotated[float, Field(ge=0, le=1)] = 1.0
    entropy_weight: Weight = 0.01
    actor_rate: Rate = 3e-4
    critic_rate: Rate = 3e-3
    segment_steps: Annotated[int, Field(ge=1, le=1000)] = 20
    """The most steps in each piece of a trajectory that a robot contributes."""


class A3c(Algorithm):
    Config = A3cConfig
    config: A3cConfig
    shares_updates = True

    def __init__(self, spec: Spec, config: A3cConfig, device: torch.device) -> None:
        super().__init__(spec, config, device)
        initialise(self)
        self.critic = Critic(self.policy)
        self.to(device)
        self.actor_optimiser = config.optimiser(self.policy, config.actor_rate)
        self.critic_optimiser = config.optimiser(self.critic, config.critic_rate)

    @property
    def needs(self) -> Rollouts:
        config = self.config
        return Rollouts(
            config.rollout_steps, config.warmup_steps, config.segment_steps, config.max_lag
        )

    def learn(self, batch: Rollout[Tensor], plan: None) -> Metrics:
        self.actor_optimiser.rate = self.config.actor_pace
        self.critic_optimiser.rate = self.config.critic_pace
        loss, metrics = self.loss(batch)
        minimise([loss], self.actor_optimiser, self.critic_optimiser)
        rescale_keypoints(self, self.critic, batch.seen)
        return metrics | {"loss": loss.detach()}

    def loss(self, batch: Rollout[Tensor]) -> tuple[Tensor, Metrics]:
        config, now, value = self.config, self.policy(batch.seen), self.critic(batch.seen)[:, 0]
        log_prob, entropy = now.log_prob(batch.sample), now.entropy()
        ratio = lag_ratio(log_prob, batch)
        target, advantage = vtrace(
            *earnings(self, batch), value.detach(), ratio, config.trace_decay
        )
        losses = actor_critic_loss(
            log_prob, ratio, advantage, value - target, entropy, 0.5, config.entropy_weight
        )
        return losses[batch.drawn].mean(), summary(batch, ratio, value, entropy)
