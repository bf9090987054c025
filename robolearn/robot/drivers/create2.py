"""The iRobot Create 2, and its Open Interface, whose commands are not acknowledged.

The robot drives in safe mode, which stops it at a cliff or when it is lifted. It has no cliff
sensor at the back, so the driver lets it reverse only along the track that it came by.
"""

from __future__ import annotations

import cmath
import math
import struct
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from robolearn.core.errors import Fault, InputError, RobolearnError
from robolearn.core.interfaces import Reading
from robolearn.core.spec import Array, Box, Limits, Spec
from robolearn.robot.drivers.deadman import Deadman
from robolearn.robot.drivers.hardware import MAX_TEMPERATURE, HardwareRobot, closing_on_error
from robolearn.robot.drivers.serial_port import TIMEOUT, Framer, Packet, Port
from robolearn.robot.settings import DriverSettings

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

_SPACING, _POINTS = 5.0, 100  # mm between points: half a metre, after which drift adds up
_ASIDE = 10.0  # mm that it may be off its track; a Create's cliff sensors see that much further out
_RESERVE = 5.0  # mm of the track that are left for errors

_WHEELS = ("left", "right")
_DEFAULT_SPEED, _TOP_SPEED, _RESET_SPEED = 300.0, 500.0, 100.0  # mm/s
_BUMPERS, _WHEEL_DROPS, _OVERLOADS = (0x02, 0x01), (0x08, 0x04), (0x10, 0x08)  # masks, left first
_STALL_SECONDS = 1.0
_DRIVEN, _STILL = 50.0, 5.0  # mm/s: a wheel that is told more and does less has stalled
_HALF_TURN = math.pi * WHEELBASE / 2 / _RESET_SPEED  # seconds
_BRAKING_SECONDS = 0.15  # at its speed, to cover a reading's age and the way that it takes to stop
_UNWATCHED_SECONDS = 1.0  # without frames, in which someone could have carried it elsewhere
_REPEAT_SECONDS = 0.1  # between stops that it may not have heard
_STREAMED = (BUMPS, *CLIFFS, OVERCURRENTS, TEMPERATURE, CHARGERS, MODE, *ENCODERS, *LIGHTS)


def encode_wheels(left: int, right: int) -> bytes:
    return struct.pack(">Bhh", WHEELS, right, left)


def encode_stream(packets: Sequence[int]) -> bytes:
    return bytes([STREAM, len(packets), *packets])


def decode_sensors(data: bytes) -> dict[int, int] | None:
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


class Odometry:
    """Tracks the path driven, from the wheel encoders. Positions are complex numbers, in mm."""

    def __init__(self, wheelbase: float) -> None:
        self._wheelbase, self._position, self._heading = wheelbase, 0j, 0.0
        self._track = deque([self._position], _POINTS)

    def forget(self) -> None:
        self._track = deque([self._position], _POINTS)

    def roll(self, left: float, right: float, is_blocked: bool) -> None:
        """Add the distance that each wheel has rolled. Against an obstacle the wheels only slip."""
        forward, turn = (left + right) / 2, (right - left) / self._wheelbase
        forward = min(forward, 0) if is_blocked else forward
        self._position += cmath.rect(forward, self._heading + turn / 2)
        self._heading += turn
        last = self._relative(self._track[-1])
        if forward > 0 and last.real < 0 and abs(last) >= _SPACING:
            self._track.append(self._position)
        while forward < 0 and len(self._track) > 1 and self._relative(self._track[-1]).real > 0:
            self._track.pop()

    def room_behind(self) -> float:
        """Return how far it can go straight back without leaving its track."""
        room = 0.0
        for point in map(self._relative, reversed(self._track)):
            if abs(point.imag) > _ASIDE:
                break
            room = max(room, -point.real - _RESERVE)
        return room

    def _relative(self, position: complex) -> complex:
        """Return a position in the robot's frame: ahead is real, and left is imaginary."""
        return (position - self._position) * cmath.rect(1, -self._heading)


