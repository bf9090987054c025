"""Dynamixel Protocol 2.0, and the registers of the X series."""

from __future__ import annotations

from robolearn.robot.buses.serial_port import Framer, Packet
from robolearn.robot.buses.servo_bus import BROADCAST, PING, REBOOT, Register, Reply, ServoBus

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
