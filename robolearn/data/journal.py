"""Append-only files of checksummed entries, for the experience log and the server's outbox.

A file is `RLJOURNL`, a format number, then entries. An entry is a marker, its length, its CRC-32
and its bytes; numbers are 32 bits, little-endian. The marker lets a reader find the next entry
after damage, so a bad sector costs only the entries that it touches.
"""

from __future__ import annotations

import os
import shutil
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from robolearn.core import platform
from robolearn.core.errors import NewerFormatError, RobolearnError
from robolearn.core.files import write_atomically, writing

FORMAT = 1

_START = struct.Struct("<8sI")
_ENTRY = struct.Struct("<4sII")
_MAGIC, _MARKER = b"RLJOURNL", b"\xf5REC"
_FALSE_MARKERS = 1000
_RESERVE = 10**9  # bytes


class Writer:
    """Creates a journal atomically, together with its `first` entry, and appends to it."""

    def __init__(self, path: Path, first: bytes | None = None) -> None:
        self.path = path
        start = _START.pack(_MAGIC, FORMAT) + (b"" if first is None else _frame(first))
        write_atomically(path, start)
        self.size = len(start)
        self._descriptor = os.open(path, os.O_WRONLY)

    def append(self, entry: bytes) -> int:
        """Write `entry` unbuffered, so that it survives a process crash. Return its offset."""
        data, done = _frame(entry), 0
        with writing(self.path):
            while done < len(data):
                done += os.pwrite(self._descriptor, data[done:], self.size + done)
        self.size += len(data)
        return self.size - len(entry)

    def sync(self) -> None:
        with writing(self.path):
            platform.flush_to_disk(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


class Reader:
    """Yields (offset, entry) for every intact entry, and counts the damaged bytes."""

    def __init__(self, path: Path, limit: int = -1) -> None:
        with path.open("rb") as file:
            self._data = file.read(limit)
        self.end = min(len(self._data), _START.size)  # of the last intact entry so far
        self.damaged_bytes = 0  # before that
        magic, found = _START.unpack_from(self._data.ljust(_START.size)[: _START.size])
        if magic == _MAGIC and FORMAT < found < 16:  # anything else is damage
            raise NewerFormatError(path, found, FORMAT)

    @property
    def torn_bytes(self) -> int:
        """The number of bytes after the last intact entry, once the file has been read."""
        return len(self._data) - self.end

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        data, at, misses = self._data, self.end, 0
        while 0 <= at <= len(data) - _ENTRY.size and misses < _FALSE_MARKERS:
            marker, length, checksum = _ENTRY.unpack_from(data, at)
            start = at + _ENTRY.size
            plausible = marker == _MARKER and 0 < length <= len(data) - start
            if plausible and zlib.crc32(entry := data[start : start + length]) == checksum:
                self.damaged_bytes += at - self.end
                self.end = at = start + length
                misses = 0
                yield start, entry
            else:
                at, misses = data.find(_MARKER, at + 1), misses + 1


def first_entry(path: Path, longest: int) -> bytes:
    """Read only the first entry. Return empty bytes if it is damaged."""
    with path.open("rb") as file:
        start = file.read(_START.size + _ENTRY.size).ljust(_START.size + _ENTRY.size, b"\0")
    length = min(_ENTRY.unpack_from(start, _START.size)[1], longest)
    return next(iter(Reader(path, len(start) + length)), (0, b""))[1]


def check_room(folder: Path, share: float = 1.0) -> None:
    """Raise if the disk is nearly full, while the last steps and a checkpoint still fit."""
    with writing(folder):
        disk = shutil.disk_usage(folder)
    if disk.free < share * min(_RESERVE, disk.total / 20):
        raise RobolearnError(
            f"The disk of {folder} is nearly full, with {disk.free / 1e6:,.0f} MB left",
            "No step is lost. Free some space or move the run, then go on with --resume",
        )


def files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]" * 8 + ".log"))


def next_file(folder: Path, after: Path | None) -> Path:
    return folder / f"{int(after.stem) + 1 if after else 1:08d}.log"


def _frame(entry: bytes) -> bytes:
    return _ENTRY.pack(_MARKER, len(entry), zlib.crc32(entry)) + entry
