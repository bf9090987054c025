"""Which robots a command reaches, over the real control sockets."""

import threading
from contextlib import ExitStack, closing

import pytest
import robots
from harness import FakeClockHarness
from support import make_checkpoint, wait_for

import robolearn
from robolearn.core.process import Shutdown
from robolearn.data.run import Run
from robolearn.robot.service import taking_commands
from robolearn.wire import control
from robolearn.wire.sockets import Router


class Jammed(robots.Counter):
    def estop(self):
        raise OSError("the relay is stuck")


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Give robots of a run a control socket, as if they had a process. Return their loops."""
    socket, pids = control.robot_socket, iter(range(1, 9))
    monkeypatch.chdir(tmp_path)

    def start(run, *kinds):
        Run(run).save_settings({})
        loops, run_id = (
            [FakeClockHarness(kind()).loop for kind in kinds or [robots.Counter]],
            Run(run).id,
        )
        monkeypatch.setattr(control, "robot_socket", lambda: socket(next(pids)))
        stack.enter_context(taking_commands(loops, run, lambda: run_id, Shutdown()))
        return loops

    with ExitStack() as stack:
        yield start


def test_a_stop_that_finds_no_robot_of_its_run_stops_them_all(start, cli):
    [left], [right] = start("left"), start("right")
    assert cli("pause", "left")[:2] == (0, "left: paused\n") and right.state == "running"
    assert control.tell_robots("state", "") == ["left: paused", "right: running"]
    for verb, *mistake in [("pause", "lfet"), ("stop", "my", "run"), ("estop", "~nobody-here/x")]:
        assert cli("arm", "left")[0] == cli("arm", "right")[0] == 0
        code, said, _ = cli(verb, *mistake)
        assert code == 0 and "all of yours" in said
        assert left.state == right.state != "running"
    assert cli("arm", "lfet")[0] == cli("arm")[0] == 2 and left.state == "emergency stop"


def test_a_failing_estop_keeps_no_other_robot_from_stopping(start, cli):
    loops = [*start("vector", Jammed, robots.Counter), *start("single")]
    code, _, errors = cli("estop")
    assert code == 1 and "the relay is stuck" in errors and "single: emergency stop" in errors
    assert {loop.state for loop in loops} == {"emergency stop"}


def test_the_others_are_stopped_without_waiting_out_a_hung_robot(start, monkeypatch):
    monkeypatch.setattr(control, "_SECONDS_TO_ANSWER", 30)
    monkeypatch.setattr(control, "_SECONDS_TO_FIND", 0.01)
    with closing(Router(control.robot_socket(99))) as hung:
        [loop], said = start("run"), []
        stop = Shutdown().spawn(lambda: said.extend(control.tell_robots("stop", "misspelt")))
        wait_for(lambda: loop.state == "stopped by the user", 20)
        hung.send(hung.receive(20).peer, control.Outcome(text="late: stopped by the user"))
        stop.join()
    assert len(said) == 3


@pytest.mark.parametrize("ref", ["run", "run@best", "run/checkpoints/step-000000007.safetensors"])
def test_a_runs_commands_reach_its_evaluation(tmp_path, cli, ref):
    run, result = Run(tmp_path / "run"), {}
    make_checkpoint(robots.Hardware.spec).save(run.checkpoint_path(7))
    settings = {"robot": "robots:Hardware", "episodes": 1, "episode_steps": 2}
    evaluation = threading.Thread(
        target=lambda: result.update(robolearn.evaluate(tmp_path / ref, **settings)), daemon=True
    )
    evaluation.start()
    wait_for(control.robot_sockets)
    assert cli("estop", run)[:2] == (0, "robots:Hardware: emergency stop\n")
    wait_for(lambda: cli("arm", run)[0] == 0)
    evaluation.join(60)
    assert result["returns"] == [2]
