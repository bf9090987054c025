"""Deep Deterministic Policy Gradient (Lillicrap et al. 2015)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from robolearn.algos.base import Algorithm, BatchSize, Metrics, ReplaySettings
from robolearn.algos.optim import Adam, initialise, minimise, soft_update, target_network
from robolearn.algos.returns import n_step_td_target
from robolearn.core.settings import LIVE, Count, Natural, Rate, Share, Weight
from robolearn.core.spec import Box, Spec
from robolearn.data.batch import Batch, Transitions
from robolearn.nets.actors import DeterministicActor
from robolearn.nets.critics import Critics
from robolearn.nets.settings import DeterministicSettings

ActorUpdate = Literal["inject", "backpropagate", "regress"]

_REGRESSION_STEP_SIZE = 0.1


class DdpgConfig(ReplaySettings, DeterministicSettings):
    layer_norm: bool = False
    warmup_steps: Natural = 1000
    batch_size: BatchSize = 128
    discount: Annotated[float, Field(gt=0, lt=1)] = 0.98
    actor_rate: Rate = 3e-4
    encoder_rate: Rate = 3e-4
    """The encoder's learning rate."""
    rate_decay: Annotated[Weight, LIVE] = 1e-5
    """Learning rate decay: after t updates, the rates are divided by 1 + t times this."""
    gradient_clip: Weight = 1.0
    """The largest gradient norm of each network. 0 turns gradient clipping off."""
    critic_decay: Weight = 0.0
    """The L2 penalty (weight decay) on the critic's weights."""
    target_tau: Share = 0.005
    """The soft-update coefficient τ: how far the target networks move in each of their updates."""
    target_every: Count = 1
    """Update the target networks once in this many updates."""
    critic_steps: Annotated[Count, LIVE] = 1
    """The policy delay: the number of critic updates for each actor update."""
    actor_update: ActorUpdate = "backpropagate"
    """Backpropagate through the critic, inject its action gradient, or regress along that."""
    lowest_reward: Annotated[float, Field(lt=0)] | None = None
    """If rewards lie between this and 0, clip TD targets to the range of possible returns."""
    absorbing: bool = False
    """Treat a terminal state as absorbing, so that its reward repeats for ever."""


class Plan(NamedTuple):
    update_actor: bool
    update_targets: bool


class Ddpg(Algorithm):
    Config = DdpgConfig
    config: DdpgConfig
    takes = "continuous actions"
    recordable = shares_updates = True
    age: Tensor  # the number of updates, as a tensor so that a CUDA graph can read it

    @staticmethod
    def fits(spec: Spec) -> bool:
        return isinstance(spec.action, Box)

    def __init__(self, spec: Spec, config: DdpgConfig, device: torch.device) -> None:
        super().__init__(spec, config, device, DeterministicActor)
        encoder, actor = self.policy.encoder, self.policy.actor
        self.critic = Critics(1, encoder.size, self.policy.preprocessor.action_size, config)
        initialise(self)
        self.target_encoder = target_network(encoder)
        self.target_actor = target_network(actor)
        self.target_critic = target_network(self.critic)
        self.register_buffer("age", torch.zeros((), dtype=torch.int64))
        self.to(device)

        clip, l2 = config.gradient_clip, config.critic_decay
        self.actor_optimiser = Adam(actor.parameters(), config.actor_rate, clip=clip)
        self.encoder_optimiser = Adam(encoder.parameters(), config.encoder_rate, clip=clip)
        self.critic_optimiser = Adam(self.critic.parameters(), config.critic_rate, clip=clip, l2=l2)

    @property
    def needs(self) -> Transitions:
        options = self.config.model_dump(include=set(Transitions.__dataclass_fields__))
        return Transitions(n_step=1, **options)

    def plan(self) -> Plan:
        count = self.updates + 1
        return Plan(count % self.config.critic_steps == 0, count % self.config.target_every == 0)

    def learn(self, batch: Batch[Tensor], plan: Plan) -> Metrics:
        config, policy = self.config, self.policy
        self._decay_learning_rates()
        observation = policy.normaliser(batch.before, augment=True)
        features = policy.encoder(*observation, learning=not config.freeze_actor)
        metrics = self._update_critic(batch, features)
        if plan.update_actor and not config.freeze_actor:
            metrics |= self._update_actor(features.detach())
        if plan.update_targets:
            soft_update(self.target_encoder, policy.encoder, config.target_tau)
            soft_update(self.target_actor, policy.actor, config.target_tau)
            soft_update(self.target_critic, self.critic, config.target_tau)
        return metrics

    def _update_critic(self, batch: Batch[Tensor], features: Tensor) -> Metrics:
        q = self.critic(features, batch.action)[0]
        with torch.no_grad():
            next_features = self.target_encoder(*self.policy.normaliser(batch.after, augment=True))
            next_q = self.target_critic(next_features, self.target_actor(next_features))[0]
            scale = self.reward_scale(size_counts=0.1)
            target = scale * td_target(batch.reward, batch.discount, next_q / scale, self.config)
        loss = (q - target).square().mean()
        minimise([loss], self.critic_optimiser, self.encoder_optimiser)
        return {"critic_loss": loss.detach(), "value": q.detach().mean()}

    def _update_actor(self, features: Tensor) -> Metrics:
        action = self.policy.actor(features)
        loss = actor_loss(action, lambda a: self.critic(features, a)[0], self.config.actor_update)
        minimise([loss], self.actor_optimiser)
        return {"actor_loss": loss.detach()}

    def _decay_learning_rates(self) -> None:
        config = self.config
        decay = 1 / (1 + config.rate_decay * self.age)
        self.age += 1
        self.actor_optimiser.rate = decay * config.actor_pace
        self.critic_optimiser.rate = decay * config.critic_pace
        self.encoder_optimiser.rate = decay * (config.encoder_rate * config.shared_encoder_learns)


def td_target(reward: Tensor, discount: Tensor, next_q: Tensor, config: DdpgConfig) -> Tensor:
    """Compute the one-step TD target, in the units of the rewards."""
    horizon, target = 1 / (1 - config.discount), n_step_td_target(reward, discount, next_q)
    if config.absorbing:
        target = torch.where(discount == 0, horizon * reward, target)
    if config.lowest_reward is not None:
        target = target.clamp(horizon * config.lowest_reward, 0)
    return target


def actor_loss(action: Tensor, critic: Callable[[Tensor], Tensor], mode: ActorUpdate) -> Tensor:
    """Return a loss whose gradient is the deterministic policy gradient, up to a factor."""
    if mode == "backpropagate":
        return -critic(action).mean()
    probe = action.detach().requires_grad_()
    [action_gradient] = torch.autograd.grad(critic(probe).sum(), probe)
    if mode == "inject":
        return -(action_gradient * action).sum(1).mean()
    better_action = action.detach() + _REGRESSION_STEP_SIZE * action_gradient
    return 0.5 * (action - better_action).square().sum(1).mean()
