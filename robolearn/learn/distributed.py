"""Data-parallel training: several learners, each with a shard, keep one set of weights.

They meet before every update. All see each other's new readings, so their normalisers agree, and
then all train on a batch of their own and average the gradients. The first one leads: the others
take its settings, and its state whenever they may have drifted apart.
"""

from __future__ import annotations

import hashlib
import json
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from robolearn.algos.base import Algorithm
from robolearn.algos.optim import AllReduce
from robolearn.core.errors import InputError, RobolearnError, describe
from robolearn.core.files import write_atomically
from robolearn.core.settings import LIVE
from robolearn.data.batch import ArrayGroup, Batch, NewData, Rollout
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.preprocessing import Inputs
from robolearn.learn.prefetch import Prefetcher, StepMarker
from robolearn.learn.trainer import Trainer
from robolearn.nets.encoders import Standardise

log = logging.getLogger(__name__)

_c10d: Any = torch.distributed  # its types vary with how torch was built
_PATIENCE = timedelta(seconds=60)  # with a member that hangs; one that dies is noticed at once
_MOST_FAILURES = 3  # in a row to connect or to average, among the very same processes


class MemberLost(Exception):
    """A member has left."""


class ProcessGroup(AllReduce):
    """Members find each other through a folder that all can write to.

    Each leaves a random ticket there, and a hash of all the tickets that it has seen. Equal hashes
    can only come from members that are alive and waiting, and they name the meeting place.
    """

    def __init__(self, folder: Path, rank: int, size: int, host: str, device: torch.device) -> None:
        self._folder, self._host, self._device = folder, host, device
        self.rank, self.size = rank, size
        self.share, self.rows = 1 / size, 0  # of all members' rows in this update, and their number
        self._process, self._members = secrets.token_hex(8), ""
        self._failures: Counter[str] = Counter()
        self.leave()

    @property
    def is_formed(self) -> bool:
        return self._gloo is not None

    def leave(self) -> None:
        self._gloo: Any = None
        self._nccl: Any = None
        self._ticket, self._noted = f"{self._process}-{secrets.token_hex(8)}", ""

    def try_to_form(self) -> bool:
        """Return at once unless all members are waiting."""
        notes = [self._read(rank) for rank in range(self.size)]
        tickets = [self._ticket if rank == self.rank else n[0] for rank, n in enumerate(notes)]
        name = hashlib.sha256(" ".join(tickets).encode()).hexdigest()[:16]
        if name != self._noted:
            write_atomically(self._note(self.rank), f"{self._ticket} {name}".encode(), False)
            self._noted = name
        elif all(seen == name for _, seen in notes):
            self._members = " ".join(ticket.partition("-")[0] for ticket in tickets)
            self._counted(lambda: self._connect(self._folder / f"{name}.store"))
        return self.is_formed

    def _note(self, rank: int) -> Path:
        return self._folder / f"{rank}.ticket"

    def _read(self, rank: int) -> tuple[str, str]:
        with suppress(OSError):
            ticket, _, seen = self._note(rank).read_text().partition(" ")
            return ticket, seen
        return "", ""

    def _connect(self, place: Path) -> None:
        store = _c10d.FileStore(str(place), self.size)
        store.set_timeout(_PATIENCE)
        gloo = _c10d.ProcessGroupGloo
        options = gloo._Options()  # init_process_group() cannot be told which address to listen on
        options._devices, options._timeout = [gloo.create_device(hostname=self._host)], _PATIENCE
        self._gloo = gloo(store, self.rank, self.size, options)
        gpus = self.gather(_gpu_id(self._device))
        if all(gpus) and len(set(gpus)) == self.size:  # NCCL needs a GPU for each member
            nccl = self._try_nccl(_c10d.PrefixStore("nccl", store))
            self._nccl = nccl if self.least(int(nccl is not None)) else None

    def _try_nccl(self, store: Any) -> Any:
        try:
            options = _c10d.ProcessGroupNCCL.Options()
            options._timeout = _PATIENCE
            nccl = _c10d.ProcessGroupNCCL(store, self.rank, self.size, options)
            nccl.allreduce([torch.zeros(1, device=self._device)]).wait()  # it connects only now
        except RuntimeError as error:
            log.warning("NCCL failed (%s); averaging over gloo", describe(error).splitlines()[0])
            return None
        return nccl

    def gather(self, data: bytes) -> list[bytes]:
        """Return what each member gave, by rank."""
        sizes = [int(size) for size in self._gather(torch.tensor([len(data)]))]
        padded = bytearray(data.ljust(max(1, *sizes), b"\0"))
        parts = self._gather(torch.frombuffer(padded, dtype=torch.uint8))
        return [part[:size].numpy().tobytes() for part, size in zip(parts, sizes, strict=True)]

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        self._checked(lambda: self._gloo.allgather([parts], [tensor]).wait())
        return parts

    def mean(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        flat = torch.cat([tensor.detach().flatten() for tensor in tensors]) * self.share
        backend, flat = (self._gloo, flat.cpu()) if self._nccl is None else (self._nccl, flat)
        self._counted(lambda: backend.allreduce([flat]).wait())
        self._failures.clear()
        parts = flat.to(self._device).split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def std_mean(self, values: Tensor) -> tuple[Tensor, Tensor]:
        [mean] = self.mean([values.mean()])
        [variance] = self.mean([(values - mean).square().mean()])
        return (variance * self.rows / (self.rows - 1)).sqrt(), mean

    def least(self, count: int) -> int:
        return int(min(self._gather(torch.tensor([count]))))

    def _checked(self, call: Callable[[], object]) -> None:
        try:
            call()
        except RuntimeError as error:
            raise MemberLost(describe(error).splitlines()[0]) from None

    def _counted(self, call: Callable[[], object]) -> None:
        """A member that died comes back as another process. If none did, nothing will change."""
        try:
            self._checked(call)
        except MemberLost as error:
            self._failures[self._members] += 1
            if self._failures[self._members] < _MOST_FAILURES:
                raise
            raise RobolearnError(
                f"The learners failed to work together {_MOST_FAILURES} times in a row ({error})",
                "See that each can reach the others' --listen addresses, and resume",
            ) from None


def _gpu_id(device: torch.device) -> bytes:
    """Indices would not do, since they differ between machines and with CUDA_VISIBLE_DEVICES."""
    is_usable = device.type == "cuda" and _c10d.is_nccl_available()
    return str(torch.cuda.get_device_properties(device).uuid).encode() if is_usable else b""


_IDLE_AFTER = 3.0  # seconds without a step, after which the others do not wait for a shard
_WAIT = 0.02  # seconds for work of its own, before each meeting
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Batch, Rollout, NewData)}


