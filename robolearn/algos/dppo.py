"""PPO with an adaptive KL penalty, a hinge and an early stop (Heess et al. 2017)."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from robolearn.algos.base import Algorithm, BatchSize, Metrics
from robolearn.algos.on_policy import (
    Critic,
    OnPolicySettings,
    appraise,
    fit_values,
    rescale_keypoints,
)
from robolearn.algos.optim import initialise, minimise
from robolearn.core.settings import Count, Positive, Rate, Weight
from robolearn.core.spec import Spec
from robolearn.data.batch import NewData, Rollout, Rollouts

_KL_WEIGHTS = (1e-3, 1e3)  # so that it can always come back within a few dozen updates


class DppoConfig(OnPolicySettings):
    actor_rate: Rate = 3e-4
    policy_steps: Count = 30
    """The most gradient steps of the policy on each whole rollout."""
    value_epochs: Count = 10
    """Passes of the value function over each rollout."""
    batch_size: BatchSize = 128
    """Transitions in each gradient step."""
    target_kl: Rate = 0.01
    """How far each update should move the policy, as a KL divergence."""
    initial_kl_weight: Positive = 1.0
    """The penalty on that divergence at the start. It adapts after each update."""
    hinge_weight: Weight = 1000.0
    """The further penalty on the square of its excess over twice the target."""
    reward_clip: Weight = 0.0
    """Clip rewards to this size, in the robot's units. 0 is no limit."""


class Dppo(Algorithm):
    Config = DppoConfig
    config: DppoConfig
    shares_updates = True
    kl_weight: Tensor

    def __init__(self, spec: Spec, config: DppoConfig, device: torch.device) -> None:
        super().__init__(spec, config, device)
        initialise(self)
        self.critic = Critic(self.policy)
        self.register_buffer("kl_weight", torch.tensor(config.initial_kl_weight))
        self.to(device)
        self.actor_optimiser = config.optimiser(self.policy, config.actor_rate)
        self.critic_optimiser = config.optimiser(self.critic, config.critic_rate)

    @property
    def needs(self) -> Rollouts:
        config = self.config
        return Rollouts(config.rollout_steps, config.warmup_steps, max_lag=config.max_lag)

    def observe(self, fresh: NewData[Tensor]) -> Metrics:
        return super().observe(replace(fresh, rewards=self._clipped(fresh.rewards)))

    def learn(self, batch: Rollout[Tensor], plan: None) -> Metrics:
        config, batch = self.config, replace(batch, reward=self._clipped(batch.reward))
        self.actor_optimiser.rate = config.actor_pace
        self.critic_optimiser.rate = config.critic_pace
        lesson, metrics = appraise(self, self.critic, batch, config.trace_decay)
        for steps in range(config.policy_steps + 1):
            now = self.policy(lesson.seen)
            own = lesson.start.kl(now).mean()
            kl = own + (self.pool.mean([own])[0] - own).detach()  # all learners', with our gradient
            if steps == config.policy_steps or kl > 4 * config.target_kl or config.freeze_actor:
                break
            gain = lesson.surrogate(now) + config.entropy_weight * now.entropy().mean()
            minimise([penalty(kl, self.kl_weight, config) - gain], self.actor_optimiser)
        if not config.freeze_actor:
            self.kl_weight.mul_(adaptation(kl.item(), config.target_kl)).clamp_(*_KL_WEIGHTS)
        metrics |= fit_values(
            self.critic, self.critic_optimiser, lesson, config.value_epochs, config.batch_size
        )
        rescale_keypoints(self, self.critic, batch.seen)
        taken = {"kl": kl.detach(), "policy_steps": kl.new_tensor(steps)}
        return metrics | taken | {"kl_weight": self.kl_weight.clone()}

    def _clipped(self, reward: Tensor) -> Tensor:
        limit = self.config.reward_clip
        return reward.clamp(-limit, limit) if limit else reward


def penalty(kl: Tensor, weight: Tensor, config: DppoConfig) -> Tensor:
    return weight * kl + config.hinge_weight * (kl - 2 * config.target_kl).relu().square()


def adaptation(kl: float, target: float) -> float:
    """Return what to multiply the KL weight by."""
    if kl > 1.3 * target:
        return 1.5
    return 1 / 1.5 if kl < 0.7 * target else 1.0
