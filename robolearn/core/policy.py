"""The interface between whatever asks for actions and a trained network."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from robolearn.core.spec import Spec
from robolearn.core.step import Decision, Step

Memory = Any


class Policy(Protocol):
    """An immutable function from a robot's recent steps to its next action.

    All that changes is in the memory, one per robot and episode, which the caller holds. So one
    policy serves many robots, and another can take over between two steps.
    """

    @property
    def spec(self) -> Spec: ...

    def observe(self, memory: Memory | None, step: Step) -> Memory:
        """Return the memory after `step`. Pass None to start afresh, or another policy's memory."""

    def act(self, memories: Sequence[Memory], rng: np.random.Generator | None) -> list[Decision]:
        """Decide for several robots at once: exploring with `rng`, deterministic without."""
