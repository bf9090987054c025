"""A dataset as columns, whichever format it came in or is going to."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from robolearn.core.errors import NewerFormatError
from robolearn.core.spec import Array, Image, Spec
from robolearn.core.step import Source
from robolearn.data.episodes import Episode

FORMAT = 1
ACTION, REWARD, TERMINATED, SOURCE, SUCCESS = "action", "reward", "terminated", "source", "success"
UNKNOWN = -1  # in the column of successes


@dataclass(frozen=True)
class Column:
    shape: tuple[int, ...]
    names: Sequence[str] = ()


@dataclass(frozen=True)
class Dataset:
    """Each episode is a mapping of arrays, with a row for each action.

    Observations have one more if `has_last_reading`: what the last action led to.

    episodes: takes the columns to read, and for cameras the size to read them at.
    roles: which column is the action, the reward and so on, by the format's conventions.
    observed: for the name of a robot's observation, the columns that it usually is.
    spec: the robot's, if robolearn wrote the dataset.
    """

    columns: Mapping[str, Column]
    episodes: Callable[[Mapping[str, Image | None]], Iterator[dict[str, Array]]]
    roles: Mapping[str, str]
    observed: Callable[[str], Sequence[str]]
    has_last_reading: bool
    rate: float | None = None
    spec: Spec | None = None


def note_of(spec: Spec) -> str:
    """Return what an export keeps of the robot, beyond what its format has room for."""
    return json.dumps({"format": FORMAT, "spec": spec.to_json()})


def spec_in(note: str) -> Spec:
    if (found := json.loads(note))["format"] != FORMAT:
        raise NewerFormatError("The dataset's note of its robot", found["format"], FORMAT)
    return Spec.from_json(found["spec"])


def outcomes(episode: Episode) -> dict[str, Array]:
    """Return the columns that have a row for each action."""
    steps = episode[1:]
    return {
        ACTION: np.array([step.applied for step in steps]),
        REWARD: np.array([step.reward for step in steps]),
        TERMINATED: np.array([step.terminated for step in steps]),
        SOURCE: np.array([Source(step.source) for step in steps], np.int64),
        SUCCESS: np.array([UNKNOWN if s.success is None else s.success for s in steps], np.int64),
    }
