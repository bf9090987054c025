"""The learners of a team, as a torch.distributed group that can lose a member and form again."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robolearn.algos.optim import Pool
from robolearn.core.errors import describe
from robolearn.core.files import write_atomically

_c10d: Any = torch.distributed  # its types vary with how torch was built
_PATIENCE = timedelta(seconds=60)  # with a member that hangs; one that dies is noticed at once


class Disbanded(Exception):
    """A member has left."""


class Group(Pool):
    """Members find each other through a folder that all can write to.

    Each leaves a random ticket there, and a hash of all the tickets that it has seen. Equal hashes
    can only come from members that are alive and waiting, and they name the meeting place.
    """

    def __init__(self, folder: Path, rank: int, size: int, host: str, device: torch.device) -> None:
        self._folder, self._host, self._device = folder, host, device
        self.rank, self.size = rank, size
        self.share, self.rows = 1 / size, 0  # of all members' rows in this update, and their number
        self.leave()

    @property
    def is_formed(self) -> bool:
        return self._gloo is not None

    def leave(self) -> None:
        self._gloo: Any = None
        self._for_gradients: Any = None
        self._ticket, self._noted = secrets.token_hex(8), ""

    def try_to_form(self) -> bool:
        """Return at once unless all members are waiting."""
        notes = [self._read(rank) for rank in range(self.size)]
        tickets = [self._ticket if rank == self.rank else n[0] for rank, n in enumerate(notes)]
        name = hashlib.sha256(" ".join(tickets).encode()).hexdigest()[:16]
        if name != self._noted:
            write_atomically(self._note(self.rank), f"{self._ticket} {name}".encode(), False)
            self._noted = name
        elif all(seen == name for _, seen in notes):
            self._checked(lambda: self._connect(self._folder / f"{name}.store"))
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
        self._gloo = self._for_gradients = gloo(store, self.rank, self.size, options)
        if self._device.type == "cuda":
            apart = _c10d.PrefixStore("nccl", store)
            self._for_gradients = _c10d.ProcessGroupNCCL(apart, self.rank, self.size)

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
        self._checked(lambda: self._for_gradients.allreduce([flat]).wait())
        parts = flat.split([tensor.numel() for tensor in tensors])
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
            raise Disbanded(describe(error)) from None
