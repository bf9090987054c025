"""The newest policy, as one immutable version for the servers to fetch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from robolearn.data.checkpoint import Checkpoint


@dataclass(frozen=True)
class Publication:
    policy: Checkpoint
    valid_until: int

    @property
    def version(self) -> int:
        return self.policy.manifest.policy_version

    @cached_property
    def data(self) -> bytes:
        """Serialised and hashed by the thread that sends it, and only if a server asks."""
        return bytes(self.policy.to_bytes())


class Publisher:
    newest: Publication

    def __init__(self) -> None:
        self._taken = -1
        self.on_publish: Callable[[], None] = lambda: None

    def publish(self, policy: Checkpoint, valid_until: int) -> None:
        self.newest = Publication(policy, valid_until)
        self.on_publish()

    def number_above(self, version: int) -> None:
        """Never reuse a number that a checkpoint or a server has already seen."""
        self._taken = max(self._taken, version)

    def next_version(self) -> int:
        self._taken += 1
        return self._taken
