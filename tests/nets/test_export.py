"""An exported policy acts as its checkpoint does, and as the network that was trained."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from agents import agent_for
from support import GOLDEN, free_endpoint, make_checkpoint, status
from test_ur5_import import Arm, random_actor

from robolearn import Box, Discrete, Image, Spec
from robolearn.core.errors import InputError
from robolearn.core.step import Step
from robolearn.data.checkpoint import Checkpoint, Manifest
from robolearn.nets.export import export
from robolearn.nets.loading import build_policy, read_policy
from robolearn.nets.ur5_import import convert

SEEN = {
    "eye": Image(50, 70),
    "grey": Image(9, 9, 1),
    "q": Box([-9] * 3, [9] * 3),
    "gear": Discrete([3, 2]),
}
STEERED, CHOSEN = Spec(SEEN, Box([100, -2], [300, 2]), 0.1), Spec(SEEN, Discrete([4, 3]), 0.1)
DOT = ("--robot", "robots:Dot", "--pace", "lockstep", "--episodes", 2, "--json")


def untidy(spec, algo, **tuning):
    """With noise in every tensor, so that none is a zero or a one that could hide a mistake."""
    agent = agent_for(spec, algo=algo, **tuning) if algo == "sac-rad" else small(spec, algo, tuning)
    rng = np.random.default_rng(0)
    tensors = {
        name: np.asarray(
            t.numpy() * rng.uniform(0.8, 1.2, t.shape) + rng.uniform(0, 0.002, t.shape), "f4"
        )
        for name, t in agent.policy.state_dict(prefix="policy.").items()
    }
    tensors |= {n: 30 * t for n, t in tensors.items() if ".heads." in n or "layers.weights.2" in n}
    return Checkpoint(Manifest(spec, algo, {}, agent.policy.describe(), updates=1), tensors)


def small(spec, algo, tuning):
    from robolearn.algos.registry import configure, find_algorithm

    torch.manual_seed(0)
    config = configure(
        algo, spec, torch.device("cpu"), None, {"width": 32, "reward": "robot"} | tuning
    )
    return find_algorithm(algo)(spec, config, torch.device("cpu"))


def sample(space, rng):
    if isinstance(space, Image):
        frame = np.zeros(space.shape, np.uint8) + rng.integers(60, dtype=np.uint8)
        frame[rng.integers(space.height) :, : rng.integers(space.width)] = rng.integers(
            256, size=space.channels
        )
        return frame
    if isinstance(space, Box):
        return np.float32(rng.uniform(space.low, space.high))
    return rng.integers(space.counts)


def actions(policy):
    rng, spec, memory, found = np.random.default_rng(1), policy.spec, None, []
    for index in (*range(8), *range(8)):
        seen = {name: sample(space, rng) for name, space in spec.observations.items()}
        step = Step(0, index, seen, sample(spec.action, rng) if index else None)
        memory = policy.observe(memory if index else None, step)
        found.append(policy.act([memory], None)[0].action)
    return np.array(found)


def assert_agrees(checkpoint, path):
    export(checkpoint, "policy", path)
    onnx.checker.check_model(path, full_check=True)
    expected, found = (
        actions(build_policy(each, "policy")) for each in (checkpoint, read_policy(path))
    )
    assert found.dtype == expected.dtype and len(np.unique(expected, axis=0)) > 1
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize(
    ("spec", "algo", "tuning"),
    [
        (STEERED, "sac-rad", {"image_size": 24}),
        (STEERED, "sac-rad", {"frame_stack": 3, "action_history": 2, "keypoints": "softmax"}),
        (STEERED, "ddpg", {"keypoints": "maps", "action_history": 1, "layer_norm": False}),
        (Spec({"q": SEEN["q"]}, STEERED.action, 0.1), "ppo", {}),
        (Spec({"eye": SEEN["eye"]}, STEERED.action, 0.1), "sac-rad", {"whiten": False}),
        (CHOSEN, "ppo", {"action_history": 2}),
        (CHOSEN, "spiral", {}),
    ],
)
def test_every_kind_of_policy_acts_the_same(tmp_path, spec, algo, tuning):
    assert_agrees(untidy(spec, algo, **tuning), tmp_path / "policy.onnx")


def test_an_imported_policy_does_too(tmp_path):
    spec = Arm().spec
    torch.save(random_actor(spec), tmp_path / "actor_1.pt")
    assert_agrees(convert([tmp_path / "actor_1.pt"], spec, 0.01, False), tmp_path / "policy.onnx")


def test_a_run_evaluates_the_same_once_exported(cli, tmp_path):
    assert cli("export", GOLDEN / "run-1", "--output", tmp_path / "My Policy.ONNX")[0] == 0
    for ref in (tmp_path / "My Policy.ONNX", GOLDEN / "export-1.onnx"):
        returns = json.loads(cli("eval", ref, *DOT)[1])["returns"]
        assert returns == pytest.approx([-3.14177, -3.09538], abs=1e-4)


def test_it_needs_nothing_but_a_runtime():
    session = onnxruntime.InferenceSession(GOLDEN / "export-1.onnx")
    manifest = json.loads(session.get_modelmeta().custom_metadata_map["robolearn"])
    assert manifest["spec"]["action"]["units"] == "mm"
    assert [each.name for each in session.get_inputs()] == [
        "observation.camera",
        "applied",
        "memory",
    ]
    inputs = {
        each.name: np.zeros(each.shape, "u1" if "uint8" in each.type else "f4")
        for each in session.get_inputs()
    }
    action, memory = session.run(["action", "next_memory"], inputs)
    assert 100 <= action[0] <= 300 and memory.shape == inputs["memory"].shape


def test_a_server_drives_with_it(processes, tmp_path):
    endpoint, file = free_endpoint(), GOLDEN / "export-1.onnx"
    server = processes.start("serve", "run", "--listen", endpoint, "--checkpoint", file)
    processes.run(
        "robot", "--robot", "robots:Dot", "--server", endpoint, "--steps", 20, "--pace", "lockstep"
    )
    assert "export-1.onnx" in processes.run("policy", "load", "run", file)
    server.interrupt()
    assert status(tmp_path / "run")["steps"] == 20


def test_a_damaged_or_foreign_file_is_refused(tmp_path):
    data, path = (GOLDEN / "export-1.onnx").read_bytes(), tmp_path / "bad.onnx"
    foreign = onnx.load_from_string(data)
    del foreign.metadata_props[:]
    for content, cause in [
        (data[: len(data) // 2], "not a whole ONNX file"),
        (data.replace(b'"mm"', b'"cm"'), "hash does not match"),
        (foreign.SerializeToString(), "no robolearn manifest"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            read_policy(path)


def test_bad_requests_name_their_remedy(cli, tmp_path):
    file, headless = GOLDEN / "export-1.onnx", make_checkpoint(STEERED)
    Checkpoint(headless.manifest, dict(list(headless.tensors.items())[:3])).save(tmp_path / "part")
    for arguments, text in [
        (("export", GOLDEN / "run-1", "--output", tmp_path / "policy.pt"), "Name a .onnx file"),
        (("export", file, "--output", tmp_path / "again.onnx"), "Give its checkpoint"),
        (
            ("export", tmp_path / "part", "--output", tmp_path / "part.onnx"),
            "does not hold the network",
        ),
        (("eval", file, *DOT, "--sample"), "Evaluate its checkpoint"),
        (("eval", file, "--robot", "robots:Aim"), "another robot"),
    ]:
        code, _, error = cli(*arguments)
        assert code == 2 and text in error
    assert not list(tmp_path.glob("*.onnx"))
