"""Perceptrons, and the critics that are made of them."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from robolearn.nets.settings import PolicySettings


class MlpEnsemble(nn.Module):
    """Several perceptrons, which run as one batched product a layer."""

    precision = torch.float32  # of the products between hidden layers

    def __init__(
        self, copies: int, inputs: int, outputs: int, shape: PolicySettings, gain: float = 0.1
    ) -> None:
        """`gain` is the size of the last layer's first weights."""
        super().__init__()
        shapes = list(pairwise([inputs, *[shape.width] * shape.depth, outputs]))
        self.weights = nn.ParameterList(torch.empty(copies, *shape) for shape in shapes)
        self.biases = nn.ParameterList(torch.empty(copies, 1, shape[1]) for shape in shapes)
        self._norm, self._gains = shape.layer_norm, [*[1.0] * shape.depth, gain]

    @torch.no_grad()
    def initialise(self) -> None:
        for weight, bias, gain in zip(self.weights, self.biases, self._gains, strict=True):
            bias.zero_()
            for copy in weight:
                nn.init.orthogonal_(copy, gain)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (batch, inputs) to (copies, batch, outputs)."""
        (first, first_bias), *middle, (last, last_bias) = zip(
            self.weights.parameters(), self.biases.parameters(), strict=True
        )
        values = self._activate(torch.baddbmm(first_bias, inputs.expand(len(first), -1, -1), first))
        for weight, bias in middle:
            values = torch.baddbmm(*(each.to(self.precision) for each in (bias, values, weight)))
            values = self._activate(values.float())
        return torch.baddbmm(last_bias, values, last)

    def _activate(self, values: Tensor) -> Tensor:
        if self._norm:
            values = functional.layer_norm(values, values.shape[-1:])
        return values.relu_()


class Critics(nn.Module):
    def __init__(self, copies: int, features: int, actions: int, settings: PolicySettings) -> None:
        super().__init__()
        self.layers = MlpEnsemble(copies, features + actions, 1, settings)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Return the values, as (copies, batch)."""
        return self.layers(torch.cat([features, action], 1)).squeeze(2)


class LatentDynamics(nn.Module):
    """Predicts how an action will change the features.

    What an action does shows in every step, and is learned long before what it is worth. Told the
    forecast, critics need only learn which changes are good.
    """

    _ACTION_GAIN = 4.0  # or the features would drown the action

    def __init__(self, features: int, actions: int, width: int) -> None:
        super().__init__()
        self.layers = MlpEnsemble(1, features + actions, features, PolicySettings(width=width))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        return self.layers(torch.cat([features, action * self._ACTION_GAIN], 1)).squeeze(0)
