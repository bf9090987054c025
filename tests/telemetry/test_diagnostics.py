"""Each diagnostic reports its problem when it is present, and not otherwise."""

import itertools
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from agents import agent_for
from support import make_step, wait_for

from robolearn import Box, Image, Spec
from robolearn.learn import diagnostics
from robolearn.telemetry.diagnostics import RobotDiagnostics

SPEC = Spec({"eye": Image(4, 4)}, Box([0, -1], [10, 1], names=["grip", "pan"]), 0.1)


def findings(
    fill=lambda n: n % 256,
    reward=lambda n: n,
    grip=lambda n: 5 + n % 2,
    lengths=(70,) * 6,
    earlier=(),
):
    robot, count = RobotDiagnostics([{"kind": kind, "text": "earlier"} for kind in earlier]), 0
    for episode, length in enumerate(lengths):
        for index in range(1, length + 1):
            count += 1
            fields = {"reward": reward(count), "applied": np.float32([grip(count), count % 3 / 3])}
            step = make_step(SPEC, episode, index, fill(count), truncated=index == length, **fields)
            robot.add(0, step, count)
    return {finding["kind"]: finding["text"] for finding in robot.findings(SPEC)}


def test_constant_rewards_saturated_actions_and_frozen_cameras_are_found():
    assert not findings()
    assert "it has been 0 for 420 steps" in findings(reward=lambda n: 0)["constant_reward"]
    assert not findings(reward=lambda n: n == 7)
    assert not findings(reward=lambda n: 1, lengths=(70, 20, 70, 70, 70, 90))  # as in balancing
    assert "limits: grip." in findings(grip=lambda n: 10 * (n % 2))["saturated_actions"]
    assert "'eye' is frozen" in findings(fill=lambda n: min(n, 200))["frozen_camera"]
    assert not findings(fill=lambda n: max(200, n) % 256)  # it has thawed


def test_a_reward_out_of_scale_is_named_and_a_bonus_is_not():
    found = findings(reward=lambda n: 1e6 if n == 700 else -1 + n % 7 / 10, lengths=(100,) * 15)
    assert "1e+06 at step 700" in found["outlier_reward"]
    assert "learning takes it as 1." in found["outlier_reward"]
    for bonus, cost in itertools.product((1, 10, 100), (0, -0.01)):
        assert not findings(reward=lambda n, bonus=bonus, cost=cost: cost if n % 200 else bonus)
    for length in (2, 300):  # a task that pays thousands
        assert not findings(reward=lambda n: 5000 + n, lengths=(length,))


def test_earlier_findings_remain_until_new_steps_refute_them():
    kinds = ["constant_reward", "outlier_reward", "saturated_actions", "frozen_camera"]
    assert list(findings(lambda n: 0, lambda n: 0, lengths=(20,), earlier=kinds)) == kinds
    assert list(findings(lengths=(20,), earlier=kinds)) == ["outlier_reward", "saturated_actions"]
    assert list(findings(earlier=kinds)) == ["outlier_reward"]  # which is in the log for good
    assert findings(reward=lambda n: 0, earlier=kinds)["constant_reward"] != "earlier"


def learner_diagnostics(trainer, owed=0, stalled_at=None, camera_uses=()):
    trainer.camera_uses = deque(camera_uses, 10)
    sampler = SimpleNamespace(updates_due=owed, report=dict)
    stalls = SimpleNamespace(stalled_return=lambda: stalled_at)
    prefetcher = SimpleNamespace(sampler=sampler, stalls=stalls)
    return diagnostics.LearnerDiagnostics(agent_for(SPEC), trainer, prefetcher)


@pytest.mark.parametrize(
    ("updates", "stalled_at", "camera_use", "expected"),
    [
        (5000, None, 0.8, []),
        (5000, 61.0, 0.8, ["stalled_learning"]),
        (5000, None, 0.02, ["unused_camera"]),
        (500, None, 0.02, []),
    ],
)
def test_a_stall_and_an_unused_camera_are_found(updates, stalled_at, camera_use, expected):
    trainer = SimpleNamespace(updates=updates, busy_seconds=0, metrics={}, rollbacks=0)
    learner = learner_diagnostics(trainer, 0, stalled_at, [camera_use] * 10)
    assert [finding["kind"] for finding in learner.findings()] == expected


@pytest.mark.parametrize(
    ("busy", "owed", "value", "rollbacks", "expected"),
    [
        (0.5, 10, 20.0, 0, []),
        (0.02, 0, 20.0, 0, ["starved_learner"]),
        (1.0, 5000, 20.0, 0, ["learner_behind"]),
        (0.5, 10, -1e5, 0, ["diverging_values"]),
        (0.5, 10, 20.0, 1, ["diverging_values"]),
    ],
)
def test_a_starved_lagging_or_diverging_learner_is_found(
    monkeypatch, busy, owed, value, rollbacks, expected
):
    metrics = {"value": torch.tensor(value)}
    trainer = SimpleNamespace(updates=0, busy_seconds=0, metrics=metrics, rollbacks=rollbacks)
    learner = learner_diagnostics(trainer, owed)
    for second in range(30):
        monkeypatch.setattr(diagnostics, "time", SimpleNamespace(monotonic=lambda now=second: now))
        trainer.updates, trainer.busy_seconds = 40 * second, busy * second
        found = learner.findings()
    assert [finding["kind"] for finding in found] == expected


@pytest.mark.slow
def test_findings_reach_the_terminal_and_status(processes):
    train = processes.start(
        "train", "run", "--robot", "robots:Park", "--period", 0.005, "--algo", "ppo"
    )
    wait_for(lambda: "The reward never changes" in train.output)
    train.interrupt()
    assert "finding           The reward never changes" in processes.run("status", "run")
