"""The newest policy, as one immutable version for the servers to fetch."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from robolearn.data.checkpoint import Checkpoint


@dataclass(frozen=True)
class Publication:
    policy: Checkpoint
    package: Callable[[Checkpoint], Checkpoint]

    @property
    def version(self) -> int:
        return self.policy.manifest.policy_version

    @cached_property
    def data(self) -> bytes:
        """Packaged and serialised by the thread that sends it, and only if a server asks."""
        return bytes(self.package(self.policy).to_bytes())


class Publisher:
    """Numbers the versions from `first` on. Call `publish` before anything else."""

    newest: Publication

    def __init__(self, first: int, package: Callable[[Checkpoint], Checkpoint]) -> None:
        self._next, self._package = first, package
        self._lock = threading.RLock()
        self.on_publish: Callable[[], None] = lambda: None

    def publish(self, policy: Checkpoint) -> int:
        with self._lock:
            version, self._next = self._next, self._next + 1
            numbered = Checkpoint(replace(policy.manifest, policy_version=version), policy.tensors)
            self.newest = Publication(numbered, self._package)
        self.on_publish()
        return version

    def number_above(self, seen: int) -> None:
        """A server may have seen later numbers than the checkpoint that we restarted from."""
        with self._lock:
            if seen > self.newest.version:
                self._next = seen + 1
                self.publish(self.newest.policy)
