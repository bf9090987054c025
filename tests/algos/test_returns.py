"""TD targets, V-trace, GAE and Retrace, against values worked out by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch import tensor

from robolearn.algos.returns import effective_sample_share, n_step_td_target, retrace, vtrace

REWARD, DISCOUNT, VALUE = tensor([1.0, 1, 0]), tensor([0.9, 0.9, 0]), tensor([0.5, 0.4, 0.2])


@pytest.mark.parametrize(("discount", "expected"), [(0.99, 3.079), (0.0, 1.0)])
def test_the_n_step_td_target_bootstraps_unless_the_episode_terminated(discount, expected):
    assert n_step_td_target(*tensor([1.0, discount, 2.1])).item() == approx(expected)


def test_on_policy_vtrace_is_gae():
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
    assert effective_sample_share(tensor([3.0, 3])) == 1
    assert effective_sample_share(tensor([1.0, 0, 0, 0])) == 0.25
