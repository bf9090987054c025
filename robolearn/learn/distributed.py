"""Data-parallel training: several learners, each with its own robots, keep one set of weights.

They synchronise before every update. They exchange their new observations, so that their
normalisers agree. Then each trains on a batch of its own, and the gradients are averaged with an
all-reduce. The others take their settings from rank 0, and its state whenever they may differ.
"""

from __future__ import annotations

import hashlib
import json
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from robolearn.algos.base import Algorithm
from robolearn.algos.optim import Adam, AllReduce
from robolearn.core.errors import InputError, RobolearnError, describe
from robolearn.core.files import write_atomically
from robolearn.core.settings import LIVE
from robolearn.data.batch import ArrayGroup, Batch, NewData, Rollout
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.preprocessing import Inputs
from robolearn.learn.prefetch import Prefetcher, StepMarker
from robolearn.learn.trainer import Trainer

log = logging.getLogger(__name__)

_c10d: Any = torch.distributed  # its types vary with how torch was built
_TIMEOUT = timedelta(seconds=60)  # for a member that hangs; one that dies is noticed at once
_MAX_FAILURES = 3  # in a row, to connect or to all-reduce, among the same processes
_IDLE_AFTER = 3.0  # seconds without a new step, after which the others do not wait for a learner
_WAIT = 0.02  # seconds that a learner waits for work of its own before it synchronises
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Batch, Rollout, NewData)}


class MemberLost(Exception):
    """A member has left the process group."""


