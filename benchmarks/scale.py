"""Time and memory at ten times the usual replay, image area and episode length.

python benchmarks/scale.py

Each case is a fresh process that takes the learner's path (shrink, store, draw, update) with its
replay full, and the server's (shrink, act).
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
from bench import report

from robolearn import Box, Image, Spec
from robolearn.algos.registry import configure
from robolearn.algos.sac_rad import SacRad
from robolearn.core.platform import tune_allocator
from robolearn.core.step import Step
from robolearn.data.checkpoint import POLICY_PREFIX, Checkpoint, Manifest
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.learn.device import prepare_process
from robolearn.policy.loading import load_policy

CASES: dict[str, dict[str, int]] = {
    "usual": {},
    "replay x10": {"replay": 10},
    "camera area x10": {"camera": 10},
    "camera and network area x10": {"camera": 10, "network": 10},
    "episode x10": {"episode": 10},
}


def milliseconds(call: Callable[[int], object], count: int) -> float:
    began = time.perf_counter()
    for index in range(count):
        call(index)
    return round(1000 * (time.perf_counter() - began) / count, 3)


def measure(replay: int = 1, camera: int = 1, network: int = 1, episode: int = 1) -> dict[str, Any]:
    prepare_process(1)
    tune_allocator()
    image = Image(*(round(side * math.sqrt(camera)) for side in (90, 160)))
    spec = Spec({"image": image, "state": Box([0] * 10, [1] * 10)}, Box([0] * 5, [1] * 5), 0.04)
    tuning = {"image_size": round(48 * math.sqrt(network))}
    cpu, rng = torch.device("cpu"), np.random.default_rng(0)
    agent = SacRad(spec, configure("sac-rad", spec, cpu, None, tuning), cpu)
    seen = {"image": rng.integers(0, 256, image.shape, np.uint8), "state": rng.random(10, "f")}
    applied, length, rows = rng.random(5, "f"), 100 * episode, agent.needs.replay_size * replay
    store = ReplayBuffer(agent.policy.preprocessor, rows)

    def step(count: int) -> Step:
        number, index = divmod(count, length + 1)
        return Step(number, index, seen, applied, truncated=index == length)

    def update(_: int) -> None:
        batch = store.sample(agent.needs, rng)
        assert batch is not None
        agent.update(batch.map(torch.from_numpy))

    weights = {n: t.numpy() for n, t in agent.policy.state_dict(prefix=POLICY_PREFIX).items()}
    manifest = Manifest(spec, "sac-rad", {}, agent.policy.describe())
    policy = load_policy(Checkpoint(manifest, weights), "untrained")
    return {
        "store_ms": milliseconds(lambda count: store.add(0, step(count)), rows),
        "update_ms": min(milliseconds(update, 20) for _ in range(3)),
        "act_ms": milliseconds(lambda n: policy.act([policy.observe(None, step(n))], None), 2000),
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000,
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name, factors in CASES.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            report(case=name, **pool.submit(measure, **factors).result())


if __name__ == "__main__":
    main()
