import json
import sys
import time
from urllib.request import urlopen

import numpy as np
import pytest
import rtde_control
from fake_ur import PAUSED, STOPPED, Arm, check_call
from support import ROOT, wait_for

from robolearn.cluster.topology import Topology
from robolearn.core.errors import Fault, InputError
from robolearn.core.settings import read_toml
from robolearn.robot.settings import DriverSettings

HOME = [1.5707, -2.0, 1.9, -3.0415, -1.5707, 3.1415]
UR = {"robot": "ur", "host": "stand-in", "joints": "base", "min_position": 1, "max_position": 1.8}
ROOMY = UR | {"min_position": -6, "max_position": 6, "max_speed": 1, "period": 0.1}


@pytest.fixture
def arm(monkeypatch):
    arm = Arm(HOME)
    for name, module in arm.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    return arm


@pytest.mark.parametrize("arguments", [(), (0.1,), ([0.0], "fast"), ([0.0], 1.0, 1.0, 1.0)])
def test_the_stand_in_refuses_what_the_library_would(arguments):
    with pytest.raises(AssertionError):
        check_call(rtde_control.RTDEControlInterface, "speedJ", arguments)


def test_it_only_listens_until_armed_and_then_keeps_its_limits(arm, harness):
    running = harness(policy=5.0, **UR)
    assert running.held() and not arm.running
    running.arm(35)
    speeds = [step.applied[0] for step in running.steps[1:]]
    assert max(speeds) == pytest.approx(0.3) and np.diff([0, *speeds]).max() < 1.41 * 0.04
    assert arm.pose == pytest.approx([1.8, *HOME[1:]], abs=0.015)
    running.close()
    assert not arm.running


def test_the_watchdog_is_fed_at_rest_and_not_in_motion(arm, open_robot):
    robot = open_robot(**UR)
    robot.engage()
    wait_for(lambda: arm.calls.count("kickWatchdog") > 6)
    robot.apply(np.float32([0.3]))
    wait_for(lambda: not arm.running, 2)
    assert arm.starvations == 1 and arm.pose[0] > HOME[0]
    robot.stop()
    robot.engage()
    assert arm.running and arm.time_out == pytest.approx(0.12)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("protective", True, "protective stop"),
        ("connected", False, "gone silent"),
        ("heat", [30, 30, 70, 30, 30, 30], "joint elbow is overheated"),
        ("state", STOPPED, "program has stopped"),
        ("state", PAUSED, "program is paused"),
        ("safeguard", True, "safeguard"),
    ],
)
def test_trouble_latches_a_stop(arm, harness, name, value, reason):
    running, before = harness(policy=0.05, **UR).arm(), getattr(arm, name)
    setattr(arm, name, value)
    assert reason in running.held()
    wait_for(lambda: not arm.advance().speeds.any(), 2)
    if name != "state":
        setattr(arm, name, before)
    running.arm()


def speed_up(robot, arm, speed):
    robot.engage()
    while arm.advance().speeds[0] < 0.99 * speed:
        robot.read()
        robot.apply(np.float32([speed]))
        time.sleep(0.01)


def travel(arm, seconds):
    start = arm.advance().pose
    time.sleep(seconds)
    return abs(arm.advance().pose - start).max()


def test_a_program_that_is_slow_to_start_gets_its_watchdog(arm, open_robot):
    robot = open_robot(**ROOMY)
    robot.engage()
    arm.end_program()
    arm.start_delay = 0.2
    robot.stop()
    robot.engage()
    assert arm.running and arm.time_out == pytest.approx(0.3)


def test_a_program_that_started_too_late_is_not_driven_without_one(arm, open_robot, monkeypatch):
    monkeypatch.setattr("robolearn.robot.drivers.ur._START_SECONDS", 0.05)
    robot = open_robot(**ROOMY)
    robot.engage()
    arm.end_program()
    arm.start_delay = 0.3
    with pytest.raises(Fault):
        robot.engage()
    wait_for(lambda: arm.running)
    arm.start_delay = 0.0
    robot.engage()
    assert arm.running and arm.time_out