class ProcessGroup(AllReduce):
    """A gloo or NCCL process group that can form again after a member has restarted.

    The rendezvous is a shared folder. Each member writes a random token there, and a hash of all
    the tokens that it has read. Equal hashes can only come from members that are alive and waiting,
    so the files of dead ones do no harm. The hash then names the group's `FileStore`.
    """

    def __init__(self, folder: Path, rank: int, size: int, host: str, device: torch.device) -> None:
        self._folder, self._host, self._device = folder, host, device
        self.rank, self.size = rank, size
        self.rows = 0  # in all members' batches for this update
        self.share = 1 / size  # of those rows that are this member's
        self._process, self._members = secrets.token_hex(8), ""
        self._failures: Counter[str] = Counter()
        self.leave()

    @property
    def is_formed(self) -> bool:
        return self._gloo is not None

    def leave(self) -> None:
        self._gloo: Any = None
        self._nccl: Any = None
        self._token, self._written_name = f"{self._process}-{secrets.token_hex(8)}", ""

    def try_to_form(self) -> bool:
        """Connect if all members are waiting, and return whether the group is formed."""
        files = [self._read(rank) for rank in range(self.size)]
        tokens = [self._token if rank == self.rank else n[0] for rank, n in enumerate(files)]
        name = hashlib.sha256(" ".join(tokens).encode()).hexdigest()[:16]
        if name != self._written_name:
            write_atomically(self._path(self.rank), f"{self._token} {name}".encode(), False)
            self._written_name = name
        elif all(seen == name for _, seen in files):
            self._members = " ".join(token.partition("-")[0] for token in tokens)
            self._with_retry_limit(lambda: self._connect(self._folder / f"{name}.store"))
        return self.is_formed

    def _path(self, rank: int) -> Path:
        return self._folder / f"{rank}.ticket"

    def _read(self, rank: int) -> tuple[str, str]:
        with suppress(OSError):
            token, _, seen = self._path(rank).read_text().partition(" ")
            return token, seen
        return "", ""

    def _connect(self, store_path: Path) -> None:
        store = _c10d.FileStore(str(store_path), self.size)
        store.set_timeout(_TIMEOUT)
        gloo = _c10d.ProcessGroupGloo
        options = gloo._Options()  # init_process_group() cannot be told which address to listen on
        options._devices, options._timeout = [gloo.create_device(hostname=self._host)], _TIMEOUT
        self._gloo = gloo(store, self.rank, self.size, options)
        gpus = self.gather(_gpu_id(self._device))
        if all(gpus) and len(set(gpus)) == self.size:  # NCCL needs a GPU for each member
            nccl = self._try_nccl(_c10d.PrefixStore("nccl", store))
            self._nccl = nccl if self.minimum(int(nccl is not None)) else None

    def _try_nccl(self, store: Any) -> Any:
        try:
            options = _c10d.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            nccl = _c10d.ProcessGroupNCCL(store, self.rank, self.size, options)
            nccl.allreduce([torch.zeros(1, device=self._device)]).wait()  # it connects only now
        except RuntimeError as error:
            log.warning("NCCL failed (%s); averaging over gloo", describe(error).splitlines()[0])
            return None
        return nccl

    def gather(self, data: bytes) -> list[bytes]:
        """All-gather: return each member's `data`, by rank."""
        sizes = [int(size) for size in self._gather(torch.tensor([len(data)]))]
        padded = bytearray(data.ljust(max(1, *sizes), b"\0"))
        parts = self._gather(torch.frombuffer(padded, dtype=torch.uint8))
        return [part[:size].numpy().tobytes() for part, size in zip(parts, sizes, strict=True)]

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        self._detecting_loss(lambda: self._gloo.allgather([parts], [tensor]).wait())
        return parts

    def mean(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        flat = torch.cat([tensor.detach().flatten() for tensor in tensors]) * self.share
        backend, flat = (self._gloo, flat.cpu()) if self._nccl is None else (self._nccl, flat)
        self._with_retry_limit(lambda: backend.allreduce([flat]).wait())
        self._failures.clear()
        parts = flat.to(self._device).split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def std_mean(self, values: Tensor) -> tuple[Tensor, Tensor]:
        [mean] = self.mean([values.mean()])
        [variance] = self.mean([(values - mean).square().mean()])
        return (variance * self.rows / (self.rows - 1)).sqrt(), mean

    def minimum(self, count: int) -> int:
        return int(min(self._gather(torch.tensor([count]))))

    def _detecting_loss(self, call: Callable[[], object]) -> None:
        try:
            call()
        except RuntimeError as error:
            raise MemberLost(describe(error).splitlines()[0]) from None

    def _with_retry_limit(self, call: Callable[[], object]) -> None:
        """Give up on repeated failures among the same processes, since no restart has helped."""
        try:
            self._detecting_loss(call)
        except MemberLost as error:
            self._failures[self._members] += 1
            if self._failures[self._members] < _MAX_FAILURES:
                raise
            raise RobolearnError(
                f"The learners failed to work together {_MAX_FAILURES} times in a row ({error})",
                "See that each can reach the others' --listen addresses, and resume",
            ) from None


def _gpu_id(device: torch.device) -> bytes:
    """Identify the GPU by UUID, because indices vary with the machine and its environment."""
    is_usable = device.type == "cuda" and _c10d.is_nccl_available()
    return str(torch.cuda.get_device_properties(device).uuid).encode() if is_usable else b""


class _Status(NamedTuple):
    """What each learner tells the others before an update."""

    updates: int
    rows: int  # of the batch that it holds
    is_idle: bool
    has_readings: bool
    settings: dict[str, Any]


class DataParallel:
    """Replaces the trainer's own step with one that all learners take together."""

    def __init__(
        self, group: ProcessGroup, algorithm: Algorithm, trainer: Trainer, prefetcher: Prefetcher
    ) -> None:
        if not algorithm.shares_updates or algorithm.reward_source is not None:
            raise InputError(
                "This algorithm cannot be spread over several learners",
                "Use one learner; or sac-rad, ddpg, ppo, dppo or a3c, with the robot's own reward",
            )
        algorithm.join(group)
        self._group, self._algorithm, self._trainer = group, algorithm, trainer
        self._prefetcher, self._device = prefetcher, next(algorithm.parameters()).device
        settings = type(algorithm.config).model_fields
        self._live = {key for key, field in settings.items() if LIVE in field.metadata}
        self._statistics = running_statistics(algorithm)
        self._batch: Any = None
        self._marker: StepMarker | None = None
        self._steps, self._last_step_time = prefetcher.steps, time.monotonic()
        self._is_behind_others, self.leave = False, group.leave

    @property
    def waiting_for(self) -> str | None:
        return None if self._group.is_formed else "the other learners"

    def step(self) -> None:
        try:
            if self._group.is_formed:
                self._synchronise()
            elif self._group.try_to_form():
                self._broadcast_state()
                log.info("training as learner %d of %d", self._group.rank + 1, self._group.size)
            else:
                time.sleep(_WAIT)
        except MemberLost as error:
            log.info("another learner has left; waiting for it to come back (%s)", error)
            self._group.leave()

    def _synchronise(self) -> None:
        self._take_work()
        statuses = [_Status(*json.loads(status)) for status in self._group.gather(self._status())]
        if len({status.updates for status in statuses}) > 1:  # one has gone back to a checkpoint
            self._broadcast_state()
            return
        config, settings = self._algorithm.config, statuses[0].settings
        if config.model_dump(include=self._live) != settings:
            self._trainer.retune(config.model_copy(update=settings), self._prefetcher.sampler)
        if any(status.has_readings for status in statuses):
            self._share_readings()
        rows = [status.rows for status in statuses]
        is_ready = any(rows) and all(status.rows or status.is_idle for status in statuses)
        self._is_behind_others = is_ready and self._batch is None
        if is_ready:
            self._update(rows)

    def _take_work(self) -> None:
        if self._batch is not None or self._marker is not None:
            return
        work = self._prefetcher.take(0 if self._is_behind_others else _WAIT)
        if isinstance(work, StepMarker):
            self._marker = work
        elif work is not None:
            self._batch = self._prefetcher.sampler.drop_stale(work, self._trainer.updates)
            if self._batch is None:
                self._prefetcher.tensor_queue.task_done()

    def _status(self) -> bytes:
        if self._prefetcher.steps != self._steps:
            self._steps, self._last_step_time = self._prefetcher.steps, time.monotonic()
        status = _Status(
            self._trainer.updates,
            rows=0 if self._batch is None else self._batch.rows,
            is_idle=time.monotonic() - self._last_step_time > _IDLE_AFTER,
            has_readings=self._marker is not None,
            settings=self._trainer.config.model_dump(include=self._live),
        )
        return json.dumps(status).encode()

    def _broadcast_state(self) -> None:
        is_first = self._group.rank == 0
        state = self._group.gather(bytes(self._trainer.state().to_bytes()) if is_first else b"")[0]
        if not is_first:
            checkpoint = Checkpoint.from_bytes(state, "The first learner's state")
            self._check_same_policy(checkpoint.manifest.policy)
            self._trainer.adopt(checkpoint)

    def _check_same_policy(self, first_policy: Mapping[str, Any]) -> None:
        for key, value in self._algorithm.policy.describe().items():
            if first_policy.get(key) != value and not key.startswith("noise"):
                raise InputError(
                    f"The first learner has {key} = {first_policy.get(key)}, and this one {value}",
                    "Give all the same settings, and the same --device, on which defaults depend",
                )

    def _share_readings(self) -> None:
        marker = self._marker
        new_data = marker.new_data if marker else None
        if new_data and self._trainer.updates:  # only the warm-up needs frames, for colours
            new_data = replace(new_data, readings=Inputs((), new_data.readings.state))
        for data in filter(None, self._group.gather(_pack(new_data) if new_data else b"")):
            self._algorithm.observe(_unpack(data, self._device))
        if marker:
            self._marker = None
            self._trainer.reach(marker.steps, marker.score)
            if self._prefetcher.is_synchronous:
                self._trainer.publish()
            self._prefetcher.tensor_queue.task_done()

    def _update(self, rows: list[int]) -> None:
        """Update once. A learner with no batch borrows one, and its gradients get no weight."""
        group, batch = self._group, self._batch
        group.rows, group.share = sum(rows), rows[group.rank] / sum(rows)
        if not all(rows):
            lender = next(rank for rank, count in enumerate(rows) if count)
            lent = group.gather(_pack(batch) if lender == group.rank else b"")[lender]
            batch = _unpack(lent, self._device) if batch is None else batch
        with averaging_changes(self._statistics, group):
            self._trainer.train_on(batch, self._prefetcher.sampler)
        if self._batch is not None:
            self._batch = None
            self._prefetcher.tensor_queue.task_done()


def running_statistics(algorithm: Algorithm) -> list[Tensor]:
    """Return the networks' buffers that a batch can change, such as those of batch normalisation.

    The normaliser and the reward statistics are left out, as they get the same data everywhere.
    """
    policy, networks = algorithm.policy, nn.ModuleList()
    for module in (policy.encoder, policy.actor, *algorithm.children()):
        if module not in (policy, algorithm.rewards) and not isinstance(module, Adam):
            networks.append(module)
    saved = set(networks.state_dict(keep_vars=True).values())
    return [each for each in networks.buffers() if each in saved and each.is_floating_point()]


@contextmanager
def averaging_changes(tensors: Sequence[Tensor], group: AllReduce) -> Iterator[None]:
    """Average over the learners what the block does to `tensors`.

    Averaging the values themselves would let rounding errors build up in constants.
    """
    before = [tensor.clone() for tensor in tensors]
    yield
    if tensors:
        changes = group.mean([new - old for new, old in zip(tensors, before, strict=True)])
        for tensor, old, change in zip(tensors, before, changes, strict=True):
            tensor.copy_(old + change)


def _pack(arrays: ArrayGroup[Tensor]) -> bytes:
    named: dict[str, Tensor] = {}
    for name, value in vars(arrays).items():
        parts = (value.state, *value.frames) if isinstance(value, Inputs) else None
        named |= {f"{name}.{i}": part for i, part in enumerate(parts)} if parts else {name: value}
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in named.items()}
    return f"{type(arrays).__name__} ".encode() + safetensors.torch.save(tensors)


def _unpack(data: bytes, device: torch.device) -> Any:
    kind, _, rest = data.partition(b" ")
    arrays, named = _KINDS[kind.decode()], safetensors.torch.load(rest)

    def field(name: str) -> Tensor | Inputs[Tensor]:
        if name in named:
            return named[name]
        count = sum(key.startswith(f"{name}.") for key in named)
        state, *frames = (named[f"{name}.{index}"] for index in range(count))
        return Inputs(tuple(frames), state)

    return arrays(*(field(each.name) for each in fields(arrays))).map(lambda t: t.to(device))
