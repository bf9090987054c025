"""Harmless changes to a robot just work, and the others are converted or refused by name."""

import importlib
import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from server_client import Client, serving
from support import free_endpoint, make_checkpoint, make_step

from robolearn import Box, Image, InputError, Spec
from robolearn.core.compatibility import (
    Conversion,
    check_experience,
    check_peer,
    check_policy,
    continued,
)
from robolearn.core.spec import Provenance
from robolearn.data.run import Run
from robolearn.nets.inference import package
from robolearn.robot.driver import Driver
from robolearn.robot.settings import DriverSettings
from robolearn.wire import codec


def arm(speed=60.0, size=(12, 16), zero=180.0, crop=(0, 0, 4 / 3, 1), reach=90.0, accepted=()):
    joints = Box([-reach], [reach], "deg", ["lift"])
    moves = Box([-speed / 25], [speed / 25], "deg", ["lift"])
    provenance = Provenance({"lift": (zero, 1)}, {"eye": crop} if crop else {}, {}, accepted)
    return Spec({"eye": Image(*size), "joints": joints}, moves, 0.04, provenance=provenance)


@pytest.mark.parametrize("check", [check_policy, check_experience])
@pytest.mark.parametrize(
    ("robot", "cause"),
    [
        (arm(zero=180.18, reach=90.2), None),
        (arm(zero=-179.9), None),
        (arm(speed=30), None),
        (arm(size=(30, 30)), None),
        (arm(size=(24, 32), crop=None), None),
        (arm(zero=206, accepted=["joints"]), None),
        (arm(zero=206, accepted=["cameras"]), r"moved lift by 26°.*--accept-changes joints"),
        (arm(crop=(0.1, 0, 1, 0.75)), r"camera 'eye' shows 1.00 by 0.75.*--camera-crop"),
        (arm(size=(30, 30), crop=None), r"observations.eye.shape is \(30, 30, 3\)"),
        (replace(arm(), action=arm().observations["joints"]), "positions, not moves.*--control"),
        (replace(arm(), action=Box([-2.4], [2.4], "rad", ["lift"])), "units is 'rad', not 'deg'"),
        (replace(arm(), period=0.05), "period is 0.05, not 0.04"),
    ],
)
def test_only_a_change_of_meaning_is_refused(check, robot, cause):
    if cause is None:
        assert check(robot, arm(), "") is None
    else:
        with pytest.raises(InputError, match=cause):
            check(robot, arm(), "")


def test_small_recalibrations_do_not_add_up_unseen():
    run = continued(arm(), arm(zero=182))
    with pytest.raises(InputError, match="lift by 4°"):
        check_experience(arm(zero=184), run, "")
    check_experience(arm(zero=184), continued(run, arm(zero=184, accepted=["joints"])), "")


def test_provenance_survives_the_wire_and_the_disk():
    spec = arm(accepted=["reward"])
    assert codec.decode_spec(codec.encode_spec(spec)) == spec == Spec.from_json(spec.to_json())


def test_a_policy_keeps_its_units_on_a_slower_arm_with_another_camera_size(tmp_path):
    checkpoint = make_checkpoint(arm())
    checkpoint.tensors["policy.actor.layers.biases.2"][0, 0, 0] = 0.6
    package(checkpoint, "it").save(tmp_path / "policy.safetensors")
    moves = []
    for spec in (arm(), arm(speed=50, size=(24, 32)), arm(speed=5, size=(6, 8))):
        with serving(tmp_path, tmp_path / "policy.safetensors", spec) as robot:
            step = codec.encode_step(make_step(spec, fill=9))
            moves.append(np.frombuffer(robot.ask(step=step).action.action.data, "<f4")[0])
    assert 0.2 < moves[0] == moves[1] < 2 and moves[2] == np.float32(0.2)


def test_an_arm_with_other_zeros_is_refused_unless_it_must_be_a_second_one(tmp_path):
    make_checkpoint(arm()).save(path := tmp_path / "policy.safetensors")
    with serving(tmp_path, path, arm()) as first, closing(Client(first.endpoint, 2)) as second:
        assert second.hello(arm(zero=0)).HasField("welcome")
        second.send(goodbye={})
        assert second.hello(arm(size=(6, 8))).HasField("refusal")
        first.send(goodbye={})
        first.session = 3
        assert "moved lift by 180°" in first.hello(arm(zero=0)).refusal.cause


