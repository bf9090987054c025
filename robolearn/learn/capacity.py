"""Whether the replay fits in memory, and the log that it is rebuilt from on disk."""

from __future__ import annotations

import logging
import os
import resource
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from robolearn.core.errors import InputError
from robolearn.core.spec import MAX_ROBOTS
from robolearn.data import journal
from robolearn.data.batch import WAITING_ROUNDS, Needs, Transitions
from robolearn.data.experience import SIMULATED_BYTES
from robolearn.data.preprocessing import Preprocessor
from robolearn.data.replay_buffer import ReplayBuffer, in_memory
from robolearn.data.run import Run
from robolearn.learn.transfer import DeviceFrames, Transfer

log = logging.getLogger(__name__)

_SHARE = 0.75  # of memory or disk; networks, batches and checkpoints need the rest
_RECORD_OVERHEAD = 200  # bytes
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def fit_replay(
    run: Run, preprocessor: Preprocessor, needs: Needs, log_bytes: int | None, chosen: bool
) -> int:
    """Return the replay's size. A default shrinks to fit; one that the user has `chosen` cannot."""
    on_disk = preprocessor.spec.observation_bytes + 16 * preprocessor.action_size + _RECORD_OVERHEAD
    stored = sum(path.stat().st_size for path in journal.files_in(run.experience))
    free = shutil.disk_usage(run.path).free + stored
    rooms = [
        (
            ReplayBuffer.row_bytes(preprocessor),
            memory_bytes(),
            "of memory",
            "Lower --replay-size or --image-size",
        ),
        (on_disk, free, "of free disk", "Lower --replay-size, or free some space"),
    ]
    if allowed := log_bytes or preprocessor.spec.simulated * SIMULATED_BYTES:
        remedy = "Lower --replay-size, or raise --log-gb"
        rooms.append((on_disk, allowed, "allowed to the log", remedy))
    size = rows_needed(needs)
    for row, room, what, remedy in rooms:
        fits = int(room * _SHARE // row)
        if fits < size:
            cause = (
                f"A replay of {size:,} steps needs {size * row / _SHARE / 1e9:,.3g} GB, "
                f"and there is {room / 1e9:,.3g} GB {what}"
            )
            if chosen or fits < max(2 * needs.batch_size, needs.warmup_steps):
                raise InputError(cause, remedy)
            log.warning("%s, so it will hold %s", cause, f"{fits:,}")
            size = fits
    return size


def rows_needed(needs: Needs) -> int:
    """Return how many readings the replay must hold."""
    if isinstance(needs, Transitions):
        return needs.replay_size
    waiting = 2 * needs.batch_size * (WAITING_ROUNDS + 1)  # one-step episodes take two rows
    unfinished = MAX_ROBOTS * (needs.segment_steps or 1)
    return max(needs.replay_size, waiting + unfinished)


def make_replay(preprocessor: Preprocessor, size: int, transfer: Transfer) -> ReplayBuffer:
    """Keep the frames on a GPU if that leaves it as much again for training."""
    device, needed = transfer.device, 2 * size * ReplayBuffer.row_bytes(preprocessor)
    fits = device.type == "cuda" and needed <= torch.cuda.mem_get_info(device)[0]
    if device.type == "cuda" and not fits:
        log.info("the replay is too large for the GPU, so batches are copied there as needed")
    return ReplayBuffer(preprocessor, size, partial(DeviceFrames, transfer) if fits else in_memory)


def memory_bytes() -> int:
    """Return the least of the machine's memory, its container's, and this process's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space)
    return min(limits)
