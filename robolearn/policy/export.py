"""`robolearn export`: writes a policy to a file of its own, for deployment."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.files import write_atomically
from robolearn.core.interfaces import Policy
from robolearn.core.spec import Array, Box, Discrete, Space
from robolearn.core.step import Step
from robolearn.data.checkpoint import Checkpoint
from robolearn.nets.runtime import open_session
from robolearn.policy.exported import SUFFIX, Export, ExportedPolicy, sealed
from robolearn.policy.loading import load_policy, with_graph

_CHECKED_STEPS, _TOLERANCE = 4, 0.005


def export(checkpoint: Checkpoint, name: str, path: Path) -> None:
    """Write an ONNX model, or a checkpoint of the current format that holds the policy alone."""
    checkpoint = with_graph(checkpoint.policy_alone(), name)
    if "policy" not in checkpoint.graphs:
        cause = f"{name} has a network that torch cannot export; its learner's log says why"
        raise InputError(cause, "Serve the checkpoint itself, with torch")
    policy = load_policy(checkpoint, name)
    if path.suffix.lower() != SUFFIX:
        checkpoint.save(path)
        return
    from robolearn.nets.export import standalone_model

    data = sealed(standalone_model(checkpoint, policy.preprocessor), checkpoint.manifest)
    exported = ExportedPolicy(Export(checkpoint.manifest, open_session(data)))
    expected, found = (policy.preprocessor.scaled(_actions(each)) for each in (policy, exported))
    if not np.allclose(found, expected, atol=_TOLERANCE):
        raise RobolearnError(f"The export would not act as {name} does", "Serve the checkpoint")
    write_atomically(path, data)


def _actions(policy: Policy) -> Array:
    rng, spec, state, actions = np.random.default_rng(0), policy.spec, None, []
    for index in range(_CHECKED_STEPS):
        observation = {name: _sample(space, rng) for name, space in spec.observations.items()}
        applied = _sample(spec.action, rng) if index else None
        state = policy.observe(state, Step(0, index, observation, applied))
        actions.append(policy.act([state], None)[0].action)
    return np.array(actions)


def _sample(space: Space, rng: np.random.Generator) -> Array:
    if isinstance(space, Box):
        return rng.standard_normal(space.shape).clip(space.low, space.high).astype(np.float32)
    highs = space.counts if isinstance(space, Discrete) else 256
    return rng.integers(0, highs, space.shape, space.dtype)
