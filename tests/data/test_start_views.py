from dataclasses import replace

import numpy as np
import pytest
from lockstep import LockstepTrainer

from robolearn.core.step import Step
from robolearn.robot.simulators import Clutter
from robolearn.telemetry.diagnostics import RobotDiagnostics


@pytest.fixture(scope="module")
def policy():
    return LockstepTrainer("sac-rad", "sim-clutter", warmup_steps=10_000).train(1200).policy()


def findings(policy, changes):
    diagnostics, robot = RobotDiagnostics(), Clutter()
    for episode, change in enumerate(changes):
        step = Step(episode, 0, robot.reset(100 + episode).observation)
        frame = change(step.observation["image"]).astype(np.uint8)
        diagnostics.add(0, replace(step, observation={**step.observation, "image": frame}))
    return diagnostics.findings(robot.spec, policy)


def same(frame):
    return frame


def half_covered(frame):
    return frame * (np.arange(160) < 80)[:, None]


def test_a_view_that_stays_changed_is_reported_with_its_camera(policy):
    [finding] = findings(policy, [half_covered] * 3)
    assert finding["kind"] == "changed_view" and "'image'" in finding["text"]


@pytest.mark.parametrize(
    "changes",
    [[same] * 3, [lambda frame: 0.7 * frame] * 3, [half_covered, half_covered, same]],
    ids=["new-scenes", "darker", "passing"],
)
def test_a_familiar_view_is_not(policy, changes):
    assert findings(policy, changes) == []
