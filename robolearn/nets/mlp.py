"""The networks behind actors and critics: MLPs, or copies of a module of the user's."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from robolearn.core import plugins
from robolearn.core.errors import InputError, describe
from robolearn.nets.settings import MLPS, PolicySettings


def make_network(
    role: Literal["actor", "critic"],
    copies: int,
    inputs: int,
    outputs: int,
    settings: PolicySettings,
    gain: float = 0.1,
) -> nn.Module:
    """Build what --actor or --critic names. It maps (batch, inputs) to (copies, batch, outputs)."""
    name = getattr(settings, role)
    if (kind := plugins.find(role, name, MLPS)) is MlpEnsemble:
        return MlpEnsemble(copies, inputs, outputs, settings, gain)
    built = [
        build_user_network(role, name, kind, [inputs, outputs], [inputs]) for _ in range(copies)
    ]
    if (shape := built[0][1]) != (outputs,):
        raise InputError(
            f"The {role} '{name}' gives the shape {shape} for each input, not ({outputs},)",
            "End it with a layer of `outputs` units",
        )
    return Ensemble(module for module, _ in built)


def build_user_network(
    role: str, name: str, kind: Any, arguments: Sequence[object], takes: Sequence[int]
) -> tuple[nn.Module, tuple[int, ...]]:
    """Build a user's module and try it on zeros. Return it, and the shape of one output."""
    call = f"{name.rpartition(':')[2]}({', '.join(map(str, arguments))})"
    remedy = f"{call} must give an nn.Module that maps a batch of {tuple(takes)} to one tensor"
    try:
        module = kind(*arguments)
        with torch.no_grad():  # this also gives lazy layers their sizes
            batch, *shape = module.eval()(torch.zeros(2, *takes)).shape
    except Exception as error:
        raise InputError(f"The {role} '{name}' fails ({describe(error)})", remedy) from error
    if batch != 2 or not shape:
        raise InputError(f"The {role} '{name}' gives no row of values for each input", remedy)
    return module.train(), tuple(shape)


def smooth_mlp(inputs: int, outputs: int, width: int) -> nn.Sequential:
    """Build a small MLP with smooth gradients, for regression. Its outputs start near zero."""
    layers = [nn.Linear(*shape) for shape in pairwise([inputs, width, width, outputs])]
    for layer, gain in zip(layers, (1.0, 1.0, 0.1), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
    for layer in layers[1:]:
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.SiLU(), layers[1], nn.SiLU(), layers[2])


class Ensemble(nn.ModuleList):
    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([module(inputs) for module in self])


class MlpEnsemble(nn.Module):
    """Several MLPs, which run as one batched matrix product for each layer."""

    precision = torch.float32  # of the products between hidden layers

    def __init__(
        self, copies: int, inputs: int, outputs: int, shape: PolicySettings, gain: float = 0.1
    ) -> None:
        """`gain` is the scale of the last layer's initial weights."""
        super().__init__()
        shapes = list(pairwise([inputs, *[shape.width] * shape.depth, outputs]))
        self.weights = nn.ParameterList(torch.empty(copies, *shape) for shape in shapes)
        self.biases = nn.ParameterList(torch.empty(copies, 1, shape[1]) for shape in shapes)
        self._copies, self._width = copies, shape.width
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
        inputs = inputs[None] if self._copies == 1 else inputs.expand(self._copies, -1, -1)
        values = self._activate(torch.baddbmm(first_bias, inputs, first))
        for weight, bias in middle:
            values = torch.baddbmm(*(each.to(self.precision) for each in (bias, values, weight)))
            values = self._activate(values.float())
        return torch.baddbmm(last_bias, values, last)

    def _activate(self, values: Tensor) -> Tensor:
        if self._norm:
            values = functional.layer_norm(values, (self._width,))
        return values.relu_()
