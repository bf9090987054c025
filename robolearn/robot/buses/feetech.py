"""Feetech's bus protocol, and the registers of the STS3215."""

from __future__ import annotations

from robolearn.robot.buses.serial_port import Framer, Packet
from robolearn.robot.buses.servo_bus import Register, Reply, ServoBus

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


class FeetechFramer(Framer):
    header, prefix = b"\xff\xff", 4

    @staticmethod
    def size(prefix: bytes) -> int:
        return 4 + prefix[3] if prefix[2] != 0xFF and prefix[3] >= 2 else 0

    @staticmethod
    def parse(frame: bytes) -> Packet | None:
        is_sound = sum(frame[2:]) & 0xFF == 0xFF
        return Packet(frame[2], frame[4], frame[5:-1]) if is_sound else None


class FeetechBus(ServoBus):
    """Negative numbers are a magnitude with a sign bit, and not two's complement."""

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
