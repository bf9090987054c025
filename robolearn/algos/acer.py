"""Actor-Critic with Experience Replay (Wang et al. 2016), for one discrete choice."""

from __future__ import annotations

import copy
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from robolearn.algos.base import Algorithm, BatchSize, Metrics, ReplaySize
from robolearn.algos.on_policy import (
    Critic,
    RolloutSettings,
    earnings,
    lag_ratio,
    rescale_keypoints,
    summary,
)
from robolearn.algos.optim import initialise, minimise, soft_update
from robolearn.algos.returns import retrace
from robolearn.core.settings import LIVE, Natural, Positive, Rate, Share, Weight
from robolearn.core.spec import Discrete, Spec
from robolearn.data.batch import Replayed, Rollout, Rollouts

_LEAST_PROBABILITY = 1e-8  # gradients divide by it


class AcerConfig(RolloutSettings):
    warmup_steps: Natural = 500
    rollout_steps: BatchSize = 80
    entropy_weight: Weight = 0.01
    actor_rate: Rate = 1e-4
    segment_steps: Annotated[int, Field(ge=1, le=1000)] = 10
    """The most steps in each piece of a trajectory that a robot contributes."""
    replay_ratio: Annotated[float, Field(ge=0, le=100), LIVE] = 4.0
    """Updates on replayed segments after each one on new segments."""
    replay_size: ReplaySize = 20_000
    """How many of the newest readings are trained on. The default shrinks if it does not fit."""
    truncation: Positive = 1.2
    """The largest importance weight. The bias correction makes up for the rest."""
    trust_region: Positive = 1.0
    """How fast a step may move away from the average policy, to first order."""
    average_tau: Share = 0.005
    """How far the average policy moves towards the policy in each update."""


class Acer(Algorithm):
    Config = AcerConfig
    config: AcerConfig
    takes = "a single discrete choice"

    @staticmethod
    def fits(spec: Spec) -> bool:
        return isinstance(spec.action, Discrete) and len(spec.action.counts) == 1

    def __init__(self, spec: Spec, config: AcerConfig, device: torch.device) -> None:
        super().__init__(spec, config, device)
        assert isinstance(spec.action, Discrete)
        initialise(self)
        self.critic = Critic(self.policy, outputs=spec.action.counts[0])
        self.average_encoder = copy.deepcopy(self.policy.encoder)
        self.average_actor = copy.deepcopy(self.policy.actor)
        self.to(device)
        self.actor_optimiser = config.optimiser(self.policy, config.actor_rate)
        self.critic_optimiser = config.optimiser(self.critic, config.critic_rate)

    @property
    def needs(self) -> Rollouts:
        config = self.config
        return Rollouts(
            config.rollout_steps,
            config.warmup_steps,
            config.segment_steps,
            replay_ratio=config.replay_ratio,
            replay_size=config.replay_size,
        )

    def learn(self, batch: Rollout[Tensor], plan: None) -> Metrics:
        config = self.config
        self.actor_optimiser.rate = config.actor_pace
        self.critic_optimiser.rate = config.critic_pace
        now, action_values = self.policy(batch.seen), self.critic(batch.seen)
        probs, taken = now.heads[0].exp(), action_values.gather(1, batch.action)[:, 0]
        with torch.no_grad():
            value = (probs * action_values).sum(1)
            ratio = lag_ratio(now.log_prob(batch.sample), batch)
            target = retrace(*earnings(self, batch), value, taken, ratio)
            # With no μ to compare with, the whole gradient comes from the critic.
            behaviour = batch.distribution.exp() * batch.drawn[:, None]
            pull = correction_weights(probs, behaviour, config.truncation)
            pull *= action_values - value[:, None]
            sampled = ratio.clamp(max=config.truncation) * (target - value)
            pull.scatter_add_(1, batch.sample, sampled[:, None])
            direction = self._direction(batch, probs, pull)
        actor_loss = -(direction * probs).sum(1)[batch.moved].mean()
        critic_loss = functional.huber_loss(taken[batch.moved], target[batch.moved])
        minimise([actor_loss, critic_loss], self.actor_optimiser, self.critic_optimiser)
        soft_update(self.average_encoder, self.policy.encoder, config.average_tau)
        soft_update(self.average_actor, self.policy.actor, config.average_tau)
        if isinstance(batch, Replayed):
            return {"critic_loss": critic_loss.detach()}
        rescale_keypoints(self, self.critic, batch.seen)
        return summary(batch, ratio, value, now.entropy()) | {"critic_loss": critic_loss.detach()}

    def _direction(self, batch: Rollout[Tensor], probs: Tensor, pull: Tensor) -> Tensor:
        """Return where each step's probabilities should go. `pull` weighs their logarithms."""
        probs = probs.clamp(min=_LEAST_PROBABILITY)
        gradient = pull / probs - self.config.entropy_weight * (probs.log() + 1)
        features = self.average_encoder(*self.policy.normaliser(batch.seen, augment=False))
        average = self.average_actor(features).heads[0].exp()
        return within_trust_region(gradient, -average / probs, self.config.trust_region)


def correction_weights(probs: Tensor, behaviour: Tensor, truncation: float) -> Tensor:
    """Return the probability of each action that truncating its importance weight leaves out."""
    return (probs - truncation * behaviour).relu()


def within_trust_region(gradient: Tensor, kl_gradient: Tensor, limit: float) -> Tensor:
    """Take off each row as much as would raise the KL divergence by more than `limit`."""
    excess = ((kl_gradient * gradient).sum(1) - limit) / kl_gradient.square().sum(1)
    return gradient - excess.relu()[:, None] * kl_gradient
