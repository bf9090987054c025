"""Updates as CUDA graphs: one launch in place of hundreds that each cost more than their work."""

from __future__ import annotations

import logging
from collections import Counter, deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from robolearn.algos.base import Algorithm, Metrics
from robolearn.core.errors import describe
from robolearn.data.batch import Batch
from robolearn.learn.transfer import side_streams

log = logging.getLogger(__name__)

Work = Callable[[], Metrics]

_REHEARSALS = 3  # cuDNN picks its kernels and cuBLAS its workspace, which cannot be recorded
_MOST_GRAPHS = 4
_RUN_AHEAD = 4  # updates that may be waiting on the device


class Recorder(Protocol):
    def run(self, work: Work) -> Metrics:
        """Do the work as it will be recorded."""

    def record(self, work: Work) -> Work:
        """Without doing the work, return what does it again and again, on the same tensors."""


class GraphedUpdates:
    """Stands in for `algorithm.update`. Every call is one update, rehearsals included."""

    def __init__(self, algorithm: Algorithm, recorder: Recorder) -> None:
        self._algorithm, self._recorder = algorithm, recorder
        self._batch: Batch[Tensor] | None = None  # graphs read these very tensors
        self._graphs: dict[Hashable, Work] = {}
        self._rehearsed: Counter[Hashable] = Counter()
        self.failed = False

    @property
    def is_recorded(self) -> bool:
        return bool(self._graphs)

    def __call__(self, batch: Batch[Tensor]) -> Metrics:
        if self.failed:
            return self._algorithm.update(batch)
        if self._batch is None:
            self._batch = batch.map(torch.empty_like)
        for fixed, new in zip(self._batch.parts, batch.parts, strict=True):
            fixed.copy_(new)
        plan = self._algorithm.plan()
        work = partial(self._algorithm.learn, self._batch, plan)
        if plan not in self._graphs and self._rehearsed[plan] >= _REHEARSALS:
            self._record(plan, work)
        if graph := self._graphs.get(plan):
            metrics = {name: value.clone() for name, value in graph().items()}
        else:
            metrics = self._recorder.run(work)
            self._rehearsed[plan] += 1
        self._algorithm.updates += 1
        return metrics

    def _record(self, plan: Hashable, work: Work) -> None:
        if len(self._graphs) == _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        try:
            self._graphs[plan] = self._recorder.record(work)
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
        self._waiting: deque[torch.cuda.Event] = deque()

    def run(self, work: Work) -> Metrics:
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            metrics = work()
        main.wait_stream(self._stream)
        for value in metrics.values():
            value.record_stream(main)
        return metrics

    def record(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        spare = generator.clone_state()
        # The sampler's thread goes on copying meanwhile, which the default mode would forbid.
        capture = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.stream(self._stream), capture:
                metrics = work()
        except RuntimeError:
            generator.graphsafe_set_state(spare)  # a broken capture leaves its own state unusable
            raise

        def replay() -> Metrics:
            graph.replay()
            self._waiting.append(torch.cuda.current_stream(self._device).record_event())
            if len(self._waiting) > _RUN_AHEAD:
                self._waiting.popleft().synchronize()
            return metrics

        return replay


def updater(algorithm: Algorithm, device: torch.device) -> Callable[[Any], Metrics]:
    if device.type == "cuda" and algorithm.recordable and algorithm.reward_source is None:
        return GraphedUpdates(algorithm, CudaRecorder(device))
    return algorithm.update
