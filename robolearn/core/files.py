"""File-system helpers: atomic writes, process locks, and a folder that may be renamed in use."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PosixPath

from robolearn.core import platform
from robolearn.core.errors import InputError, RobolearnError

PARTIAL = ".partial"
PRIVATE = 0o700


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError from writing `path` into an error with a remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise RobolearnError(
                f"The disk is full, so {path} could not be written",
                "All that was saved before is intact: free some space, then go on with --resume",
            ) from error
        raise RobolearnError(
            f"Cannot write {path}: {error.strerror}", "Check the folder and its permissions"
        ) from error


def write_atomically(
    path: Path, data: bytes | bytearray, durable: bool = True, mode: int = 0o666
) -> None:
    """Replace `path` with all of `data` or not at all. If `durable`, it survives a power loss."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(data)
                if durable:
                    file.flush()
                    platform.flush_to_disk(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            sync(path.parent)


def output_path(name: str | Path, *suffixes: str) -> Path:
    """Check that a file could be written, before starting the work that produces it."""
    path = Path(name).expanduser()
    is_named_well = not suffixes or path.suffix.lower() in suffixes
    if path.is_dir() or not (path.parent.is_dir() and is_named_well):
        kind = f"{' or '.join(suffixes)} " * bool(suffixes)
        raise InputError(f"Cannot write {path}", f"Name a {kind}file in a folder that exists")
    return path


def remove_partials(folder: Path, suffix: str) -> None:
    """Delete what killed writers left. Only the process that writes such files may call this."""
    for partial in folder.glob(f".*{suffix}.*{PARTIAL}"):
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        platform.flush_to_disk(descriptor)
    finally:
        os.close(descriptor)


class Lock:
    """A file lock that is held until `release` or until the process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o644)
        for _ in range(10):  # `holder` in another process takes the lock for an instant
            if _try_lock(descriptor, fcntl.LOCK_EX):
                self._descriptor = descriptor
                os.pwrite(descriptor, b"%-12d" % os.getpid(), 0)
                return True
            time.sleep(0.01)
        os.close(descriptor)
        return False

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def holder(self) -> int | None:
        """Return the holder's process id (0 if it has not written it yet), or None if free."""
        try:
            with self.path.open("rb") as file:
                return None if _try_lock(file.fileno(), fcntl.LOCK_SH) else int(file.read() or 0)
        except (FileNotFoundError, NotADirectoryError):
            return None


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Folder:
    """A private folder whose paths stay valid if it is renamed while in use.

    It keeps a descriptor of the folder, and asks the system for the current name whenever `path`,
    or a path derived from it, is used. Folders created inside are closed to other users.
    """

    def __init__(self, path: Path) -> None:
        self._names = [str(path)]  # every name that it has had, the current one last
        self._descriptor: int | None = None
        self._markers: list[str] = []
        self._is_closed = False
        self._lock = threading.RLock()
        self._variable = "ROBOLEARN_FOLDER_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
        self.path = _following_path_type(self)(path)
        match os.environ.get(self._variable, "").split():
            case [pid, descriptor, marker] if pid == str(os.getppid()):
                with suppress(OSError):  # failing that, it is opened by name below
                    self._descriptor = platform.open_folder_of(pid, descriptor)
                    self._markers.append(marker)
        self._locate()

    def identity(self) -> bytes:
        """Return an id that survives a rename but not a copy. Until it exists, that is its path."""
        with self._lock:
            name = self._locate()
            if self._descriptor is None:
                return bytes(Path(name).resolve())
            found = os.fstat(self._descriptor)
        return b"%d:%d" % (found.st_dev, found.st_ino)

    @contextmanager
    def in_use(self, marker: str) -> Iterator[None]:
        """Treat the folder as deleted if the file `marker` disappears, and never create it again.

        Meanwhile, child processes can find the folder by its original name.
        """
        with self._lock:
            self._locate()
            self._markers.append(marker)
        os.environ[self._variable] = f"{os.getpid()} {self._descriptor} {marker}"
        try:
            yield
        finally:
            os.environ.pop(self._variable, None)
            if not self.is_deleted:
                self._markers.remove(marker)

    @property
    def is_deleted(self) -> bool:
        """Check the markers, because `rm -r` cannot remove a folder that is being written to."""
        try:
            for marker in self._markers:
                os.stat(marker, dir_fd=self._descriptor)
        except FileNotFoundError:
            return True
        return False

    def check(self) -> None:
        if self.is_deleted:
            raise RobolearnError(
                f"The folder {self._names[-1]} was deleted, or moved to another disk, while in use",
                "If it was moved, go on from its new place; otherwise start a new run",
            )

    def adopt(self, path: Path) -> Path:
        """Return `path` so that it moves with the folder, if it is inside."""
        return type(self.path)(path.expanduser().absolute())

    def close(self) -> None:
        """Stop following renames."""
        with self._lock:
            self._markers, self._is_closed = [], True
            self._release()

    def translate(self, path: str) -> str | None:
        """Return the current location of `path`, or None if it was never inside this folder."""
        names = [name for name in self._names if f"{path}/".startswith(f"{name}/")]
        return self._locate() + path.removeprefix(max(names, key=len)) if names else None

    def _locate(self) -> str:
        with self._lock, suppress(OSError):
            if self.is_deleted:  # nothing may be written to a folder that takes its place
                return f"{self._names[-1]} (deleted)"
            if self._descriptor is not None and not _is_at(self._descriptor, self._names[-1]):
                if _is_at(self._descriptor, name := platform.current_path(self._descriptor)):
                    self._names = [*(each for each in self._names if each != name), name]
                elif not self._markers:  # it is gone, and a reader moves on to its replacement
                    self._release()
            if self._descriptor is None and not self._is_closed:
                self._descriptor = os.open(self._names[-1], os.O_DIRECTORY)
        return self._names[-1]

    def _release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _following_path_type(folder: Folder) -> type[Path]:
    """pathlib passes only the class on to derived paths, so each folder needs its own class."""

    class FollowingPath(PosixPath):
        def __str__(self) -> str:
            return folder.translate(plain := super().__str__()) or plain

        def __reduce__(self) -> tuple[type[Path], tuple[str]]:
            """A copy, as multiprocessing makes of a user's arguments, is a plain path."""
            return Path, (str(self),)

        def mkdir(self, mode: int = 0o777, parents: bool = False, exist_ok: bool = False) -> None:
            folder.check()
            is_inside = folder.translate(super().__str__())
            super().mkdir(mode & PRIVATE if is_inside else mode, parents, exist_ok)

    return FollowingPath


def _is_at(descriptor: int, name: str) -> bool:
    with suppress(OSError):
        return os.path.samestat(Path(name).stat(), os.fstat(descriptor))
    return False
