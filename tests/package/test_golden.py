"""What format 1 stored must open whole for ever. Never regenerate anything in tests/golden.

run-1 took 40 steps of robots:Dot, the last 15 while its learner was away. run-1-rollouts stopped
10 steps into PPO's third rollout of 25, and was then evaluated and saved into store-1. fleet-1 is
what fleet-1.toml left.
"""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from lockstep import CPU, mean_return, open_robot
from support import ROOT, status, stored_steps

from robolearn.algos.registry import configure, find_algorithm
from robolearn.cluster.topology import Topology, lay_out
from robolearn.core.spec import Provenance
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.episodes import read_episodes, stored_spec
from robolearn.data.policy_store import STORE_VARIABLE, PolicyStore, resolve
from robolearn.data.run import Run
from robolearn.nets.network import load_tensors
from robolearn.policy.loading import load_policy

FOLDER = ROOT / "tests/golden"
GOLDEN, ROLLOUTS = FOLDER / "run-1", FOLDER / "run-1-rollouts"


def test_its_checkpoint_acts_as_it_did(cli):
    flags = ("--robot", "robots:Dot", "--pace", "lockstep", "--episodes", 2, "--json")
    assert json.loads(cli("eval", GOLDEN, *flags)[1])["returns"] == pytest.approx(
        [-3.14177, -3.09538], abs=1e-4
    )


def test_it_resumes_with_its_settings_experience_and_outbox(train_here, tmp_path):
    run = shutil.copytree(GOLDEN, tmp_path / "run")
    assert "with 25 of the 25 stored steps" in train_here(run, "--resume", "--steps", 5)
    assert status(run)["stored_steps"] == sum(step.index > 0 for step in stored_steps(run)) == 45
    assert Checkpoint.load(resolve(str(run))).manifest.settings["width"] == 4
    assert not list(Run(run).outbox.iterdir())


@pytest.mark.slow
def test_a_rollout_that_was_under_way_is_completed(train_here, tmp_path):
    run = shutil.copytree(ROLLOUTS, tmp_path / "run")
    assert "resumed from step 70 and update 2" in train_here(run, "--resume", "--steps", 15)
    assert (status(run)["updates"], status(run)["dropped_share"]) == (3, 0)


def test_a_fleet_finds_each_shard_and_station_where_it_was_left(monkeypatch):
    monkeypatch.chdir(FOLDER)
    _, parts = lay_out(Topology("it", tomllib.loads(Path("fleet-1.toml").read_text())))
    first, second, *stations = (part.run.require() for part in parts)
    assert len(stations) == 2 and status(first.path)["stored_steps"] == 60
    for shard in (first, second):
        saved = Checkpoint.load(shard.newest_checkpoint()).manifest
        assert (saved.steps, saved.updates) == (30, 20)
        assert sum(step.index > 0 for step in stored_steps(shard.path)) == 30


def test_evaluations_still_decide_the_best():
    run = Run(ROLLOUTS)
    assert list(map(run.evaluation, run.checkpoints().values())) == pytest.approx([-4, -4.2, -4.4])
    assert resolve(f"{run}@best") == run.checkpoint_path(0)


def test_a_stored_policy_keeps_its_label_and_acts_as_it_did(cli, monkeypatch):
    monkeypatch.setenv(STORE_VARIABLE, str(FOLDER / "store-1"))
    label = PolicyStore().label("two choices")
    assert (label.name, label.description) == ("Two Choices", "Thirds and halves")
    flags = ("--robot", "robots:PickTwo", "--pace", "lockstep", "--episodes", 2, "--json")
    assert json.loads(cli("eval", label.name, *flags)[1])["mean_return"] == pytest.approx(-4.4)


@pytest.mark.parametrize(
    ("algo", "robot", "likeliest", "exploring"),
    [
        ("ddpg", "Aim", -2.67239, -2.77076),
        ("ppo", "Aim", -2.57810, -4.08725),
        ("dppo", "PickTwo", -5.4, -5.4),
        ("trpo", "Aim", -2.47490, -4.00078),
        ("a3c", "Pick", -4.55, -3.85),
        ("acer", "Pick", -4.55, -3.85),
        ("spiral", "Stamp", 0, -1.5),
    ],
)
def test_each_algorithm_loads_its_checkpoint_whole(algo, robot, likeliest, exploring):
    saved = Checkpoint.load(FOLDER / "algorithms-1" / f"{algo}.safetensors")
    spec, robot = saved.manifest.spec, open_robot(f"robots:{robot}")
    config = configure(algo, spec, CPU, None, {}, saved.manifest)
    load_tensors(find_algorithm(algo)(spec, config, CPU), dict(saved.tensors))
    policy = load_policy(saved, algo)
    earned = [mean_return(robot, policy, 2, rng) for rng in (None, np.random.default_rng(0))]
    assert earned == pytest.approx([likeliest, exploring], abs=1e-4)


def test_a_log_and_a_policy_give_back_their_provenance():
    run = Run(GOLDEN.with_name("run-1-provenance"))
    made = Provenance({"lift": (180, 1)}, {"eye": (0, 0, 4 / 3, 1)}, {"success_reward": "1.0"})
    assert stored_spec(run).provenance == made
    assert next(read_episodes(run))[-1].end_reason == "time limit"
    assert Checkpoint.load(run.path / "policy.safetensors").manifest.spec.provenance == made
