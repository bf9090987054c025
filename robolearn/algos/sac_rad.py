"""Soft Actor-Critic (Haarnoja et al. 2018) on random crops (RAD, Laskin et al. 2020)."""

from __future__ import annotations

import copy
import math
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from robolearn.algos.base import Algorithm, Metrics, ReplaySettings
from robolearn.algos.optim import Adam, initialise, minimise, soft_update
from robolearn.core.settings import LIVE, Count, Natural, Positive, Rate, Share, Weight
from robolearn.core.spec import Box, Spec
from robolearn.data.batch import Batch, Transitions
from robolearn.nets.actors import SquashedActor
from robolearn.nets.critics import Critics, LatentDynamics
from robolearn.nets.distributions import squashed_gaussian
from robolearn.nets.settings import SquashedSettings

# A bold start: quick rates and targets, with weights kept small so that they cannot memorise the
# first few episodes. That finds a skill early, but is too noisy to perfect it.
_BOLD_SPEED, _BOLD_DECAY = 3.0, 0.3
_BOLD_STAGES = 8  # it fades in stages, because each needs a CUDA graph of its own


class SacRadConfig(ReplaySettings, SquashedSettings):
    n_step: Annotated[int, Field(ge=1, le=100)] = 5
    """How many real rewards a target adds up before it relies on the critics."""
    recency: Annotated[float, Field(ge=0, le=8)] = 1.0
    """Draw a step in proportion to its place in the replay to this power. 0 is uniform."""
    forecast_width: Annotated[int, Field(ge=0, le=4096)] = 64
    """Units of a model that tells the critics what an action will change. At 0 there is none."""
    wary_actor: bool = False
    """Have the actor follow the lower critic, as targets do, and not the mean of both."""
    imitation: Annotated[Weight, LIVE] = 10.0
    """How strongly the actor is drawn to what a person did. At 0, only the critics lead it."""
    encoder_rate: Rate = 3e-4
    """The encoder's learning rate."""
    encoder_delay: Natural = 4500
    """Updates before the encoder starts to learn, while the critics have nothing to teach it."""
    temperature_rate: Rate = 1e-3
    """The learning rate of the temperature's logarithm."""
    initial_temperature: Positive = 0.2
    """The weight of entropy against reward at the start."""
    target_entropy: Annotated[float, Field(lt=math.log(2))] = -0.75
    """The entropy for each action that the temperature is tuned to keep. Higher explores more."""
    critic_tau: Share = 0.03
    """How far the target critics move towards the critics each time."""
    encoder_tau: Share = 1.0
    """The same for the target encoder. At 1 there is none, which saves a third of the encoding."""
    bold_updates: Natural = 4500
    """Start bold, and fade to the rates and critic_tau above over this many updates."""
    actor_every: Count = 1
    """Update the actor, the temperature and the targets once in this many updates."""


class Plan(NamedTuple):
    boldness: float
    encoders_turn: bool
    actors_turn: bool


