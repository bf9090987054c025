"""Any number of Dynamixel X-series servos, told positions or speeds, with their watchdog on."""

from __future__ import annotations

import math
import struct
import time
from collections.abc import Mapping

import numpy as np

from robolearn.core.errors import Fault, InputError, RobolearnError
from robolearn.core.spec import Array, JointFrame
from robolearn.robot.buses import dynamixel as dxl
from robolearn.robot.buses.dynamixel import DynamixelBus
from robolearn.robot.buses.serial_port import Port
from robolearn.robot.buses.servo_bus import ServoBus
from robolearn.robot.drivers.calibration import TICK, TURN, Calibration, Servo, Sweep, Travel
from robolearn.robot.drivers.kinematics import Joint, Joints
from robolearn.robot.drivers.servo_arm import MARGIN, USUAL_SPEED, ServoArm, Vitals
from robolearn.robot.settings import DriverSettings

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


class Dynamixel(ServoArm):
    """Degrees from the middle of a turn. With --control velocity, the servos keep the speed."""

    takes = (
        *("port", "baud", "servos", "calibration", "joints", "home"),
        *("max_load", "max_temperature"),
    )
    alarms, goal_register = dxl.ALARMS, dxl.GOAL_POSITION
    position_register, torque_register = dxl.POSITION, dxl.TORQUE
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
            self.usual_reset = "none"

    @classmethod
    def open_bus(cls, settings: DriverSettings, calibration: Calibration | None) -> ServoBus:
        bus = DynamixelBus(Port(settings.port, 0), {})
        port = bus.line.port
        named = {servo.id: name for name, servo in (calibration or {}).items()}
        if named and set(settings.servos or ()) - set(named):
            cause = f"{settings.calibration} has only the servos {sorted(named)}"
            raise InputError(cause, "Run `robolearn calibrate`, or change --servos")
        try:
            ids = list(settings.servos or named)
            for port.baud in [settings.baud] if settings.baud else dxl.BAUDS:
                port.open()
                is_known = settings.baud and ids  # a scan takes most of a second
                if found := ids if is_known else bus.scan() or bus.scan():
                    break
            else:
                cause = f"No Dynamixel servo answers on {port.path}"
                raise Fault(cause, "Check their power and cables, and --baud")
            bus.names = {id_: named.get(id_, f"servo_{id_}") for id_ in ids or found}
            _check_models(bus)
        except RobolearnError:
            port.close()
            raise
        return bus

    @classmethod
    def stored_calibration(cls, bus: ServoBus) -> Calibration:
        """A servo's limits bound its goals, so they include the offset."""
        columns = map(bus.read, (dxl.OFFSET, dxl.MIN_POSITION, dxl.MAX_POSITION))
        return {
            name: Servo(id=id_, homing_offset=offset, range_min=low, range_max=high)
            for (id_, name), offset, low, high in zip(bus.names.items(), *columns, strict=True)
        }

    @classmethod
    def calibrated(cls, bus: ServoBus, sweeps: Mapping[str, Sweep]) -> Calibration:
        """The offsets stay. A range is at most one turn, and within any limits of the servo's."""
        calibration = cls.stored_calibration(bus)
        middles = [(sweeps[name].low + sweeps[name].high) // 2 for name in calibration]
        rows = zip(
            calibration.items(), middles, cls.recount(bus, calibration, middles), strict=True
        )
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
        """A servo's limits change only where they would not go with the calibration."""
        offsets, limits = [], []
        for name, old in cls.stored_calibration(bus).items():
            new = calibration[name]
            ends = (new.range_min, new.range_max)
            if old.has_factory_range or not cls._difference(old, new):
                ends = (old.range_min, old.range_max)
            offsets.append(new.homing_offset)
            limits.append(ends if ends[0] >= 0 and ends[1] < TURN else (0, TURN - 1))
        bus.update(dxl.OFFSET, offsets)
        bus.update(dxl.MIN_POSITION, [low for low, _ in limits])
        bus.update(dxl.MAX_POSITION, [high for _, high in limits])

    @classmethod
    def travel(cls, name: str) -> Travel:
        return Travel(12, 300 if name in _HINGES else 360)

    @classmethod
    def recount(cls, bus: ServoBus, calibration: Calibration, reported: list[int]) -> list[int]:
        """A servo forgets its whole turns, so take the turn that has the range in its middle."""
        positions = []
        columns = (bus.names.values(), reported, bus.read(dxl.OFFSET), bus.read(dxl.MODE))
        for name, ticks, offset, mode in zip(*columns, strict=True):
            servo = calibration[name]
            is_ignored = mode == dxl.POSITION_MODE and abs(offset) > dxl.MAX_OFFSET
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
    def _objection(cls, name: str, servo: Servo) -> str | None:
        if max(map(abs, (servo.homing_offset, servo.range_min, servo.range_max))) > _FURTHEST:
            return f"gives {name} an offset or a range beyond the ±{_FURTHEST} that a servo counts"
        return super()._objection(name, servo)

    def _verify(self) -> None:
        models = _check_models(self.bus)
        if not self._is_wheels:
            super()._verify()
        modes = dict(zip(self.bus.names.values(), self.bus.read(dxl.MODE), strict=True))
        can_hold = modes.get("gripper") == dxl.CURRENT_POSITION_MODE and not self._by_speed
        self.grippers = ("gripper",) if can_hold else ()
        limits = zip(models, self.bus.read(dxl.CURRENT_LIMIT), strict=True)
        self._full_loads = [1000 if model in _REPORT_LOAD else max(1, n) for model, n in limits]
        self._top_speed = min(self.bus.read(dxl.VELOCITY_LIMIT)) * _SPEED_UNIT

    def _scale(self, name: str, servo: Servo) -> tuple[float, float]:
        return TURN / 2, TICK

    def _frames(self) -> list[JointFrame]:
        frames = []
        for name, drive in zip(self.bus.names.values(), self.bus.read(dxl.DRIVE_MODE), strict=True):
            direction = -1 if drive & dxl.REVERSE else 1
            offset = self._calibration[name].homing_offset * TICK
            frames.append(JointFrame(180 - direction * offset, direction))
        return frames

    def _align(self) -> None:
        """What a servo reports depends on its mode, and on where it was when switched on."""
        super()._align()
        if not self._is_wheels:
            reported = self.bus.median(dxl.POSITION)
            positions = self.recount(self.bus, self._calibration, reported)
            self._zero = self._origin + np.subtract(reported, positions)

    def _joint(self, name: str, low: float, high: float, home: float | None) -> Joint:
        if self._is_wheels:
            low, high = -math.inf, math.inf
        usual = min(USUAL_SPEED, self._top_speed)
        return Joint(name, low + MARGIN, high - MARGIN, usual, self._top_speed, home)

    def _joints(self, joints: list[Joint], pose: Array) -> Joints:
        return Joints(joints, pose, self.settings, "deg")

    def _vitals(self) -> list[Vitals]:
        replies, vitals = self.bus.read_block(dxl.STATE), []
        alerted = any(reply.error & dxl.ALERT for reply in replies)
        alarms = self.bus.read(dxl.HARDWARE_ERROR) if alerted else [0] * len(replies)
        for reply, full, alarm in zip(replies, self._full_loads, alarms, strict=True):
            load, ticks, temperature = _STATE.unpack(reply.data)
            vitals.append(Vitals(ticks, abs(load) / full, temperature, alarm))
        return vitals

    def _power_on(self) -> None:
        bus = self.bus
        for id_, alarm in zip(bus.names, bus.read(dxl.HARDWARE_ERROR), strict=True):
            if alarm:  # it has shut down, and only this revives it
                bus.reboot(id_)
                time.sleep(_REBOOT_SECONDS)
        self._set_modes()
        self._align()
        bus.write_all(dxl.WATCHDOG, 0)  # once it has tripped, goals are refused in silence
        if self._by_speed:
            self._stop()
        else:
            self._hold_here()
        bus.write_all(dxl.TORQUE, 1)
        bus.write_all(dxl.WATCHDOG, self._watchdog)
        self._heard_at = time.monotonic()

    def _set_modes(self) -> None:
        bus = self.bus
        modes, torques = bus.read(dxl.MODE), bus.read(dxl.TORQUE)
        wanted = [dxl.VELOCITY_MODE] * len(modes) if self._by_speed else self._position_modes(modes)
        for name, mode, should, torque in zip(
            bus.names.values(), modes, wanted, torques, strict=True
        ):
            if torque and mode != should:
                remedy = "Support the arm, and switch its power off and on"
                raise Fault(f"The servo {name} is held in another mode, and would go limp", remedy)
        bus.update(dxl.MODE, wanted)

    def _position_modes(self, modes: list[int]) -> list[int]:
        """Plain position mode keeps to one turn of the encoder and to the servo's own limits.

        Where it could not be told the whole range and the present pose, use the extended mode.
        """
        reported, wanted = self.bus.median(dxl.POSITION), []
        positions = self.recount(self.bus, self._calibration, reported)
        stored = self.stored_calibration(self.bus).items()
        for (name, own), mode, count, ticks in zip(stored, modes, reported, positions, strict=True):
            servo, offset = self._calibration[name], own.homing_offset
            goals = [servo.range_min, servo.range_max, ticks]
            goals += [goal - offset for goal in goals]
            fits = own.range_min <= min(goals) and max(goals) <= own.range_max
            is_turns_off = mode == dxl.POSITION_MODE and count != ticks
            if mode in (dxl.EXTENDED_MODE, dxl.CURRENT_POSITION_MODE):
                wanted.append(mode)
            elif fits and abs(offset) <= dxl.MAX_OFFSET and not is_turns_off:
                wanted.append(dxl.POSITION_MODE)
            else:
                wanted.append(dxl.EXTENDED_MODE)
        return wanted

    def _sense(self) -> tuple[Array, Array]:
        """After a stall of this machine the watchdog has tripped, and the servos ignore us."""
        if self._engaged and time.monotonic() - self._heard_at > self._watchdog * _WATCHDOG_UNIT:
            self._power_on()
        self._heard_at = time.monotonic()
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
            self.bus.send(dxl.GOAL_VELOCITY, np.rint(speeds / _SPEED_UNIT).astype(int).tolist())
        else:
            super()._drive(speeds)

    def _stop(self) -> None:
        self.bus.send(dxl.WATCHDOG, [0] * len(self.bus.names))
        if self._by_speed:
            self.bus.write_all(dxl.GOAL_VELOCITY, 0)
        else:
            super()._stop()


def _check_models(bus: ServoBus) -> list[int]:
    models = bus.read(dxl.MODEL)
    for name, model, version in zip(
        bus.names.values(), models, bus.read(dxl.FIRMWARE), strict=True
    ):
        if model not in MODELS:
            remedy = f"This driver knows the registers of {', '.join(sorted(MODELS.values()))}"
            raise InputError(f"The servo {name} is model {model}", remedy)
        if version < _FIRST_WITH_WATCHDOG:
            cause = f"The servo {name} has firmware {version}, which has no bus watchdog"
            raise InputError(cause, f"Update it to {_FIRST_WITH_WATCHDOG} or newer")
    return models
