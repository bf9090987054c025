"""The exported graph computes what torch does, for built-in networks and for users' own."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from policies import STEERED, actions, assert_export_agrees, packaged, small_agent, untidy
from torch import nn

from robolearn import Box, Discrete, Image, InputError, Spec
from robolearn.algos.registry import BUILT_IN, find_algorithm
from robolearn.data.checkpoint import Checkpoint
from robolearn.nets import inference
from robolearn.nets.actors import GaussianActor
from robolearn.nets.distributions import Gaussian
from robolearn.nets.inference import torch_runtime
from robolearn.nets.network import PolicyNetwork
from robolearn.nets.settings import PolicySettings, settings_of
from robolearn.policy.loading import build_policy
from robolearn.policy.network_policy import NetworkPolicy

ONE_EYE = Spec({"eye": Image(24, 32), "q": Box([0, 0], [1, 1])}, STEERED.action, 0.04)
ONE_CHOICE = replace(STEERED, action=Discrete([3]))


def assert_acts_as_torch(checkpoint):
    stored = Checkpoint.from_bytes(bytes(checkpoint.to_bytes()), "it")
    by_torch = NetworkPolicy(stored, settings_of(stored, "it"), torch_runtime(stored, "it", "cpu"))
    assert "policy" in stored.graphs
    assert actions(build_policy(stored, "it")) == pytest.approx(
        actions(by_torch), rel=1e-4, abs=1e-3
    )


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_policy_is_traced_and_acts_as_in_torch(name, monkeypatch):
    monkeypatch.setattr(inference, "_by_torch_export", lambda *_: pytest.fail("that takes seconds"))
    assert_acts_as_torch(
        untidy(next(filter(find_algorithm(name).fits, [STEERED, ONE_CHOICE])), name)
    )


def test_packaging_leaves_the_network_and_the_random_numbers_alone():
    network = small_agent(ONE_EYE, encoder="networks:Residual").policy
    random_state = torch.get_rng_state()
    before = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    packaged(network)
    assert torch.equal(random_state, torch.get_rng_state()) and network.training
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("algo", "networks"),
    [
        ("sac-rad", {"encoder": "networks:Residual", "frame_stack": 2}),
        ("ppo", {"encoder": "networks:Attention", "actor": "networks:Gated"}),
        pytest.param("ddpg", {"encoder": "networks:Spectrum"}, marks=pytest.mark.slow),
    ],
)
def test_a_plain_module_is_served_and_exported(algo, networks, tmp_path):
    checkpoint = untidy(ONE_EYE, algo, **networks)
    assert_acts_as_torch(checkpoint)
    assert_export_agrees(checkpoint, tmp_path / "policy.onnx")


class Shifted(GaussianActor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.shift = nn.Parameter(torch.tensor([0.5, -0.25]))

    def forward(self, features):
        plain = super().forward(features)
        return Gaussian(0 * plain.mean + self.shift, plain.log_std)


def test_an_algorithms_own_layers_are_served():
    network = PolicyNetwork(ONE_EYE, PolicySettings(), Shifted)
    for weight in network.actor.layers.parameters():
        nn.init.zeros_(weight)
    assert np.unique(actions(build_policy(packaged(network), "it")), axis=0).tolist() == [
        [250, -0.5]
    ]


@pytest.mark.parametrize(
    ("spec", "networks", "cause"),
    [
        (ONE_EYE, {"encoder": "keypoint"}, "did you mean 'keypoints'"),
        (ONE_EYE, {"encoder": "networks:Missing"}, "could not be imported"),
        (ONE_EYE, {"encoder": "networks:Gated"}, r"Gated\(\(3, 22, 30\)\) must give an nn.Module"),
        (ONE_EYE, {"actor": "networks:TooWide"}, r"shape \(5,\) for each input, not \(4,\)"),
        (ONE_EYE, {"critic": "networks:TooWide"}, r"shape \(2,\) for each input, not \(1,\)"),
        (
            replace(ONE_EYE, observations={"q": ONE_EYE.action}),
            {"encoder": "networks:Residual"},
            "the robot has none",
        ),
    ],
)
def test_a_network_that_does_not_fit_is_refused_with_its_cause(spec, networks, cause):
    with pytest.raises(InputError, match=cause):
        small_agent(spec, **networks)


def test_an_entry_point_names_an_encoder(tmp_path, monkeypatch):
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[robolearn.encoders]\nresidual = networks:Residual\n")
    monkeypatch.syspath_prepend(tmp_path)
    [camera] = small_agent(ONE_EYE, encoder="residual").policy.encoder.cameras
    assert type(camera.module).__name__ == "Residual"
