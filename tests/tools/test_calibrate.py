"""Calibrations that cannot be true are refused, and one that is replaced can be put back."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

from robolearn.core.compatibility import check_experience
from robolearn.core.errors import Fault, InputError
from robolearn.robot.driver import Driver
from robolearn.robot.drivers import dynamixel, so101
from robolearn.robot.drivers.calibration import Servo, read_calibration, write_calibration
from robolearn.robot.drivers.so101 import NAMES
from robolearn.robot.settings import DriverSettings
from robolearn.testing.devices import servos
from robolearn.testing.devices.so101 import STOPS, So101
from robolearn.testing.emulator import EmulatorSettings

GOLDEN = ROOT / "tests/golden" / "calibration-1.json"
FILE = Path("arm.json")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(servos, "_SWEEP_SECONDS", 0.25)


def flags(emulator, file=FILE):
    named = ("--calibration", file) if file else ()
    return "--robot", emulator.settings["robot"], "--port", emulator.port, "--baud", 10**6, *named


def install(emulator, **changes):
    """Write the golden calibration, with changes, into the servos and the file."""
    calibration = read_calibration(GOLDEN)
    for name, entry in calibration.items():
        entry = calibration[name] = entry.model_copy(update=changes.get(name, {}))
        servo = emulator.device.servos[entry.id]
        servo[so101.OFFSET] = entry.homing_offset
        servo[so101.MIN_POSITION], servo[so101.MAX_POSITION] = entry.range_min, entry.range_max
    write_calibration(FILE, calibration)


def ends(low, high):
    return {"range_min": low, "range_max": high}


def state(emulator):
    """All that a refusal must leave as it is."""
    tables = [bytes(servo.table[:40]) for servo in emulator.device.servos.values()]
    return tables, {path: path.read_bytes() for path in Path().glob("*.json")}


WRAPPED = {"elbow_flex": ends(3, 4092)}, "elbow_flex a travel of 359°, and it really has about 194°"
SHUT = {"gripper": ends(2040, 2048)}, "gripper a travel of 1°, and it really has about 110°"


@pytest.mark.parametrize(("changes", "message"), [WRAPPED, SHUT])
def test_calibrate_and_doctor_refuse_a_range_that_cannot_be_true(emulate, cli, changes, message):
    install(emulator := emulate("so101"), **changes)
    before = state(emulator)
    for command in (
        ("doctor", *flags(emulator)),
        ("doctor", *flags(emulator, None)),
        ("calibrate", "--keep-ranges", *flags(emulator)),
        ("calibrate", "--restore", FILE, *flags(emulator)),
    ):
        code, _, error = cli(*command)
        assert code == 2 and message in error
    assert state(emulator) == before


@pytest.mark.slow
def test_train_refuses_it_too(emulate, cli):
    install(emulator := emulate("so101"), **WRAPPED[0])
    code, _, error = cli("train", "run", *flags(emulator), "--key-reward", "--seconds", 1)
    assert code == 2 and WRAPPED[1] in error


def test_its_relatives_are_refused(emulate, open_robot):
    emulator = emulate("so101")
    for robot, changes, message in (
        ("so100", {"shoulder_lift": ends(0, 4095)}, "shoulder_lift a travel of 360°"),
        ("so101", {"shoulder_pan": ends(2047, 3299)}, "shoulder_pan a travel of 110°"),
        ("so101", {"wrist_flex": ends(400, 3700)}, "wrist_flex a travel of 290°"),
        ("so101", {"wrist_roll": ends(2000, 2100)}, "wrist_roll a travel of 9°"),
        ("so101", {"elbow_flex": ends(2044, 4268)}, "elbow_flex .* counts from 0 to 4095"),
        ("so101", {"shoulder_pan": {"home": 3500}}, "shoulder_pan a home 18° outside"),
        ("so101", {"wrist_flex": {"homing_offset": -600}}, "wrist_flex is 47° outside"),
    ):
        install(emulator, **changes)
        with pytest.raises(InputError, match=message):
            open_robot(emulator, robot=robot, calibration=str(FILE))


def test_an_impossible_file_is_not_offered_for_restoring(emulate, open_robot):
    install(emulate("so101"), **WRAPPED[0])
    with pytest.raises(InputError, match=WRAPPED[1]) as refusal:
        open_robot(emulate("so101"), calibration=str(FILE))
    assert "--restore" not in refusal.value.remedy


@pytest.mark.parametrize(
    "spans",
    [
        (1822, 2292, 2043, 2051, 1678, 959),
        (2762, 2499, 2372, 2548, 4095, 1739),
    ],
    ids=["narrowest", "widest"],
)
def test_the_ranges_of_real_arms_pass(emulate, open_robot, spans):
    """The extremes, in ticks, of about twenty followers and leaders that owners have published."""
    changes = {
        name: ends(2047 - span // 2, 2047 - span // 2 + span)
        for name, span in zip(NAMES, spans, strict=True)
    }
    install(emulator := emulate("so101"), **changes)
    open_robot(emulator, calibration=str(FILE)).engage()
    assert all(servo[so101.TORQUE] for servo in emulator.device.servos.values())


def test_a_joint_that_has_slipped_out_of_its_range_gets_no_torque(emulate, open_robot):
    emulator = emulate("so101")
    robot, elbow = open_robot(emulator), emulator.device.motors[2]
    elbow.position = elbow.high = 140.0
    with pytest.raises(Fault, match="elbow_flex is 43° outside"):
        robot.engage()
    assert not any(servo[so101.TORQUE] for servo in emulator.device.servos.values())


def test_doctor_checks_the_leader_too(emulate, cli):
    follower, leader = emulate("so101"), emulate("so101")
    install(leader, **SHUT[0])
    lead = ("--teleop", "leader", "--leader-port", leader.port, "--seconds", 0.1)
    code, _, error = cli("doctor", *flags(follower, None), *lead)
    assert code == 2 and SHUT[1] in error and str(leader.port) in error


def test_dynamixels_are_checked_too(emulate, open_robot):
    emulator = emulate("dynamixel")
    for name, entry, message in (
        ("neck", ends(2040, 2048), "neck a travel of 1°"),
        ("neck", ends(0, 9000), "neck a travel of 791°"),
        ("elbow_flex", ends(3, 4092), "elbow_flex a travel of 359°"),
        ("neck", ends(1000, 3000) | {"home": 3500}, "neck a home 44° outside"),
        ("neck", ends(2600, 3600), "neck is 49° outside"),
    ):
        write_calibration(FILE, {name: Servo(id=1, homing_offset=0, **entry)})
        with pytest.raises(InputError, match=message):
            open_robot(emulator, calibration=str(FILE), baud=10**6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "low", "high", "message"),
    [(5, 10, 10.7, SHUT[1]), (2, -150, 150, "elbow_flex a travel of 300°")],
)
def test_calibrate_writes_nothing_of_a_sweep_that_cannot_be_true(
    emulate, cli, index, low, high, message
):
    install(emulator := emulate("so101"))
    joint, before = emulator.device.motors[index], state(emulator)
    joint.low, joint.high = low, high
    code, _, error = cli("calibrate", *flags(emulator))
    assert code == 2 and message in error and state(emulator) == before


@pytest.mark.slow
def test_a_replaced_calibration_is_kept_and_can_be_put_back(emulate, cli, open_robot):
    emulator = emulate("so101")
    install(emulator, shoulder_lift={"homing_offset": 1203}, gripper={"drive_mode": 1})
    tables, files = state(emulator)
    code, output, _ = cli("calibrate", *flags(emulator))
    assert code == 0 and "--restore arm.1.json" in output
    assert Path("arm.1.json").read_bytes() == files[FILE]
    newer, lift = read_calibration(FILE), emulator.device.servos[2]
    assert newer["shoulder_lift"].homing_offset == lift[so101.OFFSET] == pytest.approx(903, abs=1)
    assert newer["gripper"].drive_mode == 1

    robot = open_robot(emulator, calibration=str(FILE))
    robot.engage()
    robot.close()
    code, output, _ = cli("calibrate", "--restore", "arm.1.json", *flags(emulator))
    assert code == 0 and "Hold the arm" in output
    assert lift.motor.position == pytest.approx(-30, abs=0.2) and not lift[so101.TORQUE]
    assert [table[31:33] for table in state(emulator)[0]] == [table[31:33] for table in tables]
    assert lift.eeprom_writes[so101.OFFSET.address] == 2 and lift[so101.LOCK] == 1
    assert FILE.read_bytes() == files[FILE] and read_calibration("arm.2.json") == newer
    assert len(list(Path().glob("*.json"))) == 3


def test_what_only_the_servos_held_is_kept_too(emulate, cli):
    install(emulator := emulate("so101"), shoulder_lift={"homing_offset": 1203})
    FILE.unlink()
    assert "Add the --config" in cli("calibrate", "--restore", GOLDEN)[2]
    assert cli("calibrate", "--restore", GOLDEN, *flags(emulator))[0] == 0
    assert read_calibration("arm.1.json")["shoulder_lift"].homing_offset == 1203
    assert cli("calibrate", "--restore", "arm.1.json", *flags(emulator, None))[0] == 0
    assert emulator.device.servos[2][so101.OFFSET] == 1203
    assert "calibrate --restore arm.json" in cli("doctor", *flags(emulator))[2]


def test_another_arms_calibration_is_not_restored(emulate, cli):
    install(emulate("so101"), elbow_flex={"homing_offset": 600})
    before = state(emulator := emulate("so101"))
    code, _, error = cli("calibrate", "--restore", FILE, *flags(emulator, "mine.json"))
    assert code == 2 and "elbow_flex is 64° outside" in error and state(emulator) == before


@pytest.mark.slow
def test_dynamixels_keep_their_names_and_ranges_and_are_restored(emulate, cli, open_robot):
    """The first one's travel crosses its encoder's zero, and position mode ignores its offset."""
    emulator = emulate("dynamixel")
    servo, emulator.device._home = emulator.device.servos[1], [170.0, 0.0]
    servo[dynamixel.OFFSET] = -1900
    servo.motor.low, servo.motor.position, servo.motor.high = 120.0, 170.0, 240.0
    write_calibration(FILE, {"neck": Servo(id=1, homing_offset=0, **ends(0, 4095))})
    assert cli("calibrate", *flags(emulator))[0] == 0
    swept = read_calibration(FILE)
    assert swept["neck"] == Servo(id=1, homing_offset=-1900, home=2082, **ends(1513, 2879))
    assert cli("calibrate", "--keep-ranges", *flags(emulator))[0] == 0
    assert read_calibration(FILE) == swept and not servo.eeprom_writes
    servo[dynamixel.OFFSET] = 0
    assert cli("calibrate", "--restore", FILE, *flags(emulator))[0] == 0
    assert servo[dynamixel.OFFSET] == -1900 and not emulator.device.servos[2].eeprom_writes
    open_robot(emulator, calibration=str(FILE), baud=10**6).engage()


def test_the_emulated_hand_waits_for_a_host_that_stalls():
    arm, seen = So101(EmulatorSettings(hand=True)), []
    while arm.switches.hand:
        arm.advance(5.0)
        arm.receive(so101.FeetechBus.sync_read(so101.POSITION, b"\5"))
        seen.append(arm.motors[4].position)
    assert min(seen.count(end) for end in STOPS[4]) > 10 and abs(np.diff(seen)).max() < 10


def test_lerobots_old_format_is_named():
    numbers = dict.fromkeys(("homing_offset", "drive_mode", "start_pos", "end_pos"), [0] * 6)
    FILE.write_text(json.dumps(numbers | {"calib_mode": ["DEGREE"] * 6, "motor_names": NAMES}))
    with pytest.raises(InputError, match=r"LeRobot's old format.* `robolearn calibrate`"):
        read_calibration(FILE)


def test_calibrate_does_not_send_the_owner_of_a_damaged_file_in_circles(emulate, cli):
    Path(shutil.copy(GOLDEN, FILE)).write_text("{")
    code, _, error = cli("calibrate", *flags(emulate("so101")))
    assert code == 2 and "Give --calibration a new file" in error


def test_an_so101_may_be_recalibrated_slowed_and_resized_but_not_moved_or_cropped(emulate, video):
    emulator, golden = emulate("so101"), read_calibration(GOLDEN)
    usual = {"calibration": str(FILE), "camera": video(np.zeros((48, 64, 3), np.uint8))}

    def spec(changes={}, **settings):  # noqa: B006
        install(emulator, **changes)
        values = emulator.settings | usual | {"colour": [200, 40, 40]} | settings
        with closing(Driver.open(DriverSettings.parse(values))) as robot:
            return robot.spec

    trained = spec()
    shifted = {name: ends(each.range_min + 2, each.range_max + 2) for name, each in golden.items()}
    for harmless in (spec(shifted), spec(max_speed=20, camera_size=[20, 20])):
        assert harmless != trained
        check_experience(harmless, trained, "")
    moved = {"shoulder_lift": {"homing_offset": golden["shoulder_lift"].homing_offset + 300}}
    for changed, cause in [
        (spec(camera_crop={"camera": [8, 6, 48, 36]}), "camera 'camera' shows"),
        (spec(control="position"), "actions are positions, not moves"),
        (spec(moved), "moved shoulder_lift by 26°"),
    ]:
        with pytest.raises(InputError, match=cause):
            check_experience(changed, trained, "")
