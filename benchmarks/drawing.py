"""SPIRAL's pixel error on the drawing robot, beside a random policy's and an empty canvas's.

python benchmarks/drawing.py [--picture FILE.png]
"""

from __future__ import annotations

import argparse
import shutil
import time

import numpy as np
from bench import report, scratch

import robolearn
from robolearn.data.run import Run
from robolearn.robot.simulators import Draw

ROBOT, EPISODES = {"robot": "sim-draw", "pace": "lockstep"}, 200


def scripted_error(inks: int) -> float:
    """Draw at random. With one kind of ink, the pen never comes down."""
    robot, rng, errors = Draw(), np.random.default_rng(0), []
    for seed in range(EPISODES):
        reading = robot.reset(seed)
        while not reading.terminated:
            robot.apply(rng.integers([3, 3, inks]))
            reading = robot.read()
        errors.append(-reading.reward)
    return round(float(np.mean(errors)), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--lagged-seeds", nargs="*", type=int, default=[3])
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--picture", help="keep the last run's last image summary here")
    args = parser.parse_args()
    report(random_error=scripted_error(inks=2), empty_error=scripted_error(inks=1))
    for seed, lag in [*((s, 0) for s in args.seeds), *((s, 2) for s in args.lagged_seeds)]:
        with scratch() as (folder, _):
            run, began = Run(folder / "run"), time.monotonic()
            chosen = {"algo": "spiral", "steps": args.steps, "seed": seed, "policy_lag": lag}
            robolearn.train(run.path, quiet=True, threads=1, **chosen, **ROBOT)
            seconds = round(time.monotonic() - began)
            error = -robolearn.evaluate(run.path, episodes=EPISODES, **ROBOT)["mean_return"]
            report(seed=seed, held_back=lag, error=round(error, 2), seconds=seconds)
            if args.picture:
                shutil.copy(max(run.images.iterdir()), args.picture)


if __name__ == "__main__":
    main()
