"""Where each episode is in a run's log, numbered as `robolearn data list` numbers them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from robolearn.core.errors import InputError
from robolearn.core.step import Step
from robolearn.data import journal
from robolearn.data.episodes import EpisodeId
from robolearn.wire import codec
from robolearn.wire.v1.learner_pb2 import Record
from robolearn.wire.v1.robot_pb2 import SOURCE_HUMAN


@dataclass(slots=True)
class _Part:
    """What one file holds of an episode."""

    path: Path
    starts: tuple[int, ...] = ()  # the offsets of its first two records
    records: int = 0
    reward: float = 0.0
    assisted_steps: int = 0


@dataclass(slots=True)
class IndexedEpisode:
    """An unbroken stretch of one robot's steps, whole or cut."""

    id: EpisodeId
    last_index: int
    parts: list[_Part] = field(default_factory=list)
    last: Step | None = None  # without its observation, if the log holds a last step

    @property
    def length(self) -> int:
        return sum(part.records for part in self.parts) - 1

    def records(self) -> Iterator[tuple[Path, Record]]:
        for part in self.parts:
            left = part.records
            for _, record in _read(part.path, part.starts[0]):
                if (record.session, record.step.episode) == self.id:
                    yield part.path, record
                    if not (left := left - 1):
                        break


class EpisodeIndex:
    """It reads each entry once, and keeps no pictures."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read_to: dict[Path, int] = {}
        self._sizes: dict[Path, int] = {}  # of files when they were read to their ends
        self._open: dict[int, IndexedEpisode] = {}
        self.episodes: list[IndexedEpisode] = []

    def catch_up(self, deadline: float) -> bool:
        """Return whether it got to the log's end in time."""
        files = journal.files_in(self._folder)
        if deleted := self._read_to.keys() - files:
            self._forget(deleted)
        for path in files:
            with suppress(FileNotFoundError):  # deleted just now
                if (size := path.stat().st_size) == self._sizes.get(path):
                    continue
                for end, record in _read(path, self._read_to.setdefault(path, 0)):
                    self._add(path, record)
                    self._read_to[path] = end
                    if time.monotonic() > deadline:
                        return False
                self._sizes[path] = size
        return True

    def is_newest_of_its_robot(self, episode: IndexedEpisode) -> bool:
        return self._open.get(episode.id[0]) is episode

    def _add(self, path: Path, record: Record) -> None:
        step, session = record.step, record.session
        episode, name = self._open.pop(session, None), (session, step.episode)
        if episode is None or (episode.id, episode.last_index + 1) != (name, step.index):
            episode = IndexedEpisode(name, step.index)
        elif episode.length == 0:
            self.episodes.append(episode)
        if not episode.parts or episode.parts[-1].path != path:
            episode.parts.append(_Part(path))
        part, episode.last_index = episode.parts[-1], step.index
        if part.records < 2:
            part.starts += (self._read_to[path],)
        part.records += 1
        part.reward += step.reward
        part.assisted_steps += step.source == SOURCE_HUMAN
        if step.terminated or step.truncated:
            episode.last = Step(
                *(step.episode, step.index, {}),
                terminated=step.terminated,
                truncated=step.truncated,
                partial=step.partial,
                success=step.success if step.HasField("success") else None,
                end_reason=step.end_reason,
            )
        else:
            self._open[session] = episode

    def _forget(self, deleted: set[Path]) -> None:
        for path in deleted:
            del self._read_to[path]
            self._sizes.pop(path, None)
        for episode in (*self.episodes, *self._open.values()):
            episode.parts = [part for part in episode.parts if part.path not in deleted]
        left = (episode for episode in self.episodes if episode.length > 0)
        self.episodes = sorted(left, key=_first_transition)


def _first_transition(episode: IndexedEpisode) -> tuple[str, int]:
    return [(part.path.name, start) for part in episode.parts[:2] for start in part.starts][1]


def _read(path: Path, start: int) -> Iterator[tuple[int, Record]]:
    """Yield each record from that offset on, with the offset of its end."""
    reader = journal.Reader(path)
    reader.end = max(reader.end, start)
    for _, entry in reader:
        try:
            if not entry.startswith(b"{"):  # the file's header
                yield reader.end, codec.parse(Record, entry)
        except InputError:
            continue
