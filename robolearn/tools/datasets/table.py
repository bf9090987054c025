"""A format-independent view of a dataset as columns, and the rules for how its episodes end."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from robolearn.core.errors import NewerFormatError
from robolearn.core.spec import Array, Spec
from robolearn.core.step import Source
from robolearn.data.episodes import Episode
from robolearn.tools.datasets.resample import FrameTransform

FORMAT = 2  # in format 1, LeRobot's next.done left out the time-outs
ACTION, REWARD, SUCCESS = "action", "reward", "success"
TERMINATED, TRUNCATED, DONE = "terminated", "truncated", "done"  # done is either of the two
SOURCE, INTERVENED, HUMAN_ACTION = "source", "intervened", "human_action"
PARTIAL, SKIPPED = "partial", "skipped_ticks"
UNKNOWN = -1  # in the column of successes

Rows = dict[str, Array]
_NEAR_TIME_LIMIT = 0.95  # of the longest episode; lengths vary a little under a limit in seconds
_FLAGS = {DONE, TERMINATED, TRUNCATED, PARTIAL}


@dataclass(frozen=True)
class Column:
    shape: tuple[int, ...]
    names: Sequence[str] = ()
    bounds: tuple[Array, Array] | None = None  # the lows and highs that the dataset declares
    holds_positions: bool = False  # its names say that it has joint positions, or goals for them
    is_legacy: bool = False  # it was recorded under LeRobot's old calibration format


class Metadata(NamedTuple):
    """What an export stores beyond the fields of its format."""

    spec: Spec
    end_reasons: Sequence[str] = ()

    def dumps(self) -> str:
        spec, reasons = self.spec.to_json(), list(self.end_reasons)
        return json.dumps({"format": FORMAT, "spec": spec, "end_reasons": reasons})

    @classmethod
    def loads(cls, text: str) -> Metadata:
        if (found := json.loads(text))["format"] not in (1, FORMAT):
            raise NewerFormatError("The dataset's robolearn metadata", found["format"], FORMAT)
        return cls(Spec.from_json(found["spec"]), list(map(str, found.get("end_reasons", ()))))


@dataclass(frozen=True)
class Dataset:
    """A dataset in any format. Each episode is a mapping of arrays, with a row for each action.

    Observations have one more row if the dataset holds the final observation.

    episodes: takes the columns to read, and for each camera how to crop and resize it.
    roles: the columns that may be the action, the reward and so on, the likeliest first.
    observed: for the name of a robot's observation, the columns that it usually is.
    metadata: present if robolearn exported the dataset.
    """

    columns: Mapping[str, Column]
    episodes: Callable[[Mapping[str, FrameTransform | None]], Iterator[Rows]]
    roles: Mapping[str, Sequence[str]]
    observed: Callable[[str], Sequence[str]]
    rate: float | None = None
    metadata: Metadata | None = None
    is_lerobot: bool = False

    def origin(self, column: str) -> str:
        """Return the name of the observation that robolearn exported as `column`, if any."""
        names = self.metadata.spec.observations if self.metadata else ()
        return next((name for name in names if column in self.observed(name)), "")


def outcomes(episode: Episode) -> Rows:
    """Return the columns that have a row for each action."""
    steps, last = episode[1:], episode[-1]
    is_last = np.arange(len(steps)) == len(steps) - 1
    return {
        ACTION: np.array([step.applied for step in steps]),
        REWARD: np.array([step.reward for step in steps]),
        TERMINATED: is_last & last.terminated,
        TRUNCATED: is_last & (not last.terminated),
        SOURCE: np.array([Source(step.source) for step in steps], np.int64),
        SUCCESS: np.array([UNKNOWN if s.success is None else s.success for s in steps], np.int64),
        PARTIAL: is_last & (last.partial or not last.is_last),
        SKIPPED: np.array([step.skipped_ticks for step in steps], np.int64),
    }


@dataclass(frozen=True)
class Ending:
    terminated: bool
    success: bool | None
    partial: bool
    reason: str


def split(outcomes: Rows, observations: Rows) -> Iterator[Rows]:
    """Split the rows wherever a flag ends an episode. `outcomes` has a row for each action."""
    count, start = len(outcomes[ACTION]), 0
    flags = np.zeros(count, bool)
    for role in outcomes.keys() & {DONE, TERMINATED, TRUNCATED}:
        flags |= outcomes[role] > 0
    for stop in (np.flatnonzero(flags[:-1] & ~flags[1:]) + 1).tolist():
        yield {name: values[start:stop] for name, values in (observations | outcomes).items()}
        start = stop
    # LeRobot's evaluation and its PushT data add the final observation, in a copy of the last row.
    stop = count - (flags[start:].sum() == 2)
    seen = {name: values[start : stop + 1] for name, values in observations.items()}
    yield seen | {name: values[start:stop] for name, values in outcomes.items()}


def read_endings(episodes: Sequence[Rows], assume_success: bool, any_row: bool) -> list[Ending]:
    """Work out for each episode whether it terminated or was truncated, and if it succeeded.

    With `any_row` a success counts anywhere in an episode, and otherwise only in its last row.
    """
    lengths = [len(rows[ACTION]) for rows in episodes]
    longest = max(lengths)
    is_limit = lengths.count(longest) > 1
    endings = []
    for rows, length, success in zip(episodes, lengths, _successes(episodes, any_row), strict=True):
        flag = {role: bool(rows[role][-1] > 0) for role in rows.keys() & _FLAGS}
        partial = flag.get(PARTIAL, False)
        timed_out = flag.get(TRUNCATED, False)
        if assume_success and success is None and not partial:
            terminated = success = True
        elif TERMINATED in flag:
            terminated = flag[TERMINATED]
        else:
            is_done = flag.get(DONE, bool(success))
            if TRUNCATED not in flag:
                # One time limit ends them all, so only the longest episodes can have met it.
                is_longest = is_limit and length == longest
                is_near = length >= _NEAR_TIME_LIMIT * longest
                timed_out = is_done and (is_longest if success else is_near)
            terminated = is_done and not timed_out
        if terminated:
            reason = {True: "success", False: "failure", None: "terminated"}[success]
        else:
            reason = "time limit" if timed_out and not partial else "end of the recording"
        endings.append(Ending(terminated, success, partial, reason))
    return endings


def _successes(episodes: Sequence[Rows], any_row: bool) -> list[bool | None]:
    if SUCCESS in episodes[0]:
        flags = [rows[SUCCESS].max() if any_row else rows[SUCCESS][-1] for rows in episodes]
        return [bool(each) if each >= 0 else None for each in flags]
    if REWARD in episodes[0] and _is_sparse_success_reward(episodes):
        return [bool(rows[REWARD].any()) for rows in episodes]
    return [None] * len(episodes)


def _is_sparse_success_reward(episodes: Sequence[Rows]) -> bool:
    """HIL-SERL and gym-hil store no success flag, only a reward that goes from 0 to 1."""
    rewards = [rows[REWARD] for rows in episodes]
    rewarded = [each for each in rewards if each.any()]
    is_binary = all(np.isin(each, (0, 1)).all() for each in rewarded)
    return is_binary and 2 * sum(each[0] < each[-1] for each in rewarded) > len(rewarded)
