"""An exported policy acts as its checkpoint does, and as the network that was trained."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from policies import CHOSEN, SEEN, STEERED, assert_export_agrees, untidy
from support import GOLDEN, free_endpoint, make_checkpoint, status

from robolearn import Spec
from robolearn.core.errors import InputError
from robolearn.data.checkpoint import Checkpoint
from robolearn.policy.loading import read_policy

DOT = ("--robot", "robots:Dot", "--pace", "lockstep", "--episodes", 2, "--json")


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
    assert_export_agrees(untidy(spec, algo, **tuning), tmp_path / "policy.onnx")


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
        (("export", GOLDEN / "run-1", "--output", tmp_path / "policy.pt"), "Name a .onnx"),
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
