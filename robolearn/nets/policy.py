"""From steps to actions, for serving and evaluation. It needs no torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from robolearn.core.errors import InputError
from robolearn.core.spec import Array, Spec
from robolearn.core.step import Behaviour, Decision, Step
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.view import Inputs, Moment, View
from robolearn.nets.forward import Forward
from robolearn.nets.settings import KIND, PolicySettings

_erf = np.vectorize(math.erf)


@dataclass
class Memory:
    view: View
    moments: list[Moment]  # the frame stack, oldest first
    noise: Array | None = None


class GaussianPolicy:
    """Implements `core.policy.Policy`. Untrained, it explores uniformly."""

    def __init__(self, checkpoint: Checkpoint, settings: PolicySettings) -> None:
        spec, self._trained = checkpoint.manifest.spec, checkpoint.manifest.updates > 0
        self._view = View(spec, settings.image_size, settings.frame_stack, settings.action_history)
        self._forward = Forward(self._view, settings, checkpoint.policy_tensors)
        self._kept = settings.noise_correlation

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, name: str) -> GaussianPolicy:
        described = dict(checkpoint.manifest.policy)
        if (kind := described.pop("kind", None)) != KIND:
            raise InputError(f"{name} holds a policy of the kind {kind}", "Upgrade robolearn")
        try:
            return cls(checkpoint, PolicySettings.parse(described))
        except (InputError, ValueError) as error:
            cause = error.cause if isinstance(error, InputError) else error
            raise InputError(
                f"{name} does not hold the network that it describes ({cause})",
                "Use another checkpoint",
            ) from error

    @property
    def spec(self) -> Spec:
        return self._view.spec

    def observe(self, memory: object, step: Step) -> Memory:
        if not isinstance(memory, Memory) or memory.view != self._view:
            return Memory(self._view, [self._view.prepare(step, None)] * self._view.frame_stack)
        moment = self._view.prepare(step, memory.moments[-1])
        return Memory(self._view, [*memory.moments[1:], moment], memory.noise)

    def act(self, memories: Sequence[Memory], rng: np.random.Generator | None) -> list[Decision]:
        if rng is None:
            return self._plain(np.tanh(self._forward(self._inputs(memories))[0]))
        noise = np.array([self._next_noise(memory, rng) for memory in memories], np.float32)
        if not self._trained:
            return self._plain(_erf(noise / math.sqrt(2)))
        mean, log_std = self._forward(self._inputs(memories))
        samples = mean + noise * np.exp(log_std)
        # The Gaussian's log-density, less log(1 - tanh²) written as 2 log 2 - 2 log(2 cosh).
        terms = 2 * np.logaddexp(samples, -samples) - 0.5 * noise * noise - log_std
        log_probs = (terms - math.log(4 * math.sqrt(2 * math.pi))).sum(1).tolist()
        distributions = np.array([mean, log_std]).swapaxes(0, 1)
        behaviours = map(Behaviour, samples, log_probs, distributions)
        return list(map(Decision, self._view.from_unit(np.tanh(samples)), behaviours))

    def _plain(self, unit_actions: Array) -> list[Decision]:
        return list(map(Decision, self._view.from_unit(unit_actions)))

    def _next_noise(self, memory: Memory, rng: np.random.Generator) -> Array:
        """Standard normal at every step, but drifting: inertia averages white noise away."""
        noise = rng.standard_normal(self._view.action_size)
        if memory.noise is not None:
            noise = self._kept * memory.noise + math.sqrt(1 - self._kept**2) * noise
        memory.noise = noise
        return noise

    def _inputs(self, memories: Sequence[Memory]) -> Inputs[Array]:
        frames = tuple(
            np.array([[moment.frames[camera] for moment in m.moments] for m in memories])
            for camera in range(len(self._view.cameras))
        )
        return Inputs(frames, np.array([memory.moments[-1].state for memory in memories]))


def use_one_thread() -> None:
    """A single observation is too small to share out, and the other cores are the learner's."""
    threadpool_limits(1, "blas")
