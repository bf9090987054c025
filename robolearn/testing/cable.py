"""A pseudo-terminal that is like a USB serial adapter: late, in pieces, and sometimes wrong."""

from __future__ import annotations

import math
import os
import random
import select
import termios
import time
import tty
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from robolearn.core.errors import InputError
from robolearn.testing.devices.device import Switches

_BITS_PER_BYTE = 10


class Cable:
    def __init__(self, baud: int, links: Sequence[Path], seed: int | None) -> None:
        self._speed = getattr(termios, f"B{baud}", None)
        if self._speed is None:
            raise InputError(f"A terminal has no speed of {baud} baud", "Give one such as 57600")
        self._byte_seconds, self._links = _BITS_PER_BYTE / baud, links
        self._rng = random.Random(seed)
        self._pieces: deque[tuple[float, bytes]] = deque()
        self._ends: tuple[int, ...] = ()
        self._free_at = 0.0
        for link in links:
            if link.exists() and not link.is_symlink():
                raise InputError(f"{link} exists already", "Give --link another path")
        self.plug()

    def plug(self) -> None:
        if self._ends:
            return
        self._ends = ours, theirs = os.openpty()  # theirs stays open, or ours would hang up
        tty.setraw(theirs)
        os.set_blocking(ours, False)
        self.path = os.ttyname(theirs)
        self._set_up = termios.tcgetattr(theirs)[5]
        for link in self._links:
            try:
                link.unlink(missing_ok=True)
                link.symlink_to(self.path)
            except OSError as error:
                cause = f"Cannot make the link {link}: {error.strerror}"
                raise InputError(cause, "Give --link another path") from error

    def unplug(self) -> None:
        for link in self._links:
            link.unlink(missing_ok=True)
        for end in self._ends:
            os.close(end)
        self._ends = ()
        self._pieces.clear()

    def receive(self, timeout: float) -> bytes:
        """Wait for the host, meanwhile delivering what is due. At the wrong speed, hear nothing."""
        due = self._pieces[0][0] if self._pieces else math.inf
        timeout = max(0.0, min(timeout, due - time.monotonic()))
        is_ready = select.select(self._ends[:1], [], [], timeout)[0]
        while self._pieces and self._pieces[0][0] <= time.monotonic():
            with suppress(BlockingIOError):  # nobody has read for a while
                os.write(self._ends[0], self._pieces.popleft()[1])
        if not is_ready:
            return b""
        data = os.read(self._ends[0], 4096)
        self._free_at = max(self._free_at, time.monotonic()) + len(data) * self._byte_seconds
        return data if termios.tcgetattr(self._ends[1])[5] in (self._speed, self._set_up) else b""

    def send(self, packets: Sequence[bytes], switches: Switches) -> None:
        rng, data = self._rng, bytearray()
        for packet in packets:
            data += packet
            if rng.random() < switches.corrupt:
                data[-1 - rng.randrange(len(packet))] ^= 1 << rng.randrange(8)
        if not (data and self._ends):
            return
        start = max(self._free_at, time.monotonic())
        self._free_at = start + len(data) * self._byte_seconds
        cuts = sorted({0, len(data), *rng.choices(range(len(data)), k=switches.fragments - 1)})
        for begin, end in pairwise(cuts):
            due = start + end * self._byte_seconds + switches.latency
            self._pieces.append((due, bytes(data[begin:end])))
