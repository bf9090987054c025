"""The SO-101 and SO-100 arms: six Feetech STS3215 servos, in LeRobot's names and units."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from typing import ClassVar

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.spec import Array, JointFrame
from robolearn.robot.buses import feetech
from robolearn.robot.buses.feetech import FeetechBus
from robolearn.robot.buses.serial_port import Port
from robolearn.robot.buses.servo_bus import ServoBus
from robolearn.robot.drivers.calibration import TICK, TURN, Calibration, Servo, Sweep, Travel
from robolearn.robot.drivers.kinematics import SO101, Chain, Joint, Joints
from robolearn.robot.drivers.servo_arm import MARGIN, USUAL_SPEED, ServoArm, Vitals
from robolearn.robot.settings import DriverSettings

NAMES = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")

_TOP_SPEED = 250.0  # degrees a second
_MAX_OFFSET = 2047

# The designed travel is from TheRobotStudio's model. The bounds lie well outside what owners of
# SO-100s, SO-101s and their leaders have measured. LeRobot gives the wrist roll a whole turn.
_TRAVELS = {
    "shoulder_pan": Travel(140, 270, 220),
    "shoulder_lift": Travel(160, 250, 200),
    "elbow_flex": Travel(155, 240, 194),
    "wrist_flex": Travel(150, 250, 190),
    "wrist_roll": Travel(90, math.inf, 320),
    "gripper": Travel(50, 200, 110),
}

# The most that LeRobot sets. At the factory's values an arm shakes, and a gripper burns out.
_CALM_GAIN = 16
_GRIPPER_LIMITS = {
    feetech.MAX_TORQUE: 500,
    feetech.TORQUE_LIMIT: 500,
    feetech.PROTECTION_CURRENT: 250,
    feetech.OVERLOAD_TORQUE: 25,
}
_KEPT = {
    "homing_offset": feetech.OFFSET,  # which the servo applies, so we must not
    "range_min": feetech.MIN_POSITION,
    "range_max": feetech.MAX_POSITION,
}
_STATE = struct.Struct("<H2xHxB")


class So101(ServoArm):
    """Degrees from the middle of each joint's range. The gripper goes from 0 to 100."""

    takes: ClassVar[tuple[str, ...]] = (
        *("port", "baud", "calibration", "joints", "home", "max_load", "max_temperature"),
        *("move_tip", "workspace"),
    )
    alarms, goal_register, grippers = feetech.ALARMS, feetech.GOAL, ("gripper",)
    position_register, torque_register = feetech.POSITION, feetech.TORQUE
    chain: ClassVar[Chain | None] = SO101
    has_fixed_names = True
    roll_reach: ClassVar[float] = 160.0  # degrees either way, whatever a calibration says

    @classmethod
    def open_bus(cls, settings: DriverSettings, calibration: Calibration | None) -> ServoBus:
        if calibration is not None and set(calibration) != set(NAMES):
            cause = f"{settings.calibration} calibrates {', '.join(calibration)}"
            raise InputError(cause, f"Give a calibration of {', '.join(NAMES)}")
        ids = [calibration[name].id for name in NAMES] if calibration else range(1, 7)
        port = Port(settings.port, settings.baud or feetech.BAUD)
        port.open()
        bus = FeetechBus(port, dict(zip(ids, NAMES, strict=True)))
        try:
            _check_models(bus)
        except RobolearnError:
            port.close()
            raise
        return bus

    @classmethod
    def stored_calibration(cls, bus: ServoBus) -> Calibration:
        columns = map(bus.read, _KEPT.values())
        return {
            name: Servo(id=id_, homing_offset=offset, range_min=low, range_max=high)
            for (id_, name), offset, low, high in zip(bus.names.items(), *columns, strict=True)
        }

    @classmethod
    def calibrated(cls, bus: ServoBus, sweeps: Mapping[str, Sweep]) -> Calibration:
        """Offsets put each range in the middle of a turn, away from where the count wraps."""
        calibration, middle = {}, TURN // 2 - 1
        for name, old in cls.stored_calibration(bus).items():
            sweep = sweeps[name]
            has_ends = sweep.high - sweep.low < TURN
            centre = (sweep.low + sweep.high) // 2 if has_ends else sweep.home
            offset = min((old.homing_offset + centre) % TURN - middle, _MAX_OFFSET)
            low, high, home = (min(max(tick - centre + middle, 0), TURN - 1) for tick in sweep)
            ends = {"range_min": low, "range_max": high}
            calibration[name] = Servo(id=old.id, homing_offset=offset, home=home, **ends)
        return calibration

    @classmethod
    def store(cls, bus: ServoBus, calibration: Calibration) -> None:
        """All is written, since what a servo seems to hold may not have reached its EEPROM."""
        phases = [phase & ~feetech.MULTI_TURN for phase in bus.read(feetech.PHASE)]
        bus.write_all(feetech.LOCK, 0)
        bus.write_all(feetech.MODE, 0)
        bus.write(feetech.PHASE, phases)
        for field, register in _KEPT.items():
            bus.write(register, [getattr(calibration[name], field) for name in NAMES])
        bus.write_all(feetech.LOCK, 1)

    @classmethod
    def travel(cls, name: str) -> Travel:
        return _TRAVELS[name]

    @classmethod
    def recount(cls, bus: ServoBus, calibration: Calibration, reported: list[int]) -> list[int]:
        rows = zip(NAMES, reported, bus.read(feetech.OFFSET), strict=True)
        return [(at + now - calibration[name].homing_offset) % TURN for name, at, now in rows]

    @classmethod
    def _difference(cls, stored: Servo, servo: Servo) -> str | None:
        for field in _KEPT:
            if (found := getattr(stored, field)) != (expected := getattr(servo, field)):
                return f"the {field} {found}, and its calibration {expected}"
        return None

    @classmethod
    def _objection(cls, name: str, servo: Servo) -> str | None:
        if servo.has_factory_range and not servo.homing_offset and name != "wrist_roll":
            return f"is the factory's, so {name} is not calibrated"
        if objection := super()._objection(name, servo):
            return objection
        if servo.range_min < 0 or servo.range_max >= TURN:
            ends = f"{servo.range_min} to {servo.range_max}"
            return f"gives {name} the range {ends}, and its servo counts from 0 to {TURN - 1}"
        if abs(offset := servo.homing_offset) > _MAX_OFFSET:
            return f"gives {name} the offset {offset}, and its servo takes ±{_MAX_OFFSET}"
        return None

    def _verify(self) -> None:
        _check_models(self.bus)
        rows = zip(NAMES, self.bus.read(feetech.MODE), self.bus.read(feetech.PHASE), strict=True)
        for name, mode, phase in rows:
            if mode or phase & feetech.MULTI_TURN:
                raise InputError(f"The servo {name} is not calibrated", "Run `robolearn calibrate`")
        super()._verify()

    def _scale(self, name: str, servo: Servo) -> tuple[float, float]:
        if name not in self.grippers:
            return (servo.range_min + servo.range_max) / 2, 360 / (TURN - 1)
        step = 100 / (servo.range_max - servo.range_min)
        return (servo.range_max, -step) if servo.drive_mode else (servo.range_min, step)

    def _frames(self) -> list[JointFrame]:
        return [
            JointFrame((zero + self._calibration[name].homing_offset) * TICK, TICK / step)
            for name, zero, step in zip(NAMES, self._origin, self._step, strict=True)
        ]

    def _joint(self, name: str, low: float, high: float, home: float | None) -> Joint:
        if name == "wrist_roll":
            low, high = max(low, -self.roll_reach), min(high, self.roll_reach)
        margin = 0 if name in self.grippers else MARGIN
        return Joint(name, low + margin, high - margin, USUAL_SPEED, _TOP_SPEED, home)

    def _joints(self, joints: list[Joint], pose: Array) -> Joints:
        moving = [*NAMES[:4], "gripper"] if self.settings.move_tip else None
        return Joints(joints, pose, self.settings, "deg", self.chain, moving)

    def _vitals(self) -> list[Vitals]:
        """Signs are read in place, since this runs on every tick."""
        vitals = []
        for error, data in self.bus.read_block(feetech.STATE):
            ticks, load, temperature = _STATE.unpack(data)
            ticks = 0x8000 - ticks if ticks & 0x8000 else ticks
            vitals.append(Vitals(ticks, (load & 0x3FF) / 1000, temperature, error))
        # A gripper that holds something reports an overload, and itself eases to a safe grip.
        vitals[-1] = vitals[-1]._replace(alarms=vitals[-1].alarms & ~feetech.OVERLOAD)
        return vitals

    def _power_on(self) -> None:
        """While locked, a servo takes settings with its torque on, and spares its EEPROM."""
        bus = self.bus
        bus.update(feetech.LOCK, [1] * len(NAMES))
        bus.cap(feetech.P_GAIN, dict.fromkeys(NAMES, _CALM_GAIN))
        for register, most in _GRIPPER_LIMITS.items():
            bus.cap(register, {"gripper": most})
        self._hold_here()
        self.bus.write_all(feetech.TORQUE, 1)


class So100(So101):
    """The same servos on other links, which are not modelled: it has no tip."""

    takes = So101.takes[:-2]
    chain, roll_reach = None, math.inf


def _check_models(bus: ServoBus) -> None:
    for name, model in zip(NAMES, bus.read(feetech.MODEL), strict=True):
        if model != feetech.STS3215:
            raise InputError(
                f"The servo {name} is model {model}, and an STS3215 is {feetech.STS3215}",
                "Use STS3215 servos: other models keep other things in the same registers",
            )
