"""The base class of arms that are made of bus servos, and the monitor of their health."""

from __future__ import annotations

import shlex
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from robolearn.core.errors import Fault, InputError
from robolearn.core.spec import Array, JointFrame
from robolearn.robot.drivers.arm import Arm
from robolearn.robot.drivers.calibration import (
    Calibration,
    Servo,
    Sweep,
    Travel,
    read_calibration,
)
from robolearn.robot.drivers.hardware import MAX_TEMPERATURE, closing_on_error
from robolearn.robot.drivers.kinematics import Chain, Joint, Joints
from robolearn.robot.drivers.servo_bus import Register, ServoBus
from robolearn.robot.settings import DriverSettings

MAX_LOAD = 0.6
_STALL_SECONDS, _STILL = 0.5, 1.0  # a strained joint that moves fewer degrees in that time stalls
_CONFIRMATIONS = 3  # readings in a row: a weak checksum lets one in 256 bad packets pass

DEFAULT_SPEED = 60.0  # degrees a second
MARGIN = 3.0  # degrees inside a calibrated range, whose ends are the mechanical stops

_LEAD, _LEAD_SECONDS = 10.0, 0.15  # the most that a goal may be ahead: degrees, or this long a move
_AGREEMENT = 20  # ticks between two readings of a joint that is about to be held
_STEADY_READINGS = 10


class ServoState(NamedTuple):
    ticks: int
    load: float  # from 0 to 1
    temperature: float
    alarms: int


class HealthMonitor:
    """Watches the servos for alarms, heat and stalls. A gripper stalls whenever it holds."""

    def __init__(self, arm: ServoArm) -> None:
        self._names, self._alarms, self._may_stall = arm.joints.names, arm.alarms, arm.grippers
        self._max_load = arm.settings.max_load or MAX_LOAD
        self._max_temperature = arm.settings.max_temperature or MAX_TEMPERATURE
        self.forget()

    def forget(self) -> None:
        self._bad = [0] * len(self._names)
        self._strained: dict[str, tuple[float, float]] = {}  # since when, and where

    def check(
        self, states: Sequence[ServoState], pose: Sequence[float], stuck: Sequence[bool]
    ) -> None:
        """Raise a Fault for an alarm or a stall. `stuck` marks joints far behind their goals."""
        now = time.monotonic()
        for index, (name, each) in enumerate(zip(self._names, states, strict=True)):
            is_bad = each.alarms or each.temperature >= self._max_temperature
            self._bad[index] = self._bad[index] + 1 if is_bad else 0
            if self._bad[index] >= _CONFIRMATIONS:
                raise self._fault(name, each)
            if name in self._may_stall or not (each.load >= self._max_load or stuck[index]):
                self._strained.pop(name, None)
                continue
            since, where = self._strained.setdefault(name, (now, pose[index]))
            if abs(pose[index] - where) > _STILL:
                self._strained[name] = now, pose[index]
            elif now - since > _STALL_SECONDS:
                raise Fault(
                    f"The joint {name} has stalled, at {each.load:.0%} load",
                    "Clear its way, or keep it from there with limits or a workspace",
                )

    def _fault(self, name: str, state: ServoState) -> Fault:
        if state.temperature >= self._max_temperature:
            remedy = "Support the arm, and switch its power off until it has cooled"
            return Fault(f"The joint {name} is overheated, at {state.temperature:g} °C", remedy)
        alarms = [text for mask, text in self._alarms.items() if state.alarms & mask]
        problem = " and ".join(alarms) or f"reports the error {state.alarms:#04x}"
        return Fault(f"The joint {name} {problem}", "Check its load and its power supply")


