"""The protocol for home-made robots. docs/robots/serial.md specifies it."""

from __future__ import annotations

import struct
from binascii import crc_hqx

from robolearn.core.limits import Control
from robolearn.robot.buses.framing import Framer, Packet

BAUD = 115_200
VERSION = 1
DESCRIBE, ARM, READ, APPLY, STOP, HOME = range(1, 7)
REPLY = 0x80  # added to the request's code
FAULT = 0xFF  # answers any request, with text

OVERHEAD = 7  # bytes of a packet besides its data
CONTROLS: tuple[Control, ...] = ("velocity", "position")
# A description: version, control, whether it can home, actions, sensors, and time-out in ms.
HEAD = struct.Struct("<5BH")


def encode(packet: Packet) -> bytes:
    body = bytes([len(packet.data), packet.id, packet.code]) + packet.data
    return HomemadeFramer.header + body + crc_hqx(body, 0xFFFF).to_bytes(2, "little")


class HomemadeFramer(Framer):
    header, prefix = b"RL", 3

    @staticmethod
    def size(prefix: bytes) -> int:
        return OVERHEAD + prefix[2]

    @staticmethod
    def parse(frame: bytes) -> Packet | None:
        is_sound = int.from_bytes(frame[-2:], "little") == crc_hqx(frame[2:-2], 0xFFFF)
        return Packet(frame[3], frame[4], frame[5:-2]) if is_sound else None
