"""`robolearn record`, with takes that are marked, paused, redone or killed."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import pytest
import robots
from support import GOLDEN, status, stored_steps, wait_for

from robolearn.core.errors import Fault
from robolearn.core.process import Shutdown
from robolearn.core.step import Source
from robolearn.data.episodes import read_episodes
from robolearn.data.run import Run
from robolearn.telemetry.dashboard.views import live
from robolearn.tools.record import RecordSettings, record
from robolearn.wire import control

PARK = ("--robot", "robots:Park", "--pace", "lockstep")
SCRIPT = ("--teleop", "robots:park", "--success-function", "robots:is_parked", "--success-ends")


class Endless(robots.Hardware):
    episode_steps = None
    newest = None

    def __init__(self):
        super().__init__()
        self.is_unplugged, self.success, Endless.newest = False, None, self

    def read(self):
        return replace(super().read(), success=self.success)

    def apply(self, action):
        if self.is_unplugged:
            raise Fault("The cable is out", "Plug it in")
        return super().apply(action)


class EndlessSimulator(Endless):
    spec = robots.Counter.spec


def teleoperate(observation, steps):
    return [0.5]


def ask(verb):
    outcome = control.ask(control.robot_sockets(), verb, "", 5)[0]
    return control.to_error(outcome) if outcome.exit_code else outcome.text


def press(*verbs):
    for verb in verbs:
        assert isinstance(answer := ask(verb), str), answer


def work(*verbs):
    """Arm, let the robot take a few steps, and then send these commands."""
    before = Endless.newest.count
    wait_for(lambda: isinstance(ask("arm"), str) and Endless.newest.count >= before + 4)
    press(*verbs)


def at_rest():
    wait_for(lambda: Endless.newest.calls[-1] == "stop")


@pytest.fixture
def recording(tmp_path, monkeypatch):
    monkeypatch.setattr("robolearn.robot.rewards.REACTION_TIME", 0.0)

    @contextmanager
    def start(episodes):
        task = {
            "robot": "test_record:Endless",
            "teleop": "test_record:teleoperate",
            "success_reward": 100,
        }
        settings, shutdown = RecordSettings(episodes=episodes, **task), Shutdown()
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(record, Run(tmp_path), settings, shutdown, nullcontext())
            try:
                wait_for(control.robot_sockets)
                yield
                running.result(30)
            finally:
                shutdown.request()

    return start


@pytest.fixture
def listed(cli, tmp_path):
    def fields(*names, run=tmp_path):
        episodes = json.loads(cli("data", "list", run, "--json")[1])
        return [tuple(each[name] for name in names) for each in episodes]

    return fields


def test_each_segment_of_a_paused_take_is_listed_and_only_the_marked_one_imitated(
    recording, listed, cli, tmp_path
):
    with recording(episodes=1):
        work("pause")
        at_rest()
        work("success")
    assert Endless.newest.calls.count("reset") == 1
    assert listed("number", "outcome", "imitated") == [(1, "cut", False), (2, "success", True)]
    assert json.loads(cli("data", "check", tmp_path, "--json")[1])["episodes"] == 2


def test_a_cut_segment_says_why_and_is_no_success_whatever_the_robot_told(recording, listed):
    with recording(episodes=1):
        Endless.newest.success = True
        work()
        Endless.newest.is_unplugged = True
        at_rest()
        Endless.newest.is_unplugged = False
        work("pause")
        at_rest()
        work()
        Endless.newest.episode_steps = Endless.newest.index + 20  # which also ends the recording
    ended = [("the cable is out", False), ("paused", False), ("time limit", True)]
    assert listed("end_reason", "imitated") == ended


@pytest.mark.parametrize("hold", ["pause", "estop", "fault"])
def test_a_take_can_be_marked_while_it_is_held_and_the_next_starts_afresh(
    recording, listed, tmp_path, hold
):
    with recording(episodes=2):
        if hold == "fault":
            work()
            Endless.newest.is_unplugged = True
            at_rest()
            wait_for(lambda: isinstance(ask("success"), str))
            Endless.newest.is_unplugged = False
        else:
            work(hold, "success")
        work("pause")
        at_rest()
        press("failure")
    assert Endless.newest.calls.count("reset") == 2
    assert listed("outcome", "imitated") == [("success", True), ("failure", False)]
    won, lost = (episode[-1] for episode in read_episodes(Run(tmp_path)))
    assert won.terminated and not won.partial and won.reward >= 100 > lost.reward


@pytest.mark.parametrize("keys", [("redo",), ("pause", "redo")])
def test_a_redo_drops_all_segments_of_its_take_and_of_no_other(recording, listed, keys):
    with recording(episodes=1):
        work("stop")
        at_rest()
        work("pause")
        at_rest()
        work(*keys)
        wait_for(lambda: len(listed("dropped")) == 3 and listed("end_reason")[2] == ("redone",))
        work("success")
    assert Endless.newest.calls.count("reset") == 3
    assert listed("dropped", "imitated") == [(0, 0), (1, 0), (1, 0), (0, 1)]


def test_there_is_nothing_to_mark_before_the_first_take(recording, listed):
    with recording(episodes=1):
        assert not any(isinstance(ask(verb), str) for verb in ("success", "redo"))
        work("failure")
    assert listed("outcome", "dropped") == [("failure", False)]


@pytest.mark.slow
def test_a_killed_recording_keeps_its_take(processes, listed, tmp_path):
    run, flags = (
        Run(tmp_path / "run"),
        ("--teleop", "test_record:teleoperate", "--dashboard", "off"),
    )
    running = processes.start("record", run, "--robot", "test_record:EndlessSimulator", *flags)
    wait_for(lambda: len(stored_steps(run.path)) > 30)
    running.kill()
    running.wait()
    [(steps, reason, is_imitated)] = listed("steps", "end_reason", "imitated", run=run)
    assert steps >= 30 and (reason, is_imitated) == ("unfinished", False)
    processes.run("record", run, "--robot", "robots:Counter", *flags, "--episodes", 1)
    assert listed("number", "steps", run=run) == [(1, steps), (2, 25)]


def test_keys_mark_and_redo_and_the_wait_is_left_out(tmp_path):
    settings = RecordSettings(robot="robots:Counter", episodes=2, episode_steps=1000, period=0.05)
    run, shutdown = Run(tmp_path / "run"), Shutdown()
    recording = threading.Thread(target=record, args=(run, settings, shutdown, nullcontext()))
    recording.start()
    episode = -1

    def idle_episode(after):
        step = live(run, 0).get("step")
        is_idle = step and step["index"] > 1 and step["source"] == "policy"
        return is_idle and step["episode"] > after and step["episode"]

    try:
        for axis, verb in [(0.25, "success"), (0.5, "redo"), (0.75, "failure")]:

            def press(verb=verb, axis=axis):
                control.ask(control.robot_sockets(), "steer", f" {axis}", 2)
                return not control.ask(control.robot_sockets(), verb, "", 2)[0].exit_code

            episode = wait_for(partial(idle_episode, after=episode))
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
