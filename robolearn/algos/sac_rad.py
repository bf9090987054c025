"""Soft Actor-Critic (Haarnoja et al. 2018) from pixels, with n-step targets and imitation.

`--preset paper` gives SAC-RAD (Laskin et al. 2020), whose critics train the encoder on random
crops. The default recipe trains the encoder apart, updates on cached features, and lets the actor
look ahead through a learned model, as SAC-SVG does (Amos et al. 2021).
"""

from __future__ import annotations

import copy
import math
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from robolearn.algos.base import Algorithm, BatchSize, Metrics, ReplaySettings
from robolearn.algos.feature_cache import Encoded, FeatureCache
from robolearn.algos.imagination import Imagination, Imagined, Outlook
from robolearn.algos.migration import fold_forecast
from robolearn.algos.optim import Adam, initialise, minimise, soft_update, target_network
from robolearn.algos.representation import Representation
from robolearn.algos.returns import n_step_td_target
from robolearn.core.settings import LIVE, Count, Natural, Positive, Rate, Share, Weight
from robolearn.core.spec import Box, Spec
from robolearn.data.batch import Batch, NewData, Transitions
from robolearn.data.preprocessing import Inputs
from robolearn.nets.actors import SquashedActor
from robolearn.nets.critics import Critics, LatentDynamics
from robolearn.nets.distributions import squashed_gaussian
from robolearn.nets.settings import SquashedSettings

_CACHED_BATCHES = 64
_MIXTURE_RATE = 0.02
_LONGEST_WAIT = 7
_FORESIGHT = 2.0  # seconds over which rewards count; a longer horizon adds up the camera's noise


class SacRadConfig(ReplaySettings, SquashedSettings):
    n_step: Annotated[int, Field(ge=1, le=100)] = 5
    """The n of the n-step returns: how many rewards a TD target sums before it bootstraps."""
    recency: Annotated[float, Field(ge=0, le=8)] = 1.0
    """Sample a step by its place in the replay buffer to this power. 0 is uniform sampling."""
    reward_priority: Annotated[float, Field(ge=0, le=100)] = 0.0
    """How much more often the heatmaps encoder trains on steps with an unusual reward."""
    reward_lookahead: Annotated[int, Field(ge=0, le=200)] = 0
    """Up to how many steps ahead the heatmaps encoder predicts a reward, given the state then."""
    cached_updates: Annotated[int, Field(ge=1, le=256)] = 2
    """Actor and critic steps on cached features, for each step of the heatmaps encoder."""
    cached_batch_size: BatchSize = 128
    """The minibatch size of those steps."""
    model_horizon: Annotated[int, Field(ge=0, le=32)] = 0
    """How many n-step transitions the actor looks ahead through a learned model. 0 is plain SAC."""
    model_rate: Rate = 1e-2
    """The learning rate of that model."""
    pessimism: Annotated[float, Field(ge=0, le=1)] = 1.0
    """1 takes the lower of the two critics (clipped double Q-learning), and 0 takes their mean."""
    imitation: Annotated[Weight, LIVE] = 10.0
    """The weight of the behaviour cloning loss on demonstrations and interventions."""
    encoder_rate: Rate = 3e-4
    """The encoder's learning rate."""
    encoder_slowdown: Natural = 0
    """After each so many updates, the encoder skips one more between steps, up to 7. 0: never."""
    weight_decay: Weight = 0.0
    """Decoupled weight decay, as in AdamW."""
    temperature_rate: Rate = 1e-3
    """The learning rate of the entropy temperature (alpha)."""
    initial_temperature: Positive = 0.2
    """The initial entropy temperature (alpha): the weight of entropy against reward."""
    temperature_cap: Weight = 0.0
    """The highest temperature, so that noise is not forced on a robot that it topples. 0: none."""
    target_entropy: Annotated[float, Field(lt=math.log(2))] = -0.75
    """The target entropy for each action dimension. A higher value explores more."""
    critic_tau: Share = 0.03
    """The soft-update coefficient τ of the critics' target networks."""
    encoder_tau: Share = 1.0
    """The τ of the encoder's slow copy, which acts (heatmaps) or gives TD targets (the others)."""
    actor_every: Count = 1
    """Update the actor, the temperature and the target networks once in this many updates."""


