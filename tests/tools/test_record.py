"""Takes that are paused, redone, killed or dropped: all that is stored shows, and can be undone."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace

import pytest
import robots
from support import GOLDEN, make_step, stored_steps, wait_for

from robolearn.core.errors import Fault
from robolearn.core.process import Shutdown
from robolearn.data.episodes import EpisodeWriter, dropped_episodes, read_episodes, set_dropped
from robolearn.data.run import Run
from robolearn.tools.record import RecordSettings, record
from robolearn.wire import control

SPEC = robots.Counter.spec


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
    spec = SPEC


def steer(observation, steps):
    return [0.5]


def ask(verb):
    return control.ask(control.robot_sockets(), verb, "", 5)[0]


def press(*verbs):
    for verb in verbs:
        assert isinstance(answer := ask(verb), str), answer


def work(*verbs):
    """Arm, let the robot take a few steps, and then press those."""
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
            "teleop": "test_record:steer",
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


def test_each_piece_of_a_paused_take_is_listed_and_only_the_marked_one_imitated(
    recording, listed, cli, tmp_path
):
    with recording(episodes=1):
        work("pause")
        at_rest()
        work("success")
    assert Endless.newest.calls.count("reset") == 1
    assert listed("number", "outcome", "imitated") == [(1, "cut", False), (2, "success", True)]
    assert json.loads(cli("data", "check", tmp_path, "--json")[1])["episodes"] == 2


def test_a_cut_piece_says_why_and_is_no_success_whatever_the_robot_told(recording, listed):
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
def test_a_redo_drops_all_pieces_of_its_take_and_of_no_other(recording, listed, keys):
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
    run, flags = Run(tmp_path / "run"), ("--teleop", "test_record:steer", "--dashboard", "off")
    running = processes.start("record", run, "--robot", "test_record:EndlessSimulator", *flags)
    wait_for(lambda: len(stored_steps(run.path)) > 30)
    running.kill()
    running.wait()
    [(steps, reason, is_imitated)] = listed("steps", "end_reason", "imitated", run=run)
    assert steps >= 30 and (reason, is_imitated) == ("unfinished", False)
    processes.run("record", run, "--robot", "robots:Counter", *flags, "--episodes", 1)
    assert listed("number", "steps", run=run) == [(1, steps), (2, 25)]


def write(run, *episodes):
    with run.claim("serve"), closing(EpisodeWriter(run, SPEC)) as writer:
        for number, length, ends in episodes:
            steps = [make_step(SPEC, number, index, reward=index) for index in range(length + 1)]
            writer.write([*steps[:-1], replace(steps[-1], truncated=ends)])


def test_numbers_stay_as_the_log_grows_and_dropping_only_appends(cli, listed, tmp_path):
    run = Run(tmp_path)
    write(run, (1, 2, True), (2, 3, False))
    assert cli("data", "drop", run, 2, 2)[1] == "dropped episode 2\n"
    write(run, (2, 4, True))
    before = {
        path: path.read_bytes() for path in tmp_path.rglob("*.*l*") if "live" not in path.parts
    }
    assert listed("number", "steps", "return", "dropped") == [
        (1, 2, 3, 0),
        (2, 3, 6, 1),
        (3, 4, 10, 0),
    ]
    assert json.loads(cli("data", "check", run, "--json")[1])["steps"] == 6
    assert cli("data", "list", run)[1].splitlines()[2].split() == (
        ["2", "3", "6", "cut", "policy", "3", "dropped", "unfinished"]
    )
    assert cli("data", "restore", run, 2)[0] == cli("data", "drop", run, 3, 1)[0] == 0
    assert [len(episode) - 1 for episode in read_episodes(run)] == [3]
    assert len(before) == 3 and all(p.read_bytes().startswith(data) for p, data in before.items())


@pytest.mark.parametrize("number", [0, -1, 2, "x"])
def test_a_wrong_number_drops_nothing(cli, tmp_path, number):
    write(Run(tmp_path), (1, 2, True))
    assert cli("data", "drop", tmp_path, 1, number)[0] == 2
    assert not dropped_episodes(Run(tmp_path))


@pytest.mark.parametrize(
    ("text", "cause"), [('{"format": 2}\n', "Upgrade"), ('{"format": 1}\n{"ame', "unreadable")]
)
def test_amendments_that_cannot_be_read_are_not_ignored(cli, tmp_path, text, cause):
    write(Run(tmp_path), (1, 2, True))
    (tmp_path / "amendments.jsonl").write_text(text)
    for arguments in (("check", tmp_path), ("drop", tmp_path, 1)):
        code, _, error = cli("data", *arguments)
        assert code == 2 and cause in error
    assert (tmp_path / "amendments.jsonl").read_text() == text


def test_drops_at_the_same_time_all_count(tmp_path):
    run = Run(tmp_path)
    threads = [threading.Thread(target=set_dropped, args=(run, [(1, n)], True)) for n in range(8)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert len(dropped_episodes(run)) == 8


def test_stored_amendments_still_apply(listed, tmp_path):
    run = shutil.copytree(GOLDEN / "recording-1", tmp_path / "run")
    shutil.copy(GOLDEN / "amendments-1.jsonl", run / "amendments.jsonl")
    assert listed("number", "dropped", run=run) == [(1, False), (2, True)]
