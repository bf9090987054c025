"""Returns that are corrected for having been earned by another policy.

All take the rows of a `Rollout`. `ratio` is the learner's probability of the action over that of
the policy that drew it. Where it is 0, as in a segment's last row, the trace is cut and bootstraps.
"""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional


def vtrace(
    reward: Tensor, discount: Tensor, value: Tensor, ratio: Tensor, trace_decay: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return the value targets and the advantages (Espeholt et al. 2018). At ratio 1 it is GAE."""
    weight, surprise = ratio.clamp(max=1), reward + discount * _later(value) - value
    excess = _sums_to_come(weight * surprise, weight * discount * trace_decay)
    return value + excess, surprise + discount * trace_decay * _later(excess)


def retrace(
    reward: Tensor, discount: Tensor, value: Tensor, action_value: Tensor, ratio: Tensor
) -> Tensor:
    """Return the targets for the values of the actions taken (Munos et al. 2016)."""
    surprise = reward + discount * _later(value) - action_value
    return action_value + _sums_to_come(surprise, discount * _later(ratio.clamp(max=1)))


def effective_share(ratio: Tensor) -> Tensor:
    """Return the effective sample size of these weights, as a share of their number."""
    return ratio.mean().square() / ratio.square().mean().clamp(min=1e-12)


def _sums_to_come(terms: Tensor, factors: Tensor) -> Tensor:
    """Solve x[t] = terms[t] + factors[t] * x[t + 1], doubling the span that is summed each time."""
    span = 1
    while span < len(terms):
        terms, factors = terms + factors * _later(terms, span), factors * _later(factors, span)
        span *= 2
    return terms


def _later(values: Tensor, steps: int = 1) -> Tensor:
    return functional.pad(values[steps:], (0, steps))
