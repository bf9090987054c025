"""Fitting a reward classifier on marked recordings, and learning from its rewards."""

import json
from contextlib import closing

import numpy as np
import pytest
import robots
from stored_runs import episode, write_run
from support import GOLDEN, make_step

from robolearn.core.errors import InputError
from robolearn.data.checkpoint import read_manifest
from robolearn.data.policy_store import resolve
from robolearn.robot.rewards import RewardClassifier
from robolearn.robot.settings import DriverSettings
from robolearn.tools.reward_classifier import UNSURE, Marked, label, score, split

PARK = ("--robot", "robots:Park", "--pace", "lockstep")
SCRIPT = ("--teleop", "robots:park", "--success-function", "robots:is_parked", "--success-ends")


def test_a_mark_labels_the_last_frames_and_leaves_out_those_before():
    assert label(episode(1, 6, terminated=True, success=True), 2, 3).tolist() == [
        0,
        0,
        *[UNSURE] * 3,
        1,
        1,
    ]
    assert label(episode(1, 3, terminated=True, success=False), 2, 3).tolist() == [0] * 4
    assert label(episode(1, 3, terminated=True), 2, 3) is None
    assert label(episode(1, 3, terminated=True, success=False, partial=True), 2, 3) is None
    assert label(episode(1, 3, terminated=True, success=True, partial=True), 1, 0).tolist() == [
        0,
        0,
        0,
        1,
    ]


def test_whole_episodes_are_held_out_and_their_false_positives_counted():
    marked = [Marked(str(n), [], np.array([0, 0, 0, n % 2])) for n in range(20)]
    fitted, held = split(marked, 0.2, np.random.default_rng(0))
    assert sorted(each.is_success for each in held) == [False, False, True, True]
    assert not {each.name for each in held} & {each.name for each in fitted}
    chances = [[0, 0, 0, 1], [0, 0, 0, 0.5], [1, 0, 1, 0], [0, 0.95, 0.95, 0.95]]
    found = score(held, list(map(np.array, chances)), 0.9, 3)
    assert (found["false_positives"], found["negative_frames"]) == (5, 14)
    assert found["wrongly_ended"] == [f"{held[3].name}, step 3"]
    assert found["recognised_successes"] == 1


def frame_at(place):
    robot = robots.Park()
    robot.place, robot.steps = place, 0
    return robot.read().observation


def test_a_stored_classifier_needs_several_frames_in_a_row():
    file = str(GOLDEN / "classifier-1.safetensors")
    settings = DriverSettings(robot="robots:Park", classifier=file, pace="lockstep")
    with closing(RewardClassifier(robots.Park.spec, settings)) as classifier:
        places = [28, 28, 10, 28, 28, 28, 28]
        assert [classifier.detects_success(frame_at(place)) for place in places] == [False] * 6 + [
            True
        ]
    with pytest.raises(InputError, match="fitted on other cameras"):
        RewardClassifier(robots.Dot.spec, settings)


def test_bad_requests_to_fit_name_their_remedy(cli, tmp_path):
    policy = GOLDEN / "run-1/checkpoints/step-000000025.safetensors"
    spec = robots.Counter.spec
    blind = write_run(tmp_path, [make_step(spec), make_step(spec, index=1)], spec=spec)
    for arguments, text in [
        (("reward", "fit", GOLDEN / "run-1"), "0 ended in success"),
        (("reward", "fit", GOLDEN / "run-1", "--cameras", "wrist"), "no camera 'wrist'"),
        (("reward", "fit", blind), "has no camera"),
        (("reward", "fit", GOLDEN / "run-1", "--output", "a.png"), "Name a .safetensors file"),
        (("eval", policy, "--robot", "robots:Dot", "--classifier", policy), "is no classifier"),
    ]:
        code, _, error = cli(*arguments)
        assert code == 2 and text in error


@pytest.mark.slow
def test_from_recording_to_a_skill_that_chance_would_not_find(processes, train_here, tmp_path):
    processes.run("record", "demos", *PARK, *SCRIPT, "--no-key-reward", "--episodes", 10)
    quick = ("--success-seconds", 0.02, "--unsure-seconds", 0.04, "--updates", 300)
    fitted = json.loads(processes.run("reward", "fit", "demos", *quick, "--json"))
    assert (fitted["false_positives"], fitted["recognised_successes"]) == (0, 2)
    assert (tmp_path / fitted["picture"]).exists()
    task = (*PARK, "--classifier", fitted["classifier"])
    budget = ("--steps", 300, "--warmup-steps", 80, "--seed", 0)
    assert "demonstrated steps" in train_here("run", *task, "--demos", "demos", *budget)
    assert json.loads(processes.run("eval", "run", *task, "--json"))["success_rate"] >= 0.9
    assert read_manifest(resolve(str(tmp_path / "run"))).policy["action_history"] == 0
