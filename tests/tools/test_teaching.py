"""Recording, learning from demonstrations, and rewards from a classifier."""

import json
import threading
from contextlib import closing, nullcontext
from dataclasses import replace

import numpy as np
import pytest
import robots
from agents import ACTION, CPU, agent_for, tensors
from support import GOLDEN, make_step, status, wait_for

from robolearn import Box, Spec
from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown
from robolearn.core.step import Source
from robolearn.data.batch import Rollouts, Transitions
from robolearn.data.episodes import EpisodeWriter, read_episodes
from robolearn.data.preprocessing import Preprocessor
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.data.run import Run
from robolearn.learn.demonstrations import DemonstrationBuffer
from robolearn.learn.samplers import TransitionSampler
from robolearn.learn.transfer import Transfer
from robolearn.robot.rewards import RewardClassifier
from robolearn.robot.settings import DriverSettings
from robolearn.tools.record import RecordSettings, record
from robolearn.tools.reward_classifier import UNSURE, Marked, label, score, split
from robolearn.wire import control

PARK = ("--robot", "robots:Park", "--pace", "lockstep")
SCRIPT = ("--teleop", "robots:park", "--success-function", "robots:is_parked", "--success-ends")
SPEC = Spec({"at": Box([0], [999])}, Box([-1], [1], names=["pan"]), 0.1)
NEEDS = Transitions(64, 1, 0.9, 100, 0, 1)


def episode(length, fill, source=Source.HUMAN, **last):
    steps = [make_step(SPEC, 1, index, fill, source=source) for index in range(length + 1)]
    return [*steps[:-1], replace(steps[-1], **{"terminated": True} | last)]


def stored(path, *episodes, spec=SPEC):
    with Run(path).claim("serve"), closing(EpisodeWriter(Run(path), spec)) as writer:
        for each in episodes:
            writer.write(each)
    return Run(path)


def test_keys_mark_and_redo_and_the_wait_is_left_out(tmp_path):
    settings = RecordSettings(robot="robots:Counter", episodes=2, episode_steps=1000, period=0.05)
    run, shutdown = Run(tmp_path / "run"), Shutdown()
    recording = threading.Thread(target=record, args=(run, settings, shutdown, nullcontext()))
    recording.start()
    try:
        wait_for(lambda: control.robot_sockets())
        for axis, verb in [(0.25, "success"), (0.5, "redo"), (0.75, "failure")]:

            def press(verb=verb, axis=axis):
                control.ask(control.robot_sockets(), "steer", f" {axis}", 2)
                return isinstance(control.ask(control.robot_sockets(), verb, "", 2)[0], str)

            threading.Event().wait(0.35)  # for the last steering to lapse, and an idle start
            wait_for(press)
        recording.join(30)
    finally:
        shutdown.request()
        recording.join()
    kept = list(read_episodes(run))
    assert [(each[-1].success, each[-1].applied[0]) for each in kept] == [
        (True, 0.25),
        (False, 0.75),
    ]
    assert kept[0][1].source is Source.HUMAN and kept[0][0].observation["count"] > 0
    assert (status(run.path)["episodes"], status(run.path)["running"]) == (2, False)


def test_recording_adds_to_a_recording_and_to_nothing_else(cli, tmp_path):
    flags = (*SCRIPT, "--no-key-reward", "--episodes", 2, "--dashboard", "off")
    for _ in range(2):
        assert cli("record", tmp_path, *PARK, *flags)[0] == 0
    assert [each[-1].reward for each in read_episodes(Run(tmp_path))] == [1] * 4
    assert status(tmp_path)["episodes"] == 4
    assert "another robot's steps" in cli("record", tmp_path, "--robot", "robots:Dot")[2]
    assert "holds a training run" in cli("record", GOLDEN / "run-1", *PARK)[2]


def feed_with(tmp_path, *demonstrations):
    view = Preprocessor(SPEC, 10, 1, 0)
    lessons = DemonstrationBuffer(replay := ReplayBuffer(view, 400), Transfer(CPU))
    if demonstrations:
        lessons.read_demonstrations([stored(tmp_path, *demonstrations)], view, NEEDS)
    return TransitionSampler(replay, np.random.default_rng(0), NEEDS, "free", lessons)


