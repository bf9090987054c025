"""The file that `robolearn export` writes, and the policy that runs it without exploring.

It is one ONNX model, from a robot's raw reading to its action, with the manifest inside. The frame
stack, the action history and a recurrent network's state go out as `next_memory`, for the caller
to hand in again. Zeros start an episode.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from robolearn.core.errors import InputError, NewerFormatError, describe
from robolearn.core.interfaces import EncoderPreview
from robolearn.core.spec import Array
from robolearn.core.step import Decision, Step
from robolearn.data.checkpoint import Manifest
from robolearn.nets.runtime import open_session

FORMAT, SUFFIX = 1, ".onnx"

_MANIFEST, _HASH, _NO_HASH = "robolearn", "robolearn_sha256", "0" * 64


@dataclass(frozen=True)
class Export:
    manifest: Manifest
    session: Any = field(repr=False)  # ONNX Runtime's

    @classmethod
    def load(cls, path: Path) -> Export:
        remedy = "Copy it again, or run `robolearn export`"
        try:
            session = open_session(data := path.read_bytes())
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


def sealed(model: Any, manifest: Manifest) -> bytes:
    """Return an ONNX model's bytes, with the manifest and a hash in its metadata."""
    claimed = model.metadata_props.add(key=_HASH, value=_NO_HASH)
    model.metadata_props.add(
        key=_MANIFEST, value=json.dumps({"format": FORMAT, **manifest.to_json()})
    )
    claimed.value = hashlib.sha256(model.SerializeToString()).hexdigest()
    return model.SerializeToString()


class _State(NamedTuple):
    owner: object
    memory: Array
    action: Array


class ExportedPolicy:
    """Implements `Policy`."""

    def __init__(self, export: Export) -> None:
        self.spec, self._session = export.manifest.spec, export.session
        [shape] = (each.shape for each in self._session.get_inputs() if each.name == "memory")
        self._start = np.zeros(shape, np.float32)
        self._no_action = np.zeros(self.spec.action.shape, self.spec.action.dtype)

    def observe(self, memory: object, step: Step) -> _State:
        inputs = {f"observation.{name}": value for name, value in step.observation.items()}
        inputs["applied"] = self._no_action if step.applied is None else step.applied
        is_ours = isinstance(memory, _State) and memory.owner is self
        inputs["memory"] = memory.memory if isinstance(memory, _State) and is_ours else self._start
        return _State(self, *self._session.run(["next_memory", "action"], inputs))

    def act(self, states: Sequence[_State], rng: np.random.Generator | None, /) -> list[Decision]:
        return [Decision(state.action) for state in states]

    def draw_ahead(self, states: Sequence[_State], rng: np.random.Generator, /) -> None:
        pass

    def previews(self, memory: object) -> dict[str, EncoderPreview]:
        return {}

    def unfamiliar_cameras(self, first: Step) -> list[str]:
        return []

    def with_features(self, step: Step) -> Step:
        return step
