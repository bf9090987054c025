"""Keeps a GPU busy, so that an update waits neither for a copy nor for Python.

Batches are uploaded and weights are downloaded on side streams. Updates are replayed as CUDA
graphs, which replaces hundreds of small kernel launches by one. Other devices get plain copies and
plain calls. A Mac's GPU (mps) crashes the process if two threads use it at once, so only the update
loop does.
"""

from __future__ import annotations

import logging
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from robolearn.algos.base import Algorithm, Metrics
from robolearn.core.errors import describe
from robolearn.core.spec import Array
from robolearn.data.batch import ArrayGroup, Batch

log = logging.getLogger(__name__)

Update = Callable[[], Metrics]

_WARMUP_RUNS = 3  # cuDNN picks its kernels and cuBLAS its workspace, which cannot be recorded
_MAX_GRAPHS = 4
_MAX_PENDING_UPDATES = 4  # how far Python may run ahead of the device


class SideStreams(NamedTuple):
    upload: torch.cuda.Stream
    download: torch.cuda.Stream
    capture: torch.cuda.Stream


@cache
def side_streams(device: torch.device) -> SideStreams:
    """Return the only streams that a learner uses besides the default one.

    torch reuses 32 streams in rotation, so a stream made later could be the one that a graph is
    being captured on, and another thread's copies would become part of that graph.
    """
    return SideStreams(*(torch.cuda.Stream(device) for _ in SideStreams._fields))


