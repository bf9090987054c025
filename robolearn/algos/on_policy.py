"""What the algorithms that learn from rollouts share: a base class, advantages, and losses.

The robot does not wait for the learner, so a rollout may come from a behaviour policy μ that is a
few updates older than the learner's policy π. V-trace and importance weights correct for this lag.
"""

from __future__ import annotations

import copy
import math
from abc import abstractmethod
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from robolearn.algos.base import Algorithm, AlgorithmSettings, BatchSize, Metrics
from robolearn.algos.optim import Adam, initialise, minimise
from robolearn.algos.returns import effective_sample_share, vtrace
from robolearn.core.settings import Natural, Weight
from robolearn.core.spec import Spec
from robolearn.data.batch import ReplayedRollout, Rollout, Rollouts
from robolearn.data.preprocessing import Inputs
from robolearn.nets.actors import Actor
from robolearn.nets.distributions import Distribution
from robolearn.nets.mlp import make_network
from robolearn.nets.network import PolicyNetwork
from robolearn.nets.settings import Width

SegmentSteps = Annotated[int, Field(ge=1, le=1000)]
TraceDecay = Annotated[float, Field(ge=0, le=1)]

_MAX_LOG_RATIO = 20.0


class RolloutSettings(AlgorithmSettings):
    width: Width = 64
    rollout_steps: BatchSize = 2048
    """The number of new steps in each rollout, counted over all robots."""
    entropy_weight: Weight = 0.0
    """The entropy coefficient: the weight of the bonus that keeps the policy random."""
    gradient_clip: Weight = 0.5
    """The largest gradient norm of each network. 0 turns gradient clipping off."""
    weight_decay: Weight = 0.0
    """The L2 penalty on the networks' weights. The log standard deviation is exempt."""


class OnPolicySettings(RolloutSettings):
    max_lag: Natural = 2
    """Drop steps from a policy that is more than this many updates behind the learner's."""
    trace_decay: TraceDecay = 0.95
    """The λ of GAE and V-trace. 1 relies on the rewards alone, and 0 on the value function."""


class Critic(nn.Module):
    """A value network with an encoder of its own. It shares only the policy's normaliser."""

    def __init__(self, policy: PolicyNetwork, outputs: int = 1) -> None:
        super().__init__()
        self._normalise = policy.normaliser.forward  # a submodule would be saved a second time
        self.encoder = copy.deepcopy(policy.encoder)
        self.layers = make_network("critic", 1, self.encoder.size, outputs, policy.settings)
        initialise(self)

    def forward(self, inputs: Inputs[Tensor], learning: bool = False) -> Tensor:
        features = self.encoder(*self._normalise(inputs, augment=False), learning=learning)
        return self.layers(features).squeeze(0)


class RolloutSamples(NamedTuple):
    """A rollout's usable steps, evaluated by the old policy: the one that an update starts from."""

    observation: Inputs[Tensor]
    action: Tensor  # as sampled, before clipping
    old_policy: Distribution
    old_log_prob: Tensor
    lag_weight: Tensor  # min(1, old policy / behaviour policy)
    advantage: Tensor
    value_target: Tensor

    def rows(self, chosen: Tensor) -> RolloutSamples:
        observation = self.observation.map(lambda part: part[chosen])
        rest = (part[chosen] for part in self[3:])
        return RolloutSamples(observation, self.action[chosen], self.old_policy.rows(chosen), *rest)

    def ratio(self, policy: Distribution) -> Tensor:
        """Return each action's probability under `policy` over that under the old policy."""
        return (policy.log_prob(self.action) - self.old_log_prob).clamp(max=_MAX_LOG_RATIO).exp()

    def surrogate(self, policy: Distribution, entropy_weight: float) -> Tensor:
        """Return the unclipped surrogate objective, with the entropy bonus."""
        objective = (self.lag_weight * self.ratio(policy) * self.advantage).mean()
        return objective + entropy_weight * policy.entropy().mean()


