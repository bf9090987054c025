"""Picking a run up where it ended: the newest checkpoint that is whole, and the replay."""

from __future__ import annotations

import logging

from robolearn.core.errors import InputError, NewerFormatError
from robolearn.core.spec import Spec
from robolearn.data import experience
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.episodes import dropped_episodes
from robolearn.data.run import Run
from robolearn.learn.prefetch import Prefetcher
from robolearn.learn.trainer import Trainer

log = logging.getLogger(__name__)


def last_whole_checkpoint(run: Run) -> Checkpoint | None:
    """Fall back to an older checkpoint if the newest is damaged, but never to random weights."""
    failures = []
    for path in reversed(run.checkpoints().values()):
        try:
            checkpoint = Checkpoint.load(path)
        except NewerFormatError:
            raise
        except InputError as error:
            failures.append((path, error))
            continue
        for damaged, failure in failures:
            damaged.rename(damaged.with_suffix(".damaged"))
            log.warning("%s; set it aside and went back to %s", failure.cause, path.name)
        return checkpoint
    if failures:
        raise InputError(
            f"The run has no checkpoint that is whole: {failures[0][1].cause}",
            "Put a good copy back, or delete the checkpoints to learn anew from its experience",
        )
    return None


def refill_replay(
    run: Run, spec: Spec, sampler: Prefetcher, trainer: Trainer, size: int, known_steps: int
) -> int:
    """Read the newest steps back from the log. Return how many were read.

    The checkpoint's normaliser has seen the first `known_steps` steps, and now sees the rest.
    """
    count, dropped = 0, dropped_episodes(run)
    for steps, session, step in experience.read_steps(run.experience, spec, newest=size):
        if (session, step.episode) in dropped:
            continue
        sampler.steps = steps - step.is_transition
        sampler.add(session, step)
        count += step.is_transition
        if steps <= known_steps:
            sampler.skip_round()
        elif milestone := sampler.finished_round():
            trainer.do(milestone)
    sampler.feed.settle(trainer.updates)
    return count
