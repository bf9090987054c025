"""Runs an exported network with ONNX Runtime, and checks it against torch. It imports no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

import numpy as np
import onnxruntime

from robolearn.core.spec import Array
from robolearn.data.checkpoint import Checkpoint, under

INPUT, OUTPUT = "input.", "output."  # in the names of a probe's tensors
_CHECKED = ("action", "distribution", "next_memory")  # the other outputs follow from these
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
    """Policies of one architecture share a session, so a swap only changes what it is fed."""

    def __init__(self, graph: bytes, weights: Mapping[str, Array]) -> None:
        self._session, self._for_one = open_session(graph), open_session(graph, 1)
        names = [each.name for each in self._session.get_inputs()]
        # Copies, because a view would keep the whole checkpoint in memory.
        self._weights = {name: np.array(weights[name]) for name in names if name in weights}
        self._inputs = [name for name in names if name not in weights]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        feed = self._weights | {name: inputs[name] for name in self._inputs}
        session = self._for_one if len(inputs["noise"]) == 1 else self._session
        return dict(zip(self._outputs, session.run(self._outputs, feed), strict=True))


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
    """Say where `runtime` computes something else than torch did, if it does."""
    found = runtime.run(under(INPUT, probe))
    for name, expected in under(OUTPUT, probe).items():
        if found[name].shape != expected.shape:
            return f"its {name} has the shape {found[name].shape}, and torch's {expected.shape}"
        is_close = abs(found[name] - expected) <= _TOLERANCE * (1 + abs(expected))
        if not is_close.all():
            mine, theirs = found[name][~is_close][0], expected[~is_close][0]
            return f"its {name} is {mine:.4g} where torch's is {theirs:.4g}"
    return None
