"""The networks on top of the encoder's features."""

from __future__ import annotations

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from robolearn.nets.settings import PolicySettings

LOG_STD_MIN, LOG_STD_MAX = -10.0, 2.0
# Added to the actor's raw spread, so that an untrained one has a deviation of 1.
_UNIT_STD = math.atanh(2 * -LOG_STD_MIN / (LOG_STD_MAX - LOG_STD_MIN) - 1)


class Mlps(nn.Module):
    """Several perceptrons with two hidden layers, which run as one batched product a layer."""

    def __init__(self, copies: int, inputs: int, outputs: int, settings: PolicySettings) -> None:
        super().__init__()
        shapes = list(pairwise([inputs, settings.width, settings.width, outputs]))
        self.weights = nn.ParameterList(torch.empty(copies, *shape) for shape in shapes)
        self.biases = nn.ParameterList(torch.empty(copies, 1, shape[1]) for shape in shapes)
        self._layer_norm = settings.layer_norm

    @torch.no_grad()
    def initialise(self) -> None:
        for weight, bias, gain in zip(self.weights, self.biases, (1, 1, 0.1), strict=True):
            bias.zero_()
            for copy in weight:
                nn.init.orthogonal_(copy, gain)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (batch, inputs) to (copies, batch, outputs)."""
        *hidden, (weight, bias) = zip(self.weights, self.biases, strict=True)
        values = inputs.expand(len(weight), -1, -1)
        for layer_weight, layer_bias in hidden:
            values = torch.baddbmm(layer_bias, values, layer_weight)
            if self._layer_norm:
                values = functional.layer_norm(values, values.shape[-1:])
            values = values.relu_()
        return torch.baddbmm(bias, values, weight)


class GaussianActor(nn.Module):
    def __init__(self, features: int, actions: int, settings: PolicySettings) -> None:
        super().__init__()
        self.layers = Mlps(1, features, 2 * actions, settings)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log deviation, before squashing."""
        mean, spread = self.layers(features).squeeze(0).chunk(2, 1)
        half_range = (LOG_STD_MAX - LOG_STD_MIN) / 2
        return mean, LOG_STD_MIN + half_range * (torch.tanh(spread + _UNIT_STD) + 1)


class TwinCritics(nn.Module):
    def __init__(self, features: int, actions: int, gain: float, settings: PolicySettings) -> None:
        super().__init__()
        self._gain = gain
        self.layers = Mlps(2, features + actions, 1, settings)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Return both values, as (2, batch)."""
        return self.layers(torch.cat([features, action * self._gain], 1)).squeeze(2)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sample u for standard normal `noise`, and the log-density of tanh(u)."""
    sample = torch.addcmul(mean, noise, log_std.exp())
    gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
    squash = 2 * (math.log(2) - sample - functional.softplus(-2 * sample))  # log(1 - tanh²), stable
    return sample, (gaussian - squash).sum(1)
