"""Which policy is driving. A new one is verified and warmed up, then swapped in."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from robolearn.core.compatibility import check_policy
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.interfaces import Policy
from robolearn.core.process import Shutdown
from robolearn.core.spec import Spec
from robolearn.data.checkpoint import SUFFIX, Manifest
from robolearn.policy import exported
from robolearn.policy.loading import Saved, build_policy

log = logging.getLogger(__name__)
_HISTORY = 8
_LONGEST_WAIT = 0.05


@dataclass(frozen=True)
class Loaded:
    policy: Policy
    manifest: Manifest
    name: str
    data: bytes = field(repr=False)  # its file, to keep if it is pinned
    arrived: float = field(default_factory=time.monotonic)

    @property
    def kind(self) -> object:
        return self.manifest.policy["kind"]

    def is_same(self, other: Loaded) -> bool:
        """As after a double click, which a rollback should undo whole."""
        return self.data == other.data


class PolicySlot:
    """Follows the learner's newest policy unless one is pinned. Safe to use from any thread."""

    def __init__(self, lag: int = 0, named: Collection[str | None] = ()) -> None:
        """With a `lag`, it follows that many versions behind. It may import what is `named`."""
        self._named = named
        self.lock = threading.Lock()  # held while acting: after a swap, the old policy is done
        self.answered, self._building = threading.Event(), threading.Lock()
        self.current: Loaded | None = None
        self.newest: Loaded | None = None
        self.pinned = False
        self.robot_spec: Spec | None = None
        self._offers: deque[Loaded] = deque(maxlen=lag + 1)
        self.history: deque[Loaded] = deque(maxlen=_HISTORY)

    def build(self, saved: Saved, name: str, data: bytes) -> Loaded:
        return Loaded(build_policy(saved, name, self._named), saved.manifest, name, data)

    def build_in_a_lull(self, saved: Saved, name: str, data: bytes) -> Loaded:
        """Checking a policy takes processor time, so do it when no answer is due."""
        with self._building:
            self.await_lull()
            return self.build(saved, name, data)

    def await_lull(self) -> None:
        """Return just after an answer, when there is most time before the next."""
        self.answered.clear()
        if self.answered.wait(_LONGEST_WAIT):
            time.sleep(0.001)  # for the answer to leave

    def offer(self, loaded: Loaded) -> None:
        """Take the learner's newest."""
        with self.lock:
            if self.robot_spec or self.pinned:
                self._check(loaded)
            self.newest = loaded
            self._offers.append(loaded)
            if not self.pinned:
                self.current = self._offers[0]

    def load(self, loaded: Loaded) -> Loaded:
        with self.lock:
            self._check(loaded)
            return self._switch(loaded, pinned=True)

    def pin(self) -> Loaded:
        """Keep the policy that is driving."""
        with self.lock:
            if self.current is None:
                raise InputError("No policy is driving yet", "Wait until the robot has one")
            return self._switch(self.current, pinned=True)

    def follow(self) -> Loaded:
        with self.lock:
            if self.newest is None:
                raise InputError(
                    "No learner has sent this server a policy, so there is none to follow",
                    "Start the server with --learner, and start that learner",
                )
            return self._switch(self._offers[0], pinned=False)

    def rollback(self) -> Loaded:
        """Pin the policy that was driving before the last load or follow."""
        with self.lock:
            if not self.history:
                raise InputError(
                    "There is no earlier policy to roll back to",
                    "Rollback undoes a load; to go back in training, load RUN@STEP",
                )
            self._check(self.history[-1])
            self.current, self.pinned = self.history.pop(), True
            return self.current

    def _switch(self, loaded: Loaded, pinned: bool) -> Loaded:
        if self.current is not None and not loaded.is_same(self.current):
            self.history.append(self.current)
        self.current, self.pinned = loaded, pinned
        return loaded

    def _check(self, loaded: Loaded) -> None:
        spec = self.robot_spec or (self.current.policy.spec if self.current else None)
        if spec:
            check_policy(spec, loaded.policy.spec, f"{loaded.name} was trained on another robot")


_INTERVAL = 0.25

Stamp = tuple[int, int, int]


class FolderWatch:
    """A file is tried once it has stopped changing, and again whenever it changes after that.

    So a slow copy that pauses is refused while it is incomplete, and loaded when it is whole.
    Files that were there at the start are left alone, unless they came after the time `since`.
    """

    def __init__(
        self, folder: Path, load: Callable[[Path], object], since: float = math.inf
    ) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot watch {folder}: {error.strerror}", "Name a folder") from error
        self._folder, self._load = folder, load
        self._seen = self._look()
        self._tried = {path: stamp for path, stamp in self._seen.items() if stamp[0] < since * 1e9}

    def run(self, shutdown: Shutdown) -> None:
        while not shutdown.requested:
            time.sleep(_INTERVAL)
            self.poll()

    def poll(self) -> None:
        before, self._seen = self._seen, self._look()
        steady = {path: stamp for path, stamp in self._seen.items() if before.get(path) == stamp}
        for path in sorted(steady, key=steady.__getitem__):
            if self._tried.get(path) != steady[path]:
                try:
                    self._load(path)
                except InputError as error:
                    log.warning("kept the running policy: %s", error)
                except RobolearnError as error:
                    log.warning("%s", error)
        self._tried = steady

    def _look(self) -> dict[Path, Stamp]:
        stamps = {}
        for path in self._folder.glob("[!.]*"):
            if path.suffix.lower() in (SUFFIX, exported.SUFFIX):
                with suppress(OSError):
                    found = path.stat()
                    stamps[path] = (found.st_ctime_ns, found.st_size, found.st_ino)
        return stamps
