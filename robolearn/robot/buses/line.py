"""Requests and replies over a port, asked again when they are lost or damaged."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator

from robolearn.robot.buses.framing import Framer, Packet
from robolearn.robot.buses.port import Port

PATIENCE = 0.25  # seconds of nothing usable, after which the loss counts as sustained
_LEAST_ATTEMPTS = 3  # so that a stall of this machine is not taken for a loss
_LONGEST_LATENCY = 0.02  # an FTDI adapter's 16 ms, and a little


class Line:
    """Waits for a reply about three times as long as replies have lately taken."""

    def __init__(self, port: Port, framer: type[Framer]) -> None:
        self.port, self._framer = port, framer
        self.requests = self.retries = 0
        self._latency = _LONGEST_LATENCY

    def attempts(self, patience: float = PATIENCE) -> Iterator[int]:
        self.requests += 1
        end = time.monotonic() + patience
        for attempt in itertools.count():
            if attempt >= _LEAST_ATTEMPTS and time.monotonic() > end:
                return
            self.retries += attempt > 0
            yield attempt

    def exchange(self, request: bytes, reply_bytes: int, wait: float = 0.0) -> Iterator[Packet]:
        """Yield packets until that many bytes have come, sound or not, or it is too late.

        With `wait`, listen for just that many seconds.
        """
        self.port.discard()  # a late reply does not say what it answers
        self.port.send(request)
        due = time.monotonic() + self.port.seconds_for(len(request) + reply_bytes)
        deadline = time.monotonic() + wait if wait else due + 3 * self._latency + 0.002
        framer = self._framer()
        while reply_bytes > 0 and (data := self.port.receive(deadline - time.monotonic())):
            reply_bytes -= len(data)
            if reply_bytes <= 0:
                self._learn(time.monotonic() - due)
            yield from framer.feed(data)
            if time.monotonic() > deadline + PATIENCE:  # it babbles
                break
        if reply_bytes > 0:
            self._latency = min(2 * self._latency, _LONGEST_LATENCY)
        yield from framer.feed(b"", ended=True)

    def _learn(self, latency: float) -> None:
        self._latency += 0.2 * (min(max(latency, 0.0005), _LONGEST_LATENCY) - self._latency)
