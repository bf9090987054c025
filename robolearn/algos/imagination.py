"""Trains a latent dynamics model, and rolls a policy out in it (stochastic value gradients).

One step of a robot hardly changes its value, so critics learn slowly which action is better. What
an action does shows at every step, so a model learns that first, and its gradient guides the actor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from robolearn.algos.feature_cache import Encoded
from robolearn.algos.returns import n_step_td_target
from robolearn.nets.critics import LatentDynamics

_LEAST_CHANGE, _MOMENTUM = 0.02, 0.02  # of a standardised feature; of the changes' running size
_HUBER = 0.3  # a feature jumps when its object leaves the frame, and that must not dominate


class Imagined(NamedTuple):
    """Actions that the actor took in the model, with targets for the critics."""

    features: Tensor
    action: Tensor
    target: Tensor


class Outlook(NamedTuple):
    """The actor's sampled first action, and its soft value. All three carry gradients."""

    action: Tensor
    log_prob: Tensor
    value: Tensor


class Imagination(nn.Module):
    """A step of the model is one n-step transition, in which the action is held."""

    def __init__(self, dynamics: LatentDynamics, discount: float, n_step: int) -> None:
        super().__init__()
        self.dynamics, self._discount = dynamics, discount**n_step
        self._steps = sum(discount**step for step in range(n_step))

    def loss(self, batch: Encoded) -> Tensor:
        features, scale = batch.features.detach(), self.dynamics.change_scale
        size = (batch.next_features - features).square().mean(0).sqrt()
        scale.lerp_(size + _LEAST_CHANGE, _MOMENTUM)
        predicted, reward, termination = self.dynamics(features, batch.action)
        pair, terminated = (predicted / scale, batch.next_features / scale), batch.discount == 0
        loss = functional.smooth_l1_loss(*pair, reduction="none", beta=_HUBER).mean(1)
        loss = loss + (reward - batch.reward / self._steps).square()
        loss = loss + functional.softplus(termination) - termination * terminated  # cross-entropy
        # A transition that a time limit cut short spans fewer steps than the model predicts.
        return (loss * (batch.discount < self._discount + 1e-5)).mean()

    def roll_out(
        self,
        features: Tensor,
        horizon: int,
        alpha: Tensor,
        policy: Callable[[Tensor], tuple[Tensor, Tensor]],
        critic: Callable[[Tensor, Tensor], Tensor],
    ) -> tuple[Outlook, Imagined]:
        """Follow `policy` for `horizon` steps, and let `critic` value all that comes after."""
        steps = []
        for _ in range(horizon):
            action, log_prob = policy(features)
            next_features, reward, termination = self.dynamics(features, action)
            discount = self._discount * torch.sigmoid(-termination)
            steps.append((features, action, log_prob, self._steps * reward, discount))
            features = next_features
        action, log_prob = policy(features)
        value, rows = critic(features, action) - alpha * log_prob, []
        for features, action, log_prob, reward, discount in reversed(steps):
            q = n_step_td_target(reward, discount, value)
            value = q - alpha * log_prob
            rows.append((features.detach(), action.detach(), q.detach()))
        return Outlook(action, log_prob, value), Imagined(*map(torch.cat, zip(*rows, strict=True)))
