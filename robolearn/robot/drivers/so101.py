"""The SO-101 and SO-100 arms, and the Feetech protocol of their six STS3215 servos.

Joints have LeRobot's names and units.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from typing import ClassVar

from robolearn.core.errors import InputError
from robolearn.core.spec import JointFrame
from robolearn.robot.drivers.calibration import TICK, TURN, Calibration, Servo, Sweep, Travel
from robolearn.robot.drivers.hardware import closing_on_error
from robolearn.robot.drivers.kinematics import SO101, Chain, Joint
from robolearn.robot.drivers.serial_port import Framer, Packet, Port
from robolearn.robot.drivers.servo_arm import DEFAULT_SPEED, MARGIN, ServoArm, ServoState
from robolearn.robot.drivers.servo_bus import Register, Reply, ServoBus
from robolearn.robot.settings import DriverSettings

BAUD = 1_000_000
STS3215 = 777

MODEL = Register(3, 2)
MIN_POSITION, MAX_POSITION = Register(9, 2), Register(11, 2)
MAX_TORQUE = Register(16, 2)  # of 1000
PHASE = Register(18, 1)
P_GAIN = Register(21, 1)
PROTECTION_CURRENT = Register(28, 2)  # in 6.5 mA
OFFSET = Register(31, 2, sign_bit=11)  # a servo reports its position minus this
MODE = Register(33, 1)
OVERLOAD_TORQUE = Register(36, 1)  # per cent; after 2 s above it, the output falls to 20%
TORQUE = Register(40, 1)
GOAL = Register(42, 2, sign_bit=15)
TORQUE_LIMIT = Register(48, 2)
LOCK = Register(55, 1)  # at 0, what is written to 5 to 39 outlasts a loss of power
POSITION = Register(56, 2, sign_bit=15)
LOAD = Register(60, 2, sign_bit=10)
STATE = Register(56, 8)  # position, speed, load, voltage, temperature

MULTI_TURN = 0x10  # in PHASE
OVERLOAD = 0x20  # among the alarms
ALARMS = {
    0x01: "has the wrong voltage",
    0x02: "has an encoder error",
    0x04: "is overheated",
    0x08: "draws too much current",
    OVERLOAD: "is overloaded",
}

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
_MAX_P_GAIN = 16
_GRIPPER_LIMITS = {
    MAX_TORQUE: 500,
    TORQUE_LIMIT: 500,
    PROTECTION_CURRENT: 250,
    OVERLOAD_TORQUE: 25,
}
_CALIBRATION_REGISTERS = {
    "homing_offset": OFFSET,  # which the servo applies, so we must not
    "range_min": MIN_POSITION,
    "range_max": MAX_POSITION,
}
_STATE = struct.Struct("<H2xHxB")


class FeetechFramer(Framer):
    header, prefix = b"\xff\xff", 4

    @staticmethod
    def size(prefix: bytes) -> int:
        return 4 + prefix[3] if prefix[2] != 0xFF and prefix[3] >= 2 else 0

    @staticmethod
    def parse(frame: bytes) -> Packet | None:
        is_valid = sum(frame[2:]) & 0xFF == 0xFF
        return Packet(frame[2], frame[4], frame[5:-1]) if is_valid else None


class FeetechBus(ServoBus):
    """Feetech's protocol, in which a negative number is a magnitude with a sign bit."""

    framer, width, overhead = FeetechFramer, 1, 6

    @staticmethod
    def encode(packet: Packet) -> bytes:
        body = bytes([packet.id, len(packet.data) + 2, packet.code]) + packet.data
        return FeetechFramer.header + body + bytes([~sum(body) & 0xFF])

    @staticmethod
    def reply(packet: Packet) -> Reply:
        return Reply(packet.code, packet.data)

    @staticmethod
    def pack(register: Register, value: int) -> bytes:
        if value < 0 and register.sign_bit is not None:
            value = -value | 1 << register.sign_bit
        return value.to_bytes(register.size, "little")

    @staticmethod
    def unpack(register: Register, data: bytes) -> int:
        value, bit = int.from_bytes(data, "little"), register.sign_bit
        return -(value ^ 1 << bit) if bit is not None and value >> bit & 1 else value