class SacRad(Algorithm):
    Config = SacRadConfig
    config: SacRadConfig
    takes = "continuous actions"
    recordable = shares_updates = True

    @staticmethod
    def fits(spec: Spec) -> bool:
        return isinstance(spec.action, Box)

    @staticmethod
    def recipe(spec: Spec, device: torch.device) -> dict[str, Any]:
        if not spec.cameras:
            return {"batch_size": 256, "n_step": 3, "target_entropy": -1}
        recipe: dict[str, Any] = {}
        if spec.state_size == 0:  # only a stack shows speed
            recipe |= {"frame_stack": 3}
        if device.type == "cuda":
            recipe |= {"image_size": 72, "frame_stack": 3, "channels": 32, "width": 256}
            recipe |= {"batch_size": 256}
        return recipe

    def __init__(self, spec: Spec, config: SacRadConfig, device: torch.device) -> None:
        super().__init__(spec, config, device, SquashedActor)
        encoder, actions = self.policy.encoder, self.policy.preprocessor.action_size
        features, width = encoder.size, config.forecast_width
        self.forecast = LatentDynamics(features, actions, width) if width else None
        self.critics = Critics(2, 2 * features if width else features, actions, config)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.initial_temperature)))
        self._target_entropy = config.target_entropy * actions
        initialise(self)
        self.target_critics = copy.deepcopy(self.critics)
        self.target_encoder = copy.deepcopy(encoder) if config.encoder_tau < 1 else None
        self.to(device)

        self.critic_optimiser = Adam(self.critics.parameters(), config.critic_rate)
        forecast_weights = self.forecast.parameters() if self.forecast else ()
        self.forecast_optimiser = Adam(forecast_weights, config.critic_rate)
        self.encoder_optimiser = Adam(encoder.parameters(), config.encoder_rate)
        self.actor_optimiser = Adam(self.policy.actor.parameters(), config.actor_rate)
        self.temperature_optimiser = Adam(
            [self.log_temperature], config.temperature_rate, betas=(0.5, 0.999)
        )

    @property
    def needs(self) -> Transitions:
        wanted = self.config.model_dump(include=set(Transitions.__dataclass_fields__))
        return Transitions(mean_action=True, **wanted)

    def plan(self) -> Plan:
        config, boldness = self.config, 0.0
        if self.updates < config.bold_updates:
            boldness = 1 - (self.updates / config.bold_updates) ** 2
        return Plan(
            round(boldness * _BOLD_STAGES) / _BOLD_STAGES,
            encoders_turn=self.updates >= config.encoder_delay and config.shared_encoder_learns,
            actors_turn=self.updates % config.actor_every == 0,
        )

    def learn(self, batch: Batch[Tensor], plan: Plan) -> Metrics:
        critic_tau = self._set_rates(plan.boldness)
        temperature = self.log_temperature.detach().exp()
        seen = self.policy.normaliser(batch.before, augment=True)
        with torch.set_grad_enabled(plan.encoders_turn):
            features = self.policy.encoder(*seen, learning=not self.config.freeze_actor)
        metrics = self._update_critics(batch, features, temperature)
        if plan.actors_turn:
            metrics |= self._update_actor(batch, features.detach(), temperature)
            soft_update(self.target_critics, self.critics, critic_tau)
            if self.target_encoder is not None:
                soft_update(self.target_encoder, self.policy.encoder, self.config.encoder_tau)
        return metrics

    def _set_rates(self, boldness: float) -> float:
        """Return this update's critic_tau."""
        config, speed = self.config, 1 + (_BOLD_SPEED - 1) * boldness
        self.actor_optimiser.rate = speed * config.actor_pace
        self.critic_optimiser.rate = self.forecast_optimiser.rate = speed * config.critic_pace
        self.encoder_optimiser.rate = config.encoder_rate
        self.temperature_optimiser.rate = 0 if config.freeze_actor else config.temperature_rate
        self.critic_optimiser.decay = self.actor_optimiser.decay = boldness * _BOLD_DECAY
        return min(1.0, speed * config.critic_tau)

    def _update_critics(self, batch: Batch[Tensor], features: Tensor, alpha: Tensor) -> Metrics:
        target, next_features = self._target(batch, alpha)
        before, losses = features.detach(), {}
        if self.forecast is not None:
            change = self.forecast(before, batch.action)
            losses["forecast_loss"] = functional.mse_loss(change, next_features - before)
            features = torch.cat([features, change.detach()], 1)
        values = self.critics(features, batch.action)
        losses["critic_loss"] = (values - target).square().mean(1).sum()
        optimisers = [self.critic_optimiser, self.forecast_optimiser]
        if features.requires_grad:
            optimisers.append(self.encoder_optimiser)
        minimise(list(losses.values()), *optimisers)
        return {name: each.detach() for name, each in (losses | {"value": values.mean()}).items()}

    @torch.no_grad()
    def _target(self, batch: Batch[Tensor], alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the critics should say, and the features of the next reading."""
        seen = self.policy.normaliser(batch.after, augment=True)
        features = self.policy.encoder(*seen)
        action, log_prob = self._sample(features)
        slow = features if self.target_encoder is None else self.target_encoder(*seen)
        values = self.target_critics(self._with_forecast(slow, action), action)
        reward = batch.reward * self.reward_scale(size_counts=0.1)
        return soft_target(reward, batch.discount, values, alpha * log_prob), features

    def _update_actor(self, batch: Batch[Tensor], features: Tensor, temperature: Tensor) -> Metrics:
        action, log_prob = self._sample(features)
        values = self.critics(self._with_forecast(features, action), action)
        value = values.amin(0) if self.config.wary_actor else values.mean(0)
        astray = (action - batch.shown).square().mean(1) * batch.is_shown
        actor_loss = (temperature * log_prob - value + self.config.imitation * astray).mean()
        entropy = -log_prob.detach().mean()
        temperature_loss = self.log_temperature.exp() * (entropy - self._target_entropy)
        minimise([actor_loss, temperature_loss], self.actor_optimiser, self.temperature_optimiser)
        return {"actor_loss": actor_loss.detach(), "entropy": entropy, "temperature": temperature}

    def _with_forecast(self, features: Tensor, action: Tensor) -> Tensor:
        if self.forecast is None:
            return features
        return torch.cat([features, self.forecast(features, action)], 1)

    def _sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.policy.actor(features)
        sample, log_prob = squashed_gaussian(mean, log_std, torch.randn_like(mean))
        return sample.tanh(), log_prob


def soft_target(reward: Tensor, discount: Tensor, values: Tensor, penalty: Tensor) -> Tensor:
    """The discount is 0 after a true ending only, so a time limit still bootstraps."""
    return reward + discount * (values.amin(0) - penalty)
