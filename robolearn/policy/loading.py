"""From a checkpoint or an export to a policy that has been checked and is ready to drive."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from robolearn.core.errors import InputError, describe
from robolearn.core.interfaces import Policy
from robolearn.core.step import Step
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.policy_store import resolve
from robolearn.data.run import run_named_by
from robolearn.nets.runtime import OnnxRuntime, Runtime, disagreement
from robolearn.nets.settings import not_as_described, settings_of
from robolearn.policy.exported import SUFFIX, Export, ExportedPolicy
from robolearn.policy.network_policy import NetworkPolicy

Saved = Checkpoint | Export

LARGE = 10_000_000  # weights, from which on a GPU repays the trip to it


def read_policy(path: Path) -> Saved:
    if path.suffix.lower() == SUFFIX:
        return Export.load(path)
    return with_graph(Checkpoint.load(path).policy_alone(), str(path))


def with_recorded_networks(ref: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Add the networks that the run in `ref` was trained with, if its policy needs their code."""
    if (run := run_named_by(ref)) and run.settings().keys() & {"encoder", "actor"}:
        with suppress(InputError):  # it is reported when the policy is loaded
            if "policy" in Checkpoint.load(resolve(ref)).graphs:
                return dict(given)
        return run.reuse_settings(given, ("encoder", "actor"))
    return dict(given)


def build_policy(saved: Saved, name: str, named: Collection[str | None] = ()) -> Policy:
    """`named` holds the networks that the user named. No others are imported.

    The policy has acted once, so that its first real answer is neither slow nor nonsense.
    """
    policy: Policy = (
        ExportedPolicy(saved) if isinstance(saved, Export) else load_policy(saved, name, named)
    )
    spaces = policy.spec.observations
    blank = Step(0, 0, {key: np.zeros(space.shape, space.dtype) for key, space in spaces.items()})
    try:
        [decision] = policy.act([policy.observe(None, blank)], None)
    except Exception as error:  # ONNX Runtime's errors have no class in common
        raise not_as_described(name, describe(error)) from error
    if not np.isfinite(decision.action).all():
        raise InputError(f"{name} gives actions that are not finite", "Use an earlier one")
    return policy


def load_policy(
    checkpoint: Checkpoint, name: str, named: Collection[str | None] = (), check: bool = True
) -> NetworkPolicy:
    """Leave out the `check` against torch only for weights that were changed on purpose."""
    checkpoint = with_graph(checkpoint, name)
    try:
        runtime = _runtime(checkpoint, name, named)
        fault = disagreement(runtime, checkpoint.probe) if check else None
        policy = NetworkPolicy(checkpoint, settings_of(checkpoint, name), runtime)
    except InputError:
        raise
    except Exception as error:
        raise not_as_described(name, describe(error)) from error
    if fault:
        raise InputError(
            f"{name} would not act here as it did in training: {fault}",
            "Use another checkpoint. A network of your own must be the code that was trained, "
            "and must not be random in evaluation mode",
        )
    return policy


def _runtime(checkpoint: Checkpoint, name: str, named: Collection[str | None]) -> Runtime:
    """Take ONNX Runtime, unless the network did not export, or is large and there is a GPU."""
    graph, unnamed = checkpoint.graphs.get("policy"), _unnamed(checkpoint, name, named)
    is_large = sum(tensor.size for tensor in checkpoint.policy_tensors.values()) >= LARGE
    device = _gpu() if is_large and not unnamed and _has_torch() else None
    if graph and not device:
        return OnnxRuntime(graph, checkpoint.tensors)
    if unnamed:
        cause = f"{name} has no ONNX graph, so it needs the code of its networks"
        raise InputError(cause, f"If you trust that code, give {unnamed}")
    if not _has_torch():
        raise InputError(f"{name} has no ONNX graph, so it needs torch", "Install torch here")
    from robolearn.nets.inference import torch_runtime

    return torch_runtime(checkpoint, name, device or "cpu")


def _unnamed(checkpoint: Checkpoint, name: str, named: Collection[str | None]) -> str:
    """Return the flags that would name the networks which the user has not."""
    networks = settings_of(checkpoint, name).user_networks.items()
    return " ".join(f"--{key} {value!r}" for key, value in networks if value not in named)


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _gpu() -> str | None:
    import torch

    return "cuda" if torch.cuda.is_available() else None


def with_graph(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """Migrate a checkpoint of format 1, which has no graph. That takes torch and a few seconds."""
    if checkpoint.probe:
        return checkpoint
    if _unnamed(checkpoint, name, ()):
        raise not_as_described(name, "it has no probe")
    if sys.modules.get("torch"):
        from robolearn.nets.inference import package

        return package(checkpoint, name)
    if not _has_torch():
        raise InputError(
            f"{name} is from an earlier release, and converting it needs torch",
            "On a computer with torch, run `robolearn export FILE --output new.safetensors`",
        )
    command = [sys.executable, "-P", "-m", "robolearn.nets.inference", name]
    done = subprocess.run(command, input=checkpoint.to_bytes(), capture_output=True, check=False)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(cause or f"{name} could not be converted", "Use another checkpoint")
    return Checkpoint.from_bytes(done.stdout, name)
