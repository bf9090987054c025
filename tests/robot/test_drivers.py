"""What all serial drivers promise, through the real control loop and the real bytes."""

import os
import signal

import numpy as np
import pytest
from harness import lapse, swing
from support import wait_for

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.step import Source

BUS = {"baud": 1_000_000, "servos": [1, 2]}  # which spares a scan; test_arm.py has those
ROBOTS = {
    "so101": ("so101", {}, 1.0),
    "dynamixel": ("dynamixel", BUS, 1.0),
    "dynamixel-wheels": ("dynamixel", BUS | {"control": "velocity"}, 50.0),
    "create2": ("create2", {}, 100.0),
    "serial": ("serial", {}, 50.0),
}
EVERY = pytest.mark.parametrize("kind", ROBOTS)


@pytest.fixture
def pair(emulate, harness, kind):
    name, settings, size = ROBOTS[kind]
    emulator = emulate(name)
    return emulator, harness(emulator, swing(size), episode_steps=10_000, **settings)


def fastest(emulator):
    device = emulator.device
    return max(map(abs, getattr(device, "speeds", None) or [m.speed for m in device.motors]))


def place(emulator):
    device = emulator.device
    return [m.position for m in device.motors] if hasattr(device, "motors") else device.place


@EVERY
def test_it_moves_only_between_arm_and_stop(pair):
    emulator, harness = pair
    start = place(emulator)
    assert harness.held() == "not armed yet"
    lapse(emulator, 0.1)
    assert place(emulator) == start
    harness.arm()
    assert place(emulator) != start
    harness.loop.command("estop")
    assert harness.held() == "emergency stop"
    lapse(emulator, 0.25)
    assert fastest(emulator) < 0.1


@EVERY
def test_bad_packets_are_retried_and_a_lasting_loss_stops_it(pair):
    emulator, harness = pair
    harness.arm()
    emulator.switch(corrupt=0.05, fragments=5)
    harness.run(40)
    assert {step.source for step in harness.steps if step.index} == {Source.POLICY}
    assert harness.robot.hardware.line is None or harness.robot.hardware.line.retries > 0
    emulator.switch(corrupt=1)
    assert "no valid" in harness.held()
    wait_for(lambda: fastest(emulator) < 0.1, 2)
    emulator.switch(corrupt=0)
    harness.arm()


@EVERY
def test_it_is_plugged_in_again_and_armed(pair):
    emulator, harness = pair
    harness.arm()
    emulator.switch(unplugged=True)
    assert "is unplugged" in harness.held()
    harness.loop.command("arm")
    assert "there is no port" in harness.held()
    emulator.switch(unplugged=False)
    wait_for(emulator.port.exists)
    assert harness.held()
    harness.arm()
    assert [step.episode for step in harness.steps if step.index == 0] == [1, 2]


@pytest.mark.parametrize(
    ("kind", "switch", "reason"),
    [
        ("so101", {"stalled": 3}, "joint elbow_flex has stalled"),
        ("so101", {"overloaded": 2}, "joint shoulder_lift is overloaded"),
        ("so101", {"overheated": 6}, "joint gripper is overheated"),
        ("so101", {"silent": 4}, "no valid answer from wrist_flex"),
        ("dynamixel", {"stalled": 2}, "joint servo_2 has stalled"),
        ("dynamixel", {"overloaded": 1}, "joint servo_1 is overloaded"),
        ("dynamixel", {"overheated": 1}, "joint servo_1 is overheated"),
        ("dynamixel-wheels", {"stalled": 1}, "joint servo_1 has stalled"),
        ("create2", {"stalled": 2}, "right wheel has stalled"),
        ("create2", {"overloaded": 1}, "left wheel is overloaded"),
        ("create2", {"overheated": 1}, "battery is overheated"),
        ("create2", {"cliff": True}, "at a cliff"),
        ("serial", {"overloaded": 2}, "motor 2 is overloaded"),
    ],
)
def test_trouble_latches_a_stop_that_names_the_joint(pair, kind, switch, reason):
    emulator, harness = pair
    harness.arm()
    harness.policy = ROBOTS[kind][2]
    emulator.switch(**switch)
    assert reason in harness.held()
    emulator.switch(**{key: [] if key != "cliff" else False for key in switch})
    lapse(emulator, 0.4)
    assert fastest(emulator) < 0.1
    harness.policy = 0
    harness.arm()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(("so101", {"control": each}) for each in ("position", "delta", "velocity")),
        *(("dynamixel", BUS | {"control": each}) for each in ("position", "velocity")),
        ("so101", {"move_tip": True, "workspace": [0, -1, 0, 1, 1, 1]}),
        ("create2", {}),
        ("serial", {}),
    ],
)
def test_an_action_after_a_stop_is_reported_as_holding_still(emulate, open_robot, name, settings):
    emulator = emulate(name)
    for motor in getattr(emulator.device, "motors", ()):
        motor.position += 5
    robot = open_robot(emulator, **settings)
    for stop in (robot.estop, lambda: robot.halt_when(lambda: True)):
        robot.engage()
        stop()
        applied, seen = robot.apply(np.float32(robot.spec.action.high)), robot.read().observation
        still = seen["joints"] if settings.get("control") == "position" else 0
        assert applied == pytest.approx(still, abs=1e-3)


