"""Actor-Critic with Experience Replay (Wang et al. 2016), for a single discrete action."""

from __future__ import annotations

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from robolearn.algos.base import BatchSize, Metrics, ReplaySize
from robolearn.algos.on_policy import (
    Critic,
    RolloutAlgorithm,
    RolloutSettings,
    SegmentSteps,
    importance_ratio,
    rollout_metrics,
)
from robolearn.algos.optim import initialise, minimise, soft_update, target_network
from robolearn.algos.returns import retrace
from robolearn.core.settings import LIVE, Natural, Positive, Rate, Share, Weight
from robolearn.core.spec import Discrete, Spec
from robolearn.data.batch import ReplayedRollout, Rollout

_MIN_PROBABILITY = 1e-8  # the gradients divide by probabilities


class AcerConfig(RolloutSettings):
    warmup_steps: Natural = 500
    rollout_steps: BatchSize = 80
    entropy_weight: Weight = 0.01
    actor_rate: Rate = 1e-4
    segment_steps: SegmentSteps = 10
    """The most steps in a robot's trajectory segment, and so in a Retrace return."""
    replay_ratio: Annotated[float, Field(ge=0, le=100), LIVE] = 4.0
    """The number of off-policy updates from the replay buffer after each on-policy update."""
    replay_size: ReplaySize = 20_000
    """The capacity of the replay buffer, in readings. The default shrinks if it does not fit."""
    truncation: Positive = 1.2
    """Truncate importance weights at this value. The bias correction makes up for the rest."""
    trust_region: Positive = 1.0
    """The trust region δ: the most that a step may add to the KL from the average policy."""
    average_tau: Share = 0.005
    """The soft-update coefficient τ with which the average policy follows the policy."""


class Acer(RolloutAlgorithm):
    Config = AcerConfig
    config: AcerConfig
    takes = "a single discrete choice"

    @staticmethod
    def fits(spec: Spec) -> bool:
        return isinstance(spec.action, Discrete) and len(spec.action.counts) == 1

    def build_networks(self, spec: Spec) -> None:
        assert isinstance(spec.action, Discrete)
        initialise(self)
        self.critic = Critic(self.policy, outputs=spec.action.counts[0])
        self.average_encoder = target_network(self.policy.encoder)
        self.average_actor = target_network(self.policy.actor)

    def train_on_rollout(self, rollout: Rollout[Tensor]) -> Metrics:
        config, moved = self.config, rollout.moved
        policy, q_values = self.policy(rollout.seen), self.critic(rollout.seen)
        probs, q_taken = policy.heads[0].exp(), q_values.gather(1, rollout.action)[:, 0]
        with torch.no_grad():
            value = (probs * q_values).sum(1)
            ratio = importance_ratio(policy.log_prob(rollout.sample), rollout)
            q_retrace = retrace(*self.rewards_and_discounts(rollout), value, q_taken, ratio)
            # Where no policy sampled the action, the whole gradient is the bias correction.
            behaviour = rollout.distribution.exp() * rollout.drawn[:, None]
            log_prob_gradient = bias_correction_weights(probs, behaviour, config.truncation)
            log_prob_gradient *= q_values - value[:, None]
            truncated = ratio.clamp(max=config.truncation) * (q_retrace - value)
            log_prob_gradient.scatter_add_(1, rollout.sample, truncated[:, None])
            gradient = self._trust_region_gradient(rollout, probs, log_prob_gradient)
        actor_loss = -(gradient * probs).sum(1)[moved].mean()
        critic_loss = functional.huber_loss(q_taken[moved], q_retrace[moved])
        minimise([actor_loss, critic_loss], self.actor_optimiser, self.critic_optimiser)
        soft_update(self.average_encoder, self.policy.encoder, config.average_tau)
        soft_update(self.average_actor, self.policy.actor, config.average_tau)
        metrics = {"critic_loss": critic_loss.detach()}
        if isinstance(rollout, ReplayedRollout):
            return metrics
        return rollout_metrics(rollout, ratio, value, policy.entropy()) | metrics

    def _trust_region_gradient(
        self, rollout: Rollout[Tensor], probs: Tensor, log_prob_gradient: Tensor
    ) -> Tensor:
        """Return the gradient for the probabilities, with the entropy bonus, after projection."""
        probs = probs.clamp(min=_MIN_PROBABILITY)
        gradient = log_prob_gradient / probs - self.config.entropy_weight * (probs.log() + 1)
        features = self.average_encoder(*self.policy.normaliser(rollout.seen, augment=False))
        average_probs = self.average_actor(features).heads[0].exp()
        return project_to_trust_region(gradient, -average_probs / probs, self.config.trust_region)


def bias_correction_weights(probs: Tensor, behaviour: Tensor, truncation: float) -> Tensor:
    """Return the probability of each action that truncating its importance weight leaves out."""
    return (probs - truncation * behaviour).relu()


def project_to_trust_region(gradient: Tensor, kl_gradient: Tensor, limit: float) -> Tensor:
    """Remove the part of each row that would raise the KL divergence by more than `limit`."""
    excess = ((kl_gradient * gradient).sum(1) - limit) / kl_gradient.square().sum(1)
    return gradient - excess.relu()[:, None] * kl_gradient