class ServoArm(Arm):
    """An arm whose servos are given goal positions.

    A move adds to the last goal, and not to the measured position, which sags under the arm's
    weight.
    """

    alarms: ClassVar[Mapping[int, str]]
    goal_register: ClassVar[Register]
    position_register: ClassVar[Register]
    torque_register: ClassVar[Register]
    calibration_registers: ClassVar[tuple[Register, ...]]  # the offset and the two limits
    has_fixed_names: ClassVar[bool]  # or else a calibration names the joints
    chain: ClassVar[Chain | None] = None
    tip_joints: ClassVar[Sequence[str]] = ()  # those that --move-tip moves by default
    grippers: tuple[str, ...] = ()

    def __init__(self, settings: DriverSettings) -> None:
        super().__init__(settings)
        path = settings.calibration
        from_file = read_calibration(path) if path else None
        self.bus = self.open_bus(settings, from_file)
        self.line, self._port = self.bus.line, self.bus.line.port
        with closing_on_error(self.close):
            self._calibration = from_file or self.stored_calibration(self.bus)
            self._verify()
            self._set_up()

    @classmethod
    @abstractmethod
    def open_bus(cls, settings: DriverSettings, calibration: Calibration | None) -> ServoBus:
        """Connect and check the servos' models, without writing to them."""

    @classmethod
    def stored_calibration(cls, bus: ServoBus) -> Calibration:
        columns = map(bus.read, cls.calibration_registers)
        return {
            name: Servo(id=id_, homing_offset=offset, range_min=low, range_max=high)
            for (id_, name), offset, low, high in zip(bus.names.items(), *columns, strict=True)
        }

    @classmethod
    @abstractmethod
    def calibrated(cls, bus: ServoBus, sweeps: Mapping[str, Sweep]) -> Calibration:
        """Return the calibration for these sweeps, without writing to the servos."""

    @classmethod
    @abstractmethod
    def store(cls, bus: ServoBus, calibration: Calibration) -> None:
        """Write a calibration into the servos, whose torque must be off."""

    @classmethod
    @abstractmethod
    def travel(cls, name: str) -> Travel: ...

    @classmethod
    @abstractmethod
    def remap(cls, bus: ServoBus, calibration: Calibration, reported: list[int]) -> list[int]:
        """Convert positions that the servos report now into the ticks of a calibration."""

    @classmethod
    @abstractmethod
    def _difference(cls, stored: Servo, servo: Servo) -> str | None:
        """Describe how a servo's registers differ from its calibration, or return None."""

    @classmethod
    def disagreement(cls, stored: Calibration, calibration: Calibration) -> str | None:
        for name, servo in stored.items():
            if difference := cls._difference(servo, calibration[name]):
                return f"The servo {name} has {difference}"
        return None

    @classmethod
    def check(cls, bus: ServoBus, calibration: Calibration, source: str | None = None) -> None:
        """Refuse a calibration that is implausible for this arm. `source` names its file."""
        if reason := cls.problem(calibration):
            source = source or f"The calibration in the servos on {bus.line.port.path}"
            remedy = "Run `robolearn calibrate` on this arm, and move each joint to both its ends"
            raise InputError(f"{source} {reason}", remedy)
        cls._check_pose(bus, calibration)

    @classmethod
    def problem(cls, calibration: Calibration) -> str | None:
        """Return why a calibration is implausible for any arm of this kind, or None."""
        reasons = (cls._problem(*each) for each in calibration.items())
        return next(filter(None, reasons), None)

    @classmethod
    def _problem(cls, name: str, servo: Servo) -> str | None:
        if reason := cls.travel(name).problem(name, servo.range_max - servo.range_min):
            return reason
        if servo.home is not None and (degrees := servo.degrees_outside(servo.home)):
            return f"gives {name} a home {degrees:.0f}° outside its range"
        return None

    @classmethod
    def _check_pose(cls, bus: ServoBus, calibration: Calibration) -> None:
        """Refuse a joint that is outside its range, because torque would make it leap."""
        positions = cls.remap(bus, calibration, bus.median(cls.position_register))
        for name, ticks in zip(bus.names.values(), positions, strict=True):
            if degrees := calibration[name].degrees_outside(ticks):
                raise InputError(
                    f"On {bus.line.port.path}, {name} is {degrees:.0f}° outside its range",
                    "If it can go there, or this is another arm, run `robolearn calibrate`",
                )

    def _verify(self) -> None:
        """Refuse servos that differ from the calibration, and a calibration that is implausible."""
        path, calibration = self.settings.calibration, self._calibration
        if cause := self.disagreement(self.stored_calibration(self.bus), calibration):
            remedy = "Give the calibration of this arm, or run `robolearn calibrate`"
            if reason := self.problem(calibration):
                cause += f". Besides, that {reason}"
            elif path:
                restore = f"`robolearn calibrate --restore {shlex.quote(path)}`"
                remedy += f". If it is this arm's, {restore} puts it back"
            raise InputError(cause, remedy)
        self.check(self.bus, calibration, path)

    @abstractmethod
    def _scale(self, name: str, servo: Servo) -> tuple[float, float]:
        """Return the tick at which the joint is 0, and its units for each tick."""

    @abstractmethod
    def _frames(self) -> list[JointFrame]:
        """Return each joint's frame. Zeros that are a whole turn apart are the same."""

    @abstractmethod
    def _joint(self, name: str, low: float, high: float, home: float | None) -> Joint: ...

    @abstractmethod
    def _read_states(self) -> list[ServoState]: ...

    @abstractmethod
    def _power_on(self) -> None:
        """Switch the torque on. It must call `_hold_here` first, or the arm would jump."""

    def _set_up(self) -> None:
        servos = {name: self._calibration[name] for name in self.bus.names.values()}
        self._origin, self._step = np.array([self._scale(*each) for each in servos.items()]).T
        self._align()
        joints = []
        for (name, servo), zero, step in zip(servos.items(), self._origin, self._step, strict=True):
            ends = sorted((end - zero) * step for end in (servo.range_min, servo.range_max))
            home = None if servo.home is None else (servo.home - zero) * step
            joints.append(self._joint(name, ends[0], ends[1], home))
        self._measured = self._goal = self.measure()
        self._measured_at, self._speeds = time.monotonic(), np.zeros(len(joints))
        moving = self.tip_joints if self.settings.move_tip else None
        self._describe(Joints(joints, self._measured, self.settings, "deg", self.chain, moving))
        frames = dict(zip(servos, self._frames(), strict=True))
        self.spec = replace(self.spec, provenance=replace(self.spec.provenance, joints=frames))
        self._lead = np.maximum(_LEAD, self.joints.max_speed * max(_LEAD_SECONDS, 2 * self.period))
        self._health = HealthMonitor(self)

    def _align(self) -> None:
        """Find the tick that each servo reports when its joint is 0."""
        self._zero = self._origin

    @property
    def pose(self) -> Array:
        return self._goal

    def _engage(self) -> None:
        if not self._port.is_plugged:
            self._port.open()
        self._verify()  # the power may have been off, or the cable may lead to another arm
        self._health.forget()
        self._power_on()

    def _hold_here(self) -> None:
        """Make the present pose the goal. A joint that is holding a goal nearby keeps that."""
        ticks = self._steady_ticks()
        self._measured = self._from_ticks(ticks)
        goal = self._from_ticks(self.bus.read(self.goal_register))
        is_powered = np.array(self.bus.read(self.torque_register), bool)
        holds = is_powered & (abs(goal - self._measured) <= self._lead)
        self._goal = np.where(holds, goal, self._measured)
        self.bus.write(self.goal_register, self._to_ticks(self._goal))

    def _read_ticks(self) -> list[int]:
        return [each.ticks for each in self._read_states()]

    def _steady_ticks(self) -> list[int]:
        """Return the positions once two readings in a row agree."""
        ticks = self._read_ticks()
        for _ in range(_STEADY_READINGS):
            before, ticks = ticks, self._read_ticks()
            if (apart := abs(np.subtract(before, ticks))).max() <= _AGREEMENT:
                return ticks
        name = self.joints.names[apart.argmax()]
        raise Fault(f"The joint {name} is moving", "Let go of it, or wait until it rests")

    def _sense(self) -> tuple[Array, Array]:
        states, now = self._read_states(), time.monotonic()
        pose = self._from_ticks([each.ticks for each in states])
        if (seconds := now - self._measured_at) > self.period / 4:
            self._speeds = (pose - self._measured) / seconds
        self._measured, self._measured_at = pose, now
        self._health.check(states, pose.tolist(), (self._engaged & self._stuck()).tolist())
        return pose, self._speeds

    def measure(self) -> Array:
        """Return the joint positions with no health checks, for an arm that is moved by hand."""
        if not self._port.is_plugged:
            self._port.open()
        return self._from_ticks(self._read_ticks())

    def _stuck(self) -> Array:
        return abs(self._goal - self._measured) > 0.9 * self._lead

    def _allowed(self, speeds: Array) -> Array:
        """Keep each goal near its joint, so that a blocked one neither strains nor leaps later."""
        ahead = self._goal - self._measured
        back, forth = np.minimum(-self._lead - ahead, 0), np.maximum(self._lead - ahead, 0)
        return np.minimum(np.maximum(speeds, back / self.period), forth / self.period)

    def _drive(self, speeds: Array) -> None:
        self._goal = self._goal + speeds * self.period
        self.bus.send(self.goal_register, self._to_ticks(self._goal))

    def _stop(self) -> None:
        """Hold the pose, because without torque the arm would fall. A gripper keeps its grip."""
        if not any(self.bus.read(self.torque_register)):
            return  # it is limp, and may be anywhere
        here = self._from_ticks(self._read_ticks())
        if (abs(here - self._goal) > self._lead).any():  # a bad packet, or it was moved by hand
            here = self._from_ticks(self._steady_ticks())
        grips = np.isin(self.joints.names, self.grippers)
        self._goal = np.where(grips & (abs(here - self._goal) <= 2 * self._lead), self._goal, here)
        self.bus.write(self.goal_register, self._to_ticks(self._goal))

    def close(self) -> None:
        self._port.close()

    def _from_ticks(self, ticks: list[int]) -> Array:
        return (ticks - self._zero) * self._step

    def _to_ticks(self, pose: Array) -> list[int]:
        return np.rint(pose / self._step + self._zero).astype(int).tolist()
