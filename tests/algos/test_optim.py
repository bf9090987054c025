"""Adam, target networks and initialisation."""

import math

import torch
from pytest import approx
from torch import nn, tensor

from robolearn.algos.optim import Adam, minimise, soft_update, target_network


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


def test_a_soft_update_averages_floats_copies_integers_and_moves_tied_weights_once():
    shared, norm = nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1)
    online = nn.Sequential(shared, norm, shared)
    online.register_buffer("mask", tensor(-math.inf), persistent=False)
    nn.init.zeros_(shared.weight)
    target = target_network(online)
    nn.init.ones_(shared.weight)
    online(tensor([[9.0], [11]]))
    target(tensor([[9.0], [11]]))
    soft_update(target, online, 0.25)
    assert (target[0].weight.item(), target[1].running_mean.item()) == approx((0.25, 0.25))
    assert target[1].num_batches_tracked == 1 and target.mask == -math.inf
