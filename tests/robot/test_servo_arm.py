"""What the manuals and LeRobot's source say of the servos, and what the drivers do about it."""

import json

import numpy as np
import pytest
from harness import lapse

from robolearn.core.errors import Fault, InputError
from robolearn.robot.drivers import dynamixel, so101
from robolearn.testing.devices.so101 import So101
from robolearn.testing.emulator import EmulatorSettings

FAST = {"baud": 1_000_000, "servos": [1, 2]}
PROTECTION_TIME = 35  # an address


def run_for(device, seconds):
    for _ in range(round(seconds / 0.01)):
        device.advance(0.01)


@pytest.mark.parametrize(("gain", "shakes"), [(32, True), (16, False)])
def test_an_emulated_sts3215_shakes_at_the_factorys_gain(gain, shakes):
    device, speeds = So101(EmulatorSettings()), []
    servo = device.servos[1]
    servo[so101.P_GAIN], servo[so101.TORQUE] = gain, 1
    for goal in range(2047, 2097):
        servo.write(so101.GOAL.address, goal.to_bytes(2, "little"))
        device.advance(0.01)
        speeds.append(servo.motor.speed)
    assert (min(speeds) < -1) == shakes


def test_an_emulated_sts3215_eases_off_after_two_seconds_of_overload():
    device = So101(EmulatorSettings(stalled=[6]))
    servo = device.servos[6]
    servo[so101.GOAL], servo[so101.TORQUE] = 2600, 1
    for seconds, load, alarm in ((1.9, 1000, 0), (0.2, 200, so101.OVERLOAD)):
        run_for(device, seconds)
        servo.sense()
        assert (servo[so101.LOAD], servo.answer().code) == (load, alarm)


def test_a_raised_arm_gets_lerobots_protection_with_no_wear_and_no_drop(emulate, open_robot):
    """LeRobot leaves the EEPROM unlocked."""
    emulator, torques = emulate("so101"), set()
    servos = list(emulator.device.servos.values())
    for servo in servos:
        servo.sense()
        servo[so101.GOAL], servo[so101.TORQUE], servo[so101.LOCK] = servo[so101.POSITION], 1, 0
        servo.write = lambda *sent, s=servo, w=servo.write: (
            w(*sent),
            torques.add(s[so101.TORQUE]),
        )[0]
    servos[0][so101.P_GAIN] = 12
    open_robot(emulator).engage()
    assert [servo[so101.P_GAIN] for servo in servos] == [12, 16, 16, 16, 16, 16]
    limits = (so101.MAX_TORQUE, so101.TORQUE_LIMIT, so101.PROTECTION_CURRENT, so101.OVERLOAD_TORQUE)
    assert [servos[5][each] for each in limits] == [500, 500, 250, 25]
    assert [servos[4][each] for each in limits] == [1000, 1000, 511, 80]
    assert torques == {1} and not any(servo.eeprom_writes for servo in servos)


def test_a_held_grasp_does_not_stop_the_run_but_a_hot_gripper_does(emulate, harness):
    emulator = emulate("so101", stalled=6)
    gripper = emulator.device.servos[6]
    gripper[so101.OVERLOAD_TORQUE], gripper.table[PROTECTION_TIME] = 25, 5
    running = harness(emulator, -2.4, joints="gripper").arm()
    running.until(lambda: gripper.answer().code == so101.OVERLOAD)
    running.run(6)
    emulator.switch(overheated=6)
    assert "gripper is overheated" in running.held()


def test_the_wrist_roll_stays_within_the_model_under_lerobots_whole_turn(emulate, open_robot):
    emulator = emulate("so101")
    roll = emulator.device.servos[5]
    roll[so101.MIN_POSITION], roll[so101.MAX_POSITION] = 0, 4095
    joints = open_robot(emulator).hardware.joints
    assert (joints.low[4], joints.high[4]) == (-157, 157)


def koch(emulator, offset, mode):
    """Make servo 2 as LeRobot leaves it: 90° either way, and limits that include the offset."""
    servo, middle = emulator.device.servos[2], -offset * 360 / 4096
    servo[dynamixel.OFFSET], servo[dynamixel.MODE] = offset, mode
    servo[dynamixel.MIN_POSITION], servo[dynamixel.MAX_POSITION] = 1024, 3072
    servo.motor.low, servo.motor.position, servo.motor.high = middle - 90, middle, middle + 90
    return servo, middle


