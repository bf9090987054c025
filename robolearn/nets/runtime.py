"""Runs an exported network with ONNX Runtime, and checks it against torch. It imports no torch."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

import numpy as np
import onnxruntime

from robolearn.core.spec import Array
from robolearn.data.checkpoint import Checkpoint, under

INPUT, OUTPUT = "input.", "output."  # in the names of a probe's tensors
_CHECKED = ("action", "sample", "distribution", "next_memory")  # log_prob follows from these
_TOLERANCE = 0.005


class Runtime(Protocol):
    """A network with its weights. `Inference` names the inputs and the outputs."""

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]: ...


@lru_cache(maxsize=16)
def open_session(graph: bytes, batch: int | None = None) -> onnxruntime.InferenceSession:
    """It gets one thread, since one observation is too small to share out."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if batch:  # a fixed size spares the graph all its arithmetic on shapes
        options.add_free_dimension_override_by_name("batch", batch)
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


class OnnxRuntime:
    """Policies of one architecture share sessions, so a swap changes only what they are fed."""

    def __init__(self, graph: bytes, weights: Mapping[str, Array]) -> None:
        self._session, self._for_one = open_session(graph), open_session(graph, batch=1)
        names = [each.name for each in self._session.get_inputs()]
        # Copies, because a view would keep the whole checkpoint in memory.
        self._weights = {name: np.array(weights[name]) for name in names if name in weights}
        self._inputs = [name for name in names if name not in weights]
        self._outputs = [each.name for each in self._session.get_outputs()]
        # For a single robot, handing over the weights at each step would be a fifth of the work.
        self._binding, self._lock = self._for_one.io_binding(), threading.Lock()
        for name, weight in self._weights.items():
            self._binding.bind_cpu_input(name, weight)
        for name in self._outputs:
            self._binding.bind_output(name)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Safe to call from any thread."""
        if len(inputs["noise"]) > 1:
            feed = self._weights | {name: inputs[name] for name in self._inputs}
            return dict(zip(self._outputs, self._session.run(None, feed), strict=True))
        with self._lock:
            for name in self._inputs:
                self._binding.bind_cpu_input(name, inputs[name])
            self._for_one.run_with_iobinding(self._binding)
            return dict(zip(self._outputs, self._binding.copy_outputs_to_cpu(), strict=True))


@dataclass(frozen=True)
class OnnxFrozenEncoder:
    """Implements `FrozenEncoder`."""

    name: str
    graph: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> OnnxFrozenEncoder | None:
        graph = checkpoint.graphs.get("pretrained")
        return cls(checkpoint.manifest.policy["features"], graph) if graph else None

    def encode(self, frames: Sequence[Array]) -> Array:
        feed = {f"frame.{index}": frame for index, frame in enumerate(frames)}
        return open_session(self.graph).run(None, feed)[0]


def make_probe(inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, Array]:
    probe = {INPUT + name: array for name, array in inputs.items()}
    return probe | {OUTPUT + name: outputs[name] for name in _CHECKED if name in outputs}


def disagreement(runtime: Runtime, probe: Mapping[str, Array]) -> str | None:
    """Say where `runtime` differs from torch, for the probe's batch or for its first row alone."""
    for rows in (slice(None), slice(1)):
        chosen = {name: tensor[rows] for name, tensor in probe.items()}
        found = runtime.run(under(INPUT, chosen))
        for name, expected in under(OUTPUT, chosen).items():
            if found[name].shape != expected.shape:
                return f"its {name} has the shape {found[name].shape}, and torch's {expected.shape}"
            is_close = abs(found[name] - expected) <= _TOLERANCE * (1 + abs(expected))
            if not is_close.all():
                mine, theirs = found[name][~is_close][0], expected[~is_close][0]
                return f"its {name} is {mine:.4g} where torch's is {theirs:.4g}"
    return None
