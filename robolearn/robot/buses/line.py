"""Requests and replies over a port, asked again when they are lost or damaged."""

from __future__ import annotations

import time
from collections.abc import Iterator

from robolearn.robot.buses.framing import Framer, Packet
from robolearn.robot.buses.port import Port

PATIENCE = 0.25  # seconds of nothing usable, after which the loss counts as sustained
LEAST_ATTEMPTS = 3  # so that a stall of this machine is not taken for a loss
_STRAGGLING = 0.035  # seconds; less than a usual period, so that a tick seldom waits
_LONGEST_PACKET = 300  # bytes
_LONGEST_LATENCY = 0.02  # an FTDI adapter's 16 ms, and a little


class Line:
    """Waits for a reply about three times as long as replies have lately taken."""

    def __init__(self, port: Port, framer: type[Framer]) -> None:
        self.port, self._framer = port, framer
        self.requests = self.retries = 0
        self._latency = _LONGEST_LATENCY
        self._owed, self._asked_at = 0, 0.0  # bytes of replies that may still come

    def await_stragglers(self) -> None:
        """A request that was repeated may be answered twice. Let that pass before the next."""
        until = self._asked_at + _STRAGGLING
        while self._owed > 0 and (late := self.port.receive(until - time.monotonic())):
            self._owed -= len(late)
        self._owed = 0

    def attempts(self, patience: float = PATIENCE) -> Iterator[int]:
        self.requests += 1
        attempt, end = 0, time.monotonic() + patience
        yield attempt
        while (attempt := attempt + 1) < LEAST_ATTEMPTS or time.monotonic() < end:
            self.retries += 1
            yield attempt

    def exchange(self, request: bytes, reply_bytes: int, wait: float = 0.0) -> list[Packet]:
        """Listen until that many bytes have come, sound or not, or it is too late.

        A packet that is longer than expected is heard out. With `wait`, it is too late after just
        that many seconds.
        """
        port, data = self.port, b""
        port.discard()  # a late reply does not say what it answers
        port.send(request)
        now = self._asked_at = time.monotonic()
        due = now + port.seconds_for(len(request) + reply_bytes)
        slack = 3 * self._latency + 0.002
        deadline = now + wait if wait else due + slack
        while len(data) < reply_bytes and (more := port.receive(deadline - now)):
            data, now = data + more, time.monotonic()
        self._owed += reply_bytes - len(data)
        if len(data) < reply_bytes:
            self._latency = min(2 * self._latency, _LONGEST_LATENCY)
        else:
            self._learn(now - due)
        framer = self._framer()
        packets, extra = framer.feed(data), 0
        while framer.is_midway and extra < _LONGEST_PACKET and (more := port.receive(slack)):
            packets, extra = packets + framer.feed(more), extra + len(more)
        return packets + framer.feed(b"", ended=True) if framer.is_midway else packets

    def _learn(self, latency: float) -> None:
        self._latency += 0.2 * (min(max(latency, 0.0005), _LONGEST_LATENCY) - self._latency)
