"""The exploration noise of each kind of actor. The network turns it into an action."""

from __future__ import annotations

import math

import numpy as np
from numpy.random import Generator

from robolearn.core.spec import Array
from robolearn.nets.settings import DeterministicSettings, PolicySettings, SquashedSettings

_WARM_UP_CORRELATION = 0.85
_erf = np.vectorize(math.erf)


class Noise:
    """Standard normal noise, drawn anew at each step.

    An off-policy algorithm's noise has a `warm_up_correlation`. Its actions are uniformly random
    until the first update.
    """

    warm_up_correlation: float | None = None

    def start(self, size: int, rng: Generator) -> Array:
        """Return the noise that a robot takes into its episode."""
        return np.zeros(size, np.float32)

    def next(self, last: Array, rng: Generator) -> Array:
        return rng.standard_normal(last.shape, np.float32)


class GumbelNoise(Noise):
    def next(self, last: Array, rng: Generator) -> Array:
        return rng.gumbel(size=last.shape).astype(np.float32)


class CorrelatedNoise(Noise):
    def __init__(self, settings: SquashedSettings) -> None:
        self.warm_up_correlation = self._correlation = settings.noise_correlation

    def start(self, size: int, rng: Generator) -> Array:
        return rng.standard_normal(size, np.float32)

    def next(self, last: Array, rng: Generator) -> Array:
        return correlated(last, self._correlation, rng)


class OrnsteinUhlenbeckNoise(Noise):
    warm_up_correlation = _WARM_UP_CORRELATION

    def __init__(self, settings: DeterministicSettings) -> None:
        self._kept = 1 - settings.noise_reversion if settings.noise == "ou" else 0
        self._deviation = 2 * settings.noise_scale  # actions span -1 to 1

    def next(self, last: Array, rng: Generator) -> Array:
        return self._kept * last + self._deviation * super().next(last, rng)


def noise_for(settings: PolicySettings, discrete: bool) -> Noise:
    if isinstance(settings, SquashedSettings):
        return CorrelatedNoise(settings)
    if isinstance(settings, DeterministicSettings):
        return OrnsteinUhlenbeckNoise(settings)
    return GumbelNoise() if discrete else Noise()


def correlated(last: Array, correlation: float, rng: Generator) -> Array:
    """Standard normal at each step, but slow to change: inertia would average white noise away."""
    fresh = rng.standard_normal(last.shape, np.float32)
    return correlation * last + math.sqrt(1 - correlation**2) * fresh


def uniform(normal: Array) -> Array:
    """Map standard normal values to values that are uniform from -1 to 1."""
    return _erf(normal / math.sqrt(2))
