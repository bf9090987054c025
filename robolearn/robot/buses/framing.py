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
    def size(prefix: bytes) -> int | None:
        """Return the size of the packet that starts so, or None if none does."""

    @staticmethod
    @abstractmethod
    def parse(frame: bytes) -> Packet | None:
        """Return None if the checksum is wrong."""

    def feed(self, data: bytes, ended: bool = False) -> list[Packet]:
        """Once the bytes have `ended`, what looked like the start of a long packet is none."""
        data, packets, at = self._rest + data, list[Packet](), 0
        while (start := data.find(self.header, at)) >= 0:
            prefix = data[start : start + self.prefix]
            size = self.size(prefix) if len(prefix) == self.prefix else self.prefix
            is_whole = size is not None and start + size <= len(data)
            if size is not None and not is_whole and not ended:
                self._rest = data[start:]
                return packets
            if size and is_whole and (packet := self.parse(data[start : start + size])):
                packets.append(packet)
                at = start + size
            else:
                at = start + 1
        self._rest = b"" if ended else data[max(at, len(data) - len(self.header) + 1) :]
        return packets
