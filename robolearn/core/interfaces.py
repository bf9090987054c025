"""The two interfaces that the control loop joins: a robot, and a policy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from robolearn.core.spec import Array, Limits, Spec
from robolearn.core.step import Decision, Step


@dataclass(frozen=True)
class Reading:
    """The sensors now, and what the last action earned.

    terminated: the task has ended, in success or failure, so nothing more can be earned.
    truncated: the episode is cut short, by a time limit for instance.
    age: seconds since the oldest of these sensor values was captured.
    success: whether the task is done, if the robot can tell. An episode's last reading counts.
    intervened: a person chose the last action, which `apply` returned in place of the given one.
    """

    observation: Mapping[str, ArrayLike]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    age: float = 0.0
    success: bool | None = None
    intervened: bool = False


class Robot(ABC):
    """Subclass this and pass `--robot module:Class`. All but `estop` are called from one thread."""

    spec: Spec
    limits: Limits = Limits()
    skilled_return: float | None = None  # a success earns this much, if readings do not tell

    def engage(self) -> None:  # noqa: B027 - most robots have nothing to switch on
        """Get ready to move: reconnect, switch the motors on. Called before each episode."""

    @abstractmethod
    def reset(self, seed: int | None) -> Reading:
        """Start an episode, taking as long as that needs. Given a seed, repeat its episodes."""

    @abstractmethod
    def read(self) -> Reading:
        """Return the newest sensor values, without waiting for newer ones."""

    @abstractmethod
    def apply(self, action: Array) -> ArrayLike:
        """Send `action` to the motors, and return what was really sent."""

    @abstractmethod
    def stop(self) -> None:
        """Come to rest in the way that is safe for this machine. May be called at any time."""

    def estop(self) -> None:
        """Stop at once. Called from another thread, perhaps while `reset` or `apply` is running."""
        self.stop()

    def render(self) -> Array | None:
        """Return a uint8 RGB picture for videos. Only a robot with no camera is asked."""
        return None

    def close(self) -> None:  # noqa: B027 - most robots have nothing to release
        """Release ports and cameras. Called once, after `stop`."""


Memory = Any


class EncoderPreview(NamedTuple):
    """What an encoder makes of one camera."""

    frame: Array  # as the network gets it
    keypoints: Array  # rows of y and x, from -1 to 1, and a strength
    attention: Array | None = None  # a coarse map of how much each place counts, from 0 to 1


class Policy(Protocol):
    """An immutable function from a robot's recent steps to its next action.

    All that changes is in the memory, one per robot and episode, which the caller holds. So one
    policy serves many robots, and another can take over between two steps.
    """

    @property
    def spec(self) -> Spec: ...

    def observe(self, memory: Memory | None, step: Step) -> Memory:
        """Return the memory after `step`. Pass None to start afresh, or another policy's memory."""

    def act(self, memories: Sequence[Memory], rng: np.random.Generator | None, /) -> list[Decision]:
        """Decide for several robots at once: exploring with `rng`, deterministic without."""

    def draw_ahead(self, memories: Sequence[Memory], rng: np.random.Generator, /) -> None:
        """After `act`, draw the next step's noise while no robot waits. This is optional."""

    def previews(self, memory: Memory) -> dict[str, EncoderPreview]:
        """Return each camera's frame as the encoder gets it, with its keypoints."""

    def unfamiliar_cameras(self, first: Step) -> list[str]:
        """Name the cameras whose view at an episode's start is unlike any in training."""

    def with_features(self, step: Step) -> Step:
        """Return `step` with the features of a frozen encoder, if the policy has one."""