@pytest.mark.parametrize(
    ("offset", "mode", "side"), [(1500, 4, -1), (-1900, 3, 1), (600, 3, 1), (1500, 1, -1)]
)
def test_a_koch_arms_joint_goes_to_its_limit_and_no_further(emulate, harness, offset, mode, side):
    """With the larger offsets it starts past the encoder's zero, and so counts a turn off."""
    emulator = emulate("dynamixel")
    servo, middle = koch(emulator, offset, mode)
    servo.motor.position += 75 * side
    servo.other(0x08)  # as after switching on
    running = harness(emulator, 2.4 * side, joints="servo_2", **FAST)
    joints = running.robot.hardware.joints
    assert (joints.low[1], joints.high[1], joints.home[1]) == pytest.approx(
        (-87, 87, 75 * side), abs=0.1
    )
    running.arm().until(lambda: abs(servo.motor.position - middle - 87 * side) < 0.2)
    running.run(3)
    assert running.steps[-1].observation["joints"][0] == pytest.approx(87 * side, abs=0.2)
    assert sum(servo.eeprom_writes.values()) == (mode != 4)
    assert not emulator.device.servos[1].eeprom_writes


def test_a_dynamixel_is_not_let_go_to_change_its_mode(emulate, open_robot):
    emulator = emulate("dynamixel")
    servo, _ = koch(emulator, 1500, dynamixel.POSITION_MODE)
    servo[dynamixel.MIN_POSITION], servo[dynamixel.GOAL_POSITION], servo[dynamixel.TORQUE] = (
        500,
        548,
        1,
    )
    with pytest.raises(Fault, match="servo_2 is held in another mode"):
        open_robot(emulator, **FAST).engage()
    assert servo[dynamixel.TORQUE] == 1


def test_a_dynamixel_that_was_turned_round_by_hand_makes_no_jump(emulate, open_robot):
    emulator = emulate("dynamixel")
    robot, motor = open_robot(emulator, **FAST), emulator.device.motors[0]
    motor.position = 400.0
    robot.engage()
    lapse(emulator, 0.05)
    assert motor.powered and motor.position == pytest.approx(400, abs=0.1)
    assert robot.read().observation["joints"][0] == pytest.approx(40, abs=0.1)


def lerobot_file(folder, **changes):
    entry = {"id": 2, "homing_offset": 1500, "range_min": 1024, "range_max": 3072} | changes
    (folder / "koch.json").write_text(json.dumps({"gripper": entry}))
    return str(folder / "koch.json")


def test_a_koch_arms_gripper_keeps_its_current_limit_and_may_hold(emulate, harness, tmp_path):
    emulator = emulate("dynamixel", stalled=2)
    servo, _ = koch(emulator, 1500, dynamixel.CURRENT_POSITION_MODE)
    harness(emulator, 2.4, calibration=lerobot_file(tmp_path), baud=1_000_000).arm(22)
    assert servo[dynamixel.MODE] == dynamixel.CURRENT_POSITION_MODE and servo.motor.load == 1


def test_a_file_cannot_widen_a_dynamixels_own_limits(emulate, open_robot, tmp_path):
    koch(emulator := emulate("dynamixel"), 1500, dynamixel.EXTENDED_MODE)
    with pytest.raises(InputError, match="gripper has the limits 1024 to 3072"):
        open_robot(emulator, calibration=lerobot_file(tmp_path, range_max=3500), baud=1_000_000)


@pytest.mark.parametrize(("offset", "drive_mode"), [(1500, 0), (300, dynamixel.REVERSE)])
def test_a_dynamixels_frame_gives_its_shafts_angle(emulate, open_robot, offset, drive_mode):
    emulator = emulate("dynamixel")
    servo = emulator.device.servos[2]
    servo[dynamixel.OFFSET], servo[dynamixel.DRIVE_MODE], servo.motor.position = (
        offset,
        drive_mode,
        20.0,
    )
    robot = open_robot(emulator, **FAST)
    zero, scale = robot.spec.provenance.joints["servo_2"]
    angles = [zero + scale * robot.read().observation["joints"][1]]
    robot.engage()
    angles.append(zero + scale * robot.read().observation["joints"][1])
    assert np.mod(angles, 360) == pytest.approx([200, 200], abs=0.1)
