"""Requests and replies over a serial port, with time-outs, framing and retries."""

from __future__ import annotations

import errno
import os
import termios
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, NamedTuple

import serial

from robolearn.core import platform
from robolearn.core.errors import Fault, InputError, SettingsError

_BITS_PER_BYTE = 10  # with a start and a stop bit
_CLOSED = -1

TIMEOUT = 0.25  # seconds without a valid reply, after which a device counts as lost
MIN_ATTEMPTS = 3  # so that a stall of this computer is not taken for a loss
_LATE_REPLY_SECONDS = 0.035  # seconds; less than a usual period, so that a tick seldom waits
_LONGEST_PACKET = 300  # bytes
_LONGEST_LATENCY = 0.02  # an FTDI adapter's 16 ms, and a little


class Port:
    """A serial port. pyserial only configures it, because its reads are several times slower."""

    def __init__(self, path: str | None, baud: int) -> None:
        if path is None:
            raise SettingsError("No serial port is set", "Give --port; `robolearn init` finds it")
        self.path, self.baud = str(Path(path).expanduser()), baud
        self._serial: serial.Serial | None = None
        self.descriptor = _CLOSED

    def open(self) -> None:
        self.close()
        try:
            self._serial = serial.Serial(self.path, self.baud, timeout=0, exclusive=True)
        except (OSError, termios.error, ValueError, OverflowError) as error:
            raise _open_error(self.path, self.baud, error) from error
        platform.ask_for_low_latency(self._serial)
        self.descriptor = self._serial.fileno()
        self._wait_for_input = platform.input_waiter(self.descriptor)

    @property
    def is_plugged(self) -> bool:
        """Whether it is open, and its device has not gone since."""
        with suppress(Fault):
            self.discard()
        return self._serial is not None

    def send(self, data: bytes) -> None:
        try:
            if os.write(self.descriptor, data) == len(data):
                return
        except OSError:
            pass
        raise self._lost()

    def receive(self, timeout: float) -> bytes:
        """Return the bytes that have arrived, waiting up to `timeout` for the first."""
        try:
            if self._serial and not self._wait_for_input(max(timeout, 0)):
                return b""
            if data := os.read(self.descriptor, 4096):
                return data
        except OSError:
            pass
        raise self._lost()

    def discard(self) -> None:
        try:
            termios.tcflush(self.descriptor, termios.TCIFLUSH)
        except (termios.error, ValueError) as error:
            raise self._lost() from error

    def close(self) -> None:
        port, self._serial, self.descriptor = self._serial, None, _CLOSED
        if port is not None:
            port.close()

    def _lost(self) -> Fault:
        self.close()  # or the device would come back under another name
        return Fault(f"The port {self.path} is unplugged", "Plug it in again")


def _open_error(path: str, baud: int, error: Exception) -> InputError:
    match getattr(error, "errno", None):
        case errno.ENOENT:
            remedy = "Check the cable and the power; `robolearn init` lists the ports"
            return InputError(f"There is no port {path}", remedy)
        case errno.EACCES:
            remedy = "Run `sudo usermod -aG dialout $USER`, then log out and in again"
            return InputError(f"You may not open {path}", remedy)
        case errno.EAGAIN | errno.EBUSY:
            remedy = "End the other program. If it is ModemManager, see services/99-robolearn.rules"
            return InputError(f"Another program is using {path}", remedy)
    return InputError(f"{path} is not a serial port at {baud} baud", "Check --port and --baud")


class Packet(NamedTuple):
    id: int  # of a servo, or of a request
    code: int
    data: bytes = b""


class Framer(ABC):
    """Splits a byte stream into packets.

    A payload may contain the header, so after a bad packet only its first byte is dropped.
    """

    header: ClassVar[bytes]
    prefix: ClassVar[int]  # bytes that it takes to know a packet's size

    def __init__(self) -> None:
        self._rest = b""

    @staticmethod
    @abstractmethod
    def size(prefix: bytes) -> int:
        """Return the size of the packet with this prefix, or 0 if the prefix is invalid."""

    @staticmethod
    @abstractmethod
    def parse(frame: bytes) -> Packet | None:
        """Return the packet in a frame, or None if its checksum is wrong."""

    @property
    def is_mid_packet(self) -> bool:
        """Whether it has the start of a packet, and not its end."""
        return bool(self._rest) and self.header.startswith(self._rest[: len(self.header)])

    def feed(self, data: bytes, ended: bool = False) -> list[Packet]:
        """Return the complete packets so far. With `ended`, give up on an unfinished one."""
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


class Line:
    """Sends requests, and waits for a reply about three times as long as recent ones took."""

    def __init__(self, port: Port, framer: type[Framer]) -> None:
        self.port, self._framer = port, framer
        self.requests = self.retries = 0
        self.min_wait = 0.0  # seconds; a caller that has no deadline can wait longer for a reply
        self._latency = _LONGEST_LATENCY
        self._pending, self._asked_at = 0, 0.0  # bytes of replies that may still come

    def drain_late_replies(self) -> None:
        """Discard late replies before the next request, since a retry may be answered twice."""
        until = self._asked_at + _LATE_REPLY_SECONDS
        while self._pending > 0 and (late := self.port.receive(until - time.monotonic())):
            self._pending -= len(late)
        self._pending = 0

    def attempts(self, timeout: float = TIMEOUT) -> Iterator[int]:
        self.requests += 1
        attempt, end = 0, time.monotonic() + timeout
        yield attempt
        while (attempt := attempt + 1) < MIN_ATTEMPTS or time.monotonic() < end:
            self.retries += 1
            yield attempt

    def exchange(self, request: bytes, reply_bytes: int, wait: float = 0.0) -> list[Packet]:
        """Send a request, and return the packets among the next `reply_bytes` bytes.

        A packet that is longer than expected is read to its end. `wait` replaces the adaptive
        time-out by a fixed one, in seconds.
        """
        port, data = self.port, b""
        port.discard()  # a late reply does not say what it answers
        port.send(request)
        now = self._asked_at = time.monotonic()
        due = now + (len(request) + reply_bytes) * _BITS_PER_BYTE / port.baud
        slack = max(3 * self._latency + 0.002, self.min_wait)
        deadline = now + wait if wait else due + slack
        while len(data) < reply_bytes and (more := port.receive(deadline - now)):
            data, now = data + more, time.monotonic()
        self._pending += reply_bytes - len(data)
        if len(data) < reply_bytes:
            self._latency = min(2 * self._latency, _LONGEST_LATENCY)
        else:
            self._latency += 0.2 * (min(max(now - due, 0.0005), _LONGEST_LATENCY) - self._latency)
        framer = self._framer()
        packets, extra = framer.feed(data), 0
        while framer.is_mid_packet and extra < _LONGEST_PACKET and (more := port.receive(slack)):
            packets, extra = packets + framer.feed(more), extra + len(more)
        return packets + framer.feed(b"", ended=True) if framer.is_mid_packet else packets
