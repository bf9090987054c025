"""An emulated bus of servos, each a table of registers and a motor, in degrees and seconds."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from robolearn.robot.drivers import servo_bus as codes
from robolearn.robot.drivers.serial_port import Packet
from robolearn.robot.drivers.servo_bus import BROADCAST, Register, ServoBus
from robolearn.testing.devices import Device, EmulatorSettings, Switches

TOP_SPEED = 270.0
FULL_LOAD = 8.0  # the error at which it pushes as hard as it can
_LAG = 0.03
_SWEEP_SECONDS, _SWEEP_REQUESTS = 1.5, 60  # the least that each of the hand's three moves takes

TICK = 360 / 4096  # degrees
_LONGEST = 250  # bytes of a reply
_QUIET = 0.02  # seconds after which half a packet is given up


@dataclass
class Motor:
    position: float = 0.0
    low: float = -math.inf  # the mechanical stops
    high: float = math.inf
    powered: bool = False
    blocked: bool = False
    goal: float = 0.0
    max_speed: float = TOP_SPEED  # on the way to the goal; with an infinite goal, it spins
    speed: float = 0.0
    load: float = 0.0  # from -1 to 1

    def aim(self, seconds: float) -> float:
        """Return where it would be after that long, with nothing in its way."""
        if not self.powered:
            return self.position
        wanted = (self.goal - self.position) * -math.expm1(-seconds / _LAG)
        most = min(self.max_speed, TOP_SPEED) * seconds
        return self.position + min(max(wanted, -most), most)

    def advance(self, seconds: float) -> None:
        aim = self.aim(seconds)
        reached = self.position if self.blocked else min(max(aim, self.low), self.high)
        self.speed, self.position = (reached - self.position) / seconds, reached
        effort = self.speed / TOP_SPEED / 3 if reached == aim else (self.goal - reached) / FULL_LOAD
        self.load = min(max(effort, -1.0), 1.0)


class Hand:
    """Moves every limp joint to one stop, to the other, and to its place in `home`.

    It moves only a little for each request from the host. If it went by the clock alone, a busy
    host would miss the ends of a range, or take half a turn for a move in the other direction.
    """

    def __init__(self, motors: Sequence[Motor], home: Sequence[float]) -> None:
        pairs = zip(motors, home, strict=True)
        self._paths = [(motor, (motor.position, *_ends(motor), rest)) for motor, rest in pairs]
        self._moves = 0.0

    @property
    def is_done(self) -> bool:
        return self._moves >= 3

    def advance(self, seconds: float) -> None:
        """Move on for one request, which came that long after the one before it."""
        self._moves = min(self._moves + min(seconds / _SWEEP_SECONDS, 1 / _SWEEP_REQUESTS), 3)
        move = min(int(self._moves), 2)
        share = min(1.5 * (self._moves - move), 1)  # it lingers at each end
        for motor, path in self._paths:
            if not (motor.powered or motor.blocked):
                motor.position = path[move] + share * (path[move + 1] - path[move])


def _ends(motor: Motor) -> tuple[float, float]:
    return (motor.low, motor.high) if math.isfinite(motor.low) else (-90.0, 90.0)


class Servo(ABC):
    bus: ClassVar[type[ServoBus]]

    def __init__(self, id_: int, motor: Motor) -> None:
        self.id, self.motor, self.table = id_, motor, bytearray(256)
        self.overloaded = self.overheated = False
        self.eeprom_writes = Counter[int]()  # by address; each wears it

    def __getitem__(self, register: Register) -> int:
        return self.bus.unpack(register, self.read(register.address, register.size))

    def __setitem__(self, register: Register, value: int) -> None:
        address, size, _ = register
        self.table[address : address + size] = self.bus.pack(register, value)

    def read(self, address: int, size: int) -> bytes:
        return bytes(self.table[address : address + size])

    @abstractmethod
    def write(self, address: int, data: bytes) -> int:
        """Write to the registers, and return the error code, or 0."""

    @abstractmethod
    def answer(self, data: bytes = b"", error: int = 0) -> Packet: ...

    @abstractmethod
    def sense(self) -> None:
        """Update the registers that report the motor's state."""

    @abstractmethod
    def command_motor(self, seconds: float, quiet: float) -> None:
        """Command the motor for the next `seconds`. The bus has been idle for `quiet` seconds."""

    def other(self, code: int) -> Packet:
        """Answer an instruction that has no address."""
        return self.answer()


class Servos(Device):
    def __init__(
        self, settings: EmulatorSettings, servos: Sequence[Servo], home: Sequence[float]
    ) -> None:
        super().__init__(settings)
        self.servos: Mapping[int, Servo] = {servo.id: servo for servo in servos}
        self.motors, self._home = [servo.motor for servo in servos], home
        self._bus = servos[0].bus
        self._framer, self._quiet = self._bus.framer(), 0.0
        self._hand: Hand | None = None
        self.switch(settings)

    def switch(self, switches: Switches) -> None:
        super().switch(switches)
        self._hand = (self._hand or Hand(self.motors, self._home)) if switches.hand else None
        for id_, servo in self.servos.items():
            servo.motor.blocked = id_ in switches.stalled
            servo.overloaded = id_ in switches.overloaded
            servo.overheated = id_ in switches.overheated

    def advance(self, seconds: float) -> list[bytes]:
        self._quiet += seconds
        for servo in self.servos.values():
            servo.command_motor(seconds, self._quiet)
        self.move(seconds)
        return []

    def move(self, seconds: float) -> None:
        for motor in self.motors:
            motor.advance(seconds)

    def receive(self, data: bytes) -> list[bytes]:
        if self._quiet > _QUIET:
            self._framer = self._bus.framer()
        if self._hand:
            self._hand.advance(self._quiet)
            if self._hand.is_done:
                self.switch(self.switches.model_copy(update={"hand": False}))
        self._quiet = 0.0
        answers = (answer for packet in self._framer.feed(data) for answer in self._execute(packet))
        return [self._bus.encode(answer) for answer in answers]

    def _execute(self, packet: Packet) -> Iterator[Packet]:
        width, data = self._bus.width, packet.data
        address, size = (int.from_bytes(data[at : at + width], "little") for at in (0, width))
        rest, padding = data[2 * width :], b"\0\0" * self.switches.odd_layout
        addressed = list(self.servos) if packet.id == BROADCAST else [packet.id]
        match packet.code:
            case codes.SYNC_WRITE:
                for at in range(0, len(rest) - size, size + 1):
                    for servo in self._present(rest[at : at + 1]):
                        servo.write(address, rest[at + 1 : at + 1 + size])
            case codes.SYNC_READ | codes.READ:
                for servo in self._present(rest if packet.code == codes.SYNC_READ else addressed):
                    yield servo.answer(servo.read(address, min(size, _LONGEST)) + padding)
            case codes.WRITE:
                for servo in self._present(addressed):
                    error = servo.write(address, data[width:])
                    if packet.id != BROADCAST:
                        yield servo.answer(error=error)
            case code:
                yield from (servo.other(code) for servo in self._present(addressed))

    def _present(self, ids: Sequence[int]) -> Iterator[Servo]:
        for id_ in ids:
            if id_ in self.servos and id_ not in self.switches.silent:
                self.servos[id_].sense()
                yield self.servos[id_]