class _Note(NamedTuple):
    updates: int
    rows: int  # of the batch that it holds
    is_idle: bool
    has_readings: bool
    settings: dict[str, Any]


class DataParallel:
    def __init__(
        self, group: ProcessGroup, algorithm: Algorithm, trainer: Trainer, sampler: Prefetcher
    ) -> None:
        if not algorithm.shares_updates or algorithm.reward_source is not None:
            raise InputError(
                "This algorithm cannot be spread over several learners",
                "Use one learner; or sac-rad, ddpg, ppo, dppo or a3c, with the robot's own reward",
            )
        algorithm.join(group)
        self._group, self._algorithm, self._trainer = group, algorithm, trainer
        self._sampler, self._device = sampler, next(algorithm.parameters()).device
        settings = type(algorithm.config).model_fields
        self._live = {key for key, field in settings.items() if LIVE in field.metadata}
        self._running_figures = running_figures(algorithm)
        self._batch: Any = None
        self._milestone: StepMarker | None = None
        self._steps, self._grew = sampler.steps, time.monotonic()
        self._is_behind_others, self.leave = False, group.leave

    @property
    def waiting_for(self) -> str | None:
        return None if self._group.is_formed else "the other learners"

    def turn(self) -> None:
        try:
            if self._group.is_formed:
                self._meet()
            elif self._group.try_to_form():
                self._follow_the_leader()
                log.info("training as learner %d of %d", self._group.rank + 1, self._group.size)
            else:
                time.sleep(_WAIT)
        except MemberLost as error:
            log.info("another learner has left; waiting for it to come back (%s)", error)
            self._group.leave()

    def _meet(self) -> None:
        self._take_work()
        notes = [_Note(*json.loads(note)) for note in self._group.gather(self._note())]
        if len({note.updates for note in notes}) > 1:  # one has gone back to a checkpoint
            self._follow_the_leader()
            return
        if (config := self._algorithm.config).model_dump(include=self._live) != notes[0].settings:
            self._trainer.retune(config.model_copy(update=notes[0].settings), self._sampler.feed)
        if any(note.has_readings for note in notes):
            self._share_readings()
        rows = [note.rows for note in notes]
        goes_ahead = any(rows) and all(note.rows or note.is_idle for note in notes)
        self._is_behind_others = goes_ahead and self._batch is None
        if goes_ahead:
            self._update(rows)

    def _take_work(self) -> None:
        if self._batch is not None or self._milestone is not None:
            return
        work = self._sampler.take(0 if self._is_behind_others else _WAIT)
        if isinstance(work, StepMarker):
            self._milestone = work
        elif work is not None:
            self._batch = self._sampler.feed.admit(work, self._trainer.updates)
            if self._batch is None:
                self._sampler.tensor_queue.task_done()

    def _note(self) -> bytes:
        if self._sampler.steps != self._steps:
            self._steps, self._grew = self._sampler.steps, time.monotonic()
        note = _Note(
            self._trainer.updates,
            rows=0 if self._batch is None else self._batch.rows,
            is_idle=time.monotonic() - self._grew > _IDLE_AFTER,
            has_readings=self._milestone is not None,
            settings=self._trainer.config.model_dump(include=self._live),
        )
        return json.dumps(note).encode()

    def _follow_the_leader(self) -> None:
        leads = self._group.rank == 0
        state = self._group.gather(bytes(self._trainer.state().to_bytes()) if leads else b"")[0]
        if not leads:
            checkpoint = Checkpoint.from_bytes(state, "The first learner's state")
            self._check_alike(checkpoint.manifest.policy)
            self._trainer.adopt(checkpoint)

    def _check_alike(self, leaders: Mapping[str, Any]) -> None:
        for key, value in self._algorithm.policy.describe().items():
            if leaders.get(key) != value and not key.startswith("noise"):
                raise InputError(
                    f"The first learner has {key} = {leaders.get(key)}, and this one {value}",
                    "Give all the same settings, and the same --device, on which defaults depend",
                )

    def _share_readings(self) -> None:
        mine = self._milestone
        fresh = mine.fresh if mine else None
        if fresh and self._trainer.updates:  # colours are fixed by now, so frames can stay here
            fresh = replace(fresh, readings=Inputs((), fresh.readings.state))
        for data in filter(None, self._group.gather(_pack(fresh) if fresh else b"")):
            self._algorithm.observe(_unpack(data, self._device))
        if mine:
            self._milestone = None
            self._trainer.reach(mine.steps, mine.score)
            if self._sampler.takes_turns:
                self._trainer.publish()
            self._sampler.tensor_queue.task_done()

    def _update(self, rows: list[int]) -> None:
        """One with no batch goes through the same motions on a lent one, and counts for nothing."""
        group, batch = self._group, self._batch
        group.rows, group.share = sum(rows), rows[group.rank] / sum(rows)
        if not all(rows):
            lender = next(rank for rank, count in enumerate(rows) if count)
            lent = group.gather(_pack(batch) if lender == group.rank else b"")[lender]
            batch = _unpack(lent, self._device) if batch is None else batch
        self._trainer.train_on(batch, self._sampler.feed)
        if figures := self._running_figures:
            torch._foreach_copy_(figures, list(group.mean(figures)))
        if self._batch is not None:
            self._batch = None
            self._sampler.tensor_queue.task_done()