def origins(feed, *episodes):
    for step in (step for each in episodes for step in each):
        feed.add(0, step, 1)
    batches = [feed.draw() for _ in range(20)]
    assert all(len(part) == NEEDS.batch_size for part in batches[0].parts)
    fills = np.concatenate([batch.before.state[:, 0] for batch in batches])
    shown = np.concatenate([batch.is_shown for batch in batches])
    return {int(k): (float((fills == k).mean()), shown[fills == k].mean()) for k in set(fills)}


def test_half_of_a_batch_is_demonstrations_and_takeovers_and_failures_are_not_copied(tmp_path):
    feed = feed_with(tmp_path, episode(10, 1, success=True), episode(10, 2, success=False))
    found = origins(feed, episode(300, 0, Source.POLICY))
    assert found[0] == (0.5, 0) and (found[1][1], found[2][1]) == (1, 0)
    found = origins(feed, episode(20, 3))
    assert found[3] == (pytest.approx(0.25 + 0.5 * 20 / 320, abs=0.03), 1)
    after_the_ring_has_wrapped = origins(feed, episode(500, 0, Source.POLICY))
    assert after_the_ring_has_wrapped.keys() == {0, 1, 2}


ENDINGS = [
    ({"success": True}, 1),
    ({"success": True, "partial": True}, 1),  # the rest of a paused take, which was marked
    ({"success": True, "terminated": False, "truncated": True}, 1),
    ({}, 1),
    ({"terminated": False, "truncated": True}, 1),
    ({"success": False}, 0),
    ({"success": False, "terminated": False, "truncated": True}, 0),
    ({"terminated": False, "truncated": True, "partial": True}, 0),
    ({"terminated": False}, 0),  # its robot vanished
]


@pytest.mark.parametrize(("ending", "is_imitated"), ENDINGS)
def test_a_person_is_imitated_only_in_an_episode_that_went_well(tmp_path, ending, is_imitated):
    feed = feed_with(tmp_path, episode(10, 1, **ending))
    found = origins(feed, episode(10, 2, **ending), episode(10, 3, success=True))
    assert [found[fill][1] for fill in (1, 2, 3)] == [is_imitated, is_imitated, 1]


def test_each_robots_takeover_waits_for_its_own_outcome(tmp_path):
    feed = feed_with(tmp_path)
    won, lost = episode(20, 1, success=True), episode(20, 2, success=False)
    for first, second in zip(won[:-1], lost[:-1], strict=True):
        feed.add(1, first, 1)
        feed.add(2, second, 1)
    assert [shown for _, shown in origins(feed).values()] == [0, 0]  # but both are drawn
    feed.add(1, won[-1], 1)
    feed.add(2, lost[-1], 1)
    assert {fill: shown for fill, (_, shown) in origins(feed).items()} == {1: 1, 2: 0}


def test_a_success_does_not_reach_rows_that_have_been_overwritten(tmp_path):
    feed, won = feed_with(tmp_path), episode(20, 1, success=True)
    for step in won[:-1]:
        feed.add(1, step, 1)
    origins(feed, episode(390, 0, Source.POLICY))
    feed.add(1, won[-1], 1)
    assert {fill: shown for fill, (_, shown) in origins(feed).items()} == {0: 0, 1: 1}


def test_dropped_demonstrations_are_not_learned_from(cli, tmp_path):
    stored(tmp_path, episode(10, 1, success=True))
    stored(tmp_path, episode(10, 2, success=True))
    assert cli("data", "drop", tmp_path, 1)[0] == 0
    found = origins(feed_with(tmp_path, episode(10, 3)), episode(50, 0, Source.POLICY))
    assert found.keys() == {0, 2, 3}


