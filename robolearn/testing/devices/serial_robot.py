"""An emulated serial robot: two velocity-controlled motors, each with an angle sensor."""

from __future__ import annotations

import math
import struct

from robolearn.robot.drivers import serial_robot as protocol
from robolearn.robot.drivers.serial_port import Packet
from robolearn.testing.devices import Device, EmulatorSettings
from robolearn.testing.devices.servos import Motor

_SPEED, _STOPS, _TIME_OUT = 90.0, (-120, 120), 0.25  # degrees and seconds
_PAIR = struct.Struct("<2f")


class SerialRobot(Device):
    default_baud = protocol.BAUD

    def __init__(self, settings: EmulatorSettings) -> None:
        super().__init__(settings)
        self.motors = [Motor(0.0, *_STOPS, powered=True) for _ in range(2)]
        self.is_armed, self._since_command, self._quiet = False, 0.0, 0.0
        self.control = "velocity"  # or "position", as a firmware for servos would say
        self._framer = protocol.SerialRobotFramer()

    def receive(self, data: bytes) -> list[bytes]:
        if self._quiet > 0.02:
            self._framer = protocol.SerialRobotFramer()
        self._quiet = 0.0
        packets = [] if self.switches.silent else self._framer.feed(data)
        return [protocol.encode(Packet(each.id, *self._execute(each))) for each in packets]

    def _execute(self, request: Packet) -> tuple[int, bytes]:
        data = b""
        moves = request.code in (protocol.ARM, protocol.APPLY, protocol.HOME)
        if moves and (fault := self._fault()):
            self._disarm()
            return protocol.FAULT, fault.encode()
        match request.code:
            case protocol.DESCRIBE:
                control = protocol.CONTROLS.index(self.control)
                data = protocol.HEAD.pack(
                    protocol.VERSION, control, 1, 2, 2, round(1000 * _TIME_OUT)
                )
                data += 2 * _PAIR.pack(-_SPEED, _SPEED)
            case protocol.READ:
                data = _PAIR.pack(*(motor.position for motor in self.motors))
            case protocol.ARM:
                self.is_armed = True
            case protocol.STOP:
                self._disarm()
            case protocol.APPLY | protocol.HOME if not self.is_armed:
                return protocol.FAULT, b"it is not armed"
            case protocol.APPLY if len(request.data) == _PAIR.size:
                values = [min(max(each, -_SPEED), _SPEED) for each in _PAIR.unpack(request.data)]
                for motor, value in zip(self.motors, values, strict=True):
                    self._drive(motor, value)
                data, self._since_command = _PAIR.pack(*values), 0.0
            case protocol.HOME:
                for motor in self.motors:
                    motor.goal, motor.max_speed = 0.0, _SPEED
                is_home = all(abs(motor.position) < 0.5 for motor in self.motors)
                data, self._since_command = bytes([is_home]), 0.0
            case _:
                return protocol.FAULT, b"it does not know that request"
        return request.code + protocol.REPLY, data + b"\0\0" * self.switches.odd_layout

    def _drive(self, motor: Motor, value: float) -> None:
        if self.control == "position":
            motor.goal, motor.max_speed = value, _SPEED
        else:
            motor.goal, motor.max_speed = math.copysign(math.inf, value), abs(value)

    def _fault(self) -> str | None:
        for fault in ("stalled", "overloaded", "overheated"):
            for number in getattr(self.switches, fault):
                return f"motor {number} is {fault}"
        return None

    def _disarm(self) -> None:
        self.is_armed, self._since_command = False, math.inf

    def advance(self, seconds: float) -> list[bytes]:
        self._since_command, self._quiet = self._since_command + seconds, self._quiet + seconds
        for motor in self.motors:
            if self._since_command > _TIME_OUT:
                motor.max_speed = 0.0
            motor.advance(seconds)
        return []
