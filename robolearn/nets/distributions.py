"""Action distributions. Every figure is summed over the dimensions of an action.

`Gaussian` and `Choices` are plain tuples of their parameters, so that an actor that returns one
can be exported to ONNX. Arguments are never validated, since that would wait for the GPU.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn import functional


class Distribution(Protocol):
    def log_prob(self, sample: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...
    def kl(self, other: Self) -> Tensor: ...
    def rows(self, chosen: Tensor | slice) -> Self: ...


class Gaussian(NamedTuple):
    """A diagonal Gaussian. Both parameters are (batch, actions)."""

    mean: Tensor
    log_std: Tensor

    def normal(self) -> Normal:
        return Normal(self.mean, self.log_std.exp(), validate_args=False)

    def log_prob(self, sample: Tensor) -> Tensor:
        return self.normal().log_prob(sample).sum(1)

    def entropy(self) -> Tensor:
        return self.normal().entropy().sum(1)

    def kl(self, other: Gaussian) -> Tensor:
        """Return KL(self ‖ other)."""
        return kl_divergence(self.normal(), other.normal()).sum(1)

    def rows(self, chosen: Tensor | slice) -> Gaussian:
        return Gaussian(self.mean[chosen], self.log_std[chosen])


class Choices(NamedTuple):
    """A multi-categorical distribution. Each head is (batch, options) of log-probabilities."""

    heads: tuple[Tensor, ...]

    def categoricals(self) -> list[Categorical]:
        return [Categorical(logits=head, validate_args=False) for head in self.heads]

    def log_prob(self, sample: Tensor) -> Tensor:
        pairs = zip(self.categoricals(), sample.unbind(1), strict=True)
        return torch.stack([head.log_prob(choice) for head, choice in pairs], 1).sum(1)

    def entropies(self) -> Tensor:
        """Return the entropy of each head, as (batch, heads)."""
        return torch.stack([head.entropy() for head in self.categoricals()], 1)

    def entropy(self) -> Tensor:
        return self.entropies().sum(1)

    def kl(self, other: Choices) -> Tensor:
        """Return KL(self ‖ other). torch's own is infinite once a probability underflows to 0."""
        log_p, log_q = torch.cat(self.heads, 1), torch.cat(other.heads, 1)
        return (log_p.exp() * (log_p - log_q)).sum(1)

    def rows(self, chosen: Tensor | slice) -> Choices:
        return Choices(tuple(head[chosen] for head in self.heads))


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sample u for standard normal `noise`, and the log-probability of tanh(u).

    This runs twice in each SAC update. Working from the noise takes about half the time of
    `Normal.log_prob(u)`, and stays exact when the standard deviation is tiny.
    """
    sample = torch.addcmul(mean, noise, log_std.exp())
    log_prob = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
    log_det = 2 * (math.log(2) - sample - functional.softplus(-2 * sample))  # log(1 - tanh²)
    return sample, (log_prob - log_det).sum(1)


def weighted_choice(weights: Tensor, count: int) -> Tensor:
    """Draw `count` indices along the last axis, with replacement and in proportion to `weights`.

    Unlike `torch.multinomial`, this does not validate the weights, which would wait for the GPU.
    """
    totals = weights.cumsum(-1)
    draws = torch.rand(*weights.shape[:-1], count, device=weights.device) * totals[..., -1:]
    return torch.searchsorted(totals, draws).clamp(max=weights.shape[-1] - 1)
