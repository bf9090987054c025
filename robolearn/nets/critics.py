"""Q-functions, and the latent dynamics model through which an actor can look ahead."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from robolearn.nets.mlp import make_network, smooth_mlp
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
    """A world model in the encoder's features: what an action changes, earns and risks."""

    change_scale: Tensor
    _RARELY = -5.0  # the logit of termination, before any has been seen

    def __init__(self, features: int, actions: int, width: int) -> None:
        super().__init__()
        self.layers = smooth_mlp(features + actions, features + 2, width)
        self.register_buffer("change_scale", torch.ones(features))

    def forward(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next features, the mean reward of a step, and the logit of termination."""
        outputs = self.layers(torch.cat([features, action], 1))
        change, reward, termination = outputs.split([features.shape[1], 1, 1], 1)
        next_features = torch.addcmul(features, change, self.change_scale)
        return next_features, reward.squeeze(1), termination.squeeze(1) + self._RARELY
