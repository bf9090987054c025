"""Deep Deterministic Policy Gradient (Lillicrap et al. 2015)."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from robolearn.algos.base import Algorithm, BatchSize, Metrics, ReplaySettings
from robolearn.algos.optim import Adam, initialise, minimise, soft_update
from robolearn.core.settings import LIVE, Count, Natural, Rate, Share, Weight
from robolearn.core.spec import Box, Spec
from robolearn.data.batch import Batch, Transitions
from robolearn.nets.actors import DeterministicActor
from robolearn.nets.critics import Critics
from robolearn.nets.settings import DeterministicSettings

ActorUpdate = Literal["inject", "backpropagate", "regress"]

_REGRESSION_STRIDE = 0.1


class DdpgConfig(ReplaySettings, DeterministicSettings):
    layer_norm: bool = False
    warmup_steps: Natural = 1000
    batch_size: BatchSize = 128
    discount: Annotated[float, Field(gt=0, lt=1)] = 0.98
    actor_rate: Rate = 3e-4
    encoder_rate: Rate = 3e-4
    """The encoder's learning rate."""
    rate_decay: Annotated[Weight, LIVE] = 1e-5
    """After t updates, learning rates are divided by 1 + t times this."""
    gradient_clip: Weight = 1.0
    """The longest that a network's gradient may be. 0 is no limit."""
    critic_decay: Weight = 0.0
    """The L2 penalty on the critic's weights."""
    target_tau: Share = 0.005
    """How far the target networks move towards the trained ones each time."""
    target_every: Count = 1
    """Move them once in this many updates."""
    critic_steps: Annotated[Count, LIVE] = 1
    """Updates of the critic for each one of the actor."""
    actor_update: ActorUpdate = "backpropagate"
    """Inject the critic's gradient at the action, go through the critic, or regress uphill."""
    lowest_reward: Annotated[float, Field(lt=0)] | None = None
    """If rewards lie between this and 0, clip targets to what they can add up to."""
    absorbing: bool = False
    """Value a terminal step as if its reward came for ever."""


class Ddpg(Algorithm):
    Config = DdpgConfig
    config: DdpgConfig
    takes = "continuous actions"
    recordable = shares_updates = True
    age: Tensor  # `updates`, where a recorded update can read it

    @staticmethod
    def fits(spec: Spec) -> bool:
        return isinstance(spec.action, Box)

    def __init__(self, spec: Spec, config: DdpgConfig, device: torch.device) -> None:
        super().__init__(spec, config, device, DeterministicActor)
        encoder, actor = self.policy.encoder, self.policy.actor
        self.critic = Critics(1, encoder.size, self.policy.preprocessor.action_size, config)
        initialise(self)
        self.target_encoder, self.target_actor, self.target_critic = map(
            copy.deepcopy, (encoder, actor, self.critic)
        )
        self.register_buffer("age", torch.zeros((), dtype=torch.int64))
        self.to(device)
        clip, decay = config.gradient_clip, config.critic_decay
        self.actor_optimiser = Adam(actor.parameters(), config.actor_rate, clip=clip)
        self.encoder_optimiser = Adam(encoder.parameters(), config.encoder_rate, clip=clip)
        self.critic_optimiser = Adam(
            self.critic.parameters(), config.critic_rate, clip=clip, l2=decay
        )

    @property
    def needs(self) -> Transitions:
        wanted = self.config.model_dump(include=set(Transitions.__dataclass_fields__))
        return Transitions(n_step=1, **wanted)

    def plan(self) -> tuple[bool, bool]:
        """Whether it is the actor's turn, and the targets'."""
        count = self.updates + 1
        return count % self.config.critic_steps == 0, count % self.config.target_every == 0

    def learn(self, batch: Batch[Tensor], plan: tuple[bool, bool]) -> Metrics:
        config, policy, (actors_turn, targets_turn) = self.config, self.policy, plan
        self._set_rates()
        seen = policy.normaliser(batch.before, augment=True)
        features = policy.encoder(*seen, learning=not config.freeze_actor)
        value = self.critic(features, batch.action)[0]
        critic_loss = (value - self._target(batch)).square().mean()
        minimise([critic_loss], self.critic_optimiser, self.encoder_optimiser)
        metrics = {"critic_loss": critic_loss.detach(), "value": value.detach().mean()}
        if actors_turn and not config.freeze_actor:
            features = features.detach()
            loss = actor_loss(
                policy.actor(features), lambda a: self.critic(features, a)[0], config.actor_update
            )
            minimise([loss], self.actor_optimiser)
            metrics["actor_loss"] = loss.detach()
        if targets_turn:
            soft_update(self.target_encoder, policy.encoder, config.target_tau)
            soft_update(self.target_actor, policy.actor, config.target_tau)
            soft_update(self.target_critic, self.critic, config.target_tau)
        return metrics

    def _set_rates(self) -> None:
        config = self.config
        decay = 1 / (1 + config.rate_decay * self.age)
        self.age += 1
        self.actor_optimiser.rate = decay * config.actor_pace
        self.critic_optimiser.rate = decay * config.critic_pace
        self.encoder_optimiser.rate = decay * (config.encoder_rate * config.shared_encoder_learns)

    @torch.no_grad()
    def _target(self, batch: Batch[Tensor]) -> Tensor:
        features = self.target_encoder(*self.policy.normaliser(batch.after, augment=True))
        later = self.target_critic(features, self.target_actor(features))[0]
        scale = self.reward_scale(size_counts=0.1)
        return scale * target(batch.reward, batch.discount, later / scale, self.config)


def target(reward: Tensor, discount: Tensor, later: Tensor, config: DdpgConfig) -> Tensor:
    """Return what the critic should say, in the units of the rewards."""
    horizon, value = 1 / (1 - config.discount), reward + discount * later
    if config.absorbing:
        value = torch.where(discount == 0, horizon * reward, value)
    if config.lowest_reward is not None:
        value = value.clamp(horizon * config.lowest_reward, 0)
    return value


def actor_loss(action: Tensor, value_of: Callable[[Tensor], Tensor], mode: ActorUpdate) -> Tensor:
    if mode == "backpropagate":
        return -value_of(action).mean()
    probe = action.detach().requires_grad_()
    [slope] = torch.autograd.grad(value_of(probe).sum(), probe)
    if mode == "inject":
        return -(slope * action).sum(1).mean()
    uphill = action.detach() + _REGRESSION_STRIDE * slope
    return 0.5 * (action - uphill).square().sum(1).mean()
