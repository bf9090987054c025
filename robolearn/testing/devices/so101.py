"""An SO-101: six STS3215 servos, whose horns were fitted at whatever angle they came in."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from robolearn.robot.buses import feetech as sts
from robolearn.robot.buses.feetech import FeetechBus
from robolearn.robot.buses.framing import Packet
from robolearn.robot.buses.servo_bus import Register
from robolearn.testing.devices.motor import TOP_SPEED, Motor
from robolearn.testing.devices.servos import TICK, Servo, Servos
from robolearn.testing.settings import EmulatorSettings

STOPS = ((-110, 110), (-100, 100), (-97, 97), (-95, 95), (-160, 160), (-10, 100))  # degrees
HOME = (0.0, -30.0, 10.0, 85.0, 0.0, 10.0)  # the wrist camera looks down at the table
PUSH_HOME = (0.0, -41.0, 60.0, 71.0, 0.0, 0.0)  # the closed gripper stands just above the table

_HORNS = (1900, 2950, 700, 2100, 3900, 1500)  # each encoder's count when its joint is at 0
_ID, _GOAL_SPEED, _SPEED = Register(5, 1), Register(46, 2, 15), Register(58, 2, 15)
_VOLTAGE, _TEMPERATURE, _STATUS = Register(62, 1), Register(63, 1), Register(65, 1)
_CENTRE = 128  # written to TORQUE, it makes the present position the middle


class Sts3215(Servo):
    """Like the real one, it has no watchdog, and goes to its last goal when its torque comes on."""

    bus = FeetechBus

    def __init__(self, id_: int, motor: Motor, horn: int, calibrated: bool) -> None:
        super().__init__(id_, motor)
        self._horn = horn
        self[sts.MODEL], self[_ID], self[sts.MAX_POSITION] = sts.STS3215, id_, 4095
        self[sts.TORQUE_LIMIT], self[sts.LOCK], self[sts.PHASE] = 1000, 1, 0x0C
        if calibrated:
            half, middle = (round((motor.high + sign * motor.low) / 2 / TICK) for sign in (-1, 1))
            self[sts.OFFSET] = horn + middle - 2047
            self[sts.MIN_POSITION], self[sts.MAX_POSITION] = 2047 - half, 2047 + half

    @property
    def _ticks(self) -> float:
        return (self._horn + self.motor.position / TICK - self[sts.OFFSET]) % 4096

    def sense(self) -> None:
        motor = self.motor
        self[sts.POSITION], self[_SPEED] = round(self._ticks) % 4096, round(motor.speed / TICK)
        self[sts.LOAD], self[_VOLTAGE] = round(1000 * motor.load), 121
        self[_TEMPERATURE] = 75 if self.overheated else 30
        self[_STATUS] = 0x20 * self.overloaded | 0x04 * self.overheated

    def write(self, address: int, data: bytes) -> int:
        if address + len(data) <= sts.POSITION.address:
            self.table[address : address + len(data)] = data
        if self[sts.TORQUE] == _CENTRE:
            offset = (self[sts.OFFSET] + round(self._ticks)) % 4096 - 2048
            self[sts.TORQUE], self[sts.OFFSET] = 0, max(offset, -2047)
        return 0

    def answer(self, data: bytes = b"", error: int = 0) -> Packet:
        return Packet(self.id, self[_STATUS], data)

    def steer(self, quiet: float) -> None:
        goal = min(max(self[sts.GOAL], self[sts.MIN_POSITION]), self[sts.MAX_POSITION])
        self.motor.powered = self[sts.TORQUE] == 1
        self.motor.goal = self.motor.position + (goal - self._ticks) * TICK
        self.motor.most_speed = abs(self[_GOAL_SPEED]) * TICK or TOP_SPEED


class So101(Servos):
    usual_baud = sts.BAUD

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
