"""Dynamixel X-series servos over Protocol 2.0, under position or velocity control."""

from __future__ import annotations

import math
import struct
import time
from collections.abc import Mapping

import numpy as np

from robolearn.core.errors import Fault, InputError
from robolearn.core.spec import Array, JointFrame
from robolearn.robot.drivers.calibration import TICK, TURN, Calibration, Servo, Sweep, Travel
from robolearn.robot.drivers.hardware import closing_on_error
from robolearn.robot.drivers.kinematics import Joint
from robolearn.robot.drivers.serial_port import Framer, Packet, Port
from robolearn.robot.drivers.servo_arm import DEFAULT_SPEED, MARGIN, ServoArm, ServoState
from robolearn.robot.drivers.servo_bus import BROADCAST, PING, REBOOT, Register, Reply, ServoBus
from robolearn.robot.settings import DriverSettings

BAUDS = (57_600, 1_000_000, 115_200, 2_000_000, 3_000_000, 4_000_000)  # the likeliest first
STATUS = 0x55

MODEL, FIRMWARE = Register(0, 2), Register(6, 1)
DRIVE_MODE, MODE = Register(10, 1), Register(11, 1)
OFFSET = Register(20, 4, sign_bit=31)  # a servo reports its position plus this
CURRENT_LIMIT, VELOCITY_LIMIT = Register(38, 2), Register(44, 4)
MAX_POSITION, MIN_POSITION = Register(48, 4), Register(52, 4)
TORQUE = Register(64, 1)
HARDWARE_ERROR = Register(70, 1)
WATCHDOG = Register(98, 1, sign_bit=7)  # in 20 ms; -1 once it has tripped
GOAL_VELOCITY, GOAL_POSITION = Register(104, 4, sign_bit=31), Register(116, 4, sign_bit=31)
POSITION = Register(132, 4, sign_bit=31)
STATE = Register(126, 21)  # current or load, velocity, position, and at the end temperature

VELOCITY_MODE, POSITION_MODE, EXTENDED_MODE, CURRENT_POSITION_MODE = 1, 3, 4, 5
MAX_OFFSET = 1024  # position mode ignores a larger one, either way
REVERSE = 0x01  # in DRIVE_MODE
ALERT = 0x80  # in a reply's error byte: HARDWARE_ERROR says more
ALARMS = {
    0x01: "has the wrong voltage",
    0x04: "is overheated",
    0x08: "has an encoder error",
    0x10: "has an electrical fault",
    0x20: "is overloaded",
}

_RESERVED = b"\xff\xff\xfd"
_LONGEST = 1024  # bytes after the length; more than any control table
_PING_BYTES, _SCAN_SECONDS = 14, 0.8  # servos answer a broadcast in turns of 3 ms for each ID

# The models whose control table is known to be the X series'. Some report load, and others current.
_REPORT_LOAD = {1060: "XL430-W250", 1070: "XC430-W150", 1080: "XC430-W240"}
MODELS = _REPORT_LOAD | {
    1000: "XH430-W350",
    1010: "XH430-W210",
    1020: "XM430-W350",
    1030: "XM430-W210",
    1120: "XM540-W270",
    1130: "XM540-W150",
    1190: "XL330-M077",
    1200: "XL330-M288",
}

_FIRST_WITH_WATCHDOG = 38  # firmware
_WATCHDOG_UNIT, _LONGEST_WATCHDOG = 0.02, 127
_SPEED_UNIT = 0.229 * 6  # degrees a second
_REBOOT_SECONDS = 0.6
_FURTHEST = 255 * TURN - 1  # ticks of an offset or a goal
_HINGES = ("shoulder_lift", "elbow_flex", "wrist_flex", "gripper")  # LeRobot's names for them
_STATE = struct.Struct("<h4xi10xB")


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = (crc << 1 ^ (0x8005 if crc & 0x8000 else 0)) & 0xFFFF
    return crc


_CRC_TABLE = [_crc_of_byte(byte << 8) for byte in range(256)]


def crc16(data: bytes) -> int:
    crc = 0
    for byte in data:
        crc = (crc << 8 & 0xFFFF) ^ _CRC_TABLE[crc >> 8 ^ byte]
    return crc


class DynamixelFramer(Framer):
    header, prefix = _RESERVED + b"\0", 7

    @staticmethod
    def size(prefix: bytes) -> int:
        length = int.from_bytes(prefix[5:], "little")
        return 7 + length if 3 <= length <= _LONGEST else 0

    @staticmethod
    def parse(frame: bytes) -> Packet | None:
        if int.from_bytes(frame[-2:], "little") != crc16(frame[:-2]):
            return None
        body = frame[7:-2].replace(_RESERVED + b"\xfd", _RESERVED)
        return Packet(frame[4], body[0], body[1:])


