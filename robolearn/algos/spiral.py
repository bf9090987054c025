"""SPIRAL (Ganin et al. 2018): an actor-critic that is paid for what its last frame looks like."""

from __future__ import annotations

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from robolearn.algos.base import Algorithm, BatchSize, Metrics
from robolearn.algos.image_reward import Source
from robolearn.algos.on_policy import (
    OnPolicySettings,
    actor_critic_loss,
    earnings,
    lag_ratio,
    rescale_keypoints,
    summary,
)
from robolearn.algos.optim import initialise, minimise
from robolearn.algos.returns import vtrace
from robolearn.core.settings import Natural, Rate, Share, Weight
from robolearn.core.spec import Discrete, Spec
from robolearn.data.batch import Rollout, Rollouts
from robolearn.nets.actors import SequentialActor
from robolearn.nets.settings import SequentialSettings, Width

_VALUE_WEIGHT = 0.25


class SpiralConfig(OnPolicySettings, SequentialSettings):
    reward: Source = "discriminator"
    width: Width = 128
    rollout_steps: BatchSize = 160
    max_lag: Natural = 100
    discount: Share = 0.99
    trace_decay: Annotated[float, Field(ge=0, le=1)] = 1.0
    entropy_weight: Weight = 0.03
    gradient_clip: Weight = 40.0
    actor_rate: Rate = 1e-3
    segment_steps: Annotated[int, Field(ge=1, le=1000)] = 20
    """The most steps in each piece of a trajectory that a robot contributes."""


class Spiral(Algorithm):
    Config = SpiralConfig
    config: SpiralConfig
    takes = "discrete actions and a camera"

    @staticmethod
    def fits(spec: Spec) -> bool:
        return isinstance(spec.action, Discrete) and bool(spec.cameras)

    @staticmethod
    def recipe(spec: Spec, device: torch.device) -> dict[str, Any]:
        """A drawing is in all of its pixels, and a few keypoints could not tell it."""
        return {"keypoints": "maps", "image_size": 32, "channels": 4, "crop": 0, "depth": 1}

    def __init__(self, spec: Spec, config: SpiralConfig, device: torch.device) -> None:
        super().__init__(spec, config, device, SequentialActor)
        assert isinstance(spec.action, Discrete)
        self._names = spec.action.names or range(len(spec.action.counts))
        self.critic = nn.Linear(config.width, 1)
        initialise(self)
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
        config, actor = self.config, self.policy.actor
        assert isinstance(actor, SequentialActor)
        self.actor_optimiser.rate = config.actor_pace
        self.critic_optimiser.rate = config.critic_pace
        context = actor.context(self.policy.features(batch.seen), batch.moved, batch.memory)
        now, value = actor(context, batch.sample), self.critic(context.relu())[:, 0]
        log_prob, entropies = now.log_prob(batch.sample), now.entropies()
        ratio, entropy = lag_ratio(log_prob, batch), entropies.sum(1)
        target, advantage = vtrace(
            *earnings(self, batch), value.detach(), ratio, config.trace_decay
        )
        weights = _VALUE_WEIGHT, config.entropy_weight
        losses = actor_critic_loss(log_prob, ratio, advantage, value - target, entropy, *weights)
        loss = losses[batch.drawn].mean()
        minimise([loss], self.actor_optimiser, self.critic_optimiser)
        rescale_keypoints(self, None, batch.seen)
        by_head = zip(self._names, entropies.detach()[batch.moved].mean(0), strict=True)
        metrics = summary(batch, ratio, value, entropy) | {"loss": loss.detach()}
        return metrics | {f"entropy_{name}": each for name, each in by_head}
