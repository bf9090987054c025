"""Action distributions, which sum every figure over an action's dimensions."""

import math

import torch
from pytest import approx
from torch import tensor

from robolearn.nets.distributions import Choices, Gaussian


def test_the_divergence_of_two_normals():
    first, second = (
        Gaussian(tensor([[m]]), tensor([[s]]).log()) for m, s in ((0.0, 1.0), (1.0, 2.0))
    )
    assert first.kl(second).item() == approx(0.443147, abs=1e-6)


def test_distributions_sum_over_an_action_as_torch_does():
    torch.manual_seed(0)
    known, logits = torch.distributions, torch.randn(2, 5, 7)
    normals = [Gaussian(*torch.randn(2, 5, 3)) for _ in range(2)]
    choices = [Choices(tuple(h.log_softmax(1) for h in each.split([3, 4], 1))) for each in logits]
    for (mine, other), parts, sample in [
        (normals, lambda d: map(known.Normal, d.mean.T, d.log_std.T.exp()), torch.randn(5, 3)),
        (
            choices,
            lambda d: (known.Categorical(logits=h) for h in d.heads),
            torch.randint(3, (5, 2)),
        ),
    ]:
        log_probs = (part.log_prob(x) for part, x in zip(parts(mine), sample.T, strict=True))
        torch.testing.assert_close(mine.log_prob(sample), sum(log_probs))
        torch.testing.assert_close(mine.entropy(), sum(part.entropy() for part in parts(mine)))
        divergences = map(known.kl_divergence, parts(mine), parts(other))
        torch.testing.assert_close(mine.kl(other), sum(divergences))


def test_the_divergence_stays_finite_when_a_probability_underflows():
    uniform, peaked = (Choices((tensor([[0.0, x]]).log_softmax(1),)) for x in (0, -120))
    assert uniform.kl(peaked).item() == approx(60 - math.log(2))
