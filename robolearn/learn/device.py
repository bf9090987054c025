"""Choosing where to train, preparing this process for it, and getting batches there."""

from __future__ import annotations

import ctypes
import os
import platform

import torch
from torch import Tensor

from robolearn.core.errors import InputError
from robolearn.core.process import usable_cores
from robolearn.core.spec import Array
from robolearn.data.replay import Batch
from robolearn.data.view import Inputs

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h
_MOST_THREADS = 8  # these networks gain nothing from more


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError(
            "--device cuda was asked for, but torch finds no CUDA device",
            "Use --device cpu, or install a CUDA build of torch and the NVIDIA driver",
        )
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def prepare_process(threads: int | None) -> None:
    """Call before starting any thread: each inherits the lowered priority."""
    os.nice(10)
    torch.set_num_threads(threads or max(1, min(usable_cores() - 1, _MOST_THREADS)))
    torch.set_flush_denormal(True)  # a peaked softmax is full of them, and they are slow
    torch.backends.cudnn.benchmark = True
    if platform.libc_ver()[0] == "glibc":
        # By default each large tensor is mapped, faulted in page by page and unmapped again, which
        # can take longer than the arithmetic on it. Keep freed memory instead, in one heap.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_ARENA_MAX, 1)


class Transfer:
    """Makes tensors of arrays. For a GPU they go through pinned memory on a side stream, so a
    copy overlaps the update before it, and only the sampler's thread waits for it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def batch(self, batch: Batch[Array]) -> Batch[Tensor]:
        moved = batch.map(self._move)
        self._finish()
        return moved

    def inputs(self, inputs: Inputs[Array]) -> Inputs[Tensor]:
        moved = inputs.map(self._move)
        self._finish()
        return moved

    def _move(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._stream is None:
            return tensor
        with torch.cuda.stream(self._stream):
            tensor = tensor.pin_memory().to(self._device, non_blocking=True)
        tensor.record_stream(torch.cuda.default_stream(self._device))  # where it will be used
        return tensor

    def _finish(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
