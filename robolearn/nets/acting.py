"""From features to actions in numpy, with each kind of policy's way to explore."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.random import Generator

from robolearn.core.spec import Array, Box, Discrete
from robolearn.data.preprocessing import Preprocessor
from robolearn.nets.forward import Mlp, Weights
from robolearn.nets.layout import LOG_STD_MAX, LOG_STD_MIN, UNIT_STD
from robolearn.nets.settings import (
    DeterministicSettings,
    PolicySettings,
    SequentialSettings,
    SquashedSettings,
)

_erf = np.vectorize(math.erf)
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_WARM_UP_CORRELATION = 0.85


class Draws(NamedTuple):
    """For a batch of robots: their actions, and what each carries on to its next step.

    behaviour: the samples, log-probabilities and distributions, if the network's were drawn from.
    """

    actions: Array
    carried: Array
    behaviour: tuple[Array, Array, Array] | None = None


class Acting(ABC):
    kind: ClassVar[str]  # in manifests
    Settings: ClassVar[type[PolicySettings]] = PolicySettings
    Space: ClassVar[type[Box | Discrete]] = Box
    remembers = False  # whether what it carries is the network's memory, and not noise

    def __init__(
        self, preprocessor: Preprocessor, features: int, settings: Any, weights: Weights
    ) -> None:
        if not isinstance(preprocessor.spec.action, self.Space):
            raise ValueError(f"a {self.kind} policy cannot take this robot's actions")
        self._preprocessor, self._settings, self._size = (
            preprocessor,
            settings,
            preprocessor.action_size,
        )
        self._layers = Mlp(features, self._outputs, settings, weights)

    @property
    def _outputs(self) -> int:
        return self._size

    def start(self, rng: Generator | None) -> Array:
        """Return what a robot carries into its episode."""
        return np.zeros(self._size, np.float32)

    @abstractmethod
    def act(self, features: Array, carried: Array, rng: Generator | None) -> Draws:
        """Explore with `rng`, and take the likeliest action without."""

    def warm_up(self, features: Array, carried: Array, rng: Generator) -> Draws:
        """Explore before the first update."""
        return self.act(features, carried, rng)

    def _wander(self, carried: Array, kept: float, rng: Generator) -> Draws:
        noise = drift(carried, kept, rng)
        return Draws(self._preprocessor.from_unit(_erf(noise / math.sqrt(2))), noise)  # uniform


class Squashed(Acting):
    kind, Settings = "squashed-gaussian", SquashedSettings

    @property
    def _outputs(self) -> int:
        return 2 * self._size

    def start(self, rng: Generator | None) -> Array:
        return rng.standard_normal(self._size, np.float32) if rng else super().start(rng)

    def act(self, features: Array, carried: Array, rng: Generator | None) -> Draws:
        values = self._layers(features)
        mean, spread = values[:, : self._size], values[:, self._size :]
        if rng is None:
            return Draws(self._preprocessor.from_unit(np.tanh(mean)), carried)
        log_std = LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) / 2 * (np.tanh(spread + UNIT_STD) + 1)
        noise = drift(carried, self._settings.noise_correlation, rng)
        samples = mean + noise * np.exp(log_std)
        # The Gaussian's log-density, less log(1 - tanh²) written as 2 log 2 - 2 log(2 cosh).
        terms = 2 * np.logaddexp(samples, -samples) - 0.5 * noise * noise - log_std
        log_probs = (terms - (math.log(4) + _LOG_ROOT_TWO_PI)).sum(1)
        behaviour = samples, log_probs, np.concatenate([mean, log_std], 1)
        return Draws(self._preprocessor.from_unit(np.tanh(samples)), noise, behaviour)

    def warm_up(self, features: Array, carried: Array, rng: Generator) -> Draws:
        return self._wander(carried, self._settings.noise_correlation, rng)


class Deterministic(Acting):
    kind, Settings = "deterministic", DeterministicSettings

    def act(self, features: Array, carried: Array, rng: Generator | None) -> Draws:
        actions, settings = np.tanh(self._layers(features)), self._settings
        if rng is not None:
            reversion = settings.noise_reversion if settings.noise == "ou" else 1
            kick = 2 * settings.noise_scale * rng.standard_normal(carried.shape, np.float32)
            carried = (1 - reversion) * carried + kick
            actions = _within_range(actions + carried)
        return Draws(self._preprocessor.from_unit(actions), carried)

    def warm_up(self, features: Array, carried: Array, rng: Generator) -> Draws:
        return self._wander(carried, _WARM_UP_CORRELATION, rng)


class Clipped(Acting):
    kind = "clipped-gaussian"

    def __init__(
        self, preprocessor: Preprocessor, features: int, settings: Any, weights: Weights
    ) -> None:
        super().__init__(preprocessor, features, settings, weights)
        self._log_std = weights("actor.log_std", self._size).clip(LOG_STD_MIN, LOG_STD_MAX)
        self._std = np.exp(self._log_std)
        self._peak = -float((self._log_std + _LOG_ROOT_TWO_PI).sum())

    def act(self, features: Array, carried: Array, rng: Generator | None) -> Draws:
        mean = self._layers(features)
        if rng is None:
            return Draws(self._preprocessor.from_unit(_within_range(mean)), carried)
        noise = rng.standard_normal(mean.shape, np.float32)
        samples, log_probs = mean + noise * self._std, self._peak - 0.5 * (noise * noise).sum(1)
        distributions = np.concatenate([mean, self._log_std[None].repeat(len(mean), 0)], 1)
        behaviour = samples, log_probs, distributions
        return Draws(self._preprocessor.from_unit(_within_range(samples)), carried, behaviour)


class Categorical(Acting):
    kind, Space = "categorical", Discrete

    @property
    def _counts(self) -> list[int]:
        assert isinstance(self._preprocessor.spec.action, Discrete)
        return list(self._preprocessor.spec.action.counts)

    @property
    def _outputs(self) -> int:
        return sum(self._counts)

    def act(self, features: Array, carried: Array, rng: Generator | None) -> Draws:
        logits, heads, first = self._layers(features), [], 0
        for count in self._counts:
            heads.append(_choose(logits[:, first : first + count], rng))
            first += count
        return _joined(heads, carried, rng)


class Sequential(Categorical):
    kind, Settings = "sequential", SequentialSettings

    def __init__(
        self, preprocessor: Preprocessor, features: int, settings: Any, weights: Weights
    ) -> None:
        super().__init__(preprocessor, features, settings, weights)
        width, self.remembers = settings.width, settings.recurrent

        def linear(weight: str, bias: str, outputs: int) -> tuple[Array, Array]:
            return weights(f"actor.{weight}", outputs, width).T, weights(f"actor.{bias}", outputs)

        self._gates = [
            linear(f"memory.weight_{source}_l0", f"memory.bias_{source}_l0", 3 * width)
            for source in (("ih", "hh") if self.remembers else ())
        ]
        counts = list(enumerate(self._counts))
        self._heads = [linear(f"heads.{i}.weight", f"heads.{i}.bias", n) for i, n in counts]
        told = counts[:-1] if settings.autoregressive else []
        self._embeddings = [weights(f"actor.embeddings.{i}.weight", n, width) for i, n in told]

    @property
    def _outputs(self) -> int:
        return self._settings.width

    def start(self, rng: Generator | None) -> Array:
        return np.zeros(self._settings.width, np.float32)

    def act(self, features: Array, carried: Array, rng: Generator | None) -> Draws:
        context, heads = self._layers(features), []
        if self.remembers:
            carried = self._recall(context, carried)
            context = context + carried
        for index, (weight, bias) in enumerate(self._heads):
            heads.append(_choose(np.maximum(context, 0) @ weight + bias, rng))
            if index < len(self._embeddings):
                context = context + _row(self._embeddings[index], heads[-1].choice)
        return _joined(heads, carried, rng)

    def _recall(self, context: Array, memory: Array) -> Array:
        """One step of torch's GRU."""
        new, old = (
            (values @ weight + bias).reshape(len(memory), 3, -1).swapaxes(0, 1)
            for values, (weight, bias) in zip((context, memory), self._gates, strict=True)
        )
        reset, keep = 0.5 + 0.5 * np.tanh(0.5 * (new[:2] + old[:2]))  # the sigmoid
        return keep * memory + (1 - keep) * np.tanh(new[2] + reset * old[2])


