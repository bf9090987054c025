"""A policy as one ONNX file: from a robot's raw reading to its action, with the manifest inside.

The graph keeps nothing between steps. Frame stack, action history and a recurrent network's state
go out as `next_memory`, for the caller to hand in again. Zeros start an episode.
"""

from __future__ import annotations

import hashlib
import json
import math
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from robolearn.core import plugins
from robolearn.core.errors import InputError, NewerFormatError, describe
from robolearn.core.files import write_atomically
from robolearn.core.step import Step
from robolearn.data.checkpoint import Checkpoint, Manifest
from robolearn.data.preprocessing import Inputs, ProcessedReading
from robolearn.nets.policy import NumpyPolicy
from robolearn.nets.tracing import Graph

FORMAT, SUFFIX = 1, ".onnx"
OBSERVATION, APPLIED, MEMORY = "observation.", "applied", "memory"
ACTION, NEXT_MEMORY = "action", "next_memory"

_MANIFEST, _HASH, _NO_HASH = "robolearn", "robolearn_sha256", "0" * 64
_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True)
class Export:
    manifest: Manifest
    session: Any = field(repr=False)  # ONNX Runtime's

    @classmethod
    def load(cls, path: Path) -> Export:
        runtime = plugins.extra("onnxruntime", "onnx", f"Running {path.name}")
        options, remedy = runtime.SessionOptions(), "Copy it again, or run `robolearn export`"
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            data = path.read_bytes()
            session = runtime.InferenceSession(data, options, ["CPUExecutionProvider"])
        except Exception as error:
            cause = f"{path} is not a whole ONNX file ({describe(error)[:200]})"
            raise InputError(cause, remedy) from error
        metadata = session.get_modelmeta().custom_metadata_map
        if _MANIFEST not in metadata:
            raise InputError(f"{path} has no robolearn manifest", remedy)
        claimed = metadata.get(_HASH, "")
        if (
            hashlib.sha256(data.replace(claimed.encode(), _NO_HASH.encode(), 1)).hexdigest()
            != claimed
        ):
            raise InputError(f"{path} is damaged or was edited: its hash does not match", remedy)
        fields = json.loads(metadata[_MANIFEST])
        if (found := fields.pop("format")) != FORMAT:
            raise NewerFormatError(path, found, FORMAT)
        return cls(Manifest.from_json(fields), session)


def export(checkpoint: Checkpoint, name: str, path: Path) -> None:
    model = _trace(NumpyPolicy.from_checkpoint(checkpoint, name))
    model.metadata_props.add(key=_HASH, value=_NO_HASH)
    manifest = {"format": FORMAT, **checkpoint.manifest.to_json()}
    model.metadata_props.add(key=_MANIFEST, value=json.dumps(manifest))
    model.metadata_props[0].value = hashlib.sha256(model.SerializeToString()).hexdigest()
    write_atomically(path, model.SerializeToString())


def _trace(policy: NumpyPolicy) -> Any:
    graph, preprocessor, spec = Graph(), policy.preprocessor, policy.spec
    seen = {n: graph.input(OBSERVATION + n, s.shape, s.dtype) for n, s in spec.observations.items()}
    applied = graph.input(APPLIED, spec.action.shape, spec.action.dtype)
    older = [
        (preprocessor.frame_stack - 1, *image.shape) for image in preprocessor.cameras.values()
    ]
    history_size = preprocessor.action_history * preprocessor.action_size
    carried_size = len(policy.acting.start(None)) * policy.acting.remembers
    sizes = [1, history_size, carried_size, *map(math.prod, older)]
    memory = graph.input(MEMORY, [sum(sizes)], _FLOAT)
    bounds = pairwise(accumulate(sizes, initial=0))
    has_begun, history, carried, *stacks = (
        memory[a:b] if b > a else np.zeros(0, _FLOAT) for a, b in bounds
    )

    moment = preprocessor.prepare(Step(0, 1, seen, applied), ProcessedReading((), history))
    is_history = np.arange(preprocessor.state_size) >= preprocessor.state_size - history_size
    state = moment.state * (1 - is_history * (1 - has_begun)) if history_size else moment.state
    frames = []
    for frame, stack, shape in zip(moment.frames, stacks, older, strict=True):
        newest = frame.astype(_FLOAT)[None]
        earlier = stack.reshape(shape) + (1 - has_begun) * newest if len(stack) else newest[:0]
        frames.append(np.concatenate([earlier, newest]))
    features = policy.features(Inputs(tuple(stack[None] for stack in frames), state[None]))
    draws = policy.acting.act(features, carried[None], None)

    kept = [has_begun * 0 + 1, state[len(state) - history_size :], draws.carried[0]]
    kept += [stack[1:].ravel() for stack in frames if len(stack) > 1]
    outputs: dict[str, Any] = {ACTION: draws.actions[0], NEXT_MEMORY: np.concatenate(kept)}
    return graph.model(outputs)
