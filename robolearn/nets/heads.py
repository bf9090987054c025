"""The networks on top of the encoder's features."""

from __future__ import annotations

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from robolearn.nets.layout import LOG_STD_MAX, LOG_STD_MIN, UNIT_STD
from robolearn.nets.settings import PolicySettings


class Mlps(nn.Module):
    """Several perceptrons with two hidden layers, which run as one batched product a layer."""

    precision = torch.float32  # of the product between the hidden layers

    def __init__(self, copies: int, inputs: int, width: int, outputs: int, norm: bool) -> None:
        super().__init__()
        shapes = list(pairwise([inputs, width, width, outputs]))
        self.weights = nn.ParameterList(torch.empty(copies, *shape) for shape in shapes)
        self.biases = nn.ParameterList(torch.empty(copies, 1, shape[1]) for shape in shapes)
        self._norm = norm

    @torch.no_grad()
    def initialise(self) -> None:
        for weight, bias, gain in zip(self.weights, self.biases, (1, 1, 0.1), strict=True):
            bias.zero_()
            for copy in weight:
                nn.init.orthogonal_(copy, gain)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (batch, inputs) to (copies, batch, outputs)."""
        (first, middle, last), (first_bias, middle_bias, last_bias) = self.weights, self.biases
        values = self._activate(torch.baddbmm(first_bias, inputs.expand(len(first), -1, -1), first))
        values = torch.baddbmm(*(each.to(self.precision) for each in (middle_bias, values, middle)))
        return torch.baddbmm(last_bias, self._activate(values.float()), last)

    def _activate(self, values: Tensor) -> Tensor:
        if self._norm:
            values = functional.layer_norm(values, values.shape[-1:])
        return values.relu_()


class GaussianActor(nn.Module):
    def __init__(self, features: int, actions: int, settings: PolicySettings) -> None:
        super().__init__()
        self.layers = Mlps(1, features, settings.width, 2 * actions, settings.layer_norm)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log deviation, before squashing."""
        mean, spread = self.layers(features).squeeze(0).chunk(2, 1)
        half_range = (LOG_STD_MAX - LOG_STD_MIN) / 2
        return mean, LOG_STD_MIN + half_range * (torch.tanh(spread + UNIT_STD) + 1)


class TwinCritics(nn.Module):
    def __init__(self, features: int, actions: int, settings: PolicySettings) -> None:
        super().__init__()
        self.layers = Mlps(2, features + actions, settings.width, 1, settings.layer_norm)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Return both values, as (2, batch)."""
        return self.layers(torch.cat([features, action], 1)).squeeze(2)


class Forecast(nn.Module):
    """Predicts how an action will change the features.

    What an action does shows in every step, and is learned long before what it is worth. Told the
    forecast, critics need only learn which changes are good.
    """

    _ACTION_GAIN = 4.0  # or the features would drown the action

    def __init__(self, features: int, actions: int, width: int) -> None:
        super().__init__()
        self.layers = Mlps(1, features + actions, width, features, norm=True)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        return self.layers(torch.cat([features, action * self._ACTION_GAIN], 1)).squeeze(0)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sample u for standard normal `noise`, and the log-density of tanh(u)."""
    sample = torch.addcmul(mean, noise, log_std.exp())
    gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
    squash = 2 * (math.log(2) - sample - functional.softplus(-2 * sample))  # log(1 - tanh²), stable
    return sample, (gaussian - squash).sum(1)