class So101(ServoArm):
    """Positions are in degrees from the middle of each range. The gripper goes from 0 to 100."""

    takes: ClassVar[tuple[str, ...]] = (
        *("port", "baud", "calibration", "joints", "home", "max_load", "max_temperature"),
        *("move_tip", "workspace"),
    )
    alarms, goal_register, grippers = ALARMS, GOAL, ("gripper",)
    position_register, torque_register = POSITION, TORQUE
    chain: ClassVar[Chain | None] = SO101
    calibration_registers = tuple(_CALIBRATION_REGISTERS.values())
    has_fixed_names, tip_joints = True, (*NAMES[:4], "gripper")
    roll_reach: ClassVar[float] = 160.0  # degrees either way, whatever a calibration says

    @classmethod
    def open_bus(cls, settings: DriverSettings, calibration: Calibration | None) -> ServoBus:
        if calibration is not None and set(calibration) != set(NAMES):
            cause = f"{settings.calibration} calibrates {', '.join(calibration)}"
            raise InputError(cause, f"Give a calibration of {', '.join(NAMES)}")
        ids = [calibration[name].id for name in NAMES] if calibration else range(1, 7)
        port = Port(settings.port, settings.baud or BAUD)
        port.open()
        bus = FeetechBus(port, dict(zip(ids, NAMES, strict=True)))
        with closing_on_error(port.close):
            _check_models(bus)
        return bus

    @classmethod
    def calibrated(cls, bus: ServoBus, sweeps: Mapping[str, Sweep]) -> Calibration:
        """Choose offsets that centre each range in a turn, away from where the count wraps."""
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
        """Write every register, since a value that a servo reports may not be in its EEPROM."""
        phases = [phase & ~MULTI_TURN for phase in bus.read(PHASE)]
        bus.write_all(LOCK, 0)
        bus.write_all(MODE, 0)
        bus.write(PHASE, phases)
        for field, register in _CALIBRATION_REGISTERS.items():
            bus.write(register, [getattr(calibration[name], field) for name in NAMES])
        bus.write_all(LOCK, 1)

    @classmethod
    def travel(cls, name: str) -> Travel:
        return _TRAVELS[name]

    @classmethod
    def remap(cls, bus: ServoBus, calibration: Calibration, reported: list[int]) -> list[int]:
        rows = zip(NAMES, reported, bus.read(OFFSET), strict=True)
        return [(at + now - calibration[name].homing_offset) % TURN for name, at, now in rows]

    @classmethod
    def _difference(cls, stored: Servo, servo: Servo) -> str | None:
        for field in _CALIBRATION_REGISTERS:
            if (found := getattr(stored, field)) != (expected := getattr(servo, field)):
                return f"the {field} {found}, and its calibration {expected}"
        return None

    @classmethod
    def _problem(cls, name: str, servo: Servo) -> str | None:
        if servo.has_factory_range and not servo.homing_offset and name != "wrist_roll":
            return f"is the factory's, so {name} is not calibrated"
        if reason := super()._problem(name, servo):
            return reason
        if servo.range_min < 0 or servo.range_max >= TURN:
            ends = f"{servo.range_min} to {servo.range_max}"
            return f"gives {name} the range {ends}, and its servo counts from 0 to {TURN - 1}"
        if abs(offset := servo.homing_offset) > _MAX_OFFSET:
            return f"gives {name} the offset {offset}, and its servo takes ±{_MAX_OFFSET}"
        return None

    def _verify(self) -> None:
        _check_models(self.bus)
        rows = zip(NAMES, self.bus.read(MODE), self.bus.read(PHASE), strict=True)
        for name, mode, phase in rows:
            if mode or phase & MULTI_TURN:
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
        return Joint(name, low + margin, high - margin, DEFAULT_SPEED, _TOP_SPEED, home)

    def _read_states(self) -> list[ServoState]:
        """Read all servos. It decodes the signs itself, for speed, since it runs on every tick."""
        states = []
        for error, data in self.bus.read_block(STATE):
            ticks, load, temperature = _STATE.unpack(data)
            ticks = 0x8000 - ticks if ticks & 0x8000 else ticks
            states.append(ServoState(ticks, (load & 0x3FF) / 1000, temperature, error))
        # A gripper that holds something reports an overload, and itself eases to a safe grip.
        states[-1] = states[-1]._replace(alarms=states[-1].alarms & ~OVERLOAD)
        return states

    def _power_on(self) -> None:
        """Lock the EEPROM first, so that the limits are set without wearing it."""
        bus = self.bus
        bus.update(LOCK, [1] * len(NAMES))
        bus.cap(P_GAIN, dict.fromkeys(NAMES, _MAX_P_GAIN))
        for register, most in _GRIPPER_LIMITS.items():
            bus.cap(register, {"gripper": most})
        self._hold_here()
        self.bus.write_all(TORQUE, 1)


class So100(So101):
    """An SO-100. Its links are not modelled, so it has no tip position and no workspace."""

    takes = So101.takes[:-2]
    chain, roll_reach = None, math.inf


def _check_models(bus: ServoBus) -> None:
    for name, model in zip(NAMES, bus.read(MODEL), strict=True):
        if model != STS3215:
            raise InputError(
                f"The servo {name} is model {model}, and an STS3215 is {STS3215}",
                "Use STS3215 servos: other models have other control tables",
            )
