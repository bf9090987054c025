"""Which runtime a policy gets, what is checked before it drives, and what is never imported."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from policies import CPU, STEERED, actions, packaged, small_agent, untidy
from support import GOLDEN, make_checkpoint

from robolearn import InputError
from robolearn.algos.registry import configure
from robolearn.algos.sac_rad import SacRad
from robolearn.data.checkpoint import Checkpoint
from robolearn.learn.trainer import restore
from robolearn.nets import inference
from robolearn.policy import loading
from robolearn.policy.export import export
from robolearn.policy.loading import build_policy, read_policy

OLD = GOLDEN / "run-1/checkpoints/step-000000025.safetensors"


@pytest.fixture
def no_torch_export(monkeypatch):
    """It takes seconds to find that it cannot export these modules either."""

    def refuse(*_):
        raise RuntimeError("it depends on values")

    monkeypatch.setattr(inference, "_by_torch_export", refuse)


def test_weights_that_act_otherwise_than_in_torch_are_refused():
    checkpoint = untidy(STEERED)
    for part in ("encoder.cameras.0.second.weight", "actor.layers.weights.0"):
        changed = {f"policy.{part}": np.flip(checkpoint.tensors[f"policy.{part}"], 1)}
        with pytest.raises(InputError, match="would not act here as it did in training"):
            build_policy(replace(checkpoint, tensors=checkpoint.tensors | changed), "it")


@pytest.mark.parametrize("format_1", [False, True])
def test_a_missing_weight_is_named(format_1):
    whole = make_checkpoint(STEERED)
    tensors = {name: t for name, t in whole.tensors.items() if "actor.layers.biases.2" not in name}
    part = Checkpoint(whole.manifest, tensors) if format_1 else replace(whole, tensors=tensors)
    with pytest.raises(InputError, match=r"does not hold the network.*biases\.2"):
        build_policy(part, "it")


def test_a_damaged_graph_is_refused():
    with pytest.raises(InputError, match="does not hold the network"):
        build_policy(replace(make_checkpoint(STEERED), graphs={"policy": b"junk"}), "it")


def test_a_module_that_does_not_export_runs_in_torch_if_the_user_names_it(
    no_torch_export, tmp_path
):
    checkpoint = untidy(STEERED, encoder="networks:Branching")
    assert not checkpoint.graphs
    with pytest.raises(InputError, match="give --encoder 'networks:Branching'"):
        build_policy(checkpoint, "it")
    assert actions(build_policy(checkpoint, "it", ["networks:Branching"])).std(0).min() > 0
    with pytest.raises(InputError, match="cannot export"):
        export(checkpoint, "it", tmp_path / "it.onnx")


def test_a_network_that_is_random_when_acting_is_refused(no_torch_export):
    with pytest.raises(InputError, match="must not be random"):
        build_policy(untidy(STEERED, encoder="networks:Noisy"), "it", ["networks:Noisy"])


@pytest.mark.parametrize("key", ["encoder", "actor", "critic"])
@pytest.mark.parametrize("left_out", [{}, {"graphs": {}}, {"graphs": {}, "probe": {}}])
def test_no_checkpoint_imports_code_that_the_user_did_not_name(
    key, left_out, tmp_path, monkeypatch
):
    (tmp_path / "planted.py").write_text("open(__file__ + '.ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(loading, "LARGE", 0)
    monkeypatch.setattr(loading, "_gpu", lambda: "cpu")
    honest = make_checkpoint(STEERED)
    manifest = replace(honest.manifest, policy={**honest.manifest.policy, key: "planted:Net"})
    checkpoint = replace(honest, manifest=manifest, **left_out)
    if left_out and key != "critic":
        with pytest.raises(InputError, match=r"needs the code|has no probe"):
            build_policy(checkpoint, "it", ["networks:Residual"])
    else:
        assert actions(build_policy(checkpoint, "it")) == pytest.approx(
            actions(build_policy(honest, "it")), abs=1e-3
        )
    assert not (tmp_path / "planted.py.ran").exists()


def test_a_large_network_goes_to_torch_only_where_there_is_a_gpu(monkeypatch):
    checkpoint, devices = packaged(small_agent(STEERED).policy), []
    on_cpu = inference.torch_runtime
    monkeypatch.setattr(
        inference,
        "torch_runtime",
        lambda *given: devices.append(given[2]) or on_cpu(*given[:2], "cpu"),
    )
    for large, gpu in [(10**9, "cuda"), (1, None), (1, "cuda")]:
        assert not devices
        monkeypatch.setattr(loading, "LARGE", large)
        monkeypatch.setattr(loading, "_gpu", lambda gpu=gpu: gpu)
        build_policy(checkpoint, "it")
    assert devices == ["cuda"]


def test_format_2_acts_as_it_did_and_loads_whole(cli):
    path, flags = GOLDEN / "checkpoint-2.safetensors", ("--pace", "lockstep", "--episodes", 2)
    printed = cli("eval", path, "--robot", "robots:Dot", *flags, "--json")[1]
    assert json.loads(printed)["returns"] == pytest.approx([-3.02032, -2.87856], abs=1e-4)
    saved = Checkpoint.load(path)
    config = configure("sac-rad", saved.manifest.spec, CPU, None, {}, saved.manifest)
    restore(agent := SacRad(saved.manifest.spec, config, CPU), saved)
    assert agent.updates == 20


def run_python(code, *arguments):
    start = "import sys, pathlib; from robolearn.policy.loading import *; p = Path(sys.argv[1])"
    command = [sys.executable, "-c", f"{start}; {code}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_format_1_is_converted_without_importing_torch_into_the_server():
    done = run_python("build_policy(read_policy(p), 'it'); assert 'torch' not in sys.modules", OLD)
    assert done.returncode == 0, done.stderr


def test_with_no_torch_format_1_names_its_upgrade_and_then_runs(tmp_path):
    without = "sys.modules['torch'] = None; build_policy(read_policy(p), 'it')"
    assert "--output new.safetensors" in run_python(without, OLD).stderr
    export(Checkpoint.load(OLD), "it", new := tmp_path / "new.safetensors")
    assert run_python(without, new).returncode == 0
    old, upgraded = (actions(build_policy(read_policy(path), "it")) for path in (OLD, new))
    assert (old == upgraded).all()


@pytest.mark.parametrize("key", ["encoder", "actor", "critic"])
def test_resuming_takes_no_networks_name_from_the_checkpoint(key):
    saved = make_checkpoint(STEERED).manifest
    planted = replace(saved, settings={**saved.settings, key: "planted:Net"})
    assert getattr(configure("sac-rad", STEERED, CPU, None, {}, planted), key) != "planted:Net"
