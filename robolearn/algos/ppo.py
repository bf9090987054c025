"""Proximal Policy Optimisation in its two forms: a clipped objective, and a KL penalty.

`ppo` clips (Schulman et al. 2017). `dppo` has an adaptive KL penalty, with a hinge and an early
stop (Heess et al. 2017). Both take their ratios to the policy at the start of the update, and not
to the behaviour policy, which may lag (decoupled PPO, Hilton et al. 2021).
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from robolearn.algos.base import BatchSize, Metrics
from robolearn.algos.on_policy import OnPolicySettings, RolloutAlgorithm, RolloutSamples
from robolearn.algos.optim import minimise
from robolearn.core.settings import Count, Positive, Rate, Share, Weight
from robolearn.core.spec import Spec
from robolearn.data.batch import NewData, Rollout

_KL_WEIGHT_RANGE = (1e-3, 1e3)  # bounded, so that it can always recover within a few dozen updates


class PpoConfig(OnPolicySettings):
    actor_rate: Rate = 3e-4
    batch_size: BatchSize = 128
    """The minibatch size: transitions in each gradient step."""
    epochs: Count = 5
    """The number of passes over each rollout."""
    ratio_clip: Share = 0.2
    """The clip range ε: probability ratios are clipped to between 1 - ε and 1 + ε."""


class Ppo(RolloutAlgorithm):
    Config = PpoConfig
    config: PpoConfig
    shares_updates = True

    def train_on_rollout(self, rollout: Rollout[Tensor]) -> Metrics:
        config = self.config
        samples, metrics = self.compute_advantages(rollout, config.trace_decay)
        for _ in range(config.epochs):
            for batch in self.minibatches(samples, config.batch_size):
                policy = self.policy(batch.observation)
                clipped = clipped_objective(batch.ratio(policy), batch.advantage, config.ratio_clip)
                objective = batch.lag_weight * clipped + config.entropy_weight * policy.entropy()
                actor_loss, critic_loss = -objective.mean(), self.value_loss(batch)
                minimise([actor_loss, critic_loss], self.actor_optimiser, self.critic_optimiser)
        kl = batch.old_policy.kl(policy)
        last = {"actor_loss": actor_loss, "critic_loss": critic_loss, "kl": kl}
        return metrics | {name: value.detach().mean() for name, value in last.items()}


def clipped_objective(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


class DppoConfig(OnPolicySettings):
    actor_rate: Rate = 3e-4
    policy_steps: Count = 30
    """The most gradient steps that the policy takes on each whole rollout."""
    value_epochs: Count = 10
    """The number of passes that the value function makes over each rollout."""
    batch_size: BatchSize = 128
    """The minibatch size: transitions in each gradient step of the value function."""
    target_kl: Rate = 0.01
    """The KL divergence by which each update should change the policy."""
    initial_kl_weight: Positive = 1.0
    """The initial coefficient of the KL penalty. It adapts after each update."""
    hinge_weight: Weight = 1000.0
    """The coefficient of a further, squared penalty on KL divergence beyond twice the target."""
    reward_clip: Weight = 0.0
    """Clip rewards to this size, in the robot's units. 0 turns reward clipping off."""


class Dppo(RolloutAlgorithm):
    Config = DppoConfig
    config: DppoConfig
    shares_updates = True
    kl_weight: Tensor

    def build_networks(self, spec: Spec) -> None:
        super().build_networks(spec)
        self.register_buffer("kl_weight", torch.tensor(self.config.initial_kl_weight))

    def observe(self, new_data: NewData[Tensor]) -> Metrics:
        return super().observe(replace(new_data, rewards=self._clip_rewards(new_data.rewards)))

    def train_on_rollout(self, rollout: Rollout[Tensor]) -> Metrics:
        config, rollout = self.config, replace(rollout, reward=self._clip_rewards(rollout.reward))
        samples, metrics = self.compute_advantages(rollout, config.trace_decay)
        metrics |= self._update_actor(samples)
        return metrics | self.update_critic(samples, config.value_epochs, config.batch_size)

    def _update_actor(self, samples: RolloutSamples) -> Metrics:
        config = self.config
        for steps in range(config.policy_steps + 1):
            policy = self.policy(samples.observation)
            local = samples.old_policy.kl(policy).mean()
            # The value is the mean over all learners, so that they stop together.
            kl = local + (self.all_reduce.mean([local])[0] - local).detach()
            if steps == config.policy_steps or kl > 4 * config.target_kl or config.freeze_actor:
                break
            objective = samples.surrogate(policy, config.entropy_weight)
            minimise([kl_penalty(kl, self.kl_weight, config) - objective], self.actor_optimiser)
        if not config.freeze_actor:
            factor = kl_weight_factor(kl.item(), config.target_kl)
            self.kl_weight.mul_(factor).clamp_(*_KL_WEIGHT_RANGE)
        metrics = {"kl": kl.detach(), "policy_steps": kl.new_tensor(steps)}
        return metrics | {"kl_weight": self.kl_weight.clone()}

    def _clip_rewards(self, rewards: Tensor) -> Tensor:
        limit = self.config.reward_clip
        return rewards.clamp(-limit, limit) if limit else rewards


def kl_penalty(kl: Tensor, weight: Tensor, config: DppoConfig) -> Tensor:
    return weight * kl + config.hinge_weight * (kl - 2 * config.target_kl).relu().square()


def kl_weight_factor(kl: float, target: float) -> float:
    """Return what to multiply the KL penalty's coefficient by after an update."""
    if kl > 1.3 * target:
        return 1.5
    return 1 / 1.5 if kl < 0.7 * target else 1.0
