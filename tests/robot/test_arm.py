"""Units, limits, the workspace and calibration files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import lapse
from support import ROOT

from robolearn.core.errors import InputError
from robolearn.robot.drivers import dynamixel, so101
from robolearn.robot.drivers.calibration import read_calibration, write_calibration
from robolearn.robot.drivers.kinematics import SO101, UR5
from robolearn.testing.devices.so101 import HOME

GOLDEN = ROOT / "tests/golden" / "calibration-1.json"
BOX = [0.15, -0.03, 0.08, 0.28, 0.03, 0.14]


def angles(emulator):
    return np.array([motor.position for motor in emulator.device.motors])


@pytest.mark.parametrize(
    ("degrees", "tip"),
    [
        ([30, -20, 40, 50, 60], (0.2063, -0.1047, 0.0397)),
        ([-70, 45, -80, 10, -120], (0.1626, 0.3592, 0.329)),
    ],
)
def test_the_so101s_tip_is_where_its_makers_model_has_it(degrees, tip):
    assert SO101.tip(np.radians(degrees)) == pytest.approx(tip, abs=0.001)


def test_the_ur5s_tip_follows_from_its_published_parameters():
    links = zip(
        [0.089159, 0, 0, 0.10915, 0.09465, 0.0823],
        [0, -0.425, -0.39225, 0, 0, 0],
        np.radians([90, 0, 0, 90, -90, 0]),
        pose := np.random.default_rng(0).uniform(-3, 3, 6),
        strict=True,
    )
    frame = np.eye(4)
    for d, a, alpha, theta in links:
        c, s, ca, sa = np.cos(theta), np.sin(theta), np.cos(alpha), np.sin(alpha)
        frame @= [
            [c, -s * ca, s * sa, a * c],
            [s, c * ca, -c * sa, a * s],
            [0, sa, ca, d],
            [0, 0, 0, 1],
        ]
    assert UR5.tip(pose) == pytest.approx(frame[:3, 3], abs=1e-6)
    nudged = [(UR5.tip(pose + 1e-6 * row) - UR5.tip(pose)) / 1e-6 for row in np.eye(6)]
    assert UR5.jacobian(pose) == pytest.approx(np.transpose(nudged), abs=1e-5)


@pytest.mark.parametrize("name", ["so101", "dynamixel"])
def test_torque_comes_on_without_a_jump(emulate, harness, name):
    """The servos have an old goal, and the arm is moved by hand after the driver has opened."""
    emulator = emulate(name)
    running = harness(emulator, reset="none", baud=1_000_000)
    emulator.device.motors[0].position = 70.0
    start = angles(emulator)
    running.arm(8)
    assert all(motor.powered for motor in emulator.device.motors)
    assert angles(emulator) == pytest.approx(start, abs=0.1)


@pytest.mark.parametrize("torque", [0, 1])
def test_the_stop_after_a_refused_start_makes_no_jump(emulate, harness, torque):
    """Someone has moved the arm and changed a servo since the driver opened."""
    emulator = emulate("so101")
    running, servo = harness(emulator), emulator.device.servos[1]
    servo.motor.position = 70.0
    servo[so101.GOAL], servo[so101.TORQUE] = 2843, torque
    emulator.device.servos[2][so101.MIN_POSITION] = 5
    running.loop.command("arm")
    assert "shoulder_lift has the range_min 5" in running.held()
    assert (servo[so101.GOAL], servo[so101.TORQUE]) == (2843, torque)


def test_a_late_reply_is_not_taken_for_the_next_registers(emulate, open_robot):
    """Replies do not name their register, and a request that is repeated is answered twice."""
    emulator = emulate("so101")
    bus = open_robot(emulator).hardware.bus
    registers = (so101.OFFSET, so101.MIN_POSITION, so101.MAX_POSITION)
    truth = [[servo[each] for servo in emulator.device.servos.values()] for each in registers]
    for latency in (0.008, 0.015, 0.03):
        emulator.switch(latency=0)
        for _ in range(20):  # it learns to expect quick replies
            bus.read_block(so101.STATE)
        emulator.switch(latency=latency)
        assert [bus.read(each) for each in registers] == truth


def test_a_goal_of_a_blocked_joint_stays_near_it(emulate, harness):
    emulator = emulate("so101", stalled=1)
    running, furthest = harness(emulator, 2.4, joints="shoulder_pan"), []
    motor = emulator.device.motors[0]
    running.arm().until(lambda: furthest.append(motor.goal) or running.loop.latch.held_by)
    assert 8 < max(furthest) < 10.2
    assert running.steps[-1].applied == pytest.approx([0], abs=0.1)
    running.held()
    lapse(emulator, 0.05)
    assert abs(motor.load) < 0.05


@pytest.mark.parametrize("control", ["delta", "velocity", "position"])
def test_limits_hold_under_every_control(emulate, harness, control):
    emulator = emulate("so101")
    limits = {"joints": "shoulder_pan", "max_position": 12, "max_speed": 50, "control": control}
    running = harness(emulator, 1000, **limits).arm(14)
    seen = [step.observation["joints"][0] for step in running.steps]
    assert max(seen) == pytest.approx(12, abs=0.3) and np.diff(seen).max() < 2 * 50 * 0.04
    assert angles(emulator) == pytest.approx([12, *HOME[1:]], abs=0.3)


def test_the_tip_moves_as_told_and_slides_along_the_workspace(emulate, harness):
    emulator = emulate("so101")
    running = harness(emulator, (0, 0.003, 0, 0), move_tip=True, workspace=BOX).arm(20)
    start, end = (running.steps[at].observation["tip"] for at in (0, -1))
    assert running.steps[1].applied == pytest.approx([0, 0.003, 0, 0], abs=2e-4)
    assert end == pytest.approx([start[0], 0.03, start[2]], abs=0.002)
    running.policy = (0, 0.004, -0.004, 0)
    running.run(20)
    assert SO101.tip(np.radians(angles(emulator)))[1:] == pytest.approx([0.03, 0.08], abs=0.002)


def test_the_tip_never_sticks_to_a_wall(emulate, open_robot):
    rng, emulator = np.random.default_rng(0), emulate("so101")
    robot = open_robot(emulator, move_tip=True, workspace=[0.1, -0.2, 0.08, 0.3, 0.2, 0.3])
    robot.engage()
    for index in range(70):
        pressing = (rng.uniform(-0.004, 0.004), 0.004 * (-1) ** (index // 9), -0.004, 0)
        assert abs(robot.apply(np.float32(pressing))[1]) > 0.001
        lapse(emulator, 0.03)
        tip = robot.read().observation["tip"]
    assert tip[2] == pytest.approx(0.08, abs=0.002)


def test_a_joint_at_its_limit_does_not_turn_the_tip_out_of_the_workspace(emulate, harness):
    """Held back alone, the wrist would let the others carry the tip through the floor."""
    limits = {"joints": ["shoulder_lift", "wrist_flex"], "min_position": [-90, 84]}
    running = harness(emulate("so101"), (0.3, -2.4), workspace=BOX, **limits).arm(60)
    assert min(step.observation["tip"][2] for step in running.steps) > 0.078


def test_joint_moves_stay_inside_the_workspace_too(emulate, harness):
    running = harness(emulate("so101"), 2.0, joints="shoulder_lift", workspace=BOX).arm(20)
    assert 0.079 < running.steps[-1].observation["tip"][2] < 0.095


def test_resets_go_home_or_near_it(emulate, harness):
    settings = {"joints": "shoulder_pan", "episode_steps": 4, "max_speed": 200}
    for reset, most in (("home", 0.5), ("random", 22)):
        running = harness(emulate("so101"), 3.0, reset=reset, **settings).arm(12)
        starts = np.array([s.observation["joints"][0] for s in running.steps if s.index == 0])
        assert most / 4 * (reset == "random") <= abs(starts).max() < most


def test_a_stop_ends_a_reset(emulate, harness):
    emulator = emulate("so101")
    running = harness(emulator, home=[100, *HOME[1:]])
    running.loop.command("arm")
    running.until(lambda: angles(emulator)[0] > 5)
    running.loop.command("stop")
    running.held()
    assert angles(emulator)[0] < 40 and not running.steps


def test_the_watchdog_is_on_while_dynamixels_move(emulate, harness):
    emulator = emulate("dynamixel", baud=57_600, servos=[3, 9])
    running = harness(emulator).arm()
    assert running.robot.hardware.joints.names == ["servo_3", "servo_9"]
    assert [servo[dynamixel.WATCHDOG] for servo in emulator.device.servos.values()] == [6, 6]


@pytest.mark.parametrize(
    ("name", "register", "value", "message"),
    [
        ("so101", so101.MODEL, 1284, "shoulder_lift is model 1284"),
        ("so101", so101.MODE, 1, "shoulder_lift is not calibrated"),
        ("dynamixel", dynamixel.MODEL, 350, "servo_2 is model 350"),
        ("dynamixel", dynamixel.FIRMWARE, 37, "no bus watchdog"),
    ],
)
def test_an_unknown_servo_is_refused(emulate, open_robot, name, register, value, message):
    emulator = emulate(name)
    emulator.device.servos[2][register] = value
    with pytest.raises(InputError, match=message):
        open_robot(emulator, baud=1_000_000)


@pytest.mark.parametrize(
    ("name", "offset"), [("so101", so101.OFFSET), ("dynamixel", dynamixel.OFFSET)]
)
def test_joint_frames_give_the_same_encoder_angles_under_any_offset(
    emulate, open_robot, name, offset
):
    emulator, zeros, encoders = emulate(name), [], []
    for ticks in (0, 300):
        emulator.device.servos[2][offset] += ticks
        robot = open_robot(emulator, baud=1_000_000)
        pose = zip(robot.hardware.joints.names, robot.hardware.measure(), strict=True)
        frames = robot.spec.provenance.joints
        encoders.append([frames[joint].zero + frames[joint].scale * at for joint, at in pose])
        zeros.append([frame.zero for frame in frames.values()])
        robot.close()
    assert encoders[0] == pytest.approx(encoders[1])
    assert abs(np.subtract(*zeros)).sum() == pytest.approx(26.4, abs=0.1)


def lerobot_file(folder, **changes):
    joints = json.loads(GOLDEN.read_text())["joints"]
    for joint, entry in joints.items():
        entry.pop("home")
        entry.update(changes.get(joint, {}))
    (folder / "arm.json").write_text(json.dumps(joints))
    return str(folder / "arm.json")


def test_a_lerobot_file_gives_lerobots_units(emulate, open_robot, tmp_path):
    emulator = emulate("so101")
    path = lerobot_file(tmp_path, gripper={"drive_mode": 1})
    seen = open_robot(emulator, calibration=path).read().observation["joints"]
    assert seen == pytest.approx([*HOME[:5], 100 - 100 * 20 / 110], abs=0.1)


@pytest.mark.parametrize("field", ["homing_offset", "range_min", "range_max"])
def test_another_arms_file_is_refused(emulate, open_robot, tmp_path, field):
    path = lerobot_file(tmp_path, wrist_flex={field: 2000})
    with pytest.raises(InputError, match=f"wrist_flex has the {field} .* its calibration 2000"):
        open_robot(emulate("so101"), calibration=path)


def test_a_calibration_of_format_1_opens_and_is_still_written(emulate, open_robot, tmp_path):
    robot = open_robot(emulate("so101"), calibration=str(GOLDEN))
    assert robot.hardware.joints.home[:5] == pytest.approx(HOME[:5], abs=0.1)
    write_calibration(tmp_path / "again.json", read_calibration(GOLDEN))
    assert (tmp_path / "again.json").read_text() == GOLDEN.read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "Upgrade robolearn"),
        ('"format": 1', '"format": null', "the format None"),
        ('"id": 2', '"id": 1', "two joints the same id"),
        ('"id": 2', '"id": "two"', r"wrong at shoulder_lift\.id"),
        ('"gripper"', '"wrist_roll"', "a key twice"),
        ("}\n}", "", "not a calibration in JSON"),
    ],
)
def test_a_damaged_calibration_is_explained(tmp_path, old, new, message):
    path = Path(shutil.copy(GOLDEN, tmp_path))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_calibration(path)
