"""Proximal Policy Optimisation (Schulman et al. 2017), decoupled for lag (Hilton et al. 2021)."""

from __future__ import annotations

import torch
from torch import Tensor

from robolearn.algos.base import Algorithm, BatchSize, Metrics
from robolearn.algos.on_policy import Critic, OnPolicySettings, appraise, rescale_keypoints
from robolearn.algos.optim import initialise, minimise
from robolearn.core.settings import Count, Rate, Share
from robolearn.core.spec import Spec
from robolearn.data.batch import Rollout, Rollouts


class PpoConfig(OnPolicySettings):
    actor_rate: Rate = 3e-4
    batch_size: BatchSize = 128
    """Transitions in each gradient step."""
    epochs: Count = 5
    """Passes over each rollout."""
    ratio_clip: Share = 0.2
    """How far an action's probability may move in one update before that stops paying."""


class Ppo(Algorithm):
    Config = PpoConfig
    config: PpoConfig
    shares_updates = True

    def __init__(self, spec: Spec, config: PpoConfig, device: torch.device) -> None:
        super().__init__(spec, config, device)
        initialise(self)
        self.critic = Critic(self.policy)
        self.to(device)
        self.actor_optimiser = config.optimiser(self.policy, config.actor_rate)
        self.critic_optimiser = config.optimiser(self.critic, config.critic_rate)

    @property
    def needs(self) -> Rollouts:
        config = self.config
        return Rollouts(config.rollout_steps, config.warmup_steps, max_lag=config.max_lag)

    def learn(self, batch: Rollout[Tensor], plan: None) -> Metrics:
        config = self.config
        self.actor_optimiser.rate = config.actor_pace
        self.critic_optimiser.rate = config.critic_pace
        lesson, metrics = appraise(self, self.critic, batch, config.trace_decay)
        for _ in range(config.epochs):
            for part in lesson.shuffled(config.batch_size, self.pool):
                now = self.policy(part.seen)
                gain = part.weight * clipped(part.ratio(now), part.advantage, config.ratio_clip)
                actor_loss = -(gain + config.entropy_weight * now.entropy()).mean()
                critic_loss = (self.critic(part.seen)[:, 0] - part.target).square().mean()
                minimise([actor_loss, critic_loss], self.actor_optimiser, self.critic_optimiser)
        rescale_keypoints(self, self.critic, batch.seen)
        last = {"actor_loss": actor_loss, "critic_loss": critic_loss, "kl": part.start.kl(now)}
        return metrics | {name: value.detach().mean() for name, value in last.items()}


def clipped(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
