"""Finding whole packets in bytes that come split, damaged or among others."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple


class Packet(NamedTuple):
    id: int  # of a servo, or of a request
    code: int
    data: bytes = b""


class Framer(ABC):
    """A payload may hold the header, so after a bad packet only its first byte is dropped."""

    header: ClassVar[bytes]
    prefix: ClassVar[int]  # bytes that it takes to know a packet's size

    def __init__(self) -> None:
        self._rest = b""

    @staticmethod
    @abstractmethod
    def size(prefix: bytes) -> int:
        """Return the size of the packet that starts so, or 0 if none does."""

    @staticmethod
    @abstractmethod
    def parse(frame: bytes) -> Packet | None:
        """Return None if the checksum is wrong."""

    @property
    def is_midway(self) -> bool:
        """Whether it has the start of a packet, and not its end."""
        return bool(self._rest) and self.header.startswith(self._rest[: len(self.header)])

    def feed(self, data: bytes, ended: bool = False) -> list[Packet]:
        """Once the bytes have `ended`, what looked like the start of a long packet is none."""
        data, at = self._rest + data, 0
        packets: list[Packet] = []
        while (start := data.find(self.header, at)) >= 0:
            end = start + self.prefix
            if end <= len(data):
                end = start + self.size(data[start:end])
            if end > len(data) and not ended:
                self._rest = data[start:]
                return packets
            if start < end <= len(data) and (packet := self.parse(data[start:end])):
                packets.append(packet)
                at = end
            else:
                at = start + 1
        self._rest = b"" if ended else data[max(at, len(data) - len(self.header) + 1) :]
        return packets