class Create2(HardwareRobot):
    """An action is the left and the right wheel's speed, in mm/s."""

    takes = ("port", "baud", "max_temperature")

    def __init__(self, settings: DriverSettings) -> None:
        super().__init__(settings)
        settings.refuse("control", "min_position", "max_position")
        self._fastest = fastest = settings.limit("max_speed", _WHEELS, _DEFAULT_SPEED)
        if not ((fastest > 0) & (fastest <= _TOP_SPEED)).all():
            raise InputError(f"The wheels cannot do {fastest} mm/s", "Keep --max-speed up to 500")
        wheels = Box((-fastest).tolist(), fastest.tolist(), "mm/s")
        seen = {"wheels": wheels, "bumpers": Box([0, 0], [1, 1]), "lights": Box([0] * 6, [1] * 6)}
        self.spec = Spec(seen, wheels, self.period)
        self.limits = Limits(max_change=settings.max_change, max_sensor_age=self._sensor_age)
        self.resets = {"random": self._go_to_random_pose}
        self._port = Port(settings.port, settings.baud or BAUD)
        self._deadman: Deadman | None = None
        self._timeout = max(0.2, 3 * self.period)  # the deadman's
        self._commanded = self._speeds = np.zeros(2)
        self._odometry, self._last_frame_at = Odometry(WHEELBASE), -math.inf
        self._sensors: dict[int, int] = {}
        self._may_be_rolling = self._may_be_moved = False
        self._closed = threading.Event()
        with closing_on_error(self._port.close):
            self._connect()
        threading.Thread(target=self._keep_stopping, daemon=True).start()

    def _connect(self) -> None:
        self._release_deadman()
        self._port.open()
        self._port.send(bytes([START]) + encode_stream(_STREAMED))
        self._await_fresh_frame()
        self._passive = self._sensors[MODE]  # 1, but some report every mode one too high

    def _await_fresh_frame(self) -> None:
        """Discard old sensor frames, and wait for one that was sent after the last command."""
        time.sleep(2 * FRAME_SECONDS)
        self._port.discard()
        self._may_be_moved |= time.monotonic() - self._last_frame_at > _UNWATCHED_SECONDS
        last, self._framer, self._sensors = self._sensors, StreamFramer(), {}
        self._last_frame_at, self._wrong_size = time.monotonic(), 0
        frames: list[dict[int, int]] = []
        while not frames:
            frames = self._listen(FRAME_SECONDS)
        if self._may_be_moved or not last:
            self._odometry.forget()
        else:
            self._follow(last, frames[0])
        self._may_be_moved = False

    def _listen(self, timeout: float = 0.0) -> list[dict[int, int]]:
        frames = [self._sensors] if self._sensors else []
        for packet in self._framer.feed(self._port.receive(timeout)):
            if (values := decode_sensors(packet.data)) and tuple(values) == _STREAMED:
                frames.append(values)
                self._sensors, self._last_frame_at = values, time.monotonic()
            else:
                self._wrong_size = len(packet.data)
        if len(frames) > 1:
            rolled = [self._follow(*pair) for pair in pairwise(frames)]
            self._speeds = np.mean(rolled, axis=0) / FRAME_SECONDS
        if time.monotonic() - self._last_frame_at > TIMEOUT:
            raise self._timeout_fault()
        return frames

    def _follow(self, before: dict[int, int], after: dict[int, int]) -> tuple[float, float]:
        """Return how far each wheel has rolled between two frames, and update the odometry."""
        counts = ((after[key] - before[key] + 2**15) % 2**16 - 2**15 for key in ENCODERS)
        left, right = (count * MILLIMETRES_PER_COUNT for count in counts)
        bumps = before[BUMPS] | after[BUMPS]
        self._odometry.roll(left, right, is_blocked=bool(bumps & sum(_BUMPERS)))
        if bumps & sum(_WHEEL_DROPS):
            self._odometry.forget()
        return left, right

    def _timeout_fault(self) -> Fault:
        if self._wrong_size and not self._sensors:
            cause = f"The Create's frames of {self._wrong_size} bytes are not laid out as asked for"
            return Fault(cause, "Its model or firmware is not one that this driver knows")
        remedy = "Press its Clean button to wake it, and check the cable and --baud"
        return Fault(f"There are no valid sensor frames on {self._port.path}", remedy)

    def _engage(self) -> None:
        if not self._port.is_plugged or time.monotonic() - self._last_frame_at > TIMEOUT:
            self._connect()  # it may have gone to sleep
        if self._deadman is None or not self._deadman.is_alive:
            self._deadman = Deadman(self._port.descriptor, encode_wheels(0, 0), self._timeout)
        self._port.send(bytes([SAFE]) + encode_wheels(0, 0))
        self._await_fresh_frame()
        self._rolled_at = np.full(2, time.monotonic())
        self._check()

    def _read(self) -> Reading:
        if time.monotonic() - self._last_frame_at > max(TIMEOUT, 2 * self.period):
            self._await_fresh_frame()
        self._listen()
        if self._engaged:
            self._check()
        sensors = self._sensors
        seen = {
            "wheels": self._speeds,
            "bumpers": [float(bool(sensors[BUMPS] & mask)) for mask in _BUMPERS],
            "lights": [sensors[key] / 4095 for key in LIGHTS],
        }
        return Reading(seen, age=time.monotonic() - self._last_frame_at)  # type: ignore[arg-type]

    def _check(self) -> None:
        sensors, now = self._sensors, time.monotonic()
        self._rolled_at[(abs(self._commanded) < _DRIVEN) | (abs(self._speeds) > _STILL)] = now
        rows = zip(_WHEELS, _WHEEL_DROPS, _OVERLOADS, self._rolled_at, strict=True)
        for wheel, drop, overcurrent, at in rows:
            if sensors[BUMPS] & drop:
                raise Fault(f"The {wheel} wheel has dropped", "Put the Create on the floor")
            if sensors[OVERCURRENTS] & overcurrent:
                raise Fault(f"The {wheel} wheel is overloaded", "Free it")
            if now - at > _STALL_SECONDS:
                raise Fault(f"The {wheel} wheel has stalled", "Free it")
        if (heat := sensors[TEMPERATURE]) >= (self.settings.max_temperature or MAX_TEMPERATURE):
            raise Fault(f"The battery is overheated, at {heat} °C", "Let it cool")
        if sensors[MODE] != self._passive + 1:
            if any(sensors[key] for key in CLIFFS):
                raise Fault("The Create is at a cliff", "Move it away from the edge")
            remedy = "Take it off its charger" if sensors[CHARGERS] else "Check its battery"
            raise Fault("The Create is not in its safe mode, and does not drive", remedy)

    def _apply(self, action: Array) -> Array:
        left, right = np.clip(action, -self._fastest, self._fastest)
        # Slowly enough to end on known floor even if only the deadman stops it.
        backwards = self._odometry.room_behind() / (self._timeout + _BRAKING_SECONDS)
        forwards = 0 if self._sensors[BUMPS] & sum(_BUMPERS) else np.inf  # it may not push
        turn = np.array([left - right, right - left]) / 2  # it is round, so it may always turn
        speeds = np.clip((left + right) / 2, -backwards, forwards) + turn
        self._drive(np.trunc(speeds / max(1, (abs(speeds) / self._fastest).max())))
        return self._commanded

    def _drive(self, speeds: Array) -> None:
        if self._deadman:
            self._deadman.feed()
        self._may_be_rolling |= bool(speeds.any())
        self._port.send(encode_wheels(*speeds.astype(int).tolist()))
        self._commanded = speeds

    def _stop(self) -> None:
        """Stop the wheels. Nothing acknowledges that, so the deadman repeats it a moment later."""
        self._may_be_moved |= self.halted()  # its encoders do not tell if someone slides it
        try:
            self._drive(np.zeros(2))
        except Fault:
            self._release_deadman()  # and with it the port, for when it is plugged in again
            raise

    def _keep_stopping(self) -> None:
        """Repeat a stop until frames show that the cable is in: unplugged, it would drive on."""
        while not self._closed.wait(_REPEAT_SECONDS):
            with self._lock, suppress(RobolearnError):
                if self._engaged or not self._may_be_rolling or self._closed.is_set():
                    continue
                if not self._port.is_plugged:
                    self._release_deadman()
                    self._port.open()
                is_connected = self._port.receive(2 * FRAME_SECONDS)
                # The first of the two may only complete a command that was cut off.
                self._port.send(2 * encode_wheels(0, 0))
                self._may_be_rolling = not is_connected

    def _go_to_random_pose(self, rng: np.random.Generator) -> None:
        """Back off a little, if it knows the floor there, and turn on the spot."""
        turn = rng.uniform(-_HALF_TURN, _HALF_TURN)
        moves = [([-1, -1], 0.5), (np.sign([-turn, turn]).tolist(), abs(turn)), ([0, 0], 0.3)]
        for wheels, seconds in moves:
            for _ in self._ticks(seconds):
                self.read()
                self.apply(np.multiply(wheels, _RESET_SPEED))

    def _release_deadman(self) -> None:
        if self._deadman:
            self._deadman.close()
            self._deadman = None

    def close(self) -> None:
        """Leave the robot in passive mode, because in safe mode it neither sleeps nor charges."""
        self._closed.set()
        with self._lock:
            self._release_deadman()
            with suppress(Fault):
                self._port.send(encode_wheels(0, 0) + bytes([PAUSE, 0, START]))
            self._port.close()
