"""Actors, from features to action distributions. `forward` is for training and `act` for acting."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence, unpad_sequence

from robolearn.core.spec import Box, Discrete
from robolearn.core.step import Behaviour
from robolearn.nets.distributions import Choices, Gaussian
from robolearn.nets.mlp import make_network
from robolearn.nets.settings import PolicySettings, SequentialSettings

LOG_STD_MIN, LOG_STD_MAX = -10.0, 2.0
# Added to the squashed actor's raw output, so that an untrained one has a deviation of 1.
UNIT_STD = math.atanh(2 * -LOG_STD_MIN / (LOG_STD_MAX - LOG_STD_MIN) - 1)
_NEARLY_UNIFORM = 0.01  # the gain of a last layer

Outputs = dict[str, Tensor]


class Actor(nn.Module, ABC):
    kind: ClassVar[str]  # in manifests
    memory_size = 0

    def __init__(self, features: int, space: Box | Discrete, settings: Any) -> None:
        super().__init__()
        self._space = space
        self.noise_size = sum(space.counts) if isinstance(space, Discrete) else space.shape[0]

    @abstractmethod
    def act(self, features: Tensor, noise: Tensor, memory: Tensor) -> Outputs:
        """Return the `action` that `noise` selects. Zeros select the likeliest.

        Actions are from -1 to 1, or choices. An on-policy algorithm's actor adds the `sample`,
        `log_prob` and `distribution` of a `Behaviour`, and a recurrent one its `next_memory`.
        """

    def blank_behaviour(self) -> Behaviour:
        """Return a behaviour of zeros, with the shapes that this actor's have."""
        space = self._space
        size = sum(space.counts) if isinstance(space, Discrete) else 2 * space.shape[0]
        distribution, memory = (np.zeros(n, np.float32) for n in (size, self.memory_size))
        return Behaviour(np.zeros(space.shape, space.dtype), 0.0, distribution, memory)


class SquashedActor(Actor):
    """SAC's actor: a Gaussian whose samples go through tanh."""

    kind = "squashed-gaussian"

    def __init__(self, features: int, space: Box, settings: PolicySettings) -> None:
        super().__init__(features, space, settings)
        self.layers = make_network("actor", 1, features, 2 * space.shape[0], settings)

    def forward(self, features: Tensor) -> Gaussian:
        """Return the distribution before squashing."""
        mean, spread = self.layers(features)[0].split([self.noise_size] * 2, 1)
        half_range = (LOG_STD_MAX - LOG_STD_MIN) / 2
        return Gaussian(mean, LOG_STD_MIN + half_range * (torch.tanh(spread + UNIT_STD) + 1))

    def act(self, features: Tensor, noise: Tensor, memory: Tensor) -> Outputs:
        gaussian = self(features)
        sample = gaussian.mean + noise * gaussian.log_std.exp()
        return {"action": sample.tanh(), "sample": sample}  # tanh would hide errors from a probe


class DeterministicActor(Actor):
    kind = "deterministic"

    def __init__(self, features: int, space: Box, settings: PolicySettings) -> None:
        super().__init__(features, space, settings)
        self.layers = make_network("actor", 1, features, space.shape[0], settings)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features)[0].tanh()

    def act(self, features: Tensor, noise: Tensor, memory: Tensor) -> Outputs:
        return {"action": (self(features) + noise).clamp(-1, 1)}


class GaussianActor(Actor):
    """Its deviation is the same in every state, and its samples are clipped to the range."""

    kind = "clipped-gaussian"

    def __init__(self, features: int, space: Box, settings: PolicySettings) -> None:
        super().__init__(features, space, settings)
        self.layers = make_network("actor", 1, features, space.shape[0], settings, _NEARLY_UNIFORM)
        self.log_std = nn.Parameter(torch.full(space.shape, -0.5))

    def forward(self, features: Tensor) -> Gaussian:
        mean = self.layers(features)[0]
        return Gaussian(mean, self.log_std.clamp(LOG_STD_MIN, LOG_STD_MAX).expand_as(mean))

    def act(self, features: Tensor, noise: Tensor, memory: Tensor) -> Outputs:
        gaussian = self(features)
        sample = gaussian.mean + noise * gaussian.log_std.exp()
        log_prob = gaussian.log_prob(sample)
        return _drawn(sample.clamp(-1, 1), sample, log_prob, gaussian.mean, gaussian.log_std)


