"""Sets up the learner's replay buffer: its size, its device, and its content after a resume."""

from __future__ import annotations

import logging
import shutil
from functools import partial
from typing import TYPE_CHECKING

import torch

from robolearn.core.errors import InputError
from robolearn.core.platform import memory_bytes
from robolearn.core.spec import MAX_ROBOTS, Spec
from robolearn.data import experience, journal
from robolearn.data.batch import MAX_QUEUED_ROLLOUTS, Needs, Transitions
from robolearn.data.episodes import dropped_episodes
from robolearn.data.preprocessing import Preprocessor
from robolearn.data.replay_buffer import ReplayBuffer, in_memory
from robolearn.data.run import Run
from robolearn.learn.gpu import DeviceFrames, Transfer

if TYPE_CHECKING:
    from robolearn.learn.prefetch import Prefetcher
    from robolearn.learn.trainer import Trainer

log = logging.getLogger(__name__)

_USABLE_SHARE = 0.75  # of memory or disk; networks, batches and checkpoints need the rest
_RECORD_OVERHEAD = 200  # bytes


def fit_replay(
    run: Run, preprocessor: Preprocessor, needs: Needs, log_bytes: int | None, chosen: bool
) -> int:
    """Return a capacity that fits in memory, and whose steps fit in the experience log.

    The default capacity shrinks to fit. One that the user has `chosen` is refused instead.
    """
    on_disk = preprocessor.spec.observation_bytes + 16 * preprocessor.action_size + _RECORD_OVERHEAD
    stored = sum(path.stat().st_size for path in journal.files_in(run.experience))
    free = shutil.disk_usage(run.path).free + stored
    row_bytes = ReplayBuffer.row_bytes(preprocessor)
    limits = [
        (row_bytes, memory_bytes(), "of memory", "Lower --replay-size or --image-size"),
        (on_disk, free, "of free disk", "Lower --replay-size, or free some space"),
    ]
    if allowed := log_bytes or preprocessor.spec.simulated * experience.SIMULATED_BYTES:
        remedy = "Lower --replay-size, or raise --log-gb"
        limits.append((on_disk, allowed, "allowed to the log", remedy))
    size = rows_needed(needs)
    for row, room, what, remedy in limits:
        fits = int(room * _USABLE_SHARE // row)
        if fits < size:
            needed = size * row / _USABLE_SHARE
            cause = (
                f"A replay buffer of {size:,} steps needs {needed / 1e9:,.3g} GB, "
                f"and there is {room / 1e9:,.3g} GB {what}"
            )
            if chosen or fits < max(2 * needs.batch_size, needs.warmup_steps):
                raise InputError(cause, remedy)
            log.warning("%s, so it will hold %s", cause, f"{fits:,}")
            size = fits
    return size


def rows_needed(needs: Needs) -> int:
    """Return how many readings the replay buffer must hold."""
    if isinstance(needs, Transitions):
        return needs.replay_size
    queued = 2 * needs.batch_size * (MAX_QUEUED_ROLLOUTS + 1)  # a one-step episode takes two rows
    unfinished = MAX_ROBOTS * (needs.segment_steps or 1)
    return max(needs.replay_size, queued + unfinished)


def make_replay(preprocessor: Preprocessor, size: int, transfer: Transfer) -> ReplayBuffer:
    """Keep the frames on the GPU if they take no more than half of its free memory."""
    device, needed = transfer.device, 2 * size * ReplayBuffer.row_bytes(preprocessor)
    fits = device.type == "cuda" and needed <= torch.cuda.mem_get_info(device)[0]
    if device.type == "cuda" and not fits:
        log.info(
            "the replay buffer is too large for the GPU, so batches are copied there as needed"
        )
    return ReplayBuffer(preprocessor, size, partial(DeviceFrames, transfer) if fits else in_memory)


def refill_replay(
    run: Run, spec: Spec, prefetcher: Prefetcher, trainer: Trainer, size: int, known_steps: int
) -> int:
    """Read the newest steps back from the experience log, and return how many were read.

    The checkpoint's normaliser has seen the first `known_steps` steps, and now sees the rest.
    """
    count, dropped = 0, dropped_episodes(run)
    for steps, session, step in experience.read_steps(run.experience, spec, newest=size):
        if (session, step.episode) in dropped:
            continue
        prefetcher.steps = steps - step.is_transition
        prefetcher.add(session, step)
        count += step.is_transition
        if steps <= known_steps:
            prefetcher.skip_round()
        elif marker := prefetcher.finished_round():
            trainer.do(marker)
    prefetcher.sampler.resume(trainer.updates)
    return count
