"""The experience log: every step of a run, exactly once, in numbered journal files.

A file's first entry is a JSON header with the spec of that file's steps, the counts of all earlier
files, and how many of those steps were found `lost`. So old files can be deleted, and the
newest alone gives the count. The other entries are `Record` messages of learner.proto.
"""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from robolearn.core.compatibility import Conversion
from robolearn.core.errors import InputError
from robolearn.core.files import sync
from robolearn.core.spec import Provenance, Spec
from robolearn.core.step import Step
from robolearn.data import journal
from robolearn.wire import codec
from robolearn.wire.v1.learner_pb2 import Record
from robolearn.wire.v1.robot_pb2 import SOURCE_HUMAN

log = logging.getLogger(__name__)

SIMULATED_BYTES = 20 * 10**9

_FILE_BYTES = 2**26
_HEADER_BYTES = 2**22


@dataclass
class Counts:
    """How many transitions were ever stored, and the highest sequence number of each source."""

    steps: int = 0
    sequences: dict[int, int] = field(default_factory=dict)

    def holds(self, record: Record) -> bool:
        return record.sequence <= self.sequences.get(record.source, 0)

    def count(self, record: Record) -> None:
        self.sequences[record.source] = record.sequence
        self.steps += record.step.index > 0

    def copy(self) -> Counts:
        return Counts(self.steps, dict(self.sequences))


class OnDisk(NamedTuple):
    steps: int
    bytes: int
    deleted_steps: int  # or lost to damage


