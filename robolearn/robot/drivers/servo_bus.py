"""The base class of the Feetech and Dynamixel buses: numbered servos with tables of registers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import ClassVar, NamedTuple

from robolearn.core.errors import Fault
from robolearn.robot.drivers.serial_port import MIN_ATTEMPTS, Framer, Line, Packet, Port

BROADCAST = 0xFE
PING, READ, WRITE, REBOOT, SYNC_READ, SYNC_WRITE = 0x01, 0x02, 0x03, 0x08, 0x82, 0x83

_WRITE_ATTEMPTS, _READINGS = 4, 8


class Register(NamedTuple):
    address: int
    size: int
    sign_bit: int | None = None


class Reply(NamedTuple):
    error: int
    data: bytes


class ServoBus(ABC):
    framer: ClassVar[type[Framer]]
    width: ClassVar[int]  # bytes of an address, and of a size
    overhead: ClassVar[int]  # bytes of a reply besides its data

    def __init__(self, port: Port, names: Mapping[int, str]) -> None:
        self.line, self.names = Line(port, self.framer), dict(names)

    @staticmethod
    @abstractmethod
    def encode(packet: Packet) -> bytes: ...

    @staticmethod
    @abstractmethod
    def reply(packet: Packet) -> Reply | None:
        """Return the reply in a packet, or None if it is not a servo's status packet."""

    @staticmethod
    @abstractmethod
    def pack(register: Register, value: int) -> bytes: ...

    @staticmethod
    @abstractmethod
    def unpack(register: Register, data: bytes) -> int: ...

    @classmethod
    @cache
    def sync_read(cls, register: Register, ids: bytes) -> bytes:
        return cls.encode(Packet(BROADCAST, SYNC_READ, cls._span(register) + ids))

    @classmethod
    def sync_write(cls, register: Register, values: Mapping[int, int]) -> bytes:
        rows = b"".join([b"%c%b" % (id_, cls.pack(register, n)) for id_, n in values.items()])
        return cls.encode(Packet(BROADCAST, SYNC_WRITE, cls._span(register) + rows))

    def read_block(self, register: Register) -> list[Reply]:
        """Return every servo's reply, in order. Only those that failed are asked again."""
        replies: dict[int, Reply] = {}
        wrong_sizes: list[tuple[int, int]] = []
        missing = bytes(self.names)
        self.line.drain_late_replies()
        for _ in self.line.attempts():
            expected = len(missing) * (self.overhead + register.size)
            for packet in self.line.exchange(self.sync_read(register, missing), expected):
                if packet.id in missing and (reply := self.reply(packet)):
                    if len(reply.data) == register.size:
                        replies[packet.id] = reply
                    else:
                        wrong_sizes.append((packet.id, len(reply.data)))
            if len(replies) == len(self.names):
                return [replies[id_] for id_ in self.names]
            missing = bytes(id_ for id_ in missing if id_ not in replies)
        for id_, size in wrong_sizes:
            if wrong_sizes.count((id_, size)) >= MIN_ATTEMPTS:  # fewer may be damage
                cause = f"The servo {self.names[id_]} answers with {size} bytes"
                remedy = "Its model or firmware is not one that this driver knows"
                raise Fault(f"{cause}, not {register.size}", remedy)
        silent = ", ".join(self.names[id_] for id_ in missing)
        raise Fault(
            f"There is no valid answer from {silent}",
            "Check the servos' power, the cables up to the first of them, and --baud",
        )

    def sample(self, register: Register) -> list[int]:
        return [self.unpack(register, reply.data) for reply in self.read_block(register)]

    def median(self, register: Register) -> list[int]:
        """Return the median of three readings, since a bad packet can pass its checksum."""
        samples = [self.sample(register) for _ in range(3)]
        return [sorted(values)[1] for values in zip(*samples, strict=True)]

    def read(self, register: Register) -> list[int]:
        """Return a register once two readings agree, since a single one may be late or damaged."""
        values = self.sample(register)
        for _ in range(_READINGS):
            before, values = values, self.sample(register)
            if values == before:
                return values
        cause = f"Register {register.address} of the servos reads differently each time"
        raise Fault(cause, "See that no other program uses the port")

    def send(self, register: Register, values: Iterable[int]) -> None:
        """Write one value to each servo, without checking that it arrived."""
        self.line.port.send(self.sync_write(register, dict(zip(self.names, values, strict=True))))

    def write(self, register: Register, values: Iterable[int]) -> None:
        """Write one value to each servo, until each reads back as written."""
        self._write(register, list(values), [None] * len(self.names))

    def update(self, register: Register, values: Iterable[int]) -> None:
        """Write only to the servos that hold another value, which spares their EEPROM."""
        self._write(register, list(values), self.read(register))

    def cap(self, register: Register, most: Mapping[str, int]) -> None:
        """Lower a setting in those of the named servos where it is higher."""
        found = self.read(register)
        rows = zip(self.names.values(), found, strict=True)
        self._write(register, [min(has, most.get(name, has)) for name, has in rows], found)

    def write_all(self, register: Register, value: int) -> None:
        self.write(register, [value] * len(self.names))

    def _write(self, register: Register, wanted: list[int], found: Sequence[int | None]) -> None:
        for _ in range(_WRITE_ATTEMPTS):
            rows = zip(self.names, found, wanted, strict=True)
            if changes := {id_: should for id_, has, should in rows if has != should}:
                self.line.port.send(self.sync_write(register, changes))
                found = self.read(register)
            if found == wanted:
                return
        pairs = zip(self.names.values(), found, wanted, strict=True)
        name, has, should = next(row for row in pairs if row[1] != row[2])
        raise Fault(
            f"The servo {name} keeps {has} in register {register.address}, and not {should}",
            "Switch its power off and on",
        )

    @classmethod
    @cache
    def _span(cls, register: Register) -> bytes:
        return b"".join(number.to_bytes(cls.width, "little") for number in register[:2])
