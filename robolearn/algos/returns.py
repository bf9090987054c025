"""The targets that critics learn from: the n-step TD target, V-trace (and so GAE), and Retrace.

The n-step return itself, the discounted sum of n rewards, is computed when a batch is sampled:
see `n_step_returns` in `robolearn/data/replay_buffer.py`.

`vtrace` and `retrace` take the rows of a `Rollout`. Their `ratio` is the importance ratio π/μ: the
learner's probability of the action over the behaviour policy's. Where it is 0, as in a segment's
last row, the trace is cut and the target bootstraps from the value.
"""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional


def n_step_td_target(n_step_return: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """Compute the n-step TD target from a `Batch`'s `reward` and `discount`.

    `next_value` is the value of the observation n steps later, `Batch.after`. `discount` is gamma
    to the power of n, and 0 only if the episode terminated, so a time limit still bootstraps.
    """
    return n_step_return + discount * next_value


def vtrace(
    reward: Tensor, discount: Tensor, value: Tensor, ratio: Tensor, trace_decay: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Compute V-trace value targets and advantages (Espeholt et al. 2018).

    On policy, where the ratio is 1, this is generalised advantage estimation (GAE) with λ equal to
    `trace_decay`.
    """
    weight, td_error = ratio.clamp(max=1), reward + discount * _shifted(value) - value
    correction = _discounted_sums(weight * td_error, weight * discount * trace_decay)
    return value + correction, td_error + discount * trace_decay * _shifted(correction)


def retrace(
    reward: Tensor, discount: Tensor, value: Tensor, action_value: Tensor, ratio: Tensor
) -> Tensor:
    """Compute Retrace targets for the Q-values of the actions taken (Munos et al. 2016)."""
    td_error = reward + discount * _shifted(value) - action_value
    return action_value + _discounted_sums(td_error, discount * _shifted(ratio.clamp(max=1)))


def effective_sample_share(ratio: Tensor) -> Tensor:
    """Return the effective sample size of importance ratios, as a share of their number."""
    return ratio.mean().square() / ratio.square().mean().clamp(min=1e-12)


def _discounted_sums(terms: Tensor, factors: Tensor) -> Tensor:
    """Solve x[t] = terms[t] + factors[t] * x[t + 1] with a parallel scan, in log2(T) passes."""
    span = 1
    while span < len(terms):
        terms, factors = terms + factors * _shifted(terms, span), factors * _shifted(factors, span)
        span *= 2
    return terms


def _shifted(values: Tensor, steps: int = 1) -> Tensor:
    """Return values[t + steps] for each t, with zeros past the end."""
    return functional.pad(values[steps:], (0, steps))
