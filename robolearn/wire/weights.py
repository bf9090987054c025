"""Transfers policy weights as learner.proto describes: requested, split and reassembled."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from robolearn.core.clock import Every
from robolearn.wire.v1.learner_pb2 import WeightsPart

_PART_BYTES = 2**16  # small, so that on a slow link the receiver keeps hearing from the sender
_PARTS = 512  # at most, to fit ZeroMQ's queue
_HEARTBEAT = 0.25  # seconds


class Weights(NamedTuple):
    """A policy file, and how long a server may act with it."""

    data: bytes
    valid_until: int
    binds_realtime: bool

    def parts(self) -> Iterator[WeightsPart]:
        size = max(_PART_BYTES, len(self.data) // _PARTS)
        for offset in range(0, len(self.data), size):
            yield WeightsPart(
                offset=offset,
                size=len(self.data),
                data=self.data[offset : offset + size],
                valid_until=self.valid_until,
                binds_realtime=self.binds_realtime,
            )


@dataclass
class Subscription:
    """The sender's state for one peer. Each request is answered once, with a newer version."""

    requested: int = 0
    answered: int = 0
    version: int = -1

    def takes(self, version: int) -> bool:
        """Return whether to send this version now, and if so record it as sent."""
        if self.requested <= self.answered or self.version == version:
            return False
        self.answered, self.version = self.requested, version
        return True


class PartLost(Exception):
    """A part of the weights did not arrive, so the connection must be opened again."""


class Fetcher:
    """Requests weights and reassembles their parts, for one connection."""

    def __init__(self) -> None:
        self._request, self._heartbeat, self._rest_until = 1, Every(_HEARTBEAT), 0.0
        self._data, self._began = bytearray(), 0.0

    def due(self) -> int | None:
        """Return the number of the request, if it is time to send a Fetch."""
        if self._rest_until and time.monotonic() >= self._rest_until:
            self._request, self._rest_until = self._request + 1, 0.0
            self._heartbeat = Every(_HEARTBEAT)
        return self._request if self._heartbeat.due() else None

    def take(self, part: WeightsPart, lockstep: bool) -> Weights | None:
        """Return the weights if this part completes them."""
        if part.offset != len(self._data):
            raise PartLost
        now = time.monotonic()
        if part.offset == 0:
            self._began = now
        self._data += part.data
        if len(self._data) < part.size:
            return None
        # Rest for as long as the transfer took, so weights never take over half of a slow link.
        self._rest_until = now if lockstep or part.binds_realtime else now + (now - self._began)
        data, self._data = bytes(self._data), bytearray()
        return Weights(data, part.valid_until, part.binds_realtime)
