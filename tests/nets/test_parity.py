"""A policy that the server would run differently from how it is trained never drives."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import make_checkpoint
from torch import nn

from robolearn import Box, Discrete, Image, InputError, Spec
from robolearn.algos.registry import BUILT_IN, configure, find_algorithm
from robolearn.data.checkpoint import Manifest
from robolearn.nets.actors import GaussianActor
from robolearn.nets.loading import build_policy
from robolearn.nets.network import PolicyNetwork
from robolearn.nets.parity import check_parity
from robolearn.nets.settings import PolicySettings

CPU = torch.device("cpu")
SEEN = {"eye": Image(24, 32), "q": Box([0, 0], [1, 1]), "mode": Discrete([3])}
SPEC = Spec(SEEN, Box([-1, 5], [3, 5]), 0.04)


def check(network, spec=SPEC):
    check_parity(network, Manifest(spec, "mine", {}, network.describe()))


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_policy_is_served_as_it_is_trained(name):
    kind = find_algorithm(name)
    spec = next(filter(kind.fits, [SPEC, replace(SPEC, action=Discrete([3]))]))
    algorithm = kind(spec, configure(name, spec, CPU, None, {"reward": "robot"}, None), CPU)
    random_state, weights = torch.get_rng_state(), algorithm.policy.actor.state_dict()
    before = {key: tensor.clone() for key, tensor in weights.items()}
    check(algorithm.policy, spec)
    assert torch.equal(random_state, torch.get_rng_state())
    assert all(torch.equal(before[key], weights[key]) for key in weights)


class Shifted(GaussianActor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.shift = nn.Parameter(torch.zeros(2))

    def forward(self, features):
        plain = super().forward(features)
        return plain._replace(mean=plain.mean + self.shift)


class Doubled(GaussianActor):
    def forward(self, features):
        return super().forward(2 * features)


class Bolder(GaussianActor):
    def forward(self, features):
        plain = super().forward(features)
        return plain._replace(log_std=plain.log_std + 0.5)


@pytest.mark.parametrize(
    ("actor", "message"),
    [(Shifted, "ignore its tensor 'actor.shift'"), (Doubled, "not act as"), (Bolder, "not act as")],
)
def test_a_changed_actor_is_refused(actor, message):
    with pytest.raises(InputError, match=message):
        check(PolicyNetwork(SPEC, PolicySettings(), actor))


def test_a_checkpoint_with_a_tensor_that_would_be_ignored_is_refused():
    checkpoint = make_checkpoint(SPEC)
    tensors = {**checkpoint.tensors, "policy.encoder.gate": np.ones(1, np.float32)}
    with pytest.raises(InputError, match=r"ignore its tensor 'encoder\.gate'"):
        build_policy(replace(checkpoint, tensors=tensors), "it")