def running_figures(algorithm: Algorithm) -> list[Tensor]:
    """Return what an update changes by looking at the batch, and not by a gradient."""
    scalers = (each for each in algorithm.modules() if isinstance(each, Standardise))
    return [figure for each in scalers for figure in (each.mean, each.variance)]


def _pack(parcel: ArrayGroup[Tensor]) -> bytes:
    named: dict[str, Tensor] = {}
    for name, value in vars(parcel).items():
        parts = (value.state, *value.frames) if isinstance(value, Inputs) else None
        named |= {f"{name}.{i}": part for i, part in enumerate(parts)} if parts else {name: value}
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in named.items()}
    return f"{type(parcel).__name__} ".encode() + safetensors.torch.save(tensors)


def _unpack(data: bytes, device: torch.device) -> Any:
    kind, _, rest = data.partition(b" ")
    parcel, named = _KINDS[kind.decode()], safetensors.torch.load(rest)

    def field(name: str) -> Tensor | Inputs[Tensor]:
        if name in named:
            return named[name]
        count = sum(key.startswith(f"{name}.") for key in named)
        state, *frames = (named[f"{name}.{index}"] for index in range(count))
        return Inputs(tuple(frames), state)

    return parcel(*(field(each.name) for each in fields(parcel))).map(lambda t: t.to(device))
