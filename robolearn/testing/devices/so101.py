"""An emulated SO-101: six STS3215 servos, whose horns are fitted at arbitrary angles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from robolearn.robot.drivers import so101
from robolearn.robot.drivers.serial_port import Packet
from robolearn.robot.drivers.servo_bus import Register
from robolearn.robot.drivers.so101 import FeetechBus
from robolearn.testing.devices import EmulatorSettings
from robolearn.testing.devices.servos import TICK, TOP_SPEED, Motor, Servo, Servos

STOPS = ((-110, 110), (-100, 100), (-97, 97), (-95, 95), (-160, 160), (-10, 100))  # degrees
HOME = (0.0, -30.0, 10.0, 85.0, 0.0, 10.0)  # the wrist camera looks down at the table
PUSH_HOME = (0.0, -41.0, 60.0, 71.0, 0.0, 0.0)  # the closed gripper stands just above the table

_HORNS = (1900, 2950, 700, 2100, 3900, 1500)  # each encoder's count when its joint is at 0
_ID, _GOAL_SPEED, _SPEED = Register(5, 1), Register(46, 2, 15), Register(58, 2, 15)
_VOLTAGE, _TEMPERATURE, _STATUS = Register(62, 1), Register(63, 1), Register(65, 1)
_CENTRE = 128  # written to TORQUE, it makes the present position the middle
_HOLDING_TORQUE, _PROTECTION_TIME = Register(34, 1), Register(35, 1)  # per cent, and 10 ms
_FACTORY = {
    so101.MODEL: so101.STS3215,
    so101.MAX_POSITION: 4095,
    so101.MAX_TORQUE: 1000,
    so101.PHASE: 0x0C,
    so101.P_GAIN: 32,
    so101.PROTECTION_CURRENT: 511,
    _HOLDING_TORQUE: 20,
    _PROTECTION_TIME: 200,
    so101.OVERLOAD_TORQUE: 80,
    so101.TORQUE_LIMIT: 1000,
    so101.LOCK: 1,
}
# Owners report shaking at the factory's gain, and none at half of it. Its size is made up.
_STABLE_GAIN, _SHAKE, _SHAKE_RATE, _SHAKE_SECONDS = 16, 1.0, 10.0, 0.2  # degrees and Hz


class Sts3215(Servo):
    """Like the real one, it has no watchdog, and goes to its last goal when its torque comes on."""

    bus = FeetechBus

    def __init__(self, id_: int, motor: Motor, horn: int, calibrated: bool) -> None:
        super().__init__(id_, motor)
        self._horn = horn
        self._clock = self._strained = 0.0  # seconds in all, and above the overload torque
        self._goal_changed = -math.inf
        for register, value in {**_FACTORY, _ID: id_}.items():
            self[register] = value
        if calibrated:
            half, middle = (round((motor.high + sign * motor.low) / 2 / TICK) for sign in (-1, 1))
            self[so101.OFFSET] = horn + middle - 2047
            self[so101.MIN_POSITION], self[so101.MAX_POSITION] = 2047 - half, 2047 + half

    @property
    def _ticks(self) -> float:
        return (self._horn + self.motor.position / TICK - self[so101.OFFSET]) % 4096

    @property
    def _is_protecting(self) -> bool:
        return self._strained > self[_PROTECTION_TIME] / 100

    def sense(self) -> None:
        motor = self.motor
        self[so101.POSITION], self[_SPEED] = round(self._ticks) % 4096, round(motor.speed / TICK)
        most = 10 * self[_HOLDING_TORQUE] if self._is_protecting else self[so101.TORQUE_LIMIT]
        self[so101.LOAD], self[_VOLTAGE] = min(max(round(1000 * motor.load), -most), most), 121
        self[_TEMPERATURE] = 75 if self.overheated else 30
        is_overloaded = self.overloaded or self._is_protecting
        self[_STATUS] = so101.OVERLOAD * is_overloaded | 0x04 * self.overheated

    def write(self, address: int, data: bytes) -> int:
        goal = self[so101.GOAL]
        if address + len(data) <= so101.POSITION.address:
            self.table[address : address + len(data)] = data
        if self[so101.GOAL] != goal:
            self._goal_changed = self._clock
        if address < so101.TORQUE.address and not self[so101.LOCK]:
            self.eeprom_writes[address] += 1
        if self[so101.TORQUE] == _CENTRE:
            offset = (self[so101.OFFSET] + round(self._ticks)) % 4096 - 2048
            self[so101.TORQUE], self[so101.OFFSET] = 0, max(offset, -2047)
        return 0

    def answer(self, data: bytes = b"", error: int = 0) -> Packet:
        return Packet(self.id, self[_STATUS], data)

    def command_motor(self, seconds: float, quiet: float) -> None:
        motor, self._clock = self.motor, self._clock + seconds
        goal = min(max(self[so101.GOAL], self[so101.MIN_POSITION]), self[so101.MAX_POSITION])
        motor.powered = self[so101.TORQUE] == 1
        motor.goal = motor.position + (goal - self._ticks) * TICK + self._shake()
        motor.max_speed = abs(self[_GOAL_SPEED]) * TICK or TOP_SPEED
        effort = min(1000 * abs(motor.load), self[so101.TORQUE_LIMIT])
        is_strained = effort > 10 * self[so101.OVERLOAD_TORQUE]
        self._strained = self._strained + seconds if is_strained else 0

    def _shake(self) -> float:
        if self[so101.P_GAIN] <= _STABLE_GAIN or self._clock - self._goal_changed > _SHAKE_SECONDS:
            return 0.0
        return _SHAKE * math.sin(math.tau * _SHAKE_RATE * self._clock)


class So101(Servos):
    default_baud = so101.BAUD

    def __init__(self, settings: EmulatorSettings) -> None:
        home = PUSH_HOME if settings.push else HOME
        servos = [
            Sts3215(id_, Motor(rest, *stops), horn, not settings.uncalibrated)
            for id_, (rest, stops, horn) in enumerate(zip(home, STOPS, _HORNS, strict=True), 1)
        ]
        super().__init__(settings, servos, home)
        self.physics: Callable[[Sequence[Motor], float], None] | None = None

    def move(self, seconds: float) -> None:
        if self.physics:
            self.physics(self.motors, seconds)
        else:
            super().move(seconds)
