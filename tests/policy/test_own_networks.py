"""A user's own networks, through the real services."""

import json
import shutil

import pytest
from support import ROOT, free_endpoint, status

from robolearn.data.checkpoint import Checkpoint
from robolearn.data.run import Run

pytestmark = pytest.mark.slow

DOT = ("--robot", "robots:Dot", "--pace", "lockstep")
BRIEFLY = (*DOT, "--warmup-steps", 20, "--batch-size", 8, "--steps", 40)


def returns(cli, ref, *flags):
    code, printed, errors = cli("eval", ref, "--episodes", 2, "--json", *flags)
    assert code == 0, errors
    return json.loads(printed)["returns"]


def test_the_example_trains_and_is_deployed_without_its_code(processes, cli, tmp_path):
    code = shutil.copy(ROOT / "examples/encoder.py", tmp_path)
    networks = ("--actor", "networks:Gated", "--critic", "networks:Gated")
    processes.run("train", "run", *BRIEFLY, "--encoder", "encoder:SmallCnn", *networks)
    first, last = map(Checkpoint.load, Run(tmp_path / "run").checkpoints().values())
    for part in ("policy.encoder.cameras.0.module.layers.0", "critics.layers.1.head"):
        assert (first.tensors[f"{part}.weight"] != last.tensors[f"{part}.weight"]).any()
    assert "resumed from step 40" in processes.run("train", "run", "--resume", "--steps", 5)

    tmp_path.joinpath(code).unlink()
    file = tmp_path / "it.onnx"
    assert cli("export", tmp_path / "run", "--output", file)[0] == 0
    assert returns(cli, file, *DOT) == pytest.approx(returns(cli, tmp_path / "run"), abs=1e-4)
    endpoint = free_endpoint()
    server = processes.start("serve", "deployed", "--listen", endpoint, "--checkpoint", file)
    processes.run("robot", *DOT, "--server", endpoint, "--steps", 10)
    assert "pinned" in processes.run("policy", "load", "deployed", "run")
    server.interrupt()
    assert status(tmp_path / "deployed")["steps"] == 10


def test_one_that_does_not_export_is_trained_and_evaluated_in_torch(processes, cli, tmp_path):
    said = processes.run("train", "run", *BRIEFLY, "--encoder", "networks:Branching")
    assert "does not export to ONNX" in said and status(tmp_path / "run")["updates"] == 20
    file = Run(tmp_path / "run").newest_checkpoint()
    assert "give --encoder" in cli("eval", file, *DOT)[2]
    named = returns(cli, file, *DOT, "--encoder", "networks:Branching")
    assert returns(cli, tmp_path / "run") == named
