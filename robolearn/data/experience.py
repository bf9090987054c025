"""The experience log: every step of a run, exactly once, in numbered journal files.

A file's first entry is a JSON header with the robot's spec and the tally of all earlier files, so
the oldest files can be deleted and the newest alone gives the count. The other entries are
`Record` messages as learner.proto defines them.
"""

from __future__ import annotations

import bisect
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robolearn.core.errors import InputError
from robolearn.core.files import sync
from robolearn.core.spec import Spec
from robolearn.data import journal
from robolearn.wire import codec
from robolearn.wire.v1.learner_pb2 import Record

log = logging.getLogger(__name__)

_FILE_BYTES = 2**26
_HEADER_BYTES = 2**22
_FILES_SEARCHED = 16


@dataclass
class Tally:
    """How many transitions were ever stored, and the highest sequence number of each source."""

    steps: int = 0
    sequences: dict[int, int] = field(default_factory=dict)

    def holds(self, record: Record) -> bool:
        return record.sequence <= self.sequences.get(record.source, 0)

    def count(self, record: Record) -> None:
        self.sequences[record.source] = record.sequence
        self.steps += record.step.index > 0

    def copy(self) -> Tally:
        return Tally(self.steps, dict(self.sequences))


class ExperienceLog:
    """The writing side. Opening it cuts off what a crash left half written."""

    def __init__(self, folder: Path, spec: Spec, max_bytes: int, steps: int = 0) -> None:
        """`steps` is where to count on from if the files have been deleted."""
        self._folder, self._spec, self._max_bytes = folder, spec, max_bytes
        self._file_bytes = min(_FILE_BYTES, max_bytes // 8)
        self._writer: journal.Writer | None = None
        self.written = tally(folder, repair=True)
        if not journal.files_in(folder):
            self.written.steps = steps
        self.safe = self.written.copy()

    def append(self, record: Record, data: bytes) -> None:
        """Store `data`, the bytes of `record`. It is safe from power loss after the next `sync`."""
        if self._writer is None or self._writer.size + len(data) > self._file_bytes:
            self._writer = self._start_file()
        self._writer.append(data)
        self.written.count(record)

    def sync(self) -> None:
        if self._writer is not None:
            self._writer.sync()
        self.safe = self.written.copy()

    def close(self) -> None:
        self.sync()
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _start_file(self) -> journal.Writer:
        self.close()
        files = journal.files_in(self._folder)
        header = json.dumps({"spec": self._spec.to_json(), **vars(self.written)}).encode()
        writer = journal.Writer(journal.next_file(self._folder, max(files, default=None)), header)
        total = self._file_bytes
        for path in reversed(files):
            total += path.stat().st_size
            if total > self._max_bytes:
                path.unlink()
        return writer


def tally(folder: Path, repair: bool = False) -> Tally:
    """Count all that was ever stored, reading only the newest file if its header is intact."""
    files, counted = _newest(folder, steps=0)
    for path in files:
        reader = journal.Reader(path)
        for record in _records(reader):
            counted.count(record)
        if repair:
            if reader.torn_bytes:
                log.warning("cut a torn tail of %d bytes off %s", reader.torn_bytes, path)
                os.truncate(path, reader.end)
            sync(path)
    return counted


def read(folder: Path, newest: int | None = None) -> Iterator[tuple[int, Record]]:
    """Yield records in order, with the run's count of transitions after each.

    Given `newest`, leave out files that are not needed for that many transitions.
    """
    files = journal.files_in(folder) if newest is None else _newest(folder, newest)[0]
    counted = Tally()
    for path in files:
        counted = _tally_before(path) or counted
        reader = journal.Reader(path)
        for record in _records(reader):
            counted.count(record)
            yield counted.steps, record
        if lost := reader.damaged_bytes + reader.torn_bytes:
            log.warning("skipped %d damaged bytes in %s", lost, path)


def read_backwards(folder: Path, steps: int) -> Iterator[list[Record]]:
    """Yield the records of a few files, going back from just past that count of transitions."""
    files = journal.files_in(folder)
    last = bisect.bisect(files, steps, key=lambda path: (_tally_before(path) or Tally()).steps)
    for path in reversed(files[max(0, last - _FILES_SEARCHED) : last + 1]):
        yield list(_records(journal.Reader(path)))


def read_spec(folder: Path) -> Spec | None:
    headers = filter(None, map(_header, journal.files_in(folder)))
    return next((Spec.from_json(header["spec"]) for header in headers), None)


def _newest(folder: Path, steps: int) -> tuple[list[Path], Tally]:
    """Return the last files, which hold at least `steps` transitions, and the tally before them."""
    files = journal.files_in(folder)
    latest, before = None, None
    for index in reversed(range(len(files))):
        if before := _tally_before(files[index]):
            latest = latest or before
            if latest.steps - before.steps >= steps:
                return files[index:], before
    return files, before or Tally()


def _tally_before(path: Path) -> Tally | None:
    if (header := _header(path)) is None:
        return None
    sequences = {int(source): number for source, number in header["sequences"].items()}
    return Tally(header["steps"], sequences)


def _header(path: Path) -> dict[str, Any] | None:
    _, entry = next(iter(journal.Reader(path, _HEADER_BYTES)), (0, b""))
    return json.loads(entry) if entry.startswith(b"{") else None


def _records(reader: journal.Reader) -> Iterator[Record]:
    for _, entry in reader:
        if not entry.startswith(b"{"):
            try:
                yield codec.parse(Record, entry)
            except InputError:
                reader.damaged_bytes += len(entry)
