"""Seconds from `robolearn train` to the first action that a robot gets, for checkouts in turns.

python benchmarks/first_tick.py [--rounds 7] [--algo sac-rad] [CHECKOUT ...]
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from robolearn import Box, Image, Reading, Robot, Spec


class Stopwatch(Robot):
    spec = Spec({"eye": Image(90, 160), "q": Box([0] * 5, [1] * 5)}, Box([-1], [1]), 0.04, True)

    def reset(self, seed: int | None) -> Reading:
        return self.read()

    def read(self) -> Reading:
        return Reading({"eye": np.zeros((90, 160, 3), np.uint8), "q": np.zeros(5)})

    def apply(self, action: np.ndarray) -> np.ndarray:
        if not (noted := Path("first-tick")).exists():
            noted.write_text(str(time.time()))
        return action

    def stop(self) -> None:
        pass


def seconds_to_first_tick(checkout: Path, algo: str) -> float:
    paths = os.pathsep.join(str(path.resolve()) for path in (checkout, Path(__file__).parent))
    command = [sys.executable, "-m", "robolearn", "train", "run", "--algo", algo, "--steps", "2"]
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        subprocess.run(
            [*command, "--robot", "first_tick:Stopwatch"],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": paths},
            check=True,
            capture_output=True,
        )
        return float(Path(folder, "first-tick").read_text()) - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", type=Path, default=[Path(__file__).parents[1]])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--algo", default="sac-rad")
    args = parser.parse_args()
    rounds = [
        [seconds_to_first_tick(checkout, args.algo) for checkout in args.checkouts]
        for _ in range(args.rounds)
    ]
    for checkout, seconds in zip(args.checkouts, zip(*rounds, strict=True), strict=True):
        each = " ".join(f"{value:.2f}" for value in seconds)
        print(f"{checkout}: median {statistics.median(seconds):.2f} s ({each})")


if __name__ == "__main__":
    main()