class Transfer:
    """Uploads batches to the device. Only the prefetching thread waits for the copies."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = side_streams(device).upload if device.type == "cuda" else None

    def for_another_thread(self) -> Transfer:
        """On mps, another thread's batches stay on the CPU until `call_on` uploads them."""
        return Transfer(torch.device("cpu")) if self.device.type == "mps" else self

    def send(self, arrays: ArrayGroup[Array]) -> Any:
        """Return `arrays` as tensors on the device, ready for use on any stream."""
        sent = arrays.map(self._to_tensor)
        if self._stream is not None:
            self._stream.synchronize()
        return sent

    def _to_tensor(self, values: Array | Tensor) -> Tensor:
        tensor = values if isinstance(values, Tensor) else self.upload(values)
        if self._stream is not None:
            tensor.record_stream(torch.cuda.default_stream(self.device))  # where it will be used
        return tensor

    def upload(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(np.require(array, requirements="W"))
        if self._stream is None:
            return tensor.to(self.device)
        with self.upload_stream():
            return tensor.pin_memory().to(self.device, non_blocking=True)

    def join(self, batches: Sequence[Batch[Array]]) -> Batch[Array]:
        """Concatenate batches. Frames that are already on the device stay there."""
        columns = zip(*(batch.parts for batch in batches), strict=True)
        return batches[0].map(lambda _: self._concatenate(next(columns)))

    def _concatenate(self, parts: Sequence[Any]) -> Any:
        if not any(isinstance(part, Tensor) for part in parts):
            return np.concatenate(parts)
        with self.upload_stream():
            return torch.cat([p if isinstance(p, Tensor) else self.upload(p) for p in parts])

    def upload_stream(self) -> AbstractContextManager[None]:
        if self._stream is None:
            return nullcontext()
        torch.cuda.set_device(self._stream.device)  # a new thread starts on the first GPU
        return torch.cuda.stream(self._stream)


def call_on(
    device: torch.device, method: Callable[[Any], Metrics], data: ArrayGroup[Tensor]
) -> Metrics:
    """Call an algorithm's method on prefetched data. Any thread may read the metrics."""
    if device.type != "mps":
        return method(data)
    metrics = method(data.map(lambda tensor: tensor.to(device)))
    return {name: value.cpu() for name, value in metrics.items()}


class DeviceFrames:
    """A replay buffer's `FrameStore` on the GPU, so that each frame is uploaded only once."""

    def __init__(self, transfer: Transfer, shape: tuple[int, ...]) -> None:
        self._transfer = transfer
        with transfer.upload_stream():
            self._frames = torch.empty(shape, dtype=torch.uint8, device=transfer.device)

    def __setitem__(self, slot: int, frame: Array) -> None:
        with self._transfer.upload_stream():
            self._frames[slot] = self._transfer.upload(frame)

    def take(self, slots: Array, axis: int) -> Tensor:
        with self._transfer.upload_stream():
            taken = self._frames.index_select(axis, self._transfer.upload(slots.ravel()))
        return taken.unflatten(axis, slots.shape)


class Download:
    """A snapshot of tensors. From a GPU it is copied to the host while the next updates run."""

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
        return {name: copy.cpu().numpy() for name, copy in self._copies.items()}


class Recorder(Protocol):
    def run(self, update: Update) -> Metrics:
        """Run the update eagerly, on the stream that it will be recorded on."""

    def record(self, update: Update) -> Update:
        """Capture the update without running it. The result replays it on the same tensors."""


class GraphedUpdates:
    """Replaces `algorithm.update` with a CUDA graph for each of the algorithm's plans.

    Every call is exactly one update. The first few with a new plan run eagerly, as a warm-up.
    """

    def __init__(self, algorithm: Algorithm, recorder: Recorder) -> None:
        self._algorithm, self._recorder = algorithm, recorder
        self._batch: Batch[Tensor] | None = None  # the graphs' static inputs
        self._graphs: dict[Hashable, Update] = {}
        self._eager_runs: Counter[Hashable] = Counter()
        self.failed = False

    @property
    def is_recorded(self) -> bool:
        return bool(self._graphs)

    def __call__(self, batch: Batch[Tensor]) -> Metrics:
        if self.failed:
            return self._algorithm.update(batch)
        if self._batch is None:
            self._batch = batch.map(torch.empty_like)
        for static, new in zip(self._batch.parts, batch.parts, strict=True):
            static.copy_(new)
        plan = self._algorithm.plan()
        update = partial(self._algorithm.learn, self._batch, plan)
        if plan not in self._graphs and self._eager_runs[plan] >= _WARMUP_RUNS:
            self._record(plan, update)
        if graph := self._graphs.get(plan):
            metrics = {name: value.clone() for name, value in graph().items()}
        else:
            metrics = self._recorder.run(update)
            self._eager_runs[plan] += 1
        self._algorithm.updates += 1
        return metrics

    def _record(self, plan: Hashable, update: Update) -> None:
        if len(self._graphs) == _MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        try:
            self._graphs[plan] = self._recorder.record(update)
        except RuntimeError as error:
            self.failed = True
            self._graphs.clear()
            log.warning(
                "the update cannot run as a CUDA graph (%s); it goes on without, more slowly",
                describe(error).splitlines()[0],
            )


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, side_streams(device).capture
        self._pending: deque[torch.cuda.Event] = deque()

    def run(self, update: Update) -> Metrics:
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            metrics = update()
        main.wait_stream(self._stream)
        for value in metrics.values():
            value.record_stream(main)
        return metrics

    def record(self, update: Update) -> Update:
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        saved_state = generator.clone_state()
        # The prefetching thread goes on copying meanwhile, which the default mode would forbid.
        capture = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.stream(self._stream), capture:
                metrics = update()
        except RuntimeError:
            # A failed capture leaves the generator's state unusable.
            generator.graphsafe_set_state(saved_state)
            raise

        def replay() -> Metrics:
            graph.replay()
            self._pending.append(torch.cuda.current_stream(self._device).record_event())
            if len(self._pending) > _MAX_PENDING_UPDATES:
                self._pending.popleft().synchronize()
            return metrics

        return replay


def updater(algorithm: Algorithm, device: torch.device) -> Callable[[Any], Metrics]:
    """Return the fastest way to update `algorithm` on this device."""
    if device.type == "cuda" and algorithm.recordable and algorithm.reward_source is None:
        return GraphedUpdates(algorithm, CudaRecorder(device))
    return algorithm.update
