"""The time and memory that learning would take for a robot."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from robolearn.algos.registry import configure, find_algorithm
from robolearn.core.spec import Spec
from robolearn.core.step import Step
from robolearn.data.checkpoint import Checkpoint, Manifest
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.learn.device import choose_device
from robolearn.learn.replay import memory_bytes, rows_needed
from robolearn.learn.settings import ComputeSettings
from robolearn.nets.inference import Packager
from robolearn.policy.loading import build_policy

_ANSWERS = 200
_REST = 0.002  # seconds between them, in which caches cool as they do in a run


class Needs(NamedTuple):
    seconds: list[float]  # of each answer
    replay_bytes: int
    memory_bytes: int


def measure_needs(spec: Spec, settings: ComputeSettings, tuning: Mapping[str, Any]) -> Needs:
    config = configure(settings.algo, spec, choose_device(settings.device), settings.preset, tuning)
    algorithm = find_algorithm(settings.algo)(spec, config, torch.device("cpu"))
    manifest = Manifest(spec, settings.algo, {}, algorithm.policy.describe(), updates=1)
    tensors = {name: tensor.numpy() for name, tensor in algorithm.state_dict().items()}
    packaged = Packager(algorithm.policy)(Checkpoint(manifest, tensors))
    policy = build_policy(packaged, "A new policy", config.user_networks.values())
    step = Step(0, 0, {name: np.zeros(s.shape, s.dtype) for name, s in spec.observations.items()})
    rng, seconds = np.random.default_rng(0), []
    for _ in range(_ANSWERS):
        time.sleep(_REST)
        began = time.monotonic()
        policy.act([policy.observe(None, step)], rng)
        seconds.append(time.monotonic() - began)
    replay = rows_needed(algorithm.needs) * ReplayBuffer.row_bytes(algorithm.policy.preprocessor)
    return Needs(seconds, replay, memory_bytes())