class ExperienceLog:
    """Appends to the log. Opening it truncates whatever a crash left half written.

    Beyond `max_bytes` the oldest files are deleted. With None, only a simulator's are, beyond
    `SIMULATED_BYTES`. A file with a demonstration or an intervention is never deleted.
    """

    def __init__(self, folder: Path, spec: Spec, max_bytes: int | None, steps: int = 0) -> None:
        """The count continues from at least `steps`, even if files were damaged or deleted."""
        self._folder, self.spec, self._max_bytes = folder, spec, max_bytes
        self._file_bytes = min(_FILE_BYTES, (max_bytes or SIMULATED_BYTES) // 8)
        self._writer: journal.Writer | None = None
        self._protected: set[Path] = set()
        self.written = tally(folder, repair=True)
        self._lost = max(0, steps - self.written.steps)
        if self._lost:
            log.warning("%d stored steps are no longer in %s", self._lost, folder)
            self.written.steps = steps
        self.safe = self.written.copy()
        if self._lost:
            self._writer = self._start_file()  # its header keeps the count

    def append(self, record: Record, data: bytes) -> None:
        """Store `data`, the bytes of `record`. It is safe from power loss after the next `sync`."""
        if self._writer is None or self._writer.size + len(data) > self._file_bytes:
            self._writer = self._start_file()
        self._writer.append(data)
        self.written.count(record)

    def change_spec(self, spec: Spec) -> None:
        if spec != self.spec:
            self.close()
            self.spec = spec

    def check_room(self) -> None:
        journal.check_room(self._folder.parent)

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
        header = {"spec": self.spec.to_json(), "lost": self._lost, **vars(self.written)}
        path, self._lost = journal.next_file(self._folder, max(files, default=None)), 0
        writer = journal.Writer(path, json.dumps(header).encode())
        total = self._file_bytes
        for path in reversed(files):
            total += path.stat().st_size
            if total > (self._max_bytes or SIMULATED_BYTES) and path not in self._protected:
                if self._may_delete(path):
                    path.unlink()
                else:
                    self._protected.add(path)
        return writer

    def _may_delete(self, path: Path) -> bool:
        spec = _spec(path)
        if self._max_bytes is None and not (spec and spec.simulated):
            return False
        return all(each.step.source != SOURCE_HUMAN for each in records(journal.Reader(path)))


def tally(folder: Path, repair: bool = False) -> Counts:
    """Count all that was ever stored, reading only the newest file if its header is intact."""
    files, counted = _newest(folder, steps=0)
    for path in files:
        reader = journal.Reader(path)
        for record in records(reader):
            counted.count(record)
        if repair:
            if reader.torn_bytes:
                log.warning("cut a torn tail of %d bytes off %s", reader.torn_bytes, path)
                os.truncate(path, reader.end)
            sync(path)
    return counted


def on_disk(folder: Path, stored: int | None = None) -> OnDisk:
    """Count what is still on disk, from headers where possible. `stored` saves reading a file."""
    stored = tally(folder).steps if stored is None else stored
    steps, size, before = 0, 0, {"steps": stored}
    following: Path | None = None
    for path in reversed(journal.files_in(folder)):
        with suppress(FileNotFoundError):  # deleted just now
            found = path.stat()
            header, size = _header(path), size + found.st_size
            if header and before and following in (None, journal.next_file(folder, path)):
                steps += max(0, before["steps"] - before.get("lost", 0) - header["steps"])
            else:
                steps += _count(path, found.st_mtime_ns)
            before, following = header or {}, path
    return OnDisk(steps, size, max(0, stored - steps))


def read(folder: Path, newest: int | None = None) -> Iterator[tuple[int, Record]]:
    """Yield records in order, with the run's count of transitions after each.

    Given `newest`, leave out files that are not needed for that many transitions.
    """
    return ((steps, record) for _, steps, record in _read(folder, newest))


def read_steps(
    folder: Path, spec: Spec, newest: int | None = None
) -> Iterator[tuple[int, int, Step]]:
    """Like `read`, with each record's session, and its step converted to `spec`."""
    decoder = Decoder(folder, spec)
    for path, steps, record in _read(folder, newest):
        yield steps, record.session, decoder(path, record)


class Decoder:
    """Decodes records, converting each file's own spec to one common spec."""

    def __init__(self, folder: Path, spec: Spec) -> None:
        self._folder, self._target = folder, spec
        self._path: Path | None = None
        self._source, self._convert = spec, Conversion(spec, spec)

    def __call__(self, path: Path, record: Record) -> Step:
        if path != self._path:
            self._path, source = path, self._spec_of(path)
            if source != self._source:
                self._source, self._convert = source, Conversion(source, self._target)
        return self._convert(record.session, codec.decode_record(self._source, record))

    def _spec_of(self, path: Path) -> Spec:
        """A damaged header, or one with no provenance, is taken to agree with the next."""
        later = (_spec(each) for each in journal.files_in(self._folder) if each > path)
        spec = _spec(path) or next(filter(None, later), self._target)
        if spec.provenance == Provenance():
            known = (s.provenance for s in later if s and s.provenance != spec.provenance)
            return replace(spec, provenance=next(known, spec.provenance))
        return spec


def read_spec(folder: Path) -> Spec | None:
    """Return the spec of the newest steps."""
    return next(filter(None, map(_spec, reversed(journal.files_in(folder)))), None)


def _read(folder: Path, newest: int | None) -> Iterator[tuple[Path, int, Record]]:
    files = journal.files_in(folder) if newest is None else _newest(folder, newest)[0]
    counted = Counts()
    for path in files:
        if header := _header(path):
            counted = _header_counts(header)
        reader = journal.Reader(path)
        for record in records(reader):
            counted.count(record)
            yield path, counted.steps, record
        if lost := reader.damaged_bytes + reader.torn_bytes:
            log.warning("skipped %d damaged bytes in %s", lost, path)


def _newest(folder: Path, steps: int) -> tuple[list[Path], Counts]:
    """Return the newest files that hold at least `steps` transitions, and the earlier counts."""
    files = journal.files_in(folder)
    latest, before, lost = None, None, 0
    for index in reversed(range(len(files))):
        if header := _header(files[index]):
            before = _header_counts(header)
            latest = latest or before
            if latest.steps - before.steps - lost >= steps:
                return files[index:], before
            lost += header.get("lost", 0)
    return files, before or Counts()


@lru_cache(maxsize=4096)
def _count(path: Path, changed: int) -> int:
    return sum(record.step.index > 0 for record in records(journal.Reader(path)))


def _spec(path: Path) -> Spec | None:
    return Spec.from_json(header["spec"]) if (header := _header(path)) else None


def _header_counts(header: dict[str, Any]) -> Counts:
    return Counts(header["steps"], {int(key): n for key, n in header["sequences"].items()})


def _header(path: Path) -> dict[str, Any] | None:
    entry = journal.first_entry(path, _HEADER_BYTES)
    return json.loads(entry) if entry.startswith(b"{") else None


def records(reader: journal.Reader) -> Iterator[Record]:
    """Yield a file's records, passing over its header and any entry that is not a record."""
    for _, entry in reader:
        if not entry.startswith(b"{"):
            try:
                yield codec.parse(Record, entry)
            except InputError:
                reader.damaged_bytes += len(entry)
