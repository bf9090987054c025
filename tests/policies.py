"""Checkpoints with telling weights, and the actions that policies take on fixed episodes."""

import numpy as np
import onnx
import pytest
import torch

from robolearn import Box, Discrete, Image, Spec
from robolearn.algos.registry import configure, find_algorithm
from robolearn.core.step import Step
from robolearn.data.checkpoint import Checkpoint, Manifest
from robolearn.nets.inference import Packager
from robolearn.policy.export import export
from robolearn.policy.loading import build_policy, read_policy

SEEN = {
    "eye": Image(50, 70),
    "grey": Image(9, 9, 1),
    "q": Box([-9] * 3, [9] * 3),
    "gear": Discrete([3, 2]),
}
STEERED, CHOSEN = Spec(SEEN, Box([100, -2], [300, 2]), 0.1), Spec(SEEN, Discrete([4, 3]), 0.1)
CPU = torch.device("cpu")


def small_agent(spec, algo="sac-rad", **tuning):
    torch.manual_seed(0)
    config = configure(algo, spec, CPU, None, {"width": 32, "reward": "robot"} | tuning)
    return find_algorithm(algo)(spec, config, CPU)


def packaged(network, algo="sac-rad"):
    tensors = {name: t.numpy().copy() for name, t in network.state_dict(prefix="policy.").items()}
    manifest = Manifest(network.preprocessor.spec, algo, {}, network.describe(), updates=1)
    return Packager(network)(Checkpoint(manifest, tensors))


def untidy(spec, algo="sac-rad", **tuning):
    """With noise in every tensor, so that none is a zero or a one that could hide a mistake."""
    network = small_agent(spec, algo, **tuning).policy
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor *= 30 if ".heads." in name or "layers.weights.2" in name else 1
            tensor *= 0.8 + 0.4 * torch.rand(tensor.shape)
            tensor += 0.002 * torch.rand(tensor.shape)
    return packaged(network, algo)


def sample(space, rng):
    if isinstance(space, Image):
        frame = np.zeros(space.shape, np.uint8) + rng.integers(60, dtype=np.uint8)
        colour = rng.integers(256, size=space.channels)
        frame[rng.integers(space.height) :, : rng.integers(space.width)] = colour
        return frame
    if isinstance(space, Box):
        return np.float32(rng.uniform(space.low, space.high))
    return rng.integers(space.counts)


def actions(policy):
    rng, spec, state, found = np.random.default_rng(1), policy.spec, None, []
    for index in (*range(8), *range(8)):
        seen = {name: sample(space, rng) for name, space in spec.observations.items()}
        step = Step(0, index, seen, sample(spec.action, rng) if index else None)
        state = policy.observe(state if index else None, step)
        found.append(policy.act([state], None)[0].action)
    return np.array(found)


def assert_export_agrees(checkpoint, path):
    export(checkpoint, "policy", path)
    onnx.checker.check_model(path, full_check=True)
    expected, found = (
        actions(build_policy(each, "it")) for each in (checkpoint, read_policy(path))
    )
    assert found.dtype == expected.dtype and len(np.unique(expected, axis=0)) > 1
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-4)
