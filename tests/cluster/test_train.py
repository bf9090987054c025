"""The three real processes, as users start them."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import free_endpoint, is_alive, status, stored_steps, wait_for

from robolearn.core.step import Source
from robolearn.data import experience
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.policy_store import resolve
from robolearn.data.run import Run

SMALL = ("--warmup-steps", 40, "--batch-size", 16, "--width", 16)
LOCKSTEP = ("--pace", "lockstep")


@pytest.mark.slow
def test_it_learns_from_pixels_and_eval_agrees(processes, tmp_path, cli):
    run = tmp_path / "my run"
    tuning = ("--warmup-steps", 100, "--updates-per-step", 1, "--discount", 0.5, "--n-step", 1)
    processes.run(
        "train", run, "--robot", "robots:Dot", *LOCKSTEP, "--steps", 705, "--seed", 0, *tuning
    )

    final = json.loads(cli("status", run, "--json")[1])
    counts = {key: final[key] for key in ("running", "steps", "stored_steps", "updates")}
    assert counts == {"running": False, "steps": 705, "stored_steps": 705, "updates": 605}
    assert final["pids"] == {"robot": [], "serve": [], "learn": []}
    records = [record for _, record in experience.read(Run(run).experience)]
    assert records[-1].policy_version > 30

    def evaluate(ref, seed=1):
        code, output, _ = cli(
            "eval", ref, "--robot", "robots:Dot", *LOCKSTEP, "--seed", seed, "--json"
        )
        assert code == 0
        return json.loads(output)

    learned = evaluate(final["checkpoint"])
    assert evaluate(f"{run}@0")["mean_return"] < -2 and learned["mean_return"] > -1
    assert learned == evaluate(run) != evaluate(run, seed=100)
    assert len(learned["returns"]) == 10


@pytest.mark.slow
def test_a_seeded_lockstep_run_repeats_and_resumes_whole(processes, train_here, tmp_path, cli):
    flags = ("--robot", "gym:Pendulum-v1", *LOCKSTEP, "--steps", 130, "--seed", 7, *SMALL)
    for twin in [processes.start("train", name, *flags) for name in "ab"]:
        twin.finish()
    a, b = (Checkpoint.load(resolve(str(tmp_path / name))) for name in "ab")
    assert all(np.array_equal(a.tensors[name], b.tensors[name]) for name in a.tensors)

    code, _, error = cli("train", tmp_path / "a", *flags)
    assert code == 2 and "--resume" in error
    changed = processes.start("train", "b", "--resume", "--robot", "gym:MountainCarContinuous-v0")
    said = train_here("a", "--resume", "--steps", 10, "--warmup-steps", 1000)
    assert "resumed from step 130 and update 90" in said and "130 of the 130 stored steps" in said
    later = Checkpoint.load(resolve(str(tmp_path / "a")))
    assert (later.manifest.steps, later.manifest.updates) == (140, 90)
    moved = {name for name in a.tensors if not np.array_equal(a.tensors[name], later.tensors[name])}
    assert moved and all(name.startswith(("policy.normaliser.state", "rewards.")) for name in moved)
    assert later.tensors["policy.normaliser.state.moments.count"] == 142  # each reading once

    assert "observations.observation.shape is (2,), not (3,)" in changed.finish(code=2)
    assert Run(tmp_path / "b").settings()["robot"] == "gym:Pendulum-v1"


@pytest.mark.slow
def test_a_live_run_pins_follows_and_ends_cleanly_on_ctrl_c(processes, tmp_path, cli):
    run = tmp_path / "run"
    train = processes.start("train", run, "--robot", "robots:Counter", "--robots", 2, *SMALL)
    wait_for(lambda: status(run)["steps"] and len(status(run)["robots"]) == 2)
    pids = list(itertools.chain(*status(run)["pids"].values()))
    assert len(pids) == 4
    cores, [learner] = sorted(os.sched_getaffinity(0)), status(run)["pids"]["learn"]
    assert os.sched_getaffinity(learner) == set(cores[1:] or cores)
    for command in (("train", run, "--resume"), ("serve", run), ("learn", run)):
        code, _, error = cli(*command)
        assert code == 2 and "in use" in error

    assert cli("policy", "load", run, f"{run}@0")[0] == 0
    updates = status(run)["updates"]
    wait_for(lambda: status(run)["updates"] > updates + 100)
    assert (status(run)["pinned"], status(run)["policy_version"]) == (True, 0)
    assert cli("policy", "follow", run)[0] == 0
    followed = status(run)
    assert not followed["pinned"] and followed["policy_version"] > 0
    wait_for(lambda: status(run)["policy_version"] > followed["policy_version"])

    said = train.interrupt()
    assert not any(map(is_alive, pids))
    final = status(run)
    taken = sum(int(part.split()[0]) for part in said.split("stopped after ")[1:])
    assert taken == final["steps"] == final["stored_steps"]
    assert Checkpoint.load(resolve(str(run))).manifest.steps == taken


@pytest.mark.slow
def test_inline_each_answer_comes_from_the_update_before_it(processes, tmp_path):
    flags = ("--robot", "robots:Counter", "--period", 0.1, "--schedule", "inline")
    training = processes.start("train", "run", *flags, *SMALL, "--warmup-steps", 10)

    def has_answered_enough():  # a busy machine misses many of these deadlines
        now = status(tmp_path / "run") if (tmp_path / "run").exists() else {}
        return now.get("steps", 0) - now.get("missed_deadlines", 0) > 20

    wait_for(has_answered_enough, 180)
    training.interrupt()
    steps = [record for _, record in experience.read(Run(tmp_path / "run").experience)][2:]
    answered = [record for record in steps if record.step.source == Source.POLICY]
    assert len(answered) > 12
    assert all(record.policy_version >= record.step.index - 2 for record in answered)


# Each service comes first once and last once, and each pair starts in both orders.
ORDERS = [("robot", "serve", "learn"), ("serve", "learn", "robot"), ("learn", "robot", "serve")]


@pytest.mark.parametrize(
    "order",
    [ORDERS[0], *(pytest.param(o, marks=pytest.mark.slow) for o in ORDERS[1:])],
    ids="-".join,
)
def test_services_start_in_any_order_and_say_what_they_wait_for(processes, tmp_path, order):
    server, learner = free_endpoint(), free_endpoint()
    commands = {
        "robot": ("--robot", "robots:Counter", "--server", server, "--steps", 30, "--jpeg", 90),
        "serve": ("run", "--listen", server, "--learner", learner),
        "learn": ("run", "--listen", learner),
    }
    started = {}
    for role in order:
        started[role] = processes.start(role, *commands[role])
        assert role == order[-1] or started[role].says("waiting for")
    started["robot"].finish()
    started["serve"].interrupt()
    started["learn"].interrupt()
    counts = [
        np.frombuffer(step.observation["count"].data, "<f4")[0]
        for step in stored_steps(tmp_path / "run")
        if step.index
    ]
    assert counts == list(range(1, 31))
    checkpoint = Checkpoint.load(resolve(str(tmp_path / "run")))  # though there was no update
    assert (checkpoint.manifest.steps, checkpoint.manifest.updates) == (30, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--robot", "sim-raech"), "did you mean 'sim-reach'"),
        (("--robot", "gym:CartPole-v1"), "one that fits it: ppo, dppo, trpo, a3c, acer\n"),
        pytest.param(
            ("--robot", "sim-reach", "--replay-size", 10**10),
            "10,000,000,000 steps needs",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_bad_input_is_named_once_and_leaves_nothing(processes, tmp_path, flags, message):
    said = processes.run("train", "run", *flags, code=2)
    assert said.count("error: ") == 1 and message in said and "fix: " in said
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--robot", "gym:Pendulm-v1"), "Pendulum"),
        (("--robot", "gym:robots:Unbounded-v0"), "unbounded"),
        (("--robot", "robots:Hardware", *LOCKSTEP), "Hardware cannot run in lockstep"),
    ],
)
def test_a_robot_that_cannot_be_trained_is_refused_before_it_connects(cli, flags, message):
    code, _, error = cli("robot", *flags, "--server", free_endpoint())
    assert code == 2 and message in error


def test_a_nan_observation_ends_the_run_and_keeps_all_before_it(processes, tmp_path, cli):
    assert "'count' holds NaN" in processes.run("train", "run", "--robot", "robots:GoesNan", code=2)
    assert Checkpoint.load(resolve(str(tmp_path / "run"))).manifest.steps == 9
    [listed] = json.loads(cli("data", "list", tmp_path / "run", "--json")[1])
    assert listed["outcome"] == "cut" and "holds NaN" in listed["end_reason"]
    assert status(tmp_path / "run")["end_reasons"] == [listed["end_reason"]]


@pytest.mark.slow
def test_the_demo_leaves_its_pictures(processes, tmp_path):
    from PIL import Image

    said = processes.run("demo", "--seconds", 6)
    assert "updates" in said and "Try next" in said and "\x1b" not in said
    [curve], [animation] = (list(tmp_path.glob(f"runs/*/*.{kind}")) for kind in ("png", "gif"))
    assert str(curve.relative_to(tmp_path)) in said
    assert Image.open(curve).size == (800, 450) and Image.open(animation).n_frames > 40


def test_these_commands_do_not_import_torch():
    modules = ["services", "evaluate", "monitor", "policy", "control", "train"]
    imports = "".join(f", robolearn.cli.{module}" for module in modules)
    check = f"import sys{imports}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
