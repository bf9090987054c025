"""Runs an exported policy with ONNX Runtime. It has no noise, so it never explores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from robolearn.core.interfaces import EncoderPreview
from robolearn.core.spec import Array
from robolearn.core.step import Decision, Step
from robolearn.nets.export import ACTION, APPLIED, MEMORY, NEXT_MEMORY, OBSERVATION, Export


class _Memory(NamedTuple):
    owner: object
    values: Array
    action: Array


class OnnxPolicy:
    """Implements `core.policy.Policy`."""

    def __init__(self, export: Export) -> None:
        self.spec, self._session = export.manifest.spec, export.session
        [shape] = (each.shape for each in self._session.get_inputs() if each.name == MEMORY)
        self._start = np.zeros(shape, np.float32)
        self._no_action = np.zeros(self.spec.action.shape, self.spec.action.dtype)

    def observe(self, memory: object, step: Step) -> _Memory:
        inputs = {OBSERVATION + name: value for name, value in step.observation.items()}
        inputs[APPLIED] = self._no_action if step.applied is None else step.applied
        is_ours = isinstance(memory, _Memory) and memory.owner is self
        inputs[MEMORY] = memory.values if isinstance(memory, _Memory) and is_ours else self._start
        return _Memory(self, *self._session.run([NEXT_MEMORY, ACTION], inputs))

    def act(self, memories: Sequence[_Memory], rng: np.random.Generator | None) -> list[Decision]:
        return [Decision(memory.action) for memory in memories]

    def sights(self, memory: object) -> dict[str, EncoderPreview]:
        return {}

    def with_features(self, step: Step) -> Step:
        return step
