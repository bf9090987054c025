"""Each algorithm's rule, held to values worked out by hand."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch import tensor

from robolearn.algos import acer, ddpg, dppo, ppo, trpo
from robolearn.algos.image_reward import slope_penalty
from robolearn.algos.on_policy import actor_critic_loss
from robolearn.algos.optim import Adam, conjugate_gradient, minimise
from robolearn.algos.returns import effective_share, retrace, vtrace
from robolearn.nets.distributions import Choices, Gaussian
from robolearn.tools import parameter_noise
from robolearn.tools.evaluate import confidence_interval

REWARD, DISCOUNT, VALUE = tensor([1.0, 1, 0]), tensor([0.9, 0.9, 0]), tensor([0.5, 0.4, 0.2])


def test_vtrace_on_policy():
    ratio = tensor([1.0, 1, 0])
    assert vtrace(REWARD, DISCOUNT, VALUE, ratio)[0].tolist() == approx([2.062, 1.18, 0.2])
    target, advantage = vtrace(REWARD, DISCOUNT, VALUE, ratio, trace_decay=0.5)
    assert (target - VALUE)[:2].tolist() == advantage[:2].tolist() == approx([1.211, 0.78])


def test_vtrace_off_policy():
    target, advantage = vtrace(REWARD, DISCOUNT, VALUE, tensor([0.5, 2, 0]))
    assert target[:2].tolist() == approx([1.281, 1.18])
    assert 0.5 * advantage[0].item() == approx(0.781)


def test_retrace():
    value, taken = tensor([7, 0.8, 0.2]), tensor([-3.0, 1, 5])
    target = retrace(REWARD, DISCOUNT, value, taken, tensor([9, 0.5, 0]))
    assert target[:2].tolist() == approx([1.801, 1.18])


@given(st.integers(1, 70), st.integers(0, 2**31))
def test_the_returns_follow_their_recursions_and_cross_no_cut(length, seed):
    torch.manual_seed(seed)
    reward, value, taken = torch.randn(3, length + 1, dtype=torch.float64)
    discount, ratio = (top * (torch.rand(length + 1) > 0.15).double() for top in (0.9, 2.0))
    ratio = ratio * torch.rand(length + 1)
    ratio[-1] = 0
    v, r, weight = value.clone(), taken.clone(), ratio.clamp(max=1)
    for t in reversed(range(length)):
        later = discount[t] * value[t + 1]
        traced = discount[t] * 0.7 * (v[t + 1] - value[t + 1])
        v[t] += weight[t] * (reward[t] + later - value[t] + traced)
        r[t] = reward[t] + later + discount[t] * weight[t + 1] * (r[t + 1] - taken[t + 1])
    torch.testing.assert_close(vtrace(reward, discount, value, ratio, 0.7)[0], v)
    torch.testing.assert_close(retrace(reward, discount, value, taken, ratio)[:-1], r[:-1])


def test_the_effective_sample_size():
    assert effective_share(tensor([3.0, 3])) == 1
    assert effective_share(tensor([1.0, 0, 0, 0])) == 0.25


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


@pytest.mark.parametrize(
    ("mode", "rate"), [("inject", 0.1), ("backpropagate", 0.1), ("regress", 1)]
)
def test_ddpg_moves_the_action_uphill(mode, rate):
    """At a rate of 1, regression lands on its target."""
    action = torch.zeros(1, 1, requires_grad=True)
    loss = ddpg.actor_loss(action, lambda a: 5 - (a[:, 0] - 2) ** 2, mode)
    assert (action - rate * torch.autograd.grad(loss, action)[0]).item() == approx(0.4)


@pytest.mark.parametrize(
    ("options", "discount", "later", "expected"),
    [
        ({}, 1, -149, -150),
        ({"lowest_reward": -1}, 1, -149, -100),
        ({"lowest_reward": -1}, 1, 5, 0),
        ({}, 0, 7, -1),
        ({"absorbing": True}, 0, 7, -100),
        ({"absorbing": True}, 1, 7, 6),
    ],
)
def test_the_ddpg_target(options, discount, later, expected):
    config = ddpg.DdpgConfig(discount=0.99, **options)
    assert ddpg.target(*tensor([-1.0, discount, later]), config).item() == approx(expected)


@pytest.mark.parametrize(
    ("ratio", "advantage", "gain", "slope"),
    [(1.5, 2, 2.4, 0), (0.5, -1, -0.8, 0), (1.5, -1, -1.5, -1)],
)
def test_the_clipped_objective(ratio, advantage, gain, slope):
    ratio = tensor(ratio, requires_grad=True)
    found = ppo.clipped(ratio, tensor(advantage), 0.2)
    assert (found.item(), torch.autograd.grad(found, ratio)[0].item()) == approx((gain, slope))


@pytest.mark.parametrize(
    ("kl", "penalty", "next_weight"), [(0.01, 0.01, 1), (0.03, 0.13, 1.5), (0.005, 0.005, 1 / 1.5)]
)
def test_the_kl_penalty_and_its_adaptation(kl, penalty, next_weight):
    assert dppo.penalty(tensor(kl), tensor(1.0), dppo.DppoConfig()).item() == approx(penalty)
    assert dppo.adaptation(kl, 0.01) == next_weight


def test_the_natural_step():
    config = trpo.TrpoConfig(damping=0, target_kl=0.01)
    step = trpo.natural_step(torch.ones(2), tensor([2, 0.5]).mul, config)
    assert step.tolist() == approx([0.044721, 0.178885], abs=1e-6)
    assert trpo.natural_step(torch.zeros(2), tensor([2, 0.5]).mul, config).tolist() == [0, 0]


def test_conjugate_gradient_solves_a_system():
    torch.manual_seed(0)
    root, target = torch.randn(6, 6).double(), torch.randn(6).double()
    matrix = root @ root.T + torch.eye(6)
    solution = conjugate_gradient(matrix.mv, target, 6)
    torch.testing.assert_close(solution, torch.linalg.solve(matrix, target))


def test_the_line_search_halves_and_a_failed_one_leaves_no_trace():
    weights = [tensor([0.1, -0.0]), tensor([[1e-8]])]
    before = [weight.numpy().tobytes() for weight in weights]
    assert trpo.line_search(weights, torch.ones(3) / 3, lambda: False, 10) == 0
    assert [weight.numpy().tobytes() for weight in weights] == before
    assert trpo.line_search(weights, torch.ones(3), lambda: weights[1].item() < 0.3, 10) == 0.25
    assert weights[0].tolist() == approx([0.35, 0.25])


def test_acers_trust_region_is_for_each_sample():
    gradient, kl_gradient = tensor([[3.0, 1], [0.5, 0]]), torch.ones(2, 2)
    assert acer.within_trust_region(gradient, kl_gradient, 1).tolist() == [[1.5, -0.5], [0.5, 0]]


def test_acers_bias_correction():
    weights = acer.correction_weights(tensor([0.8, 0.2]), tensor([0.5, 0.5]), 1.2)
    assert weights.tolist() == approx([0.2, 0])


def test_spirals_loss():
    heads, one = Choices(tuple(torch.full((1, n), -math.log(n)) for n in (2, 4))), torch.ones(1)
    log_prob = heads.log_prob(tensor([[1, 3]]))
    loss = actor_critic_loss(log_prob, one, one, one, heads.entropy(), 0.25, 0.01)
    assert loss.item() == approx(2.308647, abs=1e-6)


def test_the_gradient_penalty():
    assert 20 * slope_penalty(lambda x: x @ tensor([3.0, 4]), torch.rand(5, 2)).item() == 320


def test_parameter_noise_adapts():
    measured = parameter_noise.distance([np.zeros(2)], [np.array([0.3, 0.4])])
    assert measured == approx(0.353553, abs=1e-6)
    assert parameter_noise.adapted(0.1, measured, 0.2) == approx(0.099010, abs=1e-6)
    assert parameter_noise.adapted(0.1, 0.1, 0.2) == approx(0.101)


@pytest.mark.parametrize(("count", "critical"), [(2, 12.706), (10, 2.262), (1000, 1.962)])
def test_the_confidence_interval_is_students(count, critical):
    returns = [4.0, 6.0] * (count // 2)
    reach = critical / math.sqrt(count - 1)
    assert confidence_interval(returns) == approx((5 - reach, 5 + reach), abs=1e-3 * reach)
    assert confidence_interval([1.0]) is None


def test_clipping_and_decay_are_torchs_except_that_vectors_do_not_decay():
    torch.manual_seed(0)
    mine = [torch.randn(3, 3, requires_grad=True), torch.randn(3, requires_grad=True)]
    theirs = [weight.detach().clone().requires_grad_() for weight in mine]
    optimiser = Adam(mine, 0.1, clip=0.5, l2=0.3)
    groups = [{"params": theirs[:1], "weight_decay": 0.3}, {"params": theirs[1:]}]
    reference = torch.optim.Adam(groups, 0.1)
    for size in (5.0, 0.001, 1.0):
        minimise([size * (mine[0] @ mine[1]).square().sum()], optimiser)
        reference.zero_grad()
        (size * (theirs[0] @ theirs[1]).square().sum()).backward()
        torch.nn.utils.clip_grad_norm_(theirs, 0.5)
        reference.step()
    torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=1e-4)
