"""`status` and the terminal say what is so, whichever service has hung, died or restarted."""

import json
import os
import time
from contextlib import closing, contextmanager

import pytest
from stored_runs import SPEC, add_events, cut_run, episode
from support import status, wait_for

from robolearn.core.process import Shutdown
from robolearn.data import journal
from robolearn.data.run import Run
from robolearn.data.status import last_report, reporting, write_report
from robolearn.serve.progress import Progress
from robolearn.telemetry.dashboard.server import reaches_all_robots
from robolearn.telemetry.events import EventWriter, Tail
from robolearn.telemetry.terminal import Display
from robolearn.wire import control

ROBOT = {"name": "arm: left", "pid": os.getpid(), "state": "running", "steps": 9}
ROBOT |= {"missed_deadlines": 0, "last_return": None}
SERVING = {"robots": [ROBOT], "steps": 9, "steps_per_second": 25.0, "ending": False}


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path / "run")
    with run.claim("train"):
        yield run


def robot_that_is(state, run):
    def answer(verb, run_id):
        return f"{ROBOT['name']}: {state}" if (verb, run_id) == ("state", run.id) else ""

    return control.listening(control.robot_socket(), answer, Shutdown())


def first_row(cli, run):
    return cli("status", run)[1].splitlines()[0].split(maxsplit=1)[1]


def test_a_stopped_robot_shows_as_stopped_whatever_the_server_does(run, cli):
    with robot_that_is("emergency stop", run):
        with run.claim("serve"):
            write_report(run, "serve", SERVING)  # it has not heard yet
            assert first_row(cli, run) == "emergency stop"
            write_report(run, "serve", SERVING | {"time": time.time() - 10})
            hung = wait_for(
                lambda: (now := status(run.path))["robots"][0]["state"] != "unknown" and now
            )
            assert hung["robots"] == [ROBOT | {"state": "emergency stop"}]
            assert (hung["services"]["serve"], hung["steps_per_second"]) == ("not responding", 0)
        assert "emergency stop, not connected" in cli("status", run)[1]
    assert first_row(cli, run) == "the server is not running"


def test_a_hung_service_is_not_called_running(run, cli):
    with run.claim("serve"), run.claim("learn"):
        write_report(run, "serve", SERVING | {"time": time.time() - 10})
        assert first_row(cli, run) == "the server is not responding"
        assert status(run.path)["robots"][0]["state"] == "unknown"
        write_report(run, "serve", SERVING)
        write_report(run, "learn", {"updates_per_second": 40.0, "time": time.time() - 10})
        found = status(run.path)
        assert (found["state"], found["updates_per_second"]) == ("the learner is not responding", 0)


def test_a_new_server_is_not_credited_with_the_robots_of_the_last(run):
    with run.claim("serve"):
        write_report(run, "serve", SERVING | {"pid": os.getpid() + 1})
        assert (status(run.path)["state"], status(run.path)["robots"]) == ("starting", [])


def test_one_stopped_robot_does_not_stand_for_all_nor_a_far_one_for_near(run):
    robots = [ROBOT | {"pid": 0}, ROBOT | {"pid": 0, "state": "paused"}]
    with run.claim("serve"):
        write_report(run, "serve", SERVING | {"robots": robots})
        assert status(run.path)["state"] == "paused (1 of 2 robots)"
        assert not reaches_all_robots(status(run.path))


def test_the_terminal_shows_a_hung_server_and_leaves_a_long_history_for_later(
    run, capsys, monkeypatch
):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    add_events(run, 20_000)
    with run.claim("serve"), closing(Display("run", run.events)) as display:
        for steps in (1, 2):
            write_report(run, "serve", SERVING | {"steps": steps, "time": time.time() - 10})
            display.show(status(run.path))
        assert 0 < display._curve.points[-1] < 10_000
    assert "the server is not responding" in capsys.readouterr().out


@contextmanager
def serving(run, reports=True):
    with closing(EventWriter(run.events)) as events:
        progress = Progress(events, last_report(run, "serve"))
        yield lambda steps: progress.count_episode(1, steps, 0)
        if reports:
            write_report(run, "serve", progress.report(SPEC))


def test_figures_and_findings_go_on_through_restarts(run, cli):
    with serving(run) as count:
        for number in range(1, 7):
            count(episode(number, 3, 2.0, terminated=True, success=True))
    with serving(run, reports=False) as count:  # killed before it could report
        count(episode(1, 3, 2.0, terminated=True, success=True))
    with serving(run) as count:
        count(episode(1, 1, 2.0, truncated=True, success=False, end_reason="fell\x1b[2J"))
        count(episode(2, 2, 2.0, truncated=True, partial=True, end_reason="paused"))
    found = status(run.path)
    assert (found["episodes"], found["mean_return"], found["unassisted_success"]) == (8, 5.5, 7 / 8)
    assert [finding["kind"] for finding in found["findings"]] == ["constant_reward"]
    assert found["end_reasons"][-3:] == ["success", "fell\x1b[2J", "paused"]
    assert "success (6), fell [2J (1), paused (1)" in cli("status", run)[1]
    events = Tail(run.events).episodes()
    assert [event["end_reason"] for event in events] == ["success"] * 7 + ["fell\x1b[2J"]


def test_the_learners_findings_stand_until_it_has_updated_for_a_while(run):
    behind, report = [{"kind": "learner_behind", "text": "It is"}], {"findings": []}
    write_report(run, "learn", {"findings": behind})
    with reporting(run, "learn", lambda: report, Shutdown()) as write:
        for rate, expected in ((0.0, behind), (40.0, [])):
            report["updates_per_second"] = rate
            for _ in range(150):
                write()
            assert status(run.path)["findings"] == expected


def test_it_says_what_is_still_on_disk(tmp_path, cli):
    run = cut_run(tmp_path)
    write_report(run, "serve", {"steps": 20, "stored_steps": 20, "recording": True})
    assert "20, of which 20 are stored" in cli("status", run)[1]
    [log] = journal.files_in(run.experience)
    os.truncate(log, log.stat().st_size - 10)
    found = json.loads(cli("status", run, "--json")[1])
    assert [found[key] for key in ("stored_steps", "steps_on_disk", "deleted_steps")] == [20, 19, 1]
    assert found["log_bytes"] == log.stat().st_size
    assert "1 of those have been deleted or damaged" in cli("status", run)[1]
