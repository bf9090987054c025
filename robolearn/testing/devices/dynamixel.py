"""Emulated Dynamixel XM430-W350 servos, with free shafts."""

from __future__ import annotations

import math

from robolearn.robot.drivers import dynamixel as dxl
from robolearn.robot.drivers.dynamixel import DynamixelBus
from robolearn.robot.drivers.serial_port import Packet
from robolearn.robot.drivers.servo_bus import PING, REBOOT, Register
from robolearn.testing.devices import EmulatorSettings
from robolearn.testing.devices.servos import TICK, TOP_SPEED, Motor, Servo, Servos

_ID, _PROFILE_VELOCITY = Register(7, 1), Register(112, 4)
_CURRENT, _VELOCITY = Register(126, 2, 15), Register(128, 4, 31)
_VOLTAGE, _TEMPERATURE = Register(144, 2), Register(146, 1)
_GOALS = range(100, 120)
_UNKNOWN, _OUT_OF_RANGE, _OVER_LIMIT, _LOCKED = 2, 4, 6, 7  # errors
_SPEED = 0.229 * 6  # degrees a second


class Xm430(Servo):
    bus = DynamixelBus

    def __init__(self, id_: int) -> None:
        super().__init__(id_, Motor())
        self._turns = 0  # between its count and the shaft's angle
        self[dxl.MODEL], self[dxl.FIRMWARE], self[_ID] = 1020, 45, id_
        self[dxl.MODE], self[dxl.MAX_POSITION] = dxl.POSITION_MODE, 4095
        self[dxl.CURRENT_LIMIT], self[dxl.VELOCITY_LIMIT] = 1193, 200
        self[dxl.GOAL_POSITION] = 2048

    @property
    def _direction(self) -> int:
        return -1 if self[dxl.DRIVE_MODE] & dxl.REVERSE else 1

    @property
    def _ticks(self) -> float:
        offset = self[dxl.OFFSET]
        if self[dxl.MODE] == dxl.POSITION_MODE and abs(offset) > dxl.MAX_OFFSET:
            offset = 0
        return 2048 + self._direction * self.motor.position / TICK + self._turns * 4096 + offset

    def sense(self) -> None:
        speed = self._direction * self.motor.speed
        self[dxl.POSITION], self[_VELOCITY] = round(self._ticks), round(speed / _SPEED)
        self[_CURRENT], self[_VOLTAGE] = round(self.motor.load * self[dxl.CURRENT_LIMIT]), 120
        self[_TEMPERATURE] = 75 if self.overheated else 30
        if self.overloaded:  # it shuts down, until it is rebooted
            self[dxl.HARDWARE_ERROR], self[dxl.TORQUE] = 0x20, 0

    def write(self, address: int, data: bytes) -> int:
        before, was_on = bytes(self.table), self[dxl.TORQUE]
        if address + len(data) > _GOALS.stop or (address < dxl.TORQUE.address and was_on):
            return _LOCKED
        if address in _GOALS and self[dxl.WATCHDOG] == -1:
            return _OUT_OF_RANGE
        self.table[address : address + len(data)] = data
        is_within = self[dxl.MIN_POSITION] <= self[dxl.GOAL_POSITION] <= self[dxl.MAX_POSITION]
        is_limited = address == dxl.GOAL_POSITION.address and self[dxl.MODE] == dxl.POSITION_MODE
        is_fast = address in _GOALS and abs(self[dxl.GOAL_VELOCITY]) > self[dxl.VELOCITY_LIMIT]
        if (is_limited and not is_within) or is_fast:
            self.table[:] = before
            return _OVER_LIMIT
        if address < dxl.TORQUE.address:
            self.eeprom_writes[address] += 1
        if self[dxl.HARDWARE_ERROR]:
            self[dxl.TORQUE] = 0
        starts_holding = self[dxl.MODE] == dxl.POSITION_MODE and self[dxl.TORQUE] > was_on
        if starts_holding or address == dxl.MODE.address:
            self._count_within_a_turn()
        return 0

    def _count_within_a_turn(self) -> None:
        self._turns = -math.floor((self._direction * self.motor.position + 180) / 360)

    def answer(self, data: bytes = b"", error: int = 0) -> Packet:
        alert = dxl.ALERT if self[dxl.HARDWARE_ERROR] else 0
        return Packet(self.id, dxl.STATUS, bytes([error | alert]) + data)

    def other(self, code: int) -> Packet:
        if code == PING:
            return self.answer(self.read(*dxl.MODEL[:2]) + self.read(*dxl.FIRMWARE[:2]))
        if code != REBOOT:
            return self.answer(error=_UNKNOWN)
        self.table[dxl.TORQUE.address : dxl.GOAL_POSITION.address] = bytes(52)
        self._count_within_a_turn()
        return self.answer()

    def command_motor(self, seconds: float, quiet: float) -> None:
        motor = self.motor
        motor.powered = bool(self[dxl.TORQUE])
        if motor.powered and 0 < self[dxl.WATCHDOG] * 0.02 < quiet:
            self[dxl.WATCHDOG], self[dxl.GOAL_VELOCITY] = -1, 0
            self[dxl.GOAL_POSITION] = round(self._ticks)
        if self[dxl.MODE] == dxl.VELOCITY_MODE:
            speed = self._direction * self[dxl.GOAL_VELOCITY] * _SPEED
            motor.goal, motor.max_speed = math.copysign(math.inf, speed), abs(speed)
        else:
            left = self._direction * (self[dxl.GOAL_POSITION] - self._ticks)
            motor.goal = motor.position + left * TICK
            motor.max_speed = self[_PROFILE_VELOCITY] * _SPEED or TOP_SPEED


class Dynamixel(Servos):
    default_baud = 1_000_000

    def __init__(self, settings: EmulatorSettings) -> None:
        servos = [Xm430(id_) for id_ in sorted(set(settings.servos))]
        super().__init__(settings, servos, [0.0] * len(servos))
