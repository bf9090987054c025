"""Hardware stops and stays stopped when its own process or its supervisor is frozen."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import robots
from harness import FakeClockHarness, during
from support import Terminal, make_checkpoint, wait_for

from robolearn.core.errors import RobolearnError
from robolearn.core.process import SUSPENDED, HeartbeatReceiver, HeartbeatSender
from robolearn.robot import interlock
from robolearn.robot.interlock import Interlock
from robolearn.wire import control

SUSPENSION = "its process was suspended"


@pytest.fixture
def clocks(monkeypatch):
    """The interlock's clocks, which stand still unless the test moves them."""
    clocks = SimpleNamespace(now=100.0, slept=0.0)
    clocks.monotonic, clocks.time = lambda: clocks.now, lambda: clocks.now + clocks.slept
    monkeypatch.setattr(interlock, "time", clocks)
    return clocks


@pytest.mark.parametrize(
    ("stall", "sleep", "was_stopped", "trips"),
    [
        (0.9, 0, False, False),  # a busy machine
        (0.1, 0, True, False),
        (0.5, 0, True, True),
        (6, 0, False, True),  # a paused container, or a debugger
        (0, 6, False, True),  # a closed lid
    ],
)
def test_a_freeze_is_told_from_a_busy_machine(clocks, stall, sleep, was_stopped, trips):
    watched = Interlock(0.04, None)
    clocks.now, clocks.slept = clocks.now + stall, sleep
    watched.check()
    if was_stopped:
        watched.on_sigcont()
    assert watched.check() == (SUSPENSION if trips else None)
    clocks.now += 0.6
    assert watched.check() is None


@pytest.mark.parametrize("place", ["engage", "reset", "answer", "read"])
def test_nothing_moves_after_a_freeze_and_an_arm_from_within_it_does_not_count(clocks, place):
    def freeze():
        clocks.now += 6
        harness.loop.interlock.on_sigcont()
        harness.robot.note("thaw")

    harness = FakeClockHarness(
        robots.Hardware(), delay=lambda step: (place == "answer" and freeze()) or 0.001
    )
    harness.loop.interlock, harness.on_idle = Interlock(0.02, None), harness.shutdown.request
    if place != "answer":
        during(harness, place, freeze, lambda: place != "read" or harness.robot.count)
    harness.loop.command("arm")
    harness.run(seconds=1)
    after = harness.robot.calls[harness.robot.calls.index("thaw") + 1 :]
    assert [call for call in after if call != "stop"] == ["reset"] * (place == "reset")
    with pytest.raises(RobolearnError, match=SUSPENSION):
        harness.loop.command("arm")
    assert harness.loop.state == f"stopped: {SUSPENSION}"


@pytest.fixture
def create(emulate, harness):
    """The control loop on an emulated Create 2."""
    return harness(emulate("create2"), 0.05, reset="none")


def test_a_freeze_ends_a_built_in_reset(clocks, create):
    def reset(seed):
        halts.append(hardware.halted())
        clocks.now += 6
        halts.append(hardware.halted())
        return hardware.read()

    halts, hardware, create.loop.interlock = [], create.robot.hardware, Interlock(0.04, None)
    hardware.reset = reset
    create.loop.command("arm")
    assert create.held() == f"stopped: {SUSPENSION}" and halts == [False, True]


@pytest.mark.parametrize("verb", ["pause", "estop"])
def test_no_step_is_stored_for_an_action_that_a_built_in_driver_held_back(create, verb):
    apply = create.robot.hardware.apply
    create.robot.hardware.apply = lambda action: create.loop.command(verb) and apply(action)
    create.loop.command("arm")
    assert create.held() and [step.index for step in create.steps] == [0]


def test_a_reset_that_holds_the_gil_is_no_freeze(clocks):
    harness = FakeClockHarness(robots.Hardware())
    harness.loop.interlock = Interlock(0.02, None)
    during(harness, "reset", lambda: setattr(clocks, "now", clocks.now + 6))
    harness.loop.command("arm")
    assert len(harness.run(seconds=0.09)) == 5


def test_old_heartbeats_prove_nothing_and_a_short_suspension_is_not_missed(clocks):
    supervisor = HeartbeatSender()
    with os.fdopen(supervisor.childs_end, "rb"):
        watched = Interlock(0.04, HeartbeatReceiver(supervisor.childs_end))
        for beats, is_fine in [([1], True), ([-1], False), ([1], True), ([None, 1], False)]:
            clocks.now += 0.6
            for ahead in beats:
                supervisor.beat(SUSPENDED if ahead is None else clocks.now + ahead)
            assert (watched.check() is None) == is_fine


def is_suspended(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def tell(verb):
    [reply] = control.ask(wait_for(control.robot_sockets), verb, "", 20)
    return None if reply.exit_code else reply.text.partition(": ")[2]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["eval", "record"])
def test_ctrl_z_stops_the_robot_before_it_suspends(processes, tmp_path, calls, command):
    make_checkpoint(robots.Homing.spec).save(policy := tmp_path / "policy.safetensors")
    target = [policy] if command == "eval" else ["run", "--dashboard", "off"]
    job = processes.start(command, *target, "--robot", "robots:Homing", process_group=0)
    for busy, last_calls in [("apply", ["stop"]), ("homing", ["reset", "stop"])]:
        wait_for(lambda: tell("arm"))
        wait_for(lambda busy=busy: busy in calls())
        job.send_signal(signal.SIGTSTP)
        wait_for(lambda: is_suspended(job.pid))
        in_the_loop = [call for call in calls() if call != "estop"]  # another thread calls that
        assert in_the_loop[-len(last_calls) :] == last_calls
        assert ("estop" in calls()) == (busy == "homing")
        job.send_signal(signal.SIGCONT)
        assert tell("state") == f"stopped: {SUSPENSION}"


@pytest.mark.slow
def test_the_keys_stop_the_robot_while_the_terminals_output_is_blocked(tmp_path, calls):
    make_checkpoint(robots.Homing.spec).save(policy := tmp_path / "policy.safetensors")
    with Terminal("eval", policy, "--robot", "robots:Homing") as terminal:
        terminal.answer("waiting for `robolearn arm`", "\x13a")  # Ctrl-S
        wait_for(lambda: "apply" in calls())
        terminal.answer("", "e")
        wait_for(lambda: "estop" in calls(), 20)


TRAIN = """
import os, time, robolearn
os.setpgid(0, 0)  # as a shell does for a job
def slow(event):
    open("called", "w").close()
    time.sleep(1000)
robolearn.train("run", robot="robots:Hardware", algo="a3c", dashboard="off", callbacks=[slow])
"""


@pytest.mark.slow
def test_a_slow_callback_holds_no_robot_but_ctrl_z_on_its_script_does(processes, tmp_path, calls):
    script = processes.python(TRAIN)
    wait_for(lambda: tell("arm"))
    wait_for((tmp_path / "called").exists)
    before = calls().count("apply")
    wait_for(lambda: calls().count("apply") > before + 100)
    script.send_signal(signal.SIGTSTP)
    wait_for(lambda: is_suspended(script.pid))
    wait_for(lambda: tell("state") == "stopped: its supervisor did not respond")
    assert tell("arm") is None
    script.send_signal(signal.SIGCONT)
    wait_for(lambda: tell("arm"))
