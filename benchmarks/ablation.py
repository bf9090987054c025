"""What each part of the default recipe is worth: steps to skill on the yardstick without it.

python benchmarks/ablation.py [NAME ...] [--seeds 0 1 2] [--steps 4700]

Runs are in lockstep, so they repeat exactly and several can share the machine.
"""

from __future__ import annotations

import argparse
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bench import REACH, report, scratch

from robolearn.core.platform import usable_cores
from robolearn.tools.bench import train_to_skill

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "softmax": {"keypoints": "softmax", "encoder_rate": 1e-3, "encoder_delay": 0},
    "no-whitening": {"whiten": False},
    "no-forecast": {"forecast_width": 0},
    "one-step": {"n_step": 1},
    "white-noise": {"noise_correlation": 0},
    "calm-start": {"bold_updates": 0},
    "uniform-replay": {"recency": 0},
    "wary-actor": {"wary_actor": True},
    "eager-encoder": {"encoder_delay": 0},
    "bfloat16": {"precision": "bfloat16"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=4700)
    args = parser.parse_args()
    task = {"robot": REACH, "pace": "lockstep", "steps": args.steps, "precision": "float32"}
    with scratch(), ThreadPoolExecutor(usable_cores()) as pool:
        trials = {
            name: [
                pool.submit(train_to_skill, task | VARIANTS[name] | {"seed": s, "threads": 1}, 200)
                for s in args.seeds
            ]
            for name in args.names
        }
        for name, futures in trials.items():
            figures = [future.result().figures for future in futures]
            steps = [each["steps_to_skill"] for each in figures]
            median = statistics.median(count or math.inf for count in steps)
            report(
                variant=name,
                steps_to_skill=steps,
                median=median if median < math.inf else None,
                last_mean_returns=[each["mean_return"] for each in figures],
            )


if __name__ == "__main__":
    main()
