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
Episode = list[Step]
Outcome = Literal["success", "failure", "cut", "unmarked"]
_UNLIMITED = 2**62  # bytes, so that demonstrations are never deleted


def dropped_episodes(run: Run) -> set[EpisodeId]:
    """Return the episodes that must not be learned from. This does not read the experience log."""
    path = _amendments_path(run)
    remedy = "Repair that file, or delete it and drop the episodes again with `robolearn data drop`"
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
    """Drop or restore these episodes atomically. It is safe while the run is in use."""
    amendment = {"time": round(time.time(), 3), "amendment": "drop" if dropped else "restore"}
    with _amendment_lock(run):
        already = dropped_episodes(run)
        added = [
            # A session has 64 bits, which JSON's numbers do not hold in most languages.
            json.dumps(amendment | {"session": str(session), "episode": episode})
            for session, episode in dict.fromkeys(episodes)
            if ((session, episode) in already) != dropped
        ]
        if added:
            path = _amendments_path(run)
            write_atomically(path, "\n".join([*_lines(path), *added, ""]).encode())


def _amendments_path(run: Run) -> Path:
    return run.path / "amendments.jsonl"


def _lines(path: Path) -> list[str]:
    if not path.exists():
        return [json.dumps({"format": FORMAT})]
    return list(filter(str.strip, path.read_text("utf-8-sig").splitlines()))


@contextmanager
def _amendment_lock(run: Run) -> Iterator[None]:
    """Lock the run's folder, since a recording's redo and `data drop` may happen together."""
    descriptor = os.open(run.path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@dataclass
class StoredEpisode:
    """Episodes are numbered by their first transition, so numbers stay fixed as the log grows."""

    id: EpisodeId
    steps: Episode
    is_dropped: bool
    number: int = 0


def outcome(last: Step) -> Outcome:
    """Return an episode's outcome, given its last stored step."""
    if last.is_last and last.success:
        return "success"
    if not last.is_last or (last.partial and not last.terminated):
        return "cut"
    return "unmarked" if last.success is None else "failure"


def is_imitated(last: Step) -> bool:
    """Return whether behaviour cloning should use the episode that ends with this step.

    Many tasks never report success, so a complete episode counts unless it is known to have failed.
    """
    return outcome(last) == "success" or (outcome(last) == "unmarked" and not last.partial)


def stored_spec(run: Run) -> Spec:
    if (spec := experience.read_spec(run.require().experience)) is None:
        remedy = "Give a run that has been recorded, imported or trained"
        raise InputError(f"{run} holds no experience", remedy)
    return spec


def read_episodes(run: Run, spec: Spec | None = None) -> Iterator[Episode]:
    """Yield the episodes that have not been dropped."""
    return (each.steps for each in stored_episodes(run, spec) if not each.is_dropped)


def numbered_episodes(run: Run) -> Iterator[tuple[int, Episode]]:
    """Yield the episodes that have not been dropped, with their numbers in `data list`."""
    return ((each.number, each.steps) for each in stored_episodes(run) if not each.is_dropped)


def stored_episodes(run: Run, spec: Spec | None = None) -> Iterator[StoredEpisode]:
    """Yield each run of consecutive steps that holds a transition, in the order that they end.

    The steps are converted to `spec`, or else to the spec of the run's newest steps.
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
