"""From steps to actions, for serving and evaluation. It needs no torch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from robolearn.core.errors import InputError
from robolearn.core.interfaces import EncoderPreview
from robolearn.core.spec import Array, Spec
from robolearn.core.step import Behaviour, Decision, Step
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.preprocessing import Inputs, Preprocessor, ProcessedReading
from robolearn.nets.acting import KINDS, Acting
from robolearn.nets.forward import Features, Weights
from robolearn.nets.resnet import ResNet
from robolearn.nets.settings import PolicySettings

# A pretrained encoder reads its own tensors, and the rest are running statistics.
_NOT_FOR_ACTING = re.compile(r"frozen\.|normaliser\..*\.(moments\.|mean$)|.*\.standardise\.count$")


@dataclass
class Memory:
    preprocessor: Preprocessor
    moments: list[ProcessedReading]  # the frame stack, oldest first
    carried: Array | None = None  # exploration noise, or a recurrent network's state
    carrier: object = None  # which kind of policy can make sense of that


class NumpyPolicy:
    """Implements `core.policy.Policy`. Raises ValueError if the weights do not fit `settings`."""

    def __init__(self, checkpoint: Checkpoint, kind: type[Acting], settings: PolicySettings):
        spec, self._updates = checkpoint.manifest.spec, checkpoint.manifest.updates
        weights = Weights(checkpoint.policy_tensors)
        frozen = ResNet.within(checkpoint.policy_tensors) if settings.pretrained else None
        self.preprocessor = settings.preprocessor(spec, frozen)
        self.features = Features(self.preprocessor, settings, weights)
        self.acting = kind(self.preprocessor, self.features.size, settings, weights)
        self._carrier = kind, settings.width
        if unknown := [name for name in weights.unused if not _NOT_FOR_ACTING.match(name)]:
            raise ValueError(f"a server would ignore its tensor '{unknown[0]}'")

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, name: str) -> NumpyPolicy:
        described = dict(checkpoint.manifest.policy)
        if (kind := str(described.pop("kind", None))) not in KINDS:
            raise InputError(f"{name} holds a policy of the kind {kind}", "Upgrade robolearn")
        try:
            return cls(checkpoint, KINDS[kind], KINDS[kind].Settings.parse(described))
        except (InputError, ValueError) as error:
            cause = error.cause if isinstance(error, InputError) else error
            raise InputError(
                f"{name} does not hold the network that it describes ({cause})",
                "Use another checkpoint, or an algorithm that leaves `self.policy` as it was made",
            ) from error

    @property
    def spec(self) -> Spec:
        return self.preprocessor.spec

    def observe(self, memory: object, step: Step) -> Memory:
        preprocessor = self.preprocessor
        if not isinstance(memory, Memory) or memory.preprocessor != preprocessor:
            return Memory(
                preprocessor, [preprocessor.prepare(step, None)] * preprocessor.frame_stack
            )
        moment = preprocessor.prepare(step, memory.moments[-1])
        return Memory(preprocessor, [*memory.moments[1:], moment], memory.carried, memory.carrier)

    def act(self, memories: Sequence[Memory], rng: np.random.Generator | None) -> list[Decision]:
        acting, features = self.acting, self.features(self.inputs(memories))
        carried = np.array(
            [m.carried if m.carrier == self._carrier else acting.start(rng) for m in memories]
        )
        if rng is not None and self._updates == 0:
            draws = acting.warm_up(features, carried, rng)
        else:
            draws = acting.act(features, carried, rng)
        for memory, carried_on in zip(memories, draws.carried, strict=True):
            memory.carried, memory.carrier = carried_on, self._carrier
        if draws.behaviour is None:
            return list(map(Decision, draws.actions))
        samples, log_probs, distributions = draws.behaviour
        recalled = carried if acting.remembers else carried[:, :0]
        rows = zip(samples, log_probs.tolist(), distributions, recalled, strict=True)
        return list(map(Decision, draws.actions, (Behaviour(*row, self._updates) for row in rows)))

    def sights(self, memory: object) -> dict[str, EncoderPreview]:
        if not isinstance(memory, Memory) or memory.preprocessor != self.preprocessor:
            return {}
        sights = self.features.sights(self.inputs([memory]))
        return dict(zip(self.preprocessor.cameras, sights, strict=True))

    def with_features(self, step: Step) -> Step:
        return self.preprocessor.with_features(step)

    def inputs(self, memories: Sequence[Memory]) -> Inputs[Array]:
        frames = tuple(
            np.array([[moment.frames[camera] for moment in m.moments] for m in memories])
            for camera in range(len(self.preprocessor.cameras))
        )
        return Inputs(frames, np.array([memory.moments[-1].state for memory in memories]))


def use_one_thread() -> None:
    """A single observation is too small to share out, and the other cores are the learner's."""
    threadpool_limits(1, "blas")
