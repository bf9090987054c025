"""Keeps every record until the learner has it on disk: in memory at first, then in files."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from robolearn.core.errors import RobolearnError
from robolearn.core.spec import Spec
from robolearn.data import journal
from robolearn.wire import codec
from robolearn.wire.v1 import robot_pb2
from robolearn.wire.v1.learner_pb2 import Record

_SPILL_AFTER = 0.5  # seconds for which a record is kept only in memory
_FILE_BYTES = 2**24
_WINDOW_BYTES = 2**26
_MIN_IN_FLIGHT, _MAX_IN_FLIGHT = 32, 900  # records; ZeroMQ queues 1,000
_SPEC = b"spec"  # starts a file's first entry


@dataclass(slots=True)
class _Entry:
    source: int
    sequence: int
    is_transition: bool
    size: int
    data: bytes | None = None
    added: float = 0.0
    file: Path | None = None
    offset: int = 0


class Outbox:
    """A queue for one thread. It starts with the records that an earlier server left on disk."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._in_flight: deque[_Entry] = deque()
        self._unsent: deque[_Entry] = deque()
        self._in_memory: deque[_Entry] = deque()
        self._acknowledged: deque[float] = deque(maxlen=_MAX_IN_FLIGHT - _MIN_IN_FLIGHT)
        self._files = deque(journal.files_in(folder))
        self._writer: journal.Writer | None = None
        self._bytes = self._bytes_in_flight = 0
        self.spec: Spec | None = None
        self.sources: set[int] = set()
        self.transitions = 0
        for path in self._files:
            for offset, data in journal.Reader(path):
                if data.startswith(_SPEC):
                    self.spec = codec.decode_spec(codec.parse(robot_pb2.Spec, data[len(_SPEC) :]))
                else:
                    entry = self._append(codec.parse(Record, data), len(data))
                    entry.file, entry.offset = path, offset

    def __len__(self) -> int:
        return len(self._in_flight) + len(self._unsent)

    @property
    def is_empty(self) -> bool:
        """Unlike the rest, this is safe to read from any thread."""
        return not self._bytes

    def add(self, record: Record) -> None:
        data = record.SerializeToString()
        entry = self._append(record, len(data))
        entry.data, entry.added = data, time.monotonic()
        self._in_memory.append(entry)

    def _append(self, record: Record, size: int) -> _Entry:
        entry = _Entry(record.source, record.sequence, record.step.index > 0, size)
        self._unsent.append(entry)
        self.sources.add(entry.source)
        self.transitions += entry.is_transition
        self._bytes += size
        return entry

    def peek(self) -> bytes | None:
        """Return the next record to send, unless enough are in flight already.

        Enough is about what the link carried in the last second. With more, requests for weights
        would queue behind a backlog on a slow link.
        """
        while self._acknowledged and self._acknowledged[0] < time.monotonic() - 1:
            self._acknowledged.popleft()
        full = len(self._in_flight) >= _MIN_IN_FLIGHT + len(self._acknowledged)
        if full or self._bytes_in_flight >= _WINDOW_BYTES or not self._unsent:
            return None
        entry = self._unsent[0]
        if entry.file is None:
            return entry.data
        with entry.file.open("rb") as file:
            file.seek(entry.offset)
            return file.read(entry.size)

    def mark_sent(self) -> None:
        self._in_flight.append(self._unsent.popleft())
        self._bytes_in_flight += self._in_flight[-1].size

    def rewind(self) -> None:
        """Treat the records in flight as lost, so that they are sent again."""
        self._unsent.extendleft(reversed(self._in_flight))
        self._in_flight.clear()
        self._bytes_in_flight = 0

    def acknowledge(self, stored: Mapping[int, int]) -> None:
        """Forget the records up to each source's sequence number in `stored`."""
        while entries := self._in_flight or self._unsent:
            entry = entries[0]
            if entry.sequence > stored.get(entry.source, 0):
                break
            entries.popleft()
            self._acknowledged.append(time.monotonic())
            self.transitions -= entry.is_transition
            self._bytes -= entry.size
            self._bytes_in_flight -= entry.size if entries is self._in_flight else 0
            if self._in_memory and self._in_memory[0] is entry:
                self._in_memory.popleft()
        needed = entries[0].file if entries else None
        while self._files and self._files[0] != needed:
            if len(self._files) == 1:
                self._close_file()
            self._files.popleft().unlink(missing_ok=True)

    def spill(self, older_than: float = _SPILL_AFTER) -> None:
        """If the oldest record in memory has waited that long, move them all to disk."""
        if not self._in_memory or time.monotonic() - self._in_memory[0].added < older_than:
            return
        while self._in_memory:
            entry, writer = self._in_memory[0], self._file()
            entry.offset = writer.append(entry.data or b"")
            entry.file, entry.data = writer.path, None
            self._in_memory.popleft()
        writer.sync()
        journal.check_room(self._folder, share=0.5)  # a learner on this disk stops first
        if self._bytes > self._max_bytes:
            raise RobolearnError(
                f"{self._bytes / 1e9:.3g} GB of steps wait for the learner in {self._folder}",
                "They are safe: start the learner and then this server again, or raise --outbox-gb",
            )

    def close(self) -> None:
        try:
            self.spill(older_than=0)
        finally:
            self._close_file()

    def _file(self) -> journal.Writer:
        if self._writer is None or self._writer.size > _FILE_BYTES:
            assert self.spec is not None, "a robot is admitted before its first step"
            self._close_file()
            path = journal.next_file(self._folder, self._files[-1] if self._files else None)
            spec = codec.encode_spec(self.spec).SerializeToString()
            self._writer = journal.Writer(path, _SPEC + spec)
            self._files.append(path)
        return self._writer

    def _close_file(self) -> None:
        if self._writer is not None:
            self._writer.sync()
            self._writer.close()
            self._writer = None