class RolloutAlgorithm(Algorithm):
    """An actor and a critic, each with an optimiser. A subclass implements `train_on_rollout`."""

    config: RolloutSettings
    critic: nn.Module
    has_actor_optimiser: ClassVar[bool] = True

    def __init__(
        self,
        spec: Spec,
        config: RolloutSettings,
        device: torch.device,
        actor: type[Actor] | None = None,
    ) -> None:
        super().__init__(spec, config, device, actor)
        self.build_networks(spec)
        self.to(device)
        clip, l2 = config.gradient_clip, config.weight_decay
        if self.has_actor_optimiser:
            weights = self.policy.parameters()
            self.actor_optimiser = Adam(weights, config.actor_rate, clip=clip, l2=l2)
        self.critic_optimiser = Adam(self.critic.parameters(), config.critic_rate, clip=clip, l2=l2)

    def build_networks(self, spec: Spec) -> None:
        initialise(self)
        self.critic = Critic(self.policy)

    @property
    def needs(self) -> Rollouts:
        options = {"warmup_steps", "segment_steps", "max_lag", "replay_ratio", "replay_size"}
        return Rollouts(self.config.rollout_steps, **self.config.model_dump(include=options))

    def learn(self, batch: Rollout[Tensor], plan: None) -> Metrics:
        if self.has_actor_optimiser:
            self.actor_optimiser.rate = self.config.actor_pace
        self.critic_optimiser.rate = self.config.critic_pace
        self._train_actor_layers(False)
        metrics = self.train_on_rollout(batch)
        if not isinstance(batch, ReplayedRollout):
            self._update_running_statistics(batch.seen)
        return metrics

    @abstractmethod
    def train_on_rollout(self, rollout: Rollout[Tensor]) -> Metrics: ...

    def _train_actor_layers(self, mode: bool) -> nn.Module:
        """Dropout or batch statistics in a user's actor would look like a change of policy.

        The rest of the actor stays in training mode, which cuDNN needs to train a GRU.
        """
        return self.policy.actor.get_submodule("layers").train(mode)

    @torch.no_grad()
    def _update_running_statistics(self, observation: Inputs[Tensor]) -> None:
        """Update running statistics after the gradient steps, so that ratios start at 1."""
        if not self.config.freeze_actor:
            inputs = self.policy.normaliser(observation, augment=False)
            self._train_actor_layers(True)(self.policy.encoder(*inputs, learning=True))
        if isinstance(self.critic, Critic) and not self.config.freeze_critic:
            self.critic(observation, learning=True)

    def rewards_and_discounts(self, rollout: Rollout[Tensor]) -> tuple[Tensor, Tensor]:
        """Return both for each step. Rewards are scaled so that values are of the order of 1."""
        config, reward = self.config, rollout.reward
        if config.scale_rewards and self.reward_source is None:
            reward = reward * self.reward_scale() * math.sqrt(max(1 - config.discount, 1e-3))
        return reward, config.discount * rollout.continues

    @torch.no_grad()
    def compute_advantages(
        self, rollout: Rollout[Tensor], trace_decay: float
    ) -> tuple[RolloutSamples, Metrics]:
        """Compute value targets and normalised advantages with GAE, corrected by V-trace."""
        policy, value = self.policy(rollout.seen), self.critic(rollout.seen)[:, 0]
        log_prob = policy.log_prob(rollout.sample)
        ratio = importance_ratio(log_prob, rollout)
        target, advantage = vtrace(*self.rewards_and_discounts(rollout), value, ratio, trace_decay)
        samples = RolloutSamples(
            rollout.seen, rollout.sample, policy, log_prob, ratio.clamp(max=1), advantage, target
        ).rows(rollout.drawn)
        std, mean = self.all_reduce.std_mean(samples.advantage)
        samples = samples._replace(advantage=(samples.advantage - mean) / (std + 1e-8))
        return samples, rollout_metrics(rollout, ratio, value, policy.entropy())

    def minibatches(self, samples: RolloutSamples, size: int) -> list[RolloutSamples]:
        """Shuffle and split into parts of about `size`. Every learner gets as many parts."""
        order = torch.randperm(len(samples.action), device=samples.action.device)
        count = self.all_reduce.minimum(max(1, len(order) // size))
        return [samples.rows(rows) for rows in order.tensor_split(count)]

    def value_loss(self, samples: RolloutSamples) -> Tensor:
        return (self.critic(samples.observation)[:, 0] - samples.value_target).square().mean()

    def update_critic(self, samples: RolloutSamples, epochs: int, batch_size: int) -> Metrics:
        for _ in range(epochs):
            for minibatch in self.minibatches(samples, batch_size):
                loss = self.value_loss(minibatch)
                minimise([loss], self.critic_optimiser)
        return {"critic_loss": loss.detach()}


def importance_ratio(log_prob: Tensor, rollout: Rollout[Tensor]) -> Tensor:
    """Return π/μ for each step, and 0 where no policy sampled the action."""
    log_ratio = (log_prob.detach() - rollout.log_prob).clamp(max=_MAX_LOG_RATIO)
    return log_ratio.exp() * rollout.drawn


def rollout_metrics(
    rollout: Rollout[Tensor], ratio: Tensor, value: Tensor, entropy: Tensor
) -> Metrics:
    return {
        "effective_sample_share": effective_sample_share(ratio[rollout.drawn]),
        "value": value.detach()[rollout.moved].mean(),
        "entropy": entropy.detach()[rollout.moved].mean(),
    }
