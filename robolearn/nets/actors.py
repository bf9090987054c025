"""From features to actions, as trained. Each has a twin in `acting.py` that the server runs."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence, unpad_sequence

from robolearn.core.spec import Box, Discrete
from robolearn.core.step import Behaviour
from robolearn.nets import acting
from robolearn.nets.distributions import Choices, Gaussian
from robolearn.nets.layout import LOG_STD_MAX, LOG_STD_MIN, UNIT_STD
from robolearn.nets.mlp import MlpEnsemble
from robolearn.nets.settings import PolicySettings, SequentialSettings

_NEARLY_UNIFORM = 0.01  # the gain of a last layer


class Actor(nn.Module):
    acting: ClassVar[type[acting.Acting]]
    memory_size = 0

    def __init__(self, features: int, space: Box | Discrete, settings: Any) -> None:
        super().__init__()
        self._space = space

    def blank_behaviour(self) -> Behaviour:
        """Return one of zeros, with the shapes that this actor's have."""
        space = self._space
        size = sum(space.counts) if isinstance(space, Discrete) else 2 * space.shape[0]
        distribution, memory = (np.zeros(n, np.float32) for n in (size, self.memory_size))
        return Behaviour(np.zeros(space.shape, space.dtype), 0.0, distribution, memory)


class SquashedActor(Actor):
    acting = acting.Squashed

    def __init__(self, features: int, space: Box, settings: PolicySettings) -> None:
        super().__init__(features, space, settings)
        self.layers = MlpEnsemble(1, features, 2 * space.shape[0], settings)

    def forward(self, features: Tensor) -> Gaussian:
        """Return the distribution before squashing."""
        mean, spread = self.layers(features).squeeze(0).chunk(2, 1)
        half_range = (LOG_STD_MAX - LOG_STD_MIN) / 2
        return Gaussian(mean, LOG_STD_MIN + half_range * (torch.tanh(spread + UNIT_STD) + 1))


class DeterministicActor(Actor):
    acting = acting.Deterministic

    def __init__(self, features: int, space: Box, settings: PolicySettings) -> None:
        super().__init__(features, space, settings)
        self.layers = MlpEnsemble(1, features, space.shape[0], settings)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features).squeeze(0).tanh()


class GaussianActor(Actor):
    """Its deviation is the same in every state, and its samples are clipped to the range."""

    acting = acting.Clipped

    def __init__(self, features: int, space: Box, settings: PolicySettings) -> None:
        super().__init__(features, space, settings)
        self.layers = MlpEnsemble(1, features, space.shape[0], settings, _NEARLY_UNIFORM)
        self.log_std = nn.Parameter(torch.full(space.shape, -0.5))

    def forward(self, features: Tensor) -> Gaussian:
        mean = self.layers(features).squeeze(0)
        return Gaussian(mean, self.log_std.clamp(LOG_STD_MIN, LOG_STD_MAX).expand_as(mean))


class ChoiceActor(Actor):
    acting = acting.Categorical

    def __init__(self, features: int, space: Discrete, settings: PolicySettings) -> None:
        super().__init__(features, space, settings)
        self._counts = list(space.counts)
        self.layers = MlpEnsemble(1, features, sum(space.counts), settings, _NEARLY_UNIFORM)

    def forward(self, features: Tensor) -> Choices:
        logits = self.layers(features).squeeze(0).split(self._counts, 1)
        return Choices(tuple(head.log_softmax(1) for head in logits))


class SequentialActor(Actor):
    """Choices that may depend on the episode so far, and on the action's earlier choices."""

    acting = acting.Sequential

    def __init__(self, features: int, space: Discrete, settings: SequentialSettings) -> None:
        super().__init__(features, space, settings)
        width = settings.width
        self.memory_size = width if settings.recurrent else 0
        self.layers = MlpEnsemble(1, features, width, settings, gain=1)
        self.memory = nn.GRU(width, width) if settings.recurrent else None
        self.heads = nn.ModuleList(nn.Linear(width, count) for count in space.counts)
        told = space.counts[:-1] if settings.autoregressive else ()
        self.embeddings = nn.ModuleList(nn.Embedding(count, width) for count in told)

    @torch.no_grad()
    def initialise(self) -> None:
        for weight in self.heads.parameters():
            weight.mul_(_NEARLY_UNIFORM)

    def context(self, features: Tensor, moved: Tensor, memory: Tensor) -> Tensor:
        """Run through each segment of a rollout, from the memory that the robot began it with."""
        context = self.layers(features).squeeze(0)
        if self.memory is None:
            return context
        ends = (~moved).nonzero()[:, 0] + 1
        lengths = ends.diff(prepend=ends.new_zeros(1))
        segments = pad_sequence(list(context.split(lengths.tolist())))
        recalled, _ = self.memory(segments, memory[ends - lengths][None])
        return context + torch.cat(unpad_sequence(recalled, lengths.cpu()))

    def forward(self, context: Tensor, sample: Tensor) -> Choices:
        """Return each head's distribution, given the choices before it in `sample`."""
        heads = []
        for index, head in enumerate(self.heads):
            heads.append(head(context.relu()).log_softmax(1))
            if index < len(self.embeddings):
                context = context + self.embeddings[index](sample[:, index])
        return Choices(tuple(heads))