@pytest.mark.slow
@pytest.mark.parametrize("when", ["at rest", "in motion"])
def test_nor_is_one_that_the_library_started_by_reconnecting(arm, open_robot, when):
    robot = open_robot(**ROOMY)
    speed_up(robot, arm, 0.1 * (when == "in motion"))
    arm.start_delay = 0.35
    arm.reconnect()
    with pytest.raises(Fault, match="program has stopped"):
        robot.apply(np.float32([0.1]))
    robot.stop()
    arm.start_delay = 0.0
    robot.engage()
    assert arm.running and arm.time_out


def test_the_old_speed_does_not_return_after_a_pause_on_the_pendant(arm, open_robot):
    robot = open_robot(**ROOMY)
    speed_up(robot, arm, 0.3)
    arm.pause()
    robot.stop()
    wait_for(lambda: not arm.advance().speeds.any())
    arm.resume()
    assert travel(arm, 0.15) == 0


@pytest.mark.slow
def test_nor_when_a_safeguard_lets_the_program_go_on(arm, open_robot):
    """The controller takes no command until then, so the arm is caught as it starts."""
    robot = open_robot(**ROOMY | {"period": 0.5})
    speed_up(robot, arm, 0.3)
    arm.safeguard = True
    wait_for(lambda: not arm.advance().speeds.any())
    robot.stop()
    arm.resume()
    assert travel(arm, 0.5) < 0.05 and not arm.speeds.any()


def test_a_step_that_a_pause_cut_is_not_read_as_done(arm, open_robot):
    robot = open_robot(**ROOMY)
    speed_up(robot, arm, 0.1)
    arm.pause()
    with pytest.raises(Fault, match="paused"):
        robot.read()


@pytest.mark.slow
def test_neither_braking_nor_closing_starves_the_watchdog(arm, open_robot, monkeypatch):
    """From full speed, braking takes as long as the shortest watchdog waits, here both tripled."""
    monkeypatch.setattr("robolearn.robot.drivers.ur._BRAKING", 3.0)
    robot = open_robot(**ROOMY)
    speed_up(robot, arm, 1.0)
    robot.stop()
    robot.engage()
    assert abs(arm.speeds).max() < 0.02 and arm.starvations == 0
    robot.close()
    assert not arm.running and arm.starvations == 0


def test_feeding_the_watchdog_never_overwrites_a_stop(arm, open_robot):
    robot = open_robot(**ROOMY)
    speed_up(robot, arm, 0.3)
    with arm._lock:
        robot.stop()
        arm.kickWatchdog()  # within the same cycle, so the script never sees the stop
    wait_for(lambda: not arm.advance().speeds.any(), 2)


def test_it_refuses_to_guess(arm, open_robot):
    arm.tool = 0.1
    for settings, message in [
        ({"robot": "ur"}, "--host"),
        ({"robot": "ur", "host": "stand-in"}, "--min-position"),
        (UR | {"workspace": [-1, -1, 0, 1, 1, 1]}, "tool's centre"),
    ]:
        with pytest.raises(InputError, match=message):
            open_robot(**settings)


@pytest.mark.parametrize("screen", ["reach", "track"])
def test_the_published_experiment_runs(arm, harness, video, monkeypatch, screen):
    monkeypatch.chdir(ROOT)
    [values] = Topology("", read_toml(ROOT / "launch/ur5-reach.toml")).plan("here").robots
    frame = np.full((180, 320, 3), 255, np.uint8)
    frame[60:120, 130:190] = 250, 30, 30
    here = {"host": "stand-in", "camera": video(frame), "screen": screen, "screen_port": 0}
    running = harness(**DriverSettings.pick(values) | here | {"episode_steps": 5}).arm()
    assert running.steps[1].observation["camera"].shape == (90, 160, 3)
    assert running.steps[1].reward == pytest.approx(4, abs=0.01)
    assert not running.robot.hardware.joints.outside(arm.pose)

    url, paths = running.robot.task.screen.site.url, set()
    assert b"<circle" in urlopen(url).read()
    key = "start" if screen == "reach" else "velocity"
    wait_for(lambda: paths.add(tuple(json.load(urlopen(url + "disc"))[key])) or len(paths) > 1)
