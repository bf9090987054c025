"""A run's experience as episodes: reading them, dropping them, and writing new ones.

`amendments.jsonl` starts with a line that gives its format. Each further line drops or restores
the steps of one session's episode, and the last one to name an episode counts.
"""

from __future__ import annotations

import fcntl
import itertools
import json
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from robolearn.core.compatibility import check_experience
from robolearn.core.errors import InputError, NewerFormatError
from robolearn.core.files import write_atomically
from robolearn.core.spec import Spec
from robolearn.core.step import Step
from robolearn.data import experience
from robolearn.data.run import Run
from robolearn.wire import codec
from robolearn.wire.v1.learner_pb2 import Record

FORMAT = 1

EpisodeId = tuple[int, int]  # a record's session, and its step's episode

_DROPS = {"drop": True, "restore": False}


def dropped_episodes(run: Run) -> set[EpisodeId]:
    """Return those that nothing may learn from. This does not read the experience."""
    path = _path(run)
    remedy = "Mend that file, or delete it and drop the episodes again with `robolearn data drop`"
    try:
        header, *amendments = map(json.loads, _lines(path))
        if header["format"] != FORMAT:
            raise NewerFormatError(path, header["format"], FORMAT)
        latest = {
            (int(each["session"]), int(each["episode"])): _DROPS[each["amendment"]]
            for each in amendments
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is unreadable", remedy) from error
    return {episode for episode, is_dropped in latest.items() if is_dropped}


def set_dropped(run: Run, episodes: Iterable[EpisodeId], dropped: bool) -> None:
    """Drop or restore them all, or after a crash none. Safe while the run is in use."""
    amendment = {"time": round(time.time(), 3), "amendment": "drop" if dropped else "restore"}
    with _exclusive(run):
        already = dropped_episodes(run)
        added = [
            # A session has 64 bits, which JSON's numbers do not hold in most languages.
            json.dumps(amendment | {"session": str(session), "episode": episode})
            for session, episode in dict.fromkeys(episodes)
            if ((session, episode) in already) != dropped
        ]
        if added:
            write_atomically(_path(run), "\n".join([*_lines(_path(run)), *added, ""]).encode())


def _path(run: Run) -> Path:
    return run.path / "amendments.jsonl"


def _lines(path: Path) -> list[str]:
    if not path.exists():
        return [json.dumps({"format": FORMAT})]
    return list(filter(str.strip, path.read_text("utf-8-sig").splitlines()))


@contextmanager
def _exclusive(run: Run) -> Iterator[None]:
    """A recording's redo and a `data drop` may come at the same time."""
    descriptor = os.open(run.path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


Episode = list[Step]
Outcome = Literal["success", "failure", "cut", "unmarked"]

_UNLIMITED = 2**62  # bytes: nobody wants their oldest demonstrations deleted


@dataclass
class StoredEpisode:
    """Numbers follow the first transitions in the log, so they stay as the log grows."""

    id: EpisodeId
    steps: Episode
    is_dropped: bool
    number: int = 0


def outcome(last: Step) -> Outcome:
    """Say how the episode went whose last stored step this is."""
    if last.is_last and last.success:
        return "success"
    if not last.is_last or (last.partial and not last.terminated):
        return "cut"
    return "unmarked" if last.success is None else "failure"


def is_imitated(last: Step) -> bool:
    """Whether a person's steps are worth copying in the episode whose last stored step this is.

    Many tasks never tell success, so a whole episode counts unless it is known to have failed.
    """
    return outcome(last) == "success" or (outcome(last) == "unmarked" and not last.partial)


def stored_spec(run: Run) -> Spec:
    if (spec := experience.read_spec(run.require().experience)) is None:
        remedy = "Give a run that has been recorded, imported or trained"
        raise InputError(f"{run} holds no experience", remedy)
    return spec


def read_episodes(run: Run, spec: Spec | None = None) -> Iterator[Episode]:
    """Yield those that have not been dropped."""
    return (each.steps for each in stored_episodes(run, spec) if not each.is_dropped)


def numbered_episodes(run: Run) -> Iterator[tuple[int, Episode]]:
    """Yield those that have not been dropped, with the numbers that `data list` gives them."""
    return ((each.number, each.steps) for each in stored_episodes(run) if not each.is_dropped)


def stored_episodes(run: Run, spec: Spec | None = None) -> Iterator[StoredEpisode]:
    """Yield every unbroken stretch of steps that holds a transition, as it ends.

    They are converted to `spec`, or else to that of the run's newest steps.
    """
    dropped, numbers = dropped_episodes(run), itertools.count(1)
    unfinished: dict[int, StoredEpisode] = {}
    for _, session, step in experience.read_steps(run.experience, spec or stored_spec(run)):
        episode = unfinished.pop(session, None)
        if episode and step.follows(episode.steps[-1]):
            episode.steps.append(step)
            episode.number = episode.number or next(numbers)
        else:
            if episode and episode.number:
                yield episode
            name = session, step.episode
            episode = StoredEpisode(name, [step], name in dropped)
        if not step.is_last:
            unfinished[session] = episode
        elif episode.number:
            yield episode
    yield from (episode for episode in unfinished.values() if episode.number)


class EpisodeWriter:
    """Appends to a run's log. Steps are safe on disk when `write` returns."""

    def __init__(self, run: Run, spec: Spec) -> None:
        if earlier := experience.read_spec(run.experience):
            check_experience(spec, earlier, f"{run} holds another robot's steps")
        self._log = experience.ExperienceLog(run.experience, spec, _UNLIMITED)
        self.session, self._sequence = secrets.randbits(64), 0

    @property
    def steps(self) -> int:
        return self._log.safe.steps

    def write(self, episode: Sequence[Step]) -> None:
        for step in episode:
            self._sequence += 1
            own, message = self.session, codec.encode_step(step)
            record = Record(source=own, sequence=self._sequence, session=own, step=message)
            self._log.append(record, record.SerializeToString())
        self._log.sync()
        self._log.check_room()

    def close(self) -> None:
        self._log.close()
