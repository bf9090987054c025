"""Soft Actor-Critic (Haarnoja et al. 2018) with random crops (RAD, Laskin et al. 2020).

It adds n-step TD targets, a behaviour cloning loss on demonstrations and interventions, a
learning-rate schedule, and a latent dynamics model whose prediction the critics see. `--preset
paper` gives the published algorithm.
"""

from __future__ import annotations

import math
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from robolearn.algos.base import Algorithm, Metrics, ReplaySettings
from robolearn.algos.optim import Adam, initialise, minimise, soft_update, target_network
from robolearn.algos.returns import n_step_td_target
from robolearn.core.settings import LIVE, Count, Natural, Positive, Rate, Share, Weight
from robolearn.core.spec import Box, Spec
from robolearn.data.batch import Batch, Transitions
from robolearn.nets.actors import SquashedActor
from robolearn.nets.critics import Critics, LatentDynamics
from robolearn.nets.distributions import squashed_gaussian
from robolearn.nets.settings import SquashedSettings

# High learning rates and a fast target network find a skill early but cannot refine it, so they
# decay. Until then, weight decay keeps the networks from memorising the first few episodes.
_INITIAL_RATE_FACTOR, _INITIAL_WEIGHT_DECAY = 3.0, 0.3
_SCHEDULE_STAGES = 8  # the decay is stepwise because each rate needs a CUDA graph of its own


