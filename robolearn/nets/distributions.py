"""Distributions over whole actions: every figure is summed over the action's parts."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional

_LOG_TWO_PI = math.log(2 * math.pi)


class Distribution(Protocol):
    def log_prob(self, sample: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...
    def kl(self, other: Self) -> Tensor: ...
    def rows(self, chosen: Tensor | slice) -> Self: ...


class Gaussian(NamedTuple):
    mean: Tensor
    log_std: Tensor

    def log_prob(self, sample: Tensor) -> Tensor:
        noise = (sample - self.mean) / self.log_std.exp()
        return -(0.5 * (noise.square() + _LOG_TWO_PI) + self.log_std).sum(1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * (1 + _LOG_TWO_PI)).sum(1)

    def kl(self, other: Gaussian) -> Tensor:
        """KL(self ‖ other)."""
        log_ratio = self.log_std - other.log_std
        distance = (self.mean - other.mean) / other.log_std.exp()
        return (0.5 * ((2 * log_ratio).exp() + distance.square() - 1) - log_ratio).sum(1)

    def rows(self, chosen: Tensor | slice) -> Gaussian:
        return Gaussian(self.mean[chosen], self.log_std[chosen])


class Choices(NamedTuple):
    """Categorical heads, each as (batch, options) of log-probabilities."""

    heads: tuple[Tensor, ...]

    def log_prob(self, sample: Tensor) -> Tensor:
        pairs = zip(self.heads, sample.split(1, 1), strict=True)
        return torch.cat([head.gather(1, choice) for head, choice in pairs], 1).sum(1)

    def entropies(self) -> Tensor:
        """Return each head's, as (batch, heads)."""
        return torch.stack([-(head.exp() * head).sum(1) for head in self.heads], 1)

    def entropy(self) -> Tensor:
        return self.entropies().sum(1)

    def kl(self, other: Choices) -> Tensor:
        """KL(self ‖ other)."""
        mine, theirs = torch.cat(self.heads, 1), torch.cat(other.heads, 1)
        return (mine.exp() * (mine - theirs)).sum(1)

    def rows(self, chosen: Tensor | slice) -> Choices:
        return Choices(tuple(head[chosen] for head in self.heads))


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sample u for standard normal `noise`, and the log-density of tanh(u)."""
    sample = torch.addcmul(mean, noise, log_std.exp())
    gaussian = -0.5 * (noise.square() + _LOG_TWO_PI) - log_std
    squash = 2 * (math.log(2) - sample - functional.softplus(-2 * sample))  # log(1 - tanh²), stable
    return sample, (gaussian - squash).sum(1)
