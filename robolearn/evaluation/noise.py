"""Noise in a policy's weights, in place of its actions (Plappert et al. 2017)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from robolearn.core.spec import Array
from robolearn.data.checkpoint import POLICY_PREFIX, Checkpoint

_ACTOR = f"{POLICY_PREFIX}actor."
_ADAPTATION = 1.01


def perturbed(checkpoint: Checkpoint, deviation: float, rng: np.random.Generator) -> Checkpoint:
    """Return a copy with noise in the actor. The normaliser and the encoder are spared."""
    noisy = {
        name: tensor + deviation * rng.standard_normal(tensor.shape, np.float32)
        for name, tensor in sorted(checkpoint.tensors.items())
        if name.startswith(_ACTOR) and not name.endswith("log_std")
    }
    return Checkpoint(checkpoint.manifest, {**checkpoint.tensors, **noisy})


def distance(actions: Sequence[Array], others: Sequence[Array]) -> float:
    return float(np.sqrt(np.square(np.subtract(actions, others)).mean()))


def adapted(deviation: float, measured: float, wanted: float) -> float:
    return deviation * _ADAPTATION if measured < wanted else deviation / _ADAPTATION
