"""SPIRAL (Ganin et al. 2018): A3C with a recurrent, autoregressive policy and a GAN's reward.

The discriminator that scores each episode's last frame is in `image_reward.py`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from robolearn.algos.a3c import A3c, A3cConfig
from robolearn.algos.base import BatchSize, Metrics
from robolearn.algos.image_reward import RewardKind
from robolearn.algos.optim import initialise
from robolearn.core.settings import Rate, Share, Weight
from robolearn.core.spec import Discrete, Spec
from robolearn.data.batch import Rollout
from robolearn.nets.actors import SequentialActor
from robolearn.nets.settings import SequentialSettings, Width


class SpiralConfig(A3cConfig, SequentialSettings):
    reward: RewardKind = "discriminator"
    width: Width = 128
    rollout_steps: BatchSize = 160
    discount: Share = 0.99
    entropy_weight: Weight = 0.03
    gradient_clip: Weight = 40.0
    actor_rate: Rate = 1e-3
    critic_rate: Rate = 1e-3


class Spiral(A3c):
    Config = SpiralConfig
    config: SpiralConfig
    takes = "discrete actions and a camera"
    shares_updates = False
    value_weight = 0.25

    @staticmethod
    def fits(spec: Spec) -> bool:
        return isinstance(spec.action, Discrete) and bool(spec.cameras)

    @staticmethod
    def recipe(spec: Spec, device: torch.device) -> dict[str, Any]:
        """Use whole feature maps, because a few keypoints cannot describe a drawing."""
        return {"keypoints": "maps", "image_size": 32, "channels": 4, "crop": 0, "depth": 1}

    def __init__(self, spec: Spec, config: SpiralConfig, device: torch.device) -> None:
        super().__init__(spec, config, device, SequentialActor)
        assert isinstance(spec.action, Discrete)
        self._head_names = spec.action.names or range(len(spec.action.counts))

    def build_networks(self, spec: Spec) -> None:
        self.critic = nn.Linear(self.config.width, 1)  # a value head on the actor's context
        initialise(self)

    def train_on_rollout(self, rollout: Rollout[Tensor]) -> Metrics:
        actor = self.policy.actor
        assert isinstance(actor, SequentialActor)
        context = actor.context(self.policy.features(rollout.seen), rollout.moved, rollout.memory)
        policy, value = actor(context, rollout.sample), self.critic(context.relu())[:, 0]
        entropies = policy.entropies().detach()[rollout.moved].mean(0)
        by_head = {f"entropy_{n}": e for n, e in zip(self._head_names, entropies, strict=True)}
        return self.update_on(rollout, policy, value) | by_head
