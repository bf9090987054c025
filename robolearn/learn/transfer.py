"""Moving tensors to a GPU and back on side streams, so that no update waits for a copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robolearn.core.spec import Array
from robolearn.data.batch import ArrayGroup, Batch


class SideStreams(NamedTuple):
    upload: torch.cuda.Stream
    download: torch.cuda.Stream
    capture: torch.cuda.Stream


@cache
def side_streams(device: torch.device) -> SideStreams:
    """Return the only streams that a learner uses besides the default one.

    torch deals streams in turn from a pool of 32, so a later one could be the one that a graph is
    being captured on, and another thread's copies would become part of that graph.
    """
    return SideStreams(*(torch.cuda.Stream(device) for _ in SideStreams._fields))


class Transfer:
    """The sampler's way to the device. Only its thread waits for what it sends."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = side_streams(device).upload if device.type == "cuda" else None

    def send(self, parcel: ArrayGroup[Array]) -> Any:
        """Return the same with tensors for arrays, once any stream may use them."""
        sent = parcel.map(self._hand_over)
        if self._stream is not None:
            self._stream.synchronize()
        return sent

    def _hand_over(self, values: Array | Tensor) -> Tensor:
        tensor = values if isinstance(values, Tensor) else self.upload(values)
        if self._stream is not None:
            tensor.record_stream(torch.cuda.default_stream(self.device))  # where it will be used
        return tensor

    def upload(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(np.require(array, requirements="W"))
        if self._stream is None:
            return tensor
        with self.aside():
            return tensor.pin_memory().to(self.device, non_blocking=True)

    def join(self, batches: Sequence[Batch[Array]]) -> Batch[Array]:
        """Put batches end to end. Frames that are on the device stay there."""
        columns = zip(*(batch.parts for batch in batches), strict=True)
        return batches[0].map(lambda _: self._concatenate(next(columns)))

    def _concatenate(self, parts: Sequence[Any]) -> Any:
        if not any(isinstance(part, Tensor) for part in parts):
            return np.concatenate(parts)
        with self.aside():
            return torch.cat([p if isinstance(p, Tensor) else self.upload(p) for p in parts])

    def aside(self) -> AbstractContextManager[None]:
        if self._stream is None:
            return nullcontext()
        torch.cuda.set_device(self._stream.device)  # a new thread starts on the first GPU
        return torch.cuda.stream(self._stream)


class DeviceFrames:
    """Implements `replay.FrameStore`: each frame crosses the bus once, and not with every batch."""

    def __init__(self, transfer: Transfer, shape: tuple[int, ...]) -> None:
        self._transfer = transfer
        with transfer.aside():
            self._frames = torch.empty(shape, dtype=torch.uint8, device=transfer.device)

    def __setitem__(self, slot: int, frame: Array) -> None:
        with self._transfer.aside():
            self._frames[slot] = self._transfer.upload(frame)

    def take(self, slots: Array, axis: int) -> Tensor:
        with self._transfer.aside():
            taken = self._frames.index_select(axis, self._transfer.upload(slots.ravel()))
        return taken.unflatten(axis, slots.shape)


class Download:
    """A copy of tensors as they are now. From a GPU it arrives while the next updates run."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._copies = {
            name: tensor.detach().clone(memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
        self._arrived: torch.cuda.Event | None = None
        if device.type == "cuda":
            stream = side_streams(device).download
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                for name, copy in self._copies.items():
                    if copy.is_cuda:
                        copy.record_stream(stream)
                        self._copies[name] = copy.to("cpu", non_blocking=True)  # into pinned memory
            self._arrived = stream.record_event()

    @property
    def has_arrived(self) -> bool:
        return self._arrived is None or self._arrived.query()

    def arrays(self) -> dict[str, Array]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return {name: copy.numpy() for name, copy in self._copies.items()}