def test_a_pinned_server_takes_no_steps_that_its_runs_learner_would_refuse(tmp_path):
    def paying(scale):
        return replace(arm(), provenance=Provenance(reward={"env_arg.scale": scale}))

    make_checkpoint(paying("1")).save(path := Run(tmp_path / "run").checkpoint_path(0))
    with serving(tmp_path, path, paying("1"), learner=free_endpoint()) as robot:
        robot.send(goodbye={})
        robot.session += 1
        assert "--env-arg scale is 2, and was 1" in robot.hello(paying("2")).refusal.cause


def opened(**settings):
    values = {"robot": "robots:Dot", "pace": "lockstep"} | settings
    return closing(Driver.open(DriverSettings.parse(values)))


def spec_of(**settings):
    with opened(**settings) as robot:
        return robot.spec


def episode_of(**settings):
    with opened(**settings) as robot:
        steps = [replace(make_step(robot.spec), observation=robot.reset(0).observation)]
        for index in range(1, 11):
            applied, seen = robot.apply(np.float32([100 + 17 * index])), robot.read()
            told = {"reward": seen.reward, "success": seen.success, "applied": applied}
            steps.append(replace(steps[0], index=index, observation=seen.observation, **told))
        return robot.spec, steps


BLUE, GREY = {"colour": [20, 60, 240], "colour_share": 0.02}, {"colour": [90, 90, 90]}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (BLUE, GREY),
        ({}, BLUE | {"action_penalty": 0.3}),
        (GREY | {"change_penalty": 2}, {"change_penalty": 1}),
    ],
)
def test_a_built_in_reward_is_recomputed_as_the_robot_would_have_paid_it(old, new):
    (source, stored), (target, truth) = episode_of(**old), episode_of(**new)
    check_experience(target, source, "")
    convert = Conversion(source, target)
    converted = [convert(1, step) for step in stored]
    assert [step.reward for step in stored] != pytest.approx([step.reward for step in truth])
    assert [step.reward for step in converted] == pytest.approx([step.reward for step in truth])
    assert [step.success for step in converted] == [step.success for step in truth]
    with pytest.raises(InputError, match="another definition"):
        check_peer(target, source, "")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            {"robot": "robots:Aim"},
            {"robot": "robots:Aim", "env_arg": "bonus=5"},
            "--env-arg bonus is 5",
        ),
        ({"robot": "sim-reach"}, {"robot": "sim-track"}, '--robot is "sim-track"'),
        (BLUE | {"key_reward": True}, GREY, r"--colour is \[90, 90, 90\], and was \[20"),
        (BLUE, BLUE | {"success_ends": True}, "--success-ends is true"),
    ],
)
def test_a_reward_that_cannot_be_recomputed_stops_learning_but_no_policy(old, new, cause):
    stored, robot = spec_of(**old), spec_of(**new)
    robot = replace(robot, period=stored.period)
    with pytest.raises(InputError, match=f"{cause}.*--accept-changes reward"):
        check_experience(robot, stored, "")
    check_policy(robot, stored, "")
    accepting = spec_of(**new, accept_changes="reward")
    check_experience(replace(accepting, period=stored.period), stored, "")


def test_marked_demonstrations_serve_a_task_that_is_judged_otherwise():
    assert (
        check_experience(spec_of(**BLUE, success_ends=True), spec_of(key_reward=True), "") is None
    )


def test_editing_a_reward_function_changes_its_definition_and_a_comment_does_not(
    tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    source = "GAIN = {}\ndef scaled(x): return GAIN * x\ndef pay(o, a, r):\n{} return scaled(r)\n"
    specs = []
    for index, parts in enumerate([(1, ""), (1, " # as it is\n"), (2, "")]):
        (tmp_path / f"pay{index}.py").write_text(source.format(*parts))
        importlib.invalidate_caches()
        specs.append(spec_of(reward_function=f"pay{index}:pay"))
    check_experience(specs[1], specs[0], "")
    with pytest.raises(InputError, match="--reward-function"):
        check_experience(specs[2], specs[0], "")


def test_eval_runs_a_policy_on_frames_of_another_size(cli, tmp_path):
    make_checkpoint(spec_of()).save(path := tmp_path / "policy.safetensors")
    flags = ("eval", path, "--pace", "lockstep", "--episodes", 2, "--json", "--robot")
    small, large = (json.loads(cli(*flags, f"robots:{name}")[1]) for name in ("Dot", "LargeDot"))
    assert large["returns"] == pytest.approx(small["returns"], abs=0.1)
