import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from robots import Counter

from robolearn.core.errors import InputError, NewerFormatError, RobolearnError
from robolearn.data import checkpoint
from robolearn.data.checkpoint import Checkpoint, Manifest
from robolearn.data.policy_store import resolve
from robolearn.data.run import Run
from robolearn.learn.trainer import last_whole_checkpoint

TENSORS = {"policy.w": np.arange(6, dtype=np.float32).reshape(2, 3).T, "n": np.array(2.5)}
SMALL = Checkpoint(Manifest(Counter.spec, "sac-rad", {"note": '"sha256":"'}, {}, 7, 3, 2), TENSORS)
DATA = bytes(SMALL.to_bytes())


def test_it_is_a_plain_safetensors_file(tmp_path):
    SMALL.save(path := tmp_path / "a.safetensors")
    loaded = Checkpoint.load(path)
    assert loaded.manifest == SMALL.manifest
    with safetensors.safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["manifest"])["format"] == 2
        for name, tensor in TENSORS.items():
            assert np.array_equal(file.get_tensor(name), tensor)
            assert np.array_equal(loaded.tensors[name], tensor)


def test_every_flipped_bit_and_every_truncation_is_refused():
    for at in range(len(DATA)):
        flipped = bytearray(DATA)
        flipped[at] ^= 1 << at % 8
        for damaged in (bytes(flipped), DATA[:at]):
            with pytest.raises(InputError, match=r"^the\.file "):
                Checkpoint.from_bytes(damaged, "the.file")


@given(st.integers(0, len(DATA)), st.binary(min_size=1, max_size=30))
def test_inserted_junk_is_refused(at, junk):
    with pytest.raises(InputError):
        Checkpoint.from_bytes(DATA[:at] + junk + DATA[at:], "file")


def test_foreign_and_poisoned_files_are_refused_by_name():
    with pytest.raises(InputError, match="no robolearn manifest"):
        Checkpoint.from_bytes(safetensors.numpy.save({"w": np.zeros(2)}), "file")
    poisoned = replace(SMALL, tensors={"policy.w": np.float32([1, np.nan])})
    with pytest.raises(InputError, match=r"NaN or infinity in 'policy\.w'"):
        Checkpoint.from_bytes(bytes(poisoned.to_bytes()), "file")


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path / "a@b")
    for steps, score in [(10, None), (20, 9.0), (30, 1.0), (40, 2.0), (50, 3.0)]:
        manifest = replace(SMALL.manifest, steps=steps, score=score)
        Checkpoint(manifest, TENSORS).save(run.checkpoint_path(steps))
    SMALL.save(run.path / "checkpoints" / "gripper.safetensors")
    return run


@pytest.mark.parametrize(
    ("suffix", "name"),
    [
        ("", "step-000000050"),
        ("@30", "step-000000030"),
        ("@best", "step-000000020"),
        ("@gripper", "gripper"),
        ("/checkpoints/step-000000010.safetensors", "step-000000010"),
    ],
)
def test_refs(run, suffix, name):
    assert resolve(f"{run}{suffix}").stem == name


def test_a_missing_step_lists_those_that_exist(run):
    with pytest.raises(InputError, match=r"no checkpoint 31.*10, 20, 30, 40, 50"):
        resolve(f"{run}@31")


def test_retention_keeps_the_newest_the_best_and_the_named(run):
    run.prune_checkpoints(keep=2)
    assert list(run.checkpoints()) == [20, 40, 50]
    assert resolve(f"{run}@gripper").exists()


@pytest.mark.parametrize("stage", ["fsync", "replace"])
def test_a_full_disk_during_a_save_leaves_the_last_one(run, monkeypatch, stage):
    def full(*_):
        raise OSError(28, "No space left on device")

    before = sorted(run.path.rglob("*"))
    monkeypatch.setattr(os, stage, full)
    with pytest.raises(RobolearnError, match="disk is full"):
        SMALL.save(run.checkpoint_path(50))
    assert Checkpoint.load(run.newest_checkpoint()).manifest.steps == 50
    assert sorted(run.path.rglob("*")) == before


@pytest.mark.parametrize(
    ("call", "count", "steps"), [("fsync", 1, 50), ("replace", 1, 50), ("fsync", 2, 7)]
)
def test_a_kill_at_each_stage_of_a_save_leaves_a_whole_checkpoint(run, call, count, steps):
    script = f"""
import itertools, os, pathlib, sys
from robolearn.data.checkpoint import Checkpoint
real, calls = os.{call}, itertools.count(1)
os.{call} = lambda *args: os.kill(os.getpid(), 9) if next(calls) == {count} else real(*args)
Checkpoint.load(pathlib.Path(sys.argv[1])).save(pathlib.Path(sys.argv[2]))
"""
    paths = [resolve(f"{run}@gripper"), run.checkpoint_path(50)]
    assert subprocess.call([sys.executable, "-c", script, *paths]) == -9
    assert Checkpoint.load(run.newest_checkpoint()).manifest.steps == steps
    run.prune_checkpoints(keep=5)
    assert not list(run.path.glob("checkpoints/.*"))


def test_resuming_passes_over_a_damaged_checkpoint_but_never_starts_at_random(run):
    run.checkpoint_path(50).write_bytes(DATA[:-1])
    assert last_whole_checkpoint(run).manifest.steps == 40
    assert run.checkpoint_path(50).with_suffix(".damaged").exists()
    for path in run.checkpoints().values():
        path.write_bytes(b"")
    with pytest.raises(InputError, match="no checkpoint that is whole"):
        last_whole_checkpoint(run)


def test_a_later_format_is_not_taken_for_damage(run, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoint, "FORMAT", 3)
        SMALL.save(run.checkpoint_path(60))
    with pytest.raises(NewerFormatError, match="format 3"):
        last_whole_checkpoint(run)
    assert run.checkpoint_path(60).exists()
