"""Evaluation with noise in a policy's weights, in place of its actions (Plappert et al. 2017)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.interfaces import Memory, Policy
from robolearn.core.spec import Array, Discrete
from robolearn.core.step import Step
from robolearn.data.checkpoint import POLICY_PREFIX, Checkpoint
from robolearn.data.conversion import resized
from robolearn.policy.loading import Saved, build_policy, load_policy, with_graph
from robolearn.policy.network_policy import NetworkPolicy
from robolearn.robot.settings import EvalSettings

_ACTOR = f"{POLICY_PREFIX}actor."
_SPARED = ("log_std", "running_mean", "running_var")
_ADAPTATION = 1.01


def perturbed(checkpoint: Checkpoint, deviation: float, rng: np.random.Generator) -> Checkpoint:
    """Return a copy with noise in the actor. The normaliser and the encoder are spared."""
    noisy = {
        name: tensor + deviation * rng.standard_normal(tensor.shape, np.float32)
        for name, tensor in sorted(checkpoint.tensors.items())
        if name.startswith(_ACTOR) and tensor.dtype == np.float32 and not name.endswith(_SPARED)
    }
    return replace(checkpoint, tensors={**checkpoint.tensors, **noisy})


def distance(actions: Sequence[Array], others: Sequence[Array]) -> float:
    return float(np.sqrt(np.square(np.subtract(actions, others)).mean()))


def adapted(deviation: float, measured: float, wanted: float) -> float:
    return deviation * _ADAPTATION if measured < wanted else deviation / _ADAPTATION


class _Running:
    """A policy with its memory of the episode."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._memory: Memory | None = None

    def act(self, step: Step, rng: np.random.Generator | None) -> Array:
        step = resized(step, self._policy.spec)
        self._memory = self._policy.observe(self._memory if step.index else None, step)
        return self._policy.act([self._memory], rng)[0].action


class Player:
    def __init__(self, saved: Saved, name: str, settings: EvalSettings) -> None:
        if settings.noise_distance and not settings.parameter_noise:
            raise InputError(
                "--noise-distance adapts a deviation, and there is none to start from",
                "Give --parameter-noise too",
            )
        if not isinstance(saved, Checkpoint) and (settings.sample or settings.parameter_noise):
            cause = f"{name} is an export, which has no noise to --sample and no weights to perturb"
            raise InputError(cause, "Evaluate its checkpoint")
        self._saved, self._name, self._settings = saved, name, settings
        self._named = settings.encoder, settings.actor
        self._clean = build_policy(saved, name, self._named)
        self.deviation = settings.parameter_noise

    def begin(self, seed: int) -> None:
        """Before each episode, which then depends on its seed and the deviation alone."""
        rng, policy = np.random.default_rng([seed, 1]), self._clean
        if self.deviation and isinstance(self._saved, Checkpoint):
            noisy = perturbed(with_graph(self._saved, self._name), self.deviation, rng)
            policy = load_policy(noisy, self._name, self._named, check=False)
        self._rng = rng if self._settings.sample else None
        self._acting = _Running(policy)
        self._compared = _Running(self._clean), _Running(policy)
        self._pairs: list[list[Array]] = []

    def act(self, step: Step) -> Array:
        if self.deviation:
            self._pairs.append([self._scaled(each.act(step, None)) for each in self._compared])
        return self._acting.act(step, self._rng)

    def end(self) -> float | None:
        """After each episode. Return how far parameter noise moved the actions."""
        if not self._pairs:
            return None
        measured = distance(*zip(*self._pairs, strict=True))
        if wanted := self._settings.noise_distance:
            self.deviation = adapted(self.deviation, measured, wanted)
        return measured

    def _scaled(self, action: Array) -> Array:
        """Choices have no order, so any two are equally far apart."""
        if isinstance(space := self._clean.spec.action, Discrete):
            pairs = zip(action, space.counts, strict=True)
            return np.concatenate([np.arange(count) == choice for choice, count in pairs]) * 1.0
        assert isinstance(self._clean, NetworkPolicy)
        return self._clean.preprocessor.to_unit(action)
