"""Updates a second of the `paper` preset beside Stable-Baselines3's, on one thread.

python benchmarks/updates.py [--device cuda] [--rounds 3]

Needs `pip install stable-baselines3`. The contenders take turns, and each gets its median.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from typing import Any

from bench import HERE, report

from robolearn.core.platform import cpu_has_bfloat16

# What robolearn's learner sets for itself.
ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
}


def figures(command: list[str], environment: dict[str, str]) -> dict[str, Any]:
    output = subprocess.check_output([sys.executable, *command], env=os.environ | environment)
    return json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    shared = ["--device", args.device, "--threads", "1"]
    peer = [str(HERE / "sb3_baseline.py"), *shared]
    ours = ["-m", "robolearn", "bench", "update", "--preset", "paper", "--json", *shared]
    ours += ["--seconds", "3" if args.device == "cuda" else "10"]
    contenders = {"sb3 as installed": (peer, {}), "sb3, same allocator": (peer, ALLOCATOR)}
    contenders["float32"] = ([*ours, "--precision", "float32"], {})
    if args.device == "cuda" or cpu_has_bfloat16():
        contenders["auto"] = (ours, {})
    results = defaultdict(list)
    for _ in range(args.rounds):
        for name, contender in contenders.items():
            results[name].append(figures(*contender))
    rates = {name: [run["updates_per_second"] for run in runs] for name, runs in results.items()}
    medians = {name: statistics.median(each) for name, each in rates.items()}
    for name, runs in results.items():
        ratios = {peer: round(medians[name] / medians[peer], 2) for peer in list(medians)[:2]}
        report(contender=name, rounds=rates[name], times=ratios, last_round=runs[-1])


if __name__ == "__main__":
    main()