class Plan(NamedTuple):
    update_encoder: bool
    update_actor: bool


class SacRad(Algorithm):
    Config = SacRadConfig
    config: SacRadConfig
    takes = "continuous actions"
    recordable = shares_updates = True
    # A model of a few similar takes is wrong beside them, and its gradient leads the actor there.
    # And cloning would copy the last action instead of looking (causal confusion).
    demonstration_recipe = MappingProxyType({"model_horizon": 0, "action_history": 0})

    @staticmethod
    def fits(spec: Spec) -> bool:
        return isinstance(spec.action, Box)

    @staticmethod
    def recipe(spec: Spec, device: torch.device) -> dict[str, Any]:
        if not spec.cameras:
            return {"batch_size": 256, "n_step": 3, "target_entropy": -1}
        recipe: dict[str, Any] = {"encoder": "heatmaps", "crop": 0, "action_history": 2}
        recipe |= {"batch_size": 32, "reward_priority": 2, "encoder_tau": 0.05, "critic_tau": 0.1}
        recipe |= dict.fromkeys(["encoder_rate", "actor_rate", "critic_rate"], 3e-3)
        recipe |= {"weight_decay": 0.1, "temperature_rate": 3e-3, "temperature_cap": 0.5}
        if spec.state_size:  # joint readings make a model accurate after a few episodes
            recipe |= {"model_horizon": 3, "n_step": 3, "width": 64, "target_entropy": -0.3}
            recipe |= {"landmarks": 8, "reward_lookahead": 40}
        else:  # the camera must also show how the robot itself stands and moves
            recipe |= {"landmarks": 12, "frame_stack": 3, "n_step": 1, "noise_correlation": 0.5}
            recipe |= {"pessimism": 0.5, "target_entropy": 0, "temperature_cap": 0.15}
            recipe |= {"encoder_slowdown": 3000}
            recipe |= {"discount": round(min(max(1 - spec.period / _FORESIGHT, 0.9), 0.99), 3)}
        if device.type == "cuda":
            recipe |= {"image_size": 72, "channels": 32, "width": 256, "batch_size": 128}
            recipe |= {"cached_batch_size": 512, "cached_updates": 8}
        return recipe

    def __init__(self, spec: Spec, config: SacRadConfig, device: torch.device) -> None:
        super().__init__(spec, config, device, SquashedActor)
        encoder, actions = self.policy.encoder, self.policy.preprocessor.action_size
        self.critics = Critics(2, encoder.size, actions, config)
        self.imagination = None
        if config.model_horizon:
            dynamics = LatentDynamics(encoder.size, actions, config.width)
            self.imagination = Imagination(dynamics, config.discount, config.n_step)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.initial_temperature)))
        self._target_entropy = config.target_entropy * actions
        initialise(self)
        self.target_critics = target_network(self.critics)
        self.target_encoder = self.representation = self.cache = None
        if config.encoder == "heatmaps":
            self.representation = Representation(
                copy.deepcopy(encoder.cameras), spec.state_size, config
            )
            self.representation.pull(encoder.cameras, 1.0)  # no landmark is trusted yet
            self.cache = FeatureCache(_CACHED_BATCHES * config.batch_size, encoder.size, actions)
        elif config.encoder_tau < 1:
            self.target_encoder = target_network(encoder)
        self.to(device)
        self.register_load_state_dict_pre_hook(fold_forecast)

        trained: nn.Module = encoder
        mixtures = nn.ModuleList()
        if self.representation:
            trained = nn.ModuleList([self.representation.cameras, self.representation.readout])
            mixtures = self.representation.mixtures
        self.encoder_optimiser = Adam(trained.parameters(), config.encoder_rate)
        self.mixture_optimiser = Adam(mixtures.parameters(), _MIXTURE_RATE)
        self.critic_optimiser = Adam(self.critics.parameters(), config.critic_rate)
        self.model_optimiser = Adam(
            (self.imagination or nn.Module()).parameters(), config.model_rate
        )
        self.actor_optimiser = Adam(self.policy.actor.parameters(), config.actor_rate)
        self.temperature_optimiser = Adam(
            [self.log_temperature], config.temperature_rate, betas=(0.5, 0.999)
        )

    @property
    def needs(self) -> Transitions:
        options = self.config.model_dump(include=set(Transitions.__dataclass_fields__))
        if self.cache is None:  # only the cache undoes the bias of prioritised sampling
            options["reward_priority"] = 0.0
        elif self.reward_source is None:
            options["lookahead"] = self.config.reward_lookahead
        return Transitions(mean_action=True, **options)

    def observe(self, new_data: NewData[Tensor]) -> Metrics:
        # Only random actions show that a camera moves: a skilled robot may hold it still.
        if self.representation and not self.updates:
            self.representation.observe(new_data.cut)
        return super().observe(new_data)

    def plan(self) -> Plan:
        config = self.config
        waits = min(self.updates // (config.encoder_slowdown or math.inf), _LONGEST_WAIT)
        update_encoder = config.shared_encoder_learns and self.updates % (1 + waits) == 0
        return Plan(update_encoder, self.updates % config.actor_every == 0)

    def learn(self, batch: Batch[Tensor], plan: Plan) -> Metrics:
        self._set_rates()
        reward = batch.reward * self.reward_scale(size_counts=0.1)
        if self.cache is None:
            return self._learn_end_to_end(batch, reward, plan)
        metrics = self._update_representation(batch) if plan.update_encoder else {}
        with torch.no_grad():
            observation = self.policy.normaliser(batch.before, augment=False)
            features = self.policy.encoder(*observation, learning=not self.config.freeze_actor)
            next_features = self.policy.features(batch.after)
        self.cache.add(_encoded(batch, features, reward, next_features), batch.weight)
        for _ in range(self.config.cached_updates):
            cached = self.cache.sample(self.config.cached_batch_size)
            metrics |= self._update(cached, cached.next_features, plan.update_actor)
        return metrics

    def _learn_end_to_end(self, batch: Batch[Tensor], reward: Tensor, plan: Plan) -> Metrics:
        """Update as SAC-RAD does, with the critics' gradients training the encoder."""
        encoder = self.policy.encoder
        observation = self.policy.normaliser(batch.before, augment=True)
        with torch.set_grad_enabled(plan.update_encoder):
            features = encoder(*observation, learning=not self.config.freeze_actor)
        with torch.no_grad():
            observation = self.policy.normaliser(batch.after, augment=True)
            next_features = target_features = encoder(*observation)
            if self.target_encoder is not None:
                target_features = self.target_encoder(*observation)
        encoded = _encoded(batch, features, reward, next_features)
        metrics = self._update(encoded, target_features, plan.update_actor)
        if plan.update_actor and self.target_encoder is not None:
            soft_update(self.target_encoder, encoder, self.config.encoder_tau)
        return metrics

    def _update_representation(self, batch: Batch[Tensor]) -> Metrics:
        assert self.representation is not None
        config, scale = self.config, self.reward_scale(size_counts=0.1)
        steps = sum(config.discount**step for step in range(config.n_step))
        centred = (batch.later_reward / steps - self.rewards.mean.squeeze().float()) * scale
        seen = Inputs(batch.after.frames, batch.later_state)
        pictures, state = self.policy.normaliser(seen, augment=True)
        losses = self.representation.losses(pictures, state, centred)
        minimise(list(losses.values()), self.encoder_optimiser, self.mixture_optimiser)
        self.representation.pull(self.policy.encoder.cameras, config.encoder_tau)
        return {name: loss.detach() for name, loss in losses.items()}

    def _update(self, batch: Encoded, target_features: Tensor, update_actor: bool) -> Metrics:
        """Take a step of SAC. The target critics see the next observation as `target_features`."""
        alpha, features = self.log_temperature.detach().exp(), batch.features.detach()
        metrics, outlook, imagined = {}, None, None
        if self.imagination is not None:
            minimise([loss := self.imagination.loss(batch)], self.model_optimiser)
            metrics["model_loss"] = loss.detach()
            outlook, imagined = self.imagination.roll_out(
                features, self.config.model_horizon, alpha, self._sample_action, self._target_value
            )
        metrics |= self._update_critics(batch, target_features, alpha, imagined)
        if update_actor:
            if outlook is None:
                action, log_prob = self._sample_action(features)
                q = self._value(self.critics, features, action)
                outlook = Outlook(action, log_prob, q - alpha * log_prob)
            metrics |= self._update_actor(batch, outlook) | {"temperature": alpha}
            soft_update(self.target_critics, self.critics, self.config.critic_tau)
        return metrics

    def _update_critics(
        self, batch: Encoded, target_features: Tensor, alpha: Tensor, imagined: Imagined | None
    ) -> Metrics:
        with torch.no_grad():
            action, log_prob = self._sample_action(batch.next_features)
            next_value = self._target_value(target_features, action) - alpha * log_prob
            target = n_step_td_target(batch.reward, batch.discount, next_value)
        features, action = batch.features, batch.action
        if imagined is not None:
            pairs = zip((features, action, target), imagined, strict=True)
            features, action, target = map(torch.cat, pairs)
        q = self.critics(features, action)
        loss = (q - target).square().mean(1).sum()
        optimisers = [self.critic_optimiser]
        if features.requires_grad:
            optimisers.append(self.encoder_optimiser)
        minimise([loss], *optimisers)
        return {"critic_loss": loss.detach(), "value": q.detach().mean()}

    def _update_actor(self, batch: Encoded, outlook: Outlook) -> Metrics:
        bc_loss = (outlook.action - batch.shown).square().mean(1) * batch.is_shown  # cloning
        actor_loss = (self.config.imitation * bc_loss - outlook.value).mean()
        entropy = -outlook.log_prob.detach().mean()
        alpha_loss = self.log_temperature.exp() * (entropy - self._target_entropy)
        minimise([actor_loss, alpha_loss], self.actor_optimiser, self.temperature_optimiser)
        if self.config.temperature_cap:
            self.log_temperature.detach().clamp_(max=math.log(self.config.temperature_cap))
        return {"actor_loss": actor_loss.detach(), "entropy": entropy}

    def _set_rates(self) -> None:
        config = self.config
        self.temperature_optimiser.rate = 0 if config.freeze_actor else config.temperature_rate
        for optimiser, rate in (
            (self.encoder_optimiser, config.encoder_rate),
            (self.actor_optimiser, config.actor_pace),
            (self.critic_optimiser, config.critic_pace),
            (self.model_optimiser, 0 if config.freeze_critic else config.model_rate),
        ):
            optimiser.rate, optimiser.decay = rate, config.weight_decay

    def _target_value(self, features: Tensor, action: Tensor) -> Tensor:
        return self._value(self.target_critics, features, action)

    def _value(self, critics: Critics, features: Tensor, action: Tensor) -> Tensor:
        q = critics(features, action)
        return q.mean(0).lerp(q.amin(0), self.config.pessimism)

    def _sample_action(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return a reparameterised sample of the policy, and its log-probability."""
        mean, log_std = self.policy.actor(features)
        sample, log_prob = squashed_gaussian(mean, log_std, torch.randn_like(mean))
        return sample.tanh(), log_prob


def _encoded(batch: Batch[Tensor], features: Tensor, reward: Tensor, after: Tensor) -> Encoded:
    return Encoded(
        features, batch.action, reward, batch.discount, after, batch.shown, batch.is_shown
    )