class DynamixelBus(ServoBus):
    framer, width, overhead = DynamixelFramer, 2, 11

    @staticmethod
    def encode(packet: Packet) -> bytes:
        body = (bytes([packet.code]) + packet.data).replace(_RESERVED, _RESERVED + b"\xfd")
        length = (len(body) + 2).to_bytes(2, "little")
        frame = DynamixelFramer.header + bytes([packet.id]) + length + body
        return frame + crc16(frame).to_bytes(2, "little")

    @staticmethod
    def reply(packet: Packet) -> Reply | None:
        is_status = packet.code == STATUS and packet.data
        return Reply(packet.data[0], packet.data[1:]) if is_status else None

    @staticmethod
    def pack(register: Register, value: int) -> bytes:
        return value.to_bytes(register.size, "little", signed=register.sign_bit is not None)

    @staticmethod
    def unpack(register: Register, data: bytes) -> int:
        return int.from_bytes(data, "little", signed=register.sign_bit is not None)

    def scan(self) -> list[int]:
        """Return the IDs that answer."""
        ping = self.encode(Packet(BROADCAST, PING))
        packets = self.line.exchange(ping, _PING_BYTES * BROADCAST, wait=_SCAN_SECONDS)
        return sorted({packet.id for packet in packets if self.reply(packet)})

    def reboot(self, id_: int) -> None:
        self.line.port.send(self.encode(Packet(id_, REBOOT)))