class CategoricalActor(Actor):
    kind = "categorical"

    def __init__(self, features: int, space: Discrete, settings: PolicySettings) -> None:
        super().__init__(features, space, settings)
        self._counts = list(space.counts)
        self.layers = make_network("actor", 1, features, self.noise_size, settings, _NEARLY_UNIFORM)

    def forward(self, features: Tensor) -> Choices:
        logits = self.layers(features)[0].split(self._counts, 1)
        return Choices(tuple(head.log_softmax(1) for head in logits))

    def act(self, features: Tensor, noise: Tensor, memory: Tensor) -> Outputs:
        """With Gumbel noise, the largest noisy log-probability is a sample."""
        heads = self(features).heads
        pairs = zip(heads, noise.split(self._counts, 1), strict=True)
        return _chosen(list(heads), [(head + gumbel).argmax(1) for head, gumbel in pairs])


class SequentialActor(Actor):
    """Choices that may depend on the episode so far, and on the action's earlier choices."""

    kind = "sequential"

    def __init__(self, features: int, space: Discrete, settings: SequentialSettings) -> None:
        super().__init__(features, space, settings)
        width, self._counts = settings.width, list(space.counts)
        self.memory_size = width if settings.recurrent else 0
        self.layers = make_network("actor", 1, features, width, settings, gain=1)
        self.memory = nn.GRU(width, width) if settings.recurrent else None
        self.heads = nn.ModuleList(nn.Linear(width, count) for count in space.counts)
        earlier = space.counts[:-1] if settings.autoregressive else ()
        self.embeddings = nn.ModuleList(nn.Embedding(count, width) for count in earlier)

    @torch.no_grad()
    def initialise(self) -> None:
        for weight in self.heads.parameters():
            weight.mul_(_NEARLY_UNIFORM)

    def context(self, features: Tensor, moved: Tensor, memory: Tensor) -> Tensor:
        """Run through each segment of a rollout, from the memory that the robot began it with."""
        context = self.layers(features)[0]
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
        for index in range(len(self.heads)):
            heads.append(self._head(index, context))
            context = self._knowing(index, context, sample[:, index])
        return Choices(tuple(heads))

    def act(self, features: Tensor, noise: Tensor, memory: Tensor) -> Outputs:
        context, kept, heads, choices = self.layers(features)[0], {}, [], []
        if self.memory is not None:
            kept["next_memory"] = self.memory(context[None], memory[None])[1][0]
            context = context + kept["next_memory"]
        for index, gumbel in enumerate(noise.split(self._counts, 1)):
            heads.append(self._head(index, context))
            choices.append((heads[-1] + gumbel).argmax(1))
            context = self._knowing(index, context, choices[-1])
        return _chosen(heads, choices) | kept

    def _head(self, index: int, context: Tensor) -> Tensor:
        return self.heads[index](context.relu()).log_softmax(1)

    def _knowing(self, index: int, context: Tensor, choice: Tensor) -> Tensor:
        return context + self.embeddings[index](choice) if index < len(self.embeddings) else context


ACTORS = {
    actor.kind: actor
    for actor in (
        SquashedActor,
        DeterministicActor,
        GaussianActor,
        CategoricalActor,
        SequentialActor,
    )
}


def _drawn(action: Tensor, sample: Tensor, log_prob: Tensor, *parameters: Tensor) -> Outputs:
    distribution = torch.cat(parameters, 1)
    return {"action": action, "sample": sample, "log_prob": log_prob, "distribution": distribution}


def _chosen(heads: list[Tensor], choices: list[Tensor]) -> Outputs:
    sample = torch.stack(choices, 1)
    return _drawn(sample, sample.clone(), Choices(tuple(heads)).log_prob(sample), *heads)
