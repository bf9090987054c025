import json
import sys
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
import rtde_control
from support import wait_for
from ur_stand_in import Arm, check_call

from robolearn.cluster.topology import Topology
from robolearn.core.errors import InputError
from robolearn.core.settings import read_toml
from robolearn.robot.settings import DriverSettings

ROOT = Path(__file__).parents[2]
HOME = [1.5707, -2.0, 1.9, -3.0415, -1.5707, 3.1415]
UR = {"robot": "ur", "host": "stand-in", "joints": "base", "min_position": 1, "max_position": 1.8}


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


def test_it_only_listens_until_armed_and_then_keeps_its_limits(arm, rig):
    running = rig(policy=5.0, **UR)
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
    assert arm.running and arm.speeds.any()
    wait_for(lambda: arm.advance() or not arm.running, 2)
    robot.stop()
    robot.engage()
    assert arm.running and arm.time_out == pytest.approx(0.12)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("protective", True, "protective stop"),
        ("connected", False, "gone silent"),
        ("heat", [30, 30, 70, 30, 30, 30], "joint elbow is overheated"),
        ("running", False, "its program has stopped"),
    ],
)
def test_trouble_latches_a_stop(arm, rig, name, value, reason):
    running, before = rig(policy=0.05, **UR).arm(), getattr(arm, name)
    setattr(arm, name, value)
    assert reason in running.held() and not arm.speeds.any()
    setattr(arm, name, before and name != "running" and before)
    running.arm()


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
def test_the_published_experiment_runs(arm, rig, video, monkeypatch, screen):
    monkeypatch.chdir(ROOT)
    [values] = Topology("", read_toml(ROOT / "launch/ur5-reach.toml")).plan("here").robots
    frame = np.full((180, 320, 3), 255, np.uint8)
    frame[60:120, 130:190] = 250, 30, 30
    here = {"host": "stand-in", "camera": video(frame), "screen": screen, "screen_port": 0}
    running = rig(**DriverSettings.pick(values) | here | {"episode_steps": 5}).arm()
    assert running.steps[1].observation["camera"].shape == (90, 160, 3)
    assert running.steps[1].reward == pytest.approx(4, abs=0.01)
    assert not running.robot.machine.joints.outside(arm.pose)

    url, paths = running.robot.task.screen.site.url, set()
    assert b"<circle" in urlopen(url).read()
    key = "start" if screen == "reach" else "velocity"
    wait_for(lambda: paths.add(tuple(json.load(urlopen(url + "disc"))[key])) or len(paths) > 1)
