"""Q-functions, and the latent dynamics model whose prediction they can take as an input."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from robolearn.nets.mlp import MlpEnsemble, make_network
from robolearn.nets.settings import PolicySettings


class Critics(nn.Module):
    """An ensemble of Q-functions."""

    def __init__(self, copies: int, features: int, actions: int, settings: PolicySettings) -> None:
        super().__init__()
        self.layers = make_network("critic", copies, features + actions, 1, settings)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Return the values, as (copies, batch)."""
        return self.layers(torch.cat([features, action], 1)).squeeze(2)


class LatentDynamics(nn.Module):
    """Predicts how an action will change the features.

    Every step shows what an action does, so that is learned long before what the action is worth.
    Given the prediction, the critics need only learn which changes are good.
    """

    _ACTION_GAIN = 4.0  # or the features would drown the action

    def __init__(self, features: int, actions: int, width: int) -> None:
        super().__init__()
        self.layers = MlpEnsemble(1, features + actions, features, PolicySettings(width=width))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        return self.layers(torch.cat([features, action * self._ACTION_GAIN], 1)).squeeze(0)
