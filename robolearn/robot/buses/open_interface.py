"""iRobot's Open Interface, as the Create 2 speaks it. Commands have no frame and get no answer."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from robolearn.robot.buses.serial_port import Framer, Packet

BAUD, FRAME_SECONDS = 115_200, 0.015
WHEELBASE, MILLIMETRES_PER_COUNT = 235.0, math.pi * 72 / 508.8
START, SAFE, DRIVE, SENSOR, WHEELS, STREAM, PAUSE = 128, 131, 137, 142, 145, 148, 150

BUMPS, CLIFFS, OVERCURRENTS, TEMPERATURE = 7, (9, 10, 11, 12), 14, 24
CHARGERS, MODE = 34, 35
ENCODERS, LIGHTS = (43, 44), (46, 47, 48, 49, 50, 51)  # left first

# Each sensor packet's format for `struct`, all of them big-endian.
FORMATS = {
    **dict.fromkeys((*range(7, 19), 21, 32, *range(34, 39), 45, 52, 53, 58), "B"),
    **dict.fromkeys((19, 20, 23, *range(39, 43), *range(54, 58)), "h"),
    **dict.fromkeys((22, *range(25, 32), 33, *ENCODERS, *LIGHTS), "H"),
    TEMPERATURE: "b",
}


def wheels(left: int, right: int) -> bytes:
    return struct.pack(">Bhh", WHEELS, right, left)


def stream(packets: Sequence[int]) -> bytes:
    return bytes([STREAM, len(packets), *packets])


def sensors(data: bytes) -> dict[int, int] | None:
    """Return a stream frame's values by packet, or None if it is not laid out as documented."""
    values, at = {}, 0
    try:
        while at < len(data):
            layout = ">" + FORMATS[data[at]]
            [values[data[at]]] = struct.unpack_from(layout, data, at + 1)
            at += 1 + struct.calcsize(layout)
    except (KeyError, struct.error):
        return None
    return values


class StreamFramer(Framer):
    header, prefix = b"\x13", 2

    @staticmethod
    def size(prefix: bytes) -> int:
        return 3 + prefix[1] if 2 <= prefix[1] <= 169 else 0

    @staticmethod
    def parse(frame: bytes) -> Packet | None:
        return Packet(0, frame[0], frame[2:-1]) if sum(frame) % 256 == 0 else None
