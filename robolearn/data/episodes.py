"""A run's experience as episodes: reading them, and writing them as a run of their own."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence

from robolearn.core.errors import InputError
from robolearn.core.spec import Spec
from robolearn.core.step import Step
from robolearn.data import experience
from robolearn.data.run import Run
from robolearn.wire import codec
from robolearn.wire.v1.learner_pb2 import Record

Episode = list[Step]

_UNLIMITED = 2**62  # bytes: nobody wants their oldest demonstrations deleted


def stored_spec(run: Run) -> Spec:
    if (spec := experience.read_spec(run.require().experience)) is None:
        remedy = "Give a run that has been recorded, imported or trained"
        raise InputError(f"{run} holds no experience", remedy)
    return spec


def read_episodes(run: Run) -> Iterator[Episode]:
    """Yield every unbroken stretch of steps that holds a transition, as it ends."""
    spec, unfinished = stored_spec(run), dict[int, Episode]()
    for _, record in experience.read(run.experience):
        step, episode = codec.decode_record(spec, record), unfinished.pop(record.session, [])
        if episode and not step.follows(episode[-1]):
            if len(episode) > 1:
                yield episode
            episode = []
        episode.append(step)
        if not step.is_last:
            unfinished[record.session] = episode
        elif len(episode) > 1:
            yield episode
    yield from (episode for episode in unfinished.values() if len(episode) > 1)


def find_episode(run: Run, session: int, number: int, ended_at: int) -> Episode:
    """Return one robot's episode, which ended when the run had about that many steps."""
    spec = stored_spec(run)
    records: list[Record] = []
    for found in experience.read_backwards(run.experience, ended_at):
        own = [each for each in found if (each.session, each.step.episode) == (session, number)]
        records = own + records
        if records and (not own or records[0].step.index == 0):
            break
    return [codec.decode_record(spec, record) for record in records]


class EpisodeWriter:
    """Appends to a run's log. An episode is safe on disk when `write` returns."""

    def __init__(self, run: Run, spec: Spec) -> None:
        earlier = experience.read_spec(run.experience)
        if earlier and (difference := spec.difference(earlier)):
            cause = f"{run} holds another robot's steps: here, {difference}"
            raise InputError(cause, "Use the same robot, or choose a new directory")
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

    def close(self) -> None:
        self._log.close()