KINDS = {each.kind: each for each in (Squashed, Deterministic, Clipped, Categorical, Sequential)}


def drift(noise: Array, kept: float, rng: Generator) -> Array:
    """Standard normal at every step, but drifting: inertia averages white noise away."""
    return kept * noise + math.sqrt(1 - kept**2) * rng.standard_normal(noise.shape, np.float32)


def _within_range(actions: Array) -> Array:
    return np.minimum(np.maximum(actions, -1), 1)


class _Head(NamedTuple):
    choice: Array
    logits: Array  # of every option


def _choose(logits: Array, rng: Generator | None) -> _Head:
    scores = logits if rng is None else logits + rng.gumbel(size=logits.shape)
    return _Head(scores.argmax(1).astype(np.int64), logits)


def _row(table: Array, choice: Array) -> Array:
    return (choice[:, None] == np.arange(len(table))) @ table


def _joined(heads: list[_Head], carried: Array, rng: Generator | None) -> Draws:
    choices, rows = np.stack([head.choice for head in heads], 1), np.arange(len(carried))
    if rng is None:
        return Draws(choices, carried)
    options = [h.logits - np.logaddexp.reduce(h.logits, 1, keepdims=True) for h in heads]
    chosen = [each[rows, choice] for each, choice in zip(options, choices.T, strict=True)]
    return Draws(choices, carried, (choices, np.sum(chosen, 0), np.concatenate(options, 1)))
