"""The interface between whatever asks for actions and a trained network."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from robolearn.core.spec import Array, Spec
from robolearn.core.step import Decision, Step

Memory = Any


class Sight(NamedTuple):
    """A camera's frame as a network gets it, and rows of y and x, from -1 to 1, and a strength."""

    frame: Array
    keypoints: Array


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

    def sights(self, memory: Memory) -> dict[str, Sight]:
        """Return what it makes of each camera, for a person to look at."""

    def with_features(self, step: Step) -> Step:
        """Return `step` with what a frozen encoder makes of it, if the policy has one."""
