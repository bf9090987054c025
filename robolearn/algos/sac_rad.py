"""Soft Actor-Critic (Haarnoja et al. 2018) on random crops (RAD, Laskin et al. 2020)."""

from __future__ import annotations

import copy
import math
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from robolearn.algos.base import Algorithm, Metrics
from robolearn.algos.optim import Adam, initialise, minimise, track
from robolearn.core.errors import InputError
from robolearn.core.settings import Count, Natural, Positive, Share
from robolearn.core.spec import Box, Spec
from robolearn.data.replay import Batch, Needs
from robolearn.data.view import Inputs
from robolearn.nets.heads import TwinCritics, squashed_gaussian
from robolearn.nets.policy import PolicyNetwork
from robolearn.nets.settings import PolicySettings

# A bold start: quick rates and targets, with critics kept small so that they cannot memorise the
# first few episodes. That finds a skill early, but is too noisy to perfect it.
_BOLD_SPEED, _BOLD_DECAY = 3.0, 0.3


class SacRadConfig(PolicySettings):
    warmup_steps: Natural = 200
    """Steps of random actions before the first update."""
    updates_per_step: Positive = 2.0
    """The cap on updates for each step in real time, and their exact number in lockstep."""
    replay_size: Annotated[int, Field(ge=100)] = 100_000
    """How many of the newest readings are trained on. The default shrinks if it does not fit."""
    batch_size: Annotated[int, Field(ge=2, le=65536)] = 64
    """Transitions in each update."""
    discount: Share = 0.98
    """The weight of a reward one step later."""
    n_step: Annotated[int, Field(ge=1, le=100)] = 5
    """How many real rewards a target adds up before it relies on the critics."""
    critic_rate: Positive = 1e-3
    """The critics' learning rate."""
    action_gain: Positive = 4.0
    """Multiplies the action where it enters the critics, so that other inputs do not drown it."""
    encoder_rate: Positive = 3e-4
    """The encoder's learning rate."""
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
    bold_updates: Natural = 9000
    """Start bold, and fade to the rates and critic_tau above over this many updates."""
    actor_every: Count = 1
    """Update the actor, the temperature and the targets once in this many updates."""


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
            return {"batch_size": 256, "updates_per_step": 1.0, "n_step": 3, "target_entropy": -1}
        recipe: dict[str, Any] = {}
        if spec.state_size == 0:  # only a stack shows speed
            recipe |= {"frame_stack": 3}
        if device.type == "cuda":
            recipe |= {"image_size": 72, "frame_stack": 3, "channels": 32, "width": 256}
            recipe |= {"batch_size": 256, "updates_per_step": 4.0}
        return recipe

    def __init__(self, spec: Spec, config: SacRadConfig, device: torch.device) -> None:
        super().__init__()
        self._config = config
        self.needs = Needs(**config.model_dump(include=set(Needs.__dataclass_fields__)))
        self.policy = PolicyNetwork(spec, config)
        encoder, actions = self.policy.encoder, self.policy.view.action_size
        self.critics = TwinCritics(encoder.size, actions, config.action_gain, config)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.initial_temperature)))
        self._target_entropy = config.target_entropy * actions
        initialise(self)
        self.target_critics = copy.deepcopy(self.critics)
        self.target_encoder = copy.deepcopy(encoder) if config.encoder_tau < 1 else None
        self.to(device)

        self.critic_optimiser = Adam(self.critics.parameters(), config.critic_rate)
        self.encoder_optimiser = Adam(encoder.parameters(), config.encoder_rate)
        self.actor_optimiser = Adam(self.policy.actor.parameters(), config.actor_rate)
        self.temperature_optimiser = Adam([self.log_temperature], config.temperature_rate, 0.5)

    def observe(self, fresh: Inputs[Tensor]) -> None:
        # Colours freeze when training starts. A target grows in the frame as the robot improves,
        # and would be dimmed for no longer being rare.
        self.policy.normaliser.add(fresh, colours=self.updates == 0)

    def update(self, batch: Batch[Tensor]) -> Metrics:
        critic_tau = self._follow_schedule()
        temperature = self.log_temperature.detach().exp()
        target = self._target(batch, temperature)
        seen = self.policy.normaliser(batch.before, augment=True)
        features = self.policy.encoder(*seen, learning=True)
        values = self.critics(features, batch.action)
        critic_loss = (values - target).square().mean(1).sum()
        minimise(critic_loss, self.critic_optimiser, self.encoder_optimiser)

        metrics = {"critic_loss": critic_loss.detach(), "value": values.detach().mean()}
        if self.updates % self._config.actor_every == 0:
            metrics |= self._update_actor(features.detach(), temperature)
            track(self.target_critics, self.critics, critic_tau)
            if self.target_encoder is not None:
                track(self.target_encoder, self.policy.encoder, self._config.encoder_tau)
        self.updates += 1
        return metrics

    def _follow_schedule(self) -> float:
        """Set this update's rates, and return its critic_tau."""
        config = self._config
        boldness = 0.0
        if self.updates < config.bold_updates:
            boldness = 1 - (self.updates / config.bold_updates) ** 2
        speed = 1 + (_BOLD_SPEED - 1) * boldness
        self.actor_optimiser.rate = speed * config.actor_rate
        self.critic_optimiser.rate = speed * config.critic_rate
        self.critic_optimiser.decay = boldness * _BOLD_DECAY
        return min(1.0, speed * config.critic_tau)

    @torch.no_grad()
    def _target(self, batch: Batch[Tensor], temperature: Tensor) -> Tensor:
        seen = self.policy.normaliser(batch.after, augment=True)
        features = self.policy.encoder(*seen)
        action, log_prob = self._sample(features)
        if self.target_encoder is not None:
            features = self.target_encoder(*seen)
        return soft_target(batch, self.target_critics(features, action), log_prob, temperature)

    def _update_actor(self, features: Tensor, temperature: Tensor) -> Metrics:
        action, log_prob = self._sample(features)
        actor_loss = (temperature * log_prob - self.critics(features, action).amin(0)).mean()
        entropy = -log_prob.detach().mean()
        temperature_loss = self.log_temperature.exp() * (entropy - self._target_entropy)
        minimise(actor_loss + temperature_loss, self.actor_optimiser, self.temperature_optimiser)
        return {"actor_loss": actor_loss.detach(), "entropy": entropy, "temperature": temperature}

    def _sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.policy.actor(features)
        sample, log_prob = squashed_gaussian(mean, log_std, torch.randn_like(mean))
        return sample.tanh(), log_prob


def soft_target(batch: Batch[Tensor], values: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """The batch's discount is 0 after a true ending only, so a time limit still bootstraps."""
    return batch.reward + batch.discount * (values.amin(0) - alpha * log_prob)
