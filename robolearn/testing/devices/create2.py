"""An emulated Create 2 in a round pen. Like the real one, it has no command time-out.

The floor may end at an `edge`, which only the cliff sensors at its front can see.
"""

from __future__ import annotations

import cmath
import math
import struct

from robolearn.robot.drivers import create2 as oi
from robolearn.testing.devices import Device, EmulatorSettings

OFF, PASSIVE, SAFE, FULL = range(4)

_RESET, _FULL, _DOCK, _QUERY, _STOP = 7, 132, 143, 149, 173
_MODES = {_RESET: OFF, _STOP: OFF, oi.START: PASSIVE, _DOCK: PASSIVE, oi.SAFE: SAFE, _FULL: FULL}
_ARGUMENTS = {oi.DRIVE: 4, oi.WHEELS: 4, oi.SENSOR: 1, oi.PAUSE: 1}  # bytes
_STRAIGHT = (32767, -32768)  # radii
_PEN, _SIGHT = 600.0, 150.0  # mm: how far it can go from the middle, and see
_LIGHTS = (1.1, 0.6, 0.2, -0.2, -0.6, -1.1)  # radians from ahead, left first
_CLIFFS = [cmath.rect(155, angle) for angle in (1.1, 0.25, -0.25, -1.1)]  # mm, left first
_SUPPORTS = (oi.WHEELBASE / 2 * 1j, oi.WHEELBASE / 2 * -1j, 130)  # the wheels and the caster
_BATTERY = {22: 15_500, 25: 2400, 26: 2700}  # the packets of its millivolts, charge and capacity
_RADIUS = 170.0  # mm
_ACCELERATION = 2000.0  # mm/s²


class Create2(Device):
    default_baud, tick = oi.BAUD, oi.FRAME_SECONDS / 3

    def __init__(self, settings: EmulatorSettings) -> None:
        super().__init__(settings)
        self.mode, self.goals, self.speeds = OFF, [0.0, 0.0], [0.0, 0.0]  # left first
        self.place, self.heading = 0j, 1 + 0j
        self.edge = settings.edge or math.inf
        self.is_dropped = False  # its wheels hang free: it was lifted, or it has fallen
        self._rolled, self._buffer, self._due = [0.0, 0.0], b"", 0.0
        self._streamed, self._is_streaming = b"", False

    def receive(self, data: bytes) -> list[bytes]:
        self._buffer, answers = self._buffer + data, []
        while data := self._buffer:
            counted = data[0] in (oi.STREAM, _QUERY)
            size = 2 + sum(data[1:2]) if counted else 1 + _ARGUMENTS.get(data[0], 0)
            if len(data) < size:
                break
            self._buffer = data[size:]
            if self.mode != OFF or data[0] == oi.START:
                answers.append(self._execute(data[0], data[1 + counted : size]))
        return [] if self.switches.silent else list(filter(None, answers))

    def _execute(self, code: int, data: bytes) -> bytes:
        self.mode = _MODES.get(code, self.mode)
        match code:
            case oi.WHEELS if self.mode >= SAFE:
                self.goals = list(struct.unpack(">hh", data)[::-1])
            case oi.DRIVE if self.mode >= SAFE:
                speed, radius = struct.unpack(">hh", data)
                turn = 0 if radius in (0, *_STRAIGHT) else speed * oi.WHEELBASE / 2 / radius
                speed, turn = (0, speed * radius) if abs(radius) == 1 else (speed, turn)
                self.goals = [speed - turn, speed + turn]
            case oi.STREAM:
                self._streamed, self._is_streaming = data, bool(data)
            case oi.PAUSE:
                self._is_streaming = bool(data[0])
            case _ if code in (oi.SENSOR, _QUERY):
                return b"".join(self._packets(data).values())
        return b""

    def advance(self, seconds: float) -> list[bytes]:
        self.is_dropped |= any(map(self._is_over_edge, _SUPPORTS))
        if self.mode == SAFE and (self.switches.cliff or self.is_dropped or self._stops_at_cliff()):
            self.mode = PASSIVE
        if self.mode < SAFE:
            self.goals = [0.0, 0.0]
        self._drive(seconds)
        self._due -= seconds
        if self._due > 0:
            return []
        self._due = max(self._due + oi.FRAME_SECONDS, 0)
        if not self._is_streaming or self.mode == OFF or self.switches.silent:
            return []
        body = b"".join(bytes([key]) + data for key, data in self._packets(self._streamed).items())
        body += b"\0\0" * self.switches.odd_layout
        frame = bytes([19, len(body)]) + body
        return [frame + bytes([-sum(frame) % 256])]

    def _is_over_edge(self, point: complex) -> bool:
        return (self.place + self.heading * point).real < -self.edge

    def _stops_at_cliff(self) -> bool:
        """Return whether safe mode stops it: at a cliff, unless it reverses on a wide radius."""
        left, right = self.goals
        speed, turn = (left + right) / 2, abs(right - left) / oi.WHEELBASE
        return -speed < _RADIUS * turn and any(map(self._is_over_edge, _CLIFFS))

    def _drive(self, seconds: float) -> None:
        most = _ACCELERATION * seconds
        for side, speed in enumerate(self.speeds):
            speed += min(max(min(max(self.goals[side], -500), 500) - speed, -most), most)
            self.speeds[side] = 0.0 if side + 1 in self.switches.stalled else speed
            self._rolled[side] += self.speeds[side] * seconds
        left, right = self.speeds
        self.heading *= cmath.exp(1j * (right - left) / oi.WHEELBASE * seconds)
        self.place += self.heading * (left + right) / 2 * seconds * (not self.is_dropped)
        self.place *= min(1, _PEN / (abs(self.place) or 1))  # at the wall, the wheels slip

    def _packets(self, keys: bytes) -> dict[int, bytes]:
        switches, gap = self.switches, _PEN - abs(self.place)
        wall = cmath.phase(self.place / self.heading)  # from ahead, to the left
        left, right = (gap < 1 and -0.3 < side * wall < 1.5 for side in (1, -1))
        nearness = max(0, 1 - gap / _SIGHT)
        lights = (round(4095 * nearness * max(0, 1 - abs(wall - angle))) for angle in _LIGHTS)
        counts = (round(each / oi.MILLIMETRES_PER_COUNT) % 2**16 for each in self._rolled)
        cliffs = (int(switches.cliff or self._is_over_edge(sensor)) for sensor in _CLIFFS)
        values = {
            oi.BUMPS: 2 * left + right + 0x0C * self.is_dropped,
            oi.OVERCURRENTS: 0x10 * (1 in switches.overloaded) | 0x08 * (2 in switches.overloaded),
            oi.TEMPERATURE: 75 if switches.overheated else 30,
            oi.MODE: self.mode,
            **_BATTERY,
            **dict(zip(oi.CLIFFS, cliffs, strict=True)),
            **dict(zip(oi.ENCODERS, counts, strict=True)),
            **dict(zip(oi.LIGHTS, lights, strict=True)),
        }
        known = (key for key in keys if key in oi.FORMATS)
        return {key: struct.pack(">" + oi.FORMATS[key], values.get(key, 0)) for key in known}