def test_a_first_takeover_does_not_fill_half_a_batch(tmp_path):
    found = origins(feed_with(tmp_path), episode(8, 3), episode(300, 0, Source.POLICY))
    assert found[3][0] == pytest.approx(1 / 64 + 8 / 308, abs=0.015)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"action": Box([-1], [1], "rad", ["pan"])}, "action.units is '', not 'rad'"),
        ({"action": Box([-2], [2], names=["lift"])}, r"action.names is \['pan'\], not \['lift'\]"),
        ({"period": 0.2}, "period is 0.1, not 0.2"),
    ],
)
def test_demonstrations_of_another_robot_are_refused_by_field(tmp_path, change, cause):
    run, view = (
        stored(tmp_path, episode(3, 0), spec=replace(SPEC, **change)),
        Preprocessor(SPEC, 10, 1, 0),
    )
    lessons = DemonstrationBuffer(ReplayBuffer(view, 10), Transfer(CPU))
    with pytest.raises(InputError, match=cause):
        lessons.read_demonstrations([run], view, NEEDS)
    with pytest.raises(InputError, match="its own rollouts"):
        lessons.read_demonstrations([run], view, Rollouts(10))


@pytest.mark.parametrize(
    ("imitation", "is_shown", "follows"), [(50, 1, True), (0, 1, False), (50, 0, False)]
)
def test_the_actor_is_drawn_to_what_was_shown(imitation, is_shown, follows):
    agent = agent_for(replace(SPEC, action=ACTION), imitation=imitation)
    batch = tensors(agent, 0)
    batch = replace(batch, shown=0 * batch.shown - 0.6, is_shown=batch.is_shown + is_shown)
    for _ in range(60):
        agent.update(batch)
    assert bool((agent.policy(batch.before).mean.tanh() + 0.6).abs().mean() < 0.1) == follows


def test_a_mark_labels_the_last_frames_and_leaves_out_those_before():
    assert label(episode(6, 0, success=True), 2, 3).tolist() == [0, 0, *[UNSURE] * 3, 1, 1]
    assert label(episode(3, 0, success=False), 2, 3).tolist() == [0] * 4
    assert label(episode(3, 0), 2, 3) is None
    assert label(episode(3, 0, success=False, partial=True), 2, 3) is None
    assert label(episode(3, 0, success=True, partial=True), 1, 0).tolist() == [0, 0, 0, 1]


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
    with closing(RewardClassifier(robots.Park.spec, settings)) as judge:
        places = [28, 28, 10, 28, 28, 28, 28]
        assert [judge.detects_success(frame_at(place)) for place in places] == [False] * 6 + [True]
    with pytest.raises(InputError, match="fitted on other cameras"):
        RewardClassifier(robots.Dot.spec, settings)


def test_bad_requests_to_fit_name_their_remedy(cli, tmp_path):
    policy = GOLDEN / "run-1/checkpoints/step-000000025.safetensors"
    for arguments, text in [
        (("reward", "fit", GOLDEN / "run-1"), "0 ended in success"),
        (("reward", "fit", GOLDEN / "run-1", "--cameras", "wrist"), "no camera 'wrist'"),
        (("reward", "fit", stored(tmp_path, episode(3, 0))), "no camera to judge by"),
        (("reward", "fit", GOLDEN / "run-1", "--output", "a.png"), "Name a .safetensors file"),
        (("eval", policy, "--robot", "robots:Dot", "--classifier", policy), "is no classifier"),
    ]:
        code, _, error = cli(*arguments)
        assert code == 2 and text in error


@pytest.mark.slow
def test_from_recording_to_a_skill_that_chance_would_not_find(processes, tmp_path):
    processes.run("record", "demos", *PARK, *SCRIPT, "--no-key-reward", "--episodes", 10)
    quick = ("--success-seconds", 0.02, "--unsure-seconds", 0.04, "--updates", 300)
    fitted = json.loads(processes.run("reward", "fit", "demos", *quick, "--json"))
    assert (fitted["false_positives"], fitted["recognised_successes"]) == (0, 2)
    assert (tmp_path / fitted["picture"]).exists()
    task = (*PARK, "--classifier", fitted["classifier"])
    budget = ("--steps", 300, "--warmup-steps", 80, "--seed", 0)
    assert "demonstrated steps" in processes.run("train", "run", *task, "--demos", "demos", *budget)
    assert json.loads(processes.run("eval", "run", *task, "--json"))["success_rate"] >= 0.9
