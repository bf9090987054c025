"""Soft Actor-Critic (Haarnoja et al. 2018) on random crops (RAD, Laskin et al. 2020)."""

from __future__ import annotations

import copy
import math
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from robolearn.algos.base import Algorithm, Metrics
from robolearn.algos.optim import Adam, initialise, minimise, track
from robolearn.core.errors import InputError
from robolearn.core.settings import Count, Natural, Positive, Share
from robolearn.core.spec import Box, Spec
from robolearn.data.replay import Batch, Fresh, Needs
from robolearn.nets.heads import Forecast, TwinCritics, squashed_gaussian
from robolearn.nets.network import PolicyNetwork
from robolearn.nets.normaliser import Moments
from robolearn.nets.settings import PolicySettings

# A bold start: quick rates and targets, with weights kept small so that they cannot memorise the
# first few episodes. That finds a skill early, but is too noisy to perfect it.
_BOLD_SPEED, _BOLD_DECAY = 3.0, 0.3
_BOLD_STAGES = 8  # it fades in stages, because each needs a CUDA graph of its own


class SacRadConfig(PolicySettings):
    warmup_steps: Natural = 200
    """Steps of random actions before the first update."""
    updates_per_step: Positive = 1.0
    """The cap on updates for each step in real time, and their exact number in lockstep."""
    replay_size: Annotated[int, Field(ge=100)] = 100_000
    """How many of the newest readings are trained on. The default shrinks if it does not fit."""
    batch_size: Annotated[int, Field(ge=2, le=65536)] = 64
    """Transitions in each update."""
    discount: Share = 0.98
    """The weight of a reward one step later."""
    n_step: Annotated[int, Field(ge=1, le=100)] = 5
    """How many real rewards a target adds up before it relies on the critics."""
    recency: Annotated[float, Field(ge=0, le=8)] = 1.0
    """Draw a step in proportion to its place in the replay to this power. 0 is uniform."""
    scale_rewards: bool = True
    """Divide rewards by their deviation so far, so that their units do not matter."""
    forecast_width: Annotated[int, Field(ge=0, le=4096)] = 64
    """Units of a model that tells the critics what an action will change. At 0 there is none."""
    wary_actor: bool = False
    """Have the actor follow the lower critic, as targets do, and not the mean of both."""
    critic_rate: Positive = 1e-3
    """The learning rate of the critics and of that model."""
    encoder_rate: Positive = 3e-4
    """The encoder's learning rate."""
    encoder_delay: Natural = 4500
    """Updates before the encoder starts to learn, while the critics have nothing to teach it."""
    actor_rate: Positive = 1e-3
    """The actor's learning rate."""
    temperature_rate: Positive = 1e-3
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

    @staticmethod
    def recipe(spec: Spec, device: torch.device) -> dict[str, Any]:
        if not isinstance(spec.action, Box):
            raise InputError(
                "sac-rad needs continuous actions, and this robot's are discrete",
                "Use a robot whose action space is a box",
            )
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
        super().__init__()
        self._config = config
        self.needs = Needs(**config.model_dump(include=set(Needs.__dataclass_fields__)))
        self.policy = PolicyNetwork(spec, config)
        encoder, actions = self.policy.encoder, self.policy.view.action_size
        features, width = encoder.size, config.forecast_width
        self.forecast = Forecast(features, actions, width) if width else None
        self.critics = TwinCritics(2 * features if width else features, actions, config)
        self.rewards = Moments(1)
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
        self.temperature_optimiser = Adam([self.log_temperature], config.temperature_rate, 0.5)

    def observe(self, fresh: Fresh[Tensor]) -> None:
        # Colours freeze when training starts. A target grows in the frame as the robot improves,
        # and would be dimmed for no longer being rare.
        self.policy.normaliser.add(fresh.readings, colours=self.updates == 0)
        if len(fresh.rewards):
            self.rewards.add(fresh.rewards[:, None])

    def plan(self) -> Plan:
        config, boldness = self._config, 0.0
        if self.updates < config.bold_updates:
            boldness = 1 - (self.updates / config.bold_updates) ** 2
        return Plan(
            round(boldness * _BOLD_STAGES) / _BOLD_STAGES,
            encoders_turn=self.updates >= config.encoder_delay,
            actors_turn=self.updates % config.actor_every == 0,
        )

    def learn(self, batch: Batch[Tensor], plan: Plan) -> Metrics:
        critic_tau = self._set_rates(plan.boldness)
        temperature = self.log_temperature.detach().exp()
        seen = self.policy.normaliser(batch.before, augment=True)
        with torch.set_grad_enabled(plan.encoders_turn):
            features = self.policy.encoder(*seen, learning=True)
        metrics = self._update_critics(batch, features, temperature)
        if plan.actors_turn:
            metrics |= self._update_actor(features.detach(), temperature)
            track(self.target_critics, self.critics, critic_tau)
            if self.target_encoder is not None:
                track(self.target_encoder, self.policy.encoder, self._config.encoder_tau)
        return metrics

    def _set_rates(self, boldness: float) -> float:
        """Return this update's critic_tau."""
        config, speed = self._config, 1 + (_BOLD_SPEED - 1) * boldness
        self.actor_optimiser.rate = speed * config.actor_rate
        self.critic_optimiser.rate = self.forecast_optimiser.rate = speed * config.critic_rate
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
        reward = batch.reward
        if self._config.scale_rewards:
            reward = reward * _reward_scale(self.rewards)
        return soft_target(reward, batch.discount, values, alpha * log_prob), features

    def _update_actor(self, features: Tensor, temperature: Tensor) -> Metrics:
        action, log_prob = self._sample(features)
        values = self.critics(self._with_forecast(features, action), action)
        value = values.amin(0) if self._config.wary_actor else values.mean(0)
        actor_loss = (temperature * log_prob - value).mean()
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


def _reward_scale(rewards: Moments) -> Tensor:
    """A reward that hardly varies, such as one for staying alive, is measured by its size."""
    spread = (rewards.variance + (0.1 * rewards.mean).square()).sqrt()
    return torch.where(spread > 0, 1 / spread, 1).float()
