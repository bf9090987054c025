"""From a file to a policy that has been tried out, whether a checkpoint or an export."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.interfaces import Policy
from robolearn.core.step import Step
from robolearn.data.checkpoint import Checkpoint
from robolearn.nets.export import SUFFIX, Export
from robolearn.nets.exported import OnnxPolicy
from robolearn.nets.policy import NumpyPolicy

Saved = Checkpoint | Export


def read_policy(path: Path) -> Saved:
    return Export.load(path) if path.suffix.lower() == SUFFIX else Checkpoint.load(path)


def build_policy(saved: Saved, name: str) -> Policy:
    """It has acted once, so that its first real answer is neither a slow one nor nonsense."""
    policy: Policy = (
        OnnxPolicy(saved) if isinstance(saved, Export) else NumpyPolicy.from_checkpoint(saved, name)
    )
    spaces = policy.spec.observations
    blank = Step(0, 0, {key: np.zeros(space.shape, space.dtype) for key, space in spaces.items()})
    if not np.isfinite(policy.act([policy.observe(None, blank)], None)[0].action).all():
        raise InputError(f"{name} gives actions that are not finite", "Use an earlier one")
    return policy