class SacRadConfig(ReplaySettings, SquashedSettings):
    n_step: Annotated[int, Field(ge=1, le=100)] = 5
    """The n of the n-step returns: how many rewards a TD target sums before it bootstraps."""
    recency: Annotated[float, Field(ge=0, le=8)] = 1.0
    """Sample a step by its place in the replay buffer to this power. 0 is uniform sampling."""
    forecast_width: Annotated[int, Field(ge=0, le=4096)] = 64
    """Hidden units of the latent dynamics model that informs the critics. At 0 there is none."""
    wary_actor: bool = False
    """Train the actor on the minimum of the two critics, as in standard SAC, not on their mean."""
    imitation: Annotated[Weight, LIVE] = 10.0
    """The weight of the behaviour cloning loss on demonstrations and interventions."""
    encoder_rate: Rate = 3e-4
    """The encoder's learning rate."""
    encoder_delay: Natural = 4500
    """Keep the encoder frozen for this many updates. Except for keypoints, it is 0."""
    temperature_rate: Rate = 1e-3
    """The learning rate of the entropy temperature (alpha)."""
    initial_temperature: Positive = 0.2
    """The initial entropy temperature (alpha): the weight of entropy against reward."""
    target_entropy: Annotated[float, Field(lt=math.log(2))] = -0.75
    """The target entropy for each action dimension. A higher value explores more."""
    critic_tau: Share = 0.03
    """The soft-update coefficient τ of the critics' target networks."""
    encoder_tau: Share = 1.0
    """The τ of the encoder's target network. At 1 there is none, which saves an encoder pass."""
    bold_updates: Natural = 4500
    """Learning rates and critic_tau start at three times their value, and decay for this long."""
    actor_every: Count = 1
    """Update the actor, the temperature and the target networks once in this many updates."""

    @model_validator(mode="before")
    @classmethod
    def _train_other_encoders_at_once(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Only the keypoint encoder gives useful features before it is trained."""
        is_keypoints = values.get("encoder", "keypoints") == "keypoints"
        return values if is_keypoints else {"encoder_delay": 0} | values


class Plan(NamedTuple):
    schedule: float  # of the learning rates: it falls from 1 at the start to 0
    update_encoder: bool
    update_actor: bool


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
        if spec.state_size == 0:  # without a state, only a frame stack shows velocity
            recipe |= {"frame_stack": 3}
        if device.type == "cuda":
            recipe |= {"image_size": 72, "frame_stack": 3, "channels": 32, "width": 256}
            recipe |= {"batch_size": 256}
        return recipe

    def __init__(self, spec: Spec, config: SacRadConfig, device: torch.device) -> None:
        super().__init__(spec, config, device, SquashedActor)
        encoder, actions = self.policy.encoder, self.policy.preprocessor.action_size
        features, width = encoder.size, config.forecast_width
        # Checkpoints store the latent dynamics model under the name `forecast`.
        self.forecast = LatentDynamics(features, actions, width) if width else None
        self.critics = Critics(2, 2 * features if width else features, actions, config)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.initial_temperature)))
        self._target_entropy = config.target_entropy * actions
        initialise(self)
        self.target_critics = target_network(self.critics)
        self.target_encoder = target_network(encoder) if config.encoder_tau < 1 else None
        self.to(device)

        self.critic_optimiser = Adam(self.critics.parameters(), config.critic_rate)
        dynamics_weights = self.forecast.parameters() if self.forecast else ()
        self.forecast_optimiser = Adam(dynamics_weights, config.critic_rate)
        self.encoder_optimiser = Adam(encoder.parameters(), config.encoder_rate)
        self.actor_optimiser = Adam(self.policy.actor.parameters(), config.actor_rate)
        self.temperature_optimiser = Adam(
            [self.log_temperature], config.temperature_rate, betas=(0.5, 0.999)
        )

    @property
    def needs(self) -> Transitions:
        options = self.config.model_dump(include=set(Transitions.__dataclass_fields__))
        return Transitions(mean_action=True, **options)

    def plan(self) -> Plan:
        config, schedule = self.config, 0.0
        if self.updates < config.bold_updates:
            schedule = 1 - (self.updates / config.bold_updates) ** 2
        return Plan(
            round(schedule * _SCHEDULE_STAGES) / _SCHEDULE_STAGES,
            update_encoder=self.updates >= config.encoder_delay and config.shared_encoder_learns,
            update_actor=self.updates % config.actor_every == 0,
        )

    def learn(self, batch: Batch[Tensor], plan: Plan) -> Metrics:
        critic_tau = self._apply_schedule(plan.schedule)
        alpha = self.log_temperature.detach().exp()
        observation = self.policy.normaliser(batch.before, augment=True)
        with torch.set_grad_enabled(plan.update_encoder):
            features = self.policy.encoder(*observation, learning=not self.config.freeze_actor)
        metrics = self._update_critics(batch, features, alpha)
        if plan.update_actor:
            metrics |= self._update_actor(batch, features.detach(), alpha)
            soft_update(self.target_critics, self.critics, critic_tau)
            if self.target_encoder is not None:
                soft_update(self.target_encoder, self.policy.encoder, self.config.encoder_tau)
        return metrics

    def _update_critics(self, batch: Batch[Tensor], features: Tensor, alpha: Tensor) -> Metrics:
        target, next_features = self._td_target(batch, alpha)
        detached, losses = features.detach(), {}
        if self.forecast is not None:
            change = self.forecast(detached, batch.action)
            losses["forecast_loss"] = functional.mse_loss(change, next_features - detached)
            features = torch.cat([features, change.detach()], 1)
        q = self.critics(features, batch.action)
        losses["critic_loss"] = (q - target).square().mean(1).sum()
        optimisers = [self.critic_optimiser, self.forecast_optimiser]
        if features.requires_grad:
            optimisers.append(self.encoder_optimiser)
        minimise(list(losses.values()), *optimisers)
        return {name: value.detach() for name, value in (losses | {"value": q.mean()}).items()}

    @torch.no_grad()
    def _td_target(self, batch: Batch[Tensor], alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the n-step TD target. Return it with the features of the next observation."""
        observation = self.policy.normaliser(batch.after, augment=True)
        features = target_features = self.policy.encoder(*observation)
        action, log_prob = self._sample_action(features)
        if self.target_encoder is not None:
            target_features = self.target_encoder(*observation)
        next_q = self.target_critics(self._with_dynamics(target_features, action), action)
        next_value = next_q.amin(0) - alpha * log_prob
        n_step_return = batch.reward * self.reward_scale(size_counts=0.1)
        return n_step_td_target(n_step_return, batch.discount, next_value), features

    def _update_actor(self, batch: Batch[Tensor], features: Tensor, alpha: Tensor) -> Metrics:
        action, log_prob = self._sample_action(features)
        q = self.critics(self._with_dynamics(features, action), action)
        q = q.amin(0) if self.config.wary_actor else q.mean(0)
        bc_loss = (action - batch.shown).square().mean(1) * batch.is_shown  # behaviour cloning
        actor_loss = (alpha * log_prob - q + self.config.imitation * bc_loss).mean()
        entropy = -log_prob.detach().mean()
        alpha_loss = self.log_temperature.exp() * (entropy - self._target_entropy)
        minimise([actor_loss, alpha_loss], self.actor_optimiser, self.temperature_optimiser)
        return {"actor_loss": actor_loss.detach(), "entropy": entropy, "temperature": alpha}

    def _apply_schedule(self, schedule: float) -> float:
        """Set this update's learning rates and weight decay, and return its `critic_tau`."""
        config, factor = self.config, 1 + (_INITIAL_RATE_FACTOR - 1) * schedule
        self.actor_optimiser.rate = factor * config.actor_pace
        self.critic_optimiser.rate = self.forecast_optimiser.rate = factor * config.critic_pace
        self.encoder_optimiser.rate = config.encoder_rate
        self.temperature_optimiser.rate = 0 if config.freeze_actor else config.temperature_rate
        self.critic_optimiser.decay = self.actor_optimiser.decay = schedule * _INITIAL_WEIGHT_DECAY
        return min(1.0, factor * config.critic_tau)

    def _with_dynamics(self, features: Tensor, action: Tensor) -> Tensor:
        """Append the change in the features that the latent dynamics model predicts."""
        if self.forecast is None:
            return features
        return torch.cat([features, self.forecast(features, action)], 1)

    def _sample_action(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return a reparameterised sample of the policy, and its log-probability."""
        mean, log_std = self.policy.actor(features)
        sample, log_prob = squashed_gaussian(mean, log_std, torch.randn_like(mean))
        return sample.tanh(), log_prob