class Dynamixel(ServoArm):
    """Positions are in degrees from the middle of a turn.

    With --control velocity the servos regulate their own speed. Their bus watchdog is always on.
    """

    takes = (
        *("port", "baud", "servos", "calibration", "joints", "home"),
        *("max_load", "max_temperature"),
    )
    alarms, goal_register = ALARMS, GOAL_POSITION
    position_register, torque_register = POSITION, TORQUE
    calibration_registers = (OFFSET, MIN_POSITION, MAX_POSITION)  # the limits include the offset
    has_fixed_names = False
    bus: DynamixelBus

    def __init__(self, settings: DriverSettings) -> None:
        self._by_speed = settings.control == "velocity"
        self._is_wheels = self._by_speed and settings.calibration is None
        super().__init__(settings)
        self._watchdog = math.ceil(max(3 * self.period, 0.1) / _WATCHDOG_UNIT)
        if self._watchdog > _LONGEST_WATCHDOG:
            self.close()
            raise InputError("The servos' watchdog cannot wait three periods", "Lower --period")
        if not np.isfinite(self.joints.low).all():  # wheels have no pose to go back to
            self.default_reset = "none"

    @classmethod
    def open_bus(cls, settings: DriverSettings, calibration: Calibration | None) -> ServoBus:
        bus = DynamixelBus(Port(settings.port, 0), {})
        port = bus.line.port
        named = {servo.id: name for name, servo in (calibration or {}).items()}
        if named and set(settings.servos or ()) - set(named):
            cause = f"{settings.calibration} has only the servos {sorted(named)}"
            raise InputError(cause, "Run `robolearn calibrate`, or change --servos")
        with closing_on_error(port.close):
            ids = list(settings.servos or named)
            for port.baud in [settings.baud] if settings.baud else BAUDS:
                port.open()
                is_known = settings.baud and ids  # a scan takes most of a second
                if found := ids if is_known else bus.scan() or bus.scan():
                    break
            else:
                cause = f"No Dynamixel servo answers on {port.path}"
                raise Fault(cause, "Check their power and cables, and --baud")
            bus.names = {id_: named.get(id_, f"servo_{id_}") for id_ in ids or found}
            _check_models(bus)
        return bus

    @classmethod
    def calibrated(cls, bus: ServoBus, sweeps: Mapping[str, Sweep]) -> Calibration:
        """Keep the offsets, and bound each range to one turn and to the servo's own limits."""
        calibration = cls.stored_calibration(bus)
        middles = [(sweeps[name].low + sweeps[name].high) // 2 for name in calibration]
        remapped = cls.remap(bus, calibration, middles)
        rows = zip(calibration.items(), middles, remapped, strict=True)
        for (name, servo), reported, middle in rows:
            low, high, home = (tick - reported + middle for tick in sweeps[name])
            if high - low >= TURN:
                low, high = middle - TURN // 2, middle + TURN // 2 - 1
                home = low + (home - low) % TURN
            if not servo.has_factory_range:
                low, high = max(low, servo.range_min), min(high, servo.range_max)
            found = {"range_min": low, "range_max": high, "home": home}
            calibration[name] = servo.model_copy(update=found)
        return calibration

    @classmethod
    def store(cls, bus: ServoBus, calibration: Calibration) -> None:
        """Write the offsets, and only those limits that conflict with the calibration."""
        offsets, limits = [], []
        for name, old in cls.stored_calibration(bus).items():
            new = calibration[name]
            ends = (new.range_min, new.range_max)
            if old.has_factory_range or not cls._difference(old, new):
                ends = (old.range_min, old.range_max)
            offsets.append(new.homing_offset)
            limits.append(ends if ends[0] >= 0 and ends[1] < TURN else (0, TURN - 1))
        bus.update(OFFSET, offsets)
        bus.update(MIN_POSITION, [low for low, _ in limits])
        bus.update(MAX_POSITION, [high for _, high in limits])

    @classmethod
    def travel(cls, name: str) -> Travel:
        return Travel(12, 300 if name in _HINGES else 360)

    @classmethod
    def remap(cls, bus: ServoBus, calibration: Calibration, reported: list[int]) -> list[int]:
        """Choose the turn that is centred on the range, because a servo forgets whole turns."""
        positions = []
        columns = (bus.names.values(), reported, bus.read(OFFSET), bus.read(MODE))
        for name, ticks, offset, mode in zip(*columns, strict=True):
            servo = calibration[name]
            is_ignored = mode == POSITION_MODE and abs(offset) > MAX_OFFSET
            bare = ticks if is_ignored else ticks - offset
            first = (servo.range_min + servo.range_max + 1 - TURN) // 2
            positions.append(first + (bare + servo.homing_offset - first) % TURN)
        return positions

    @classmethod
    def _difference(cls, stored: Servo, servo: Servo) -> str | None:
        if (offset := stored.homing_offset) != servo.homing_offset:
            return f"the homing_offset {offset}, and its calibration {servo.homing_offset}"
        low, high = stored.range_min, stored.range_max
        if stored.has_factory_range or (low <= servo.range_min and servo.range_max <= high):
            return None
        ends = f"{servo.range_min} to {servo.range_max}"
        return f"the limits {low} to {high}, and its calibration goes from {ends}"

    @classmethod
    def _problem(cls, name: str, servo: Servo) -> str | None:
        if max(map(abs, (servo.homing_offset, servo.range_min, servo.range_max))) > _FURTHEST:
            return f"gives {name} an offset or a range beyond the ±{_FURTHEST} that a servo counts"
        return super()._problem(name, servo)

    def _verify(self) -> None:
        models = _check_models(self.bus)
        if not self._is_wheels:
            super()._verify()
        modes = dict(zip(self.bus.names.values(), self.bus.read(MODE), strict=True))
        can_hold = modes.get("gripper") == CURRENT_POSITION_MODE and not self._by_speed
        self.grippers = ("gripper",) if can_hold else ()
        limits = zip(models, self.bus.read(CURRENT_LIMIT), strict=True)
        self._full_loads = [1000 if model in _REPORT_LOAD else max(1, n) for model, n in limits]
        self._top_speed = min(self.bus.read(VELOCITY_LIMIT)) * _SPEED_UNIT

    def _scale(self, name: str, servo: Servo) -> tuple[float, float]:
        return TURN / 2, TICK

    def _frames(self) -> list[JointFrame]:
        frames = []
        for name, drive in zip(self.bus.names.values(), self.bus.read(DRIVE_MODE), strict=True):
            direction = -1 if drive & REVERSE else 1
            offset = self._calibration[name].homing_offset * TICK
            frames.append(JointFrame(180 - direction * offset, direction))
        return frames

    def _align(self) -> None:
        """Find the zeros again, which depend on a servo's mode and on where it was switched on."""
        super()._align()
        if not self._is_wheels:
            reported = self.bus.median(POSITION)
            positions = self.remap(self.bus, self._calibration, reported)
            self._zero = self._origin + np.subtract(reported, positions)

    def _joint(self, name: str, low: float, high: float, home: float | None) -> Joint:
        if self._is_wheels:
            low, high = -math.inf, math.inf
        default = min(DEFAULT_SPEED, self._top_speed)
        return Joint(name, low + MARGIN, high - MARGIN, default, self._top_speed, home)

    def _read_states(self) -> list[ServoState]:
        replies, states = self.bus.read_block(STATE), []
        alerted = any(reply.error & ALERT for reply in replies)
        alarms = self.bus.read(HARDWARE_ERROR) if alerted else [0] * len(replies)
        for reply, full, alarm in zip(replies, self._full_loads, alarms, strict=True):
            load, ticks, temperature = _STATE.unpack(reply.data)
            states.append(ServoState(ticks, abs(load) / full, temperature, alarm))
        return states

    def _power_on(self) -> None:
        bus = self.bus
        for id_, alarm in zip(bus.names, bus.read(HARDWARE_ERROR), strict=True):
            if alarm:  # it has shut down, and only this revives it
                bus.reboot(id_)
                time.sleep(_REBOOT_SECONDS)
        self._set_modes()
        self._align()
        bus.write_all(WATCHDOG, 0)  # once it has tripped, goals are refused in silence
        if self._by_speed:
            self._stop()
        else:
            self._hold_here()
        bus.write_all(TORQUE, 1)
        bus.write_all(WATCHDOG, self._watchdog)
        self._last_contact = time.monotonic()

    def _set_modes(self) -> None:
        bus = self.bus
        modes, torques = bus.read(MODE), bus.read(TORQUE)
        wanted = [VELOCITY_MODE] * len(modes) if self._by_speed else self._position_modes(modes)
        rows = zip(bus.names.values(), modes, wanted, torques, strict=True)
        for name, mode, should, torque in rows:
            if torque and mode != should:
                remedy = "Support the arm, and switch its power off and on"
                raise Fault(f"The servo {name} is held in another mode, and would go limp", remedy)
        bus.update(MODE, wanted)

    def _position_modes(self, modes: list[int]) -> list[int]:
        """Choose plain position mode where it covers the range and the present pose.

        That mode keeps to one turn and to the servo's limits. Other joints get the extended mode.
        """
        reported, wanted = self.bus.median(POSITION), []
        positions = self.remap(self.bus, self._calibration, reported)
        stored = self.stored_calibration(self.bus).items()
        for (name, own), mode, count, ticks in zip(stored, modes, reported, positions, strict=True):
            servo, offset = self._calibration[name], own.homing_offset
            goals = [servo.range_min, servo.range_max, ticks]
            goals += [goal - offset for goal in goals]
            fits = own.range_min <= min(goals) and max(goals) <= own.range_max
            is_turns_off = mode == POSITION_MODE and count != ticks
            if mode in (EXTENDED_MODE, CURRENT_POSITION_MODE):
                wanted.append(mode)
            elif fits and abs(offset) <= MAX_OFFSET and not is_turns_off:
                wanted.append(POSITION_MODE)
            else:
                wanted.append(EXTENDED_MODE)
        return wanted

    def _sense(self) -> tuple[Array, Array]:
        """Re-arm the servos first if this computer stalled long enough to trip their watchdog."""
        quiet = time.monotonic() - self._last_contact if self._engaged else 0.0
        if quiet > self._watchdog * _WATCHDOG_UNIT:
            self._power_on()
        self._last_contact = time.monotonic()
        return super()._sense()

    @property
    def pose(self) -> Array:
        return self._measured if self._by_speed else self._goal

    def _stuck(self) -> Array:
        return np.zeros(len(self._goal), bool) if self._by_speed else super()._stuck()

    def _allowed(self, speeds: Array) -> Array:
        return speeds if self._by_speed else super()._allowed(speeds)

    def _drive(self, speeds: Array) -> None:
        if self._by_speed:
            self.bus.send(GOAL_VELOCITY, np.rint(speeds / _SPEED_UNIT).astype(int).tolist())
        else:
            super()._drive(speeds)

    def _stop(self) -> None:
        self.bus.send(WATCHDOG, [0] * len(self.bus.names))
        if self._by_speed:
            self.bus.write_all(GOAL_VELOCITY, 0)
        else:
            super()._stop()


def _check_models(bus: ServoBus) -> list[int]:
    models = bus.read(MODEL)
    for name, model, version in zip(bus.names.values(), models, bus.read(FIRMWARE), strict=True):
        if model not in MODELS:
            remedy = f"This driver knows the registers of {', '.join(sorted(MODELS.values()))}"
            raise InputError(f"The servo {name} is model {model}", remedy)
        if version < _FIRST_WITH_WATCHDOG:
            cause = f"The servo {name} has firmware {version}, which has no bus watchdog"
            raise InputError(cause, f"Update it to {_FIRST_WITH_WATCHDOG} or newer")
    return models