def test_a_stopped_firmware_of_positions_reports_where_it_holds(emulate, open_robot):
    emulator = emulate("serial")
    emulator.device.control = "position"
    robot = open_robot(emulator)
    robot.engage()
    wait_for(lambda: robot.apply(np.float32([20, -10])).any() and place(emulator)[0] > 15)
    robot.estop()
    assert robot.apply(np.float32([60, 60])) == pytest.approx(place(emulator), abs=0.01)


@EVERY
def test_another_layout_is_named_and_not_driven(emulate, open_robot, kind):
    name, settings, _ = ROBOTS[kind]
    with pytest.raises(RobolearnError, match=r"\d+ bytes"):
        open_robot(emulate(name, odd_layout=True), **settings)


@pytest.mark.slow
@pytest.mark.parametrize("signal_", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
@EVERY
def test_it_comes_to_rest_when_the_host_dies(emulate, processes, kind, signal_):
    name, settings, size = ROBOTS[kind]
    emulator = emulate(name)
    values = emulator.settings | settings
    script = (
        "from harness import LoopHarness; from robolearn.robot.settings import DriverSettings\n"
        f"LoopHarness(DriverSettings.parse({values}), {size / 2}).arm(10_000)"
    )
    host = processes.python(script)
    wait_for(lambda: fastest(emulator) > 10)
    os.kill(host.pid, signal_)
    lapse(emulator, 0.6)
    assert fastest(emulator) < 0.1
    assert all(motor.powered for motor in getattr(emulator.device, "motors", ()))


def test_a_port_that_cannot_be_had_is_explained(emulate, open_robot, tmp_path):
    emulator = emulate("so101")
    with pytest.raises(RobolearnError, match="--baud"):
        open_robot(emulator, baud=115_200)
    open_robot(emulator)
    (tmp_path / "text").touch()
    for port, message in [
        (emulator.port, "Another program is using"),
        (tmp_path / "gone", "There is no port"),
        (tmp_path / "text", "not a serial port"),
    ]:
        with pytest.raises(InputError, match=message):
            open_robot(robot="so101", port=str(port))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("so101", {"joints": ["elbow"]}, "cannot move 'elbow'"),
        ("so101", {"max_speed": [1, 2]}, "--max-speed has 2 values"),
        ("so101", {"max_speed": 900}, "cannot have that --max-speed"),
        ("so101", {"home": [0, 0, 0, 0, 0, 200]}, "gripper .* out of its range"),
        ("so101", {"move_tip": True}, "Give --workspace"),
        ("so101", {"pace": "lockstep"}, "Hardware cannot run in lockstep"),
        ("so101", {"robot": "so100", "workspace": [0, 0, 0, 1, 1, 1]}, "takes no --workspace"),
        ("create2", {"max_speed": 600}, "up to 500"),
        ("create2", {"min_position": 0}, "takes no --min-position"),
        ("create2", {"reset": "home"}, "cannot reset by 'home'"),
        ("serial", {"period": 0.2}, "time-out of 250 ms"),
    ],
)
def test_settings_that_cannot_be_kept_are_refused(emulate, open_robot, name, settings, message):
    with pytest.raises(InputError, match=message):
        open_robot(emulate(name), **settings)


@pytest.mark.parametrize("kind", ["create2"])
def test_a_create_does_not_push_and_is_left_passive(pair):
    emulator, harness = pair
    emulator.device.place, harness.policy = 400 + 0j, (200, 200)
    harness.arm().until(lambda: harness.steps[-1].observation["bumpers"].any())
    harness.run(2)
    assert harness.steps[-1].applied.tolist() == [0, 0]
    for harness.policy in ((-100, -100), (100, -100)):
        harness.run(8)
        assert emulator.device.speeds == list(harness.policy)
        assert harness.steps[-1].observation["wheels"] == pytest.approx(harness.policy, abs=40)
    harness.close()
    wait_for(lambda: emulator.device.mode == 1)
