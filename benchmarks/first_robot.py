"""The guide's commands as typed, on the emulated SO-101 and its scene, in real time.

python benchmarks/first_robot.py [--seeds 0 1 2] [--seconds S] [--clutter] [--picture FILE.png]
"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import time
from pathlib import Path

from bench import report, scratch, support

from robolearn.data.run import Run
from robolearn.telemetry.events import Event, Tail
from robolearn.telemetry.metrics import first_skilled
from robolearn.telemetry.plots import draw_curves

CONFIG = ("--config", "robot.toml")
GOAL = 80.0  # of at most 100, which would take being at the cube from the first step


def follow_the_guide(seed: int, seconds: float, scene: list[str], more: list[str]) -> list[Event]:
    with scratch() as (folder, processes):
        emulator = processes.start("emulate", "so101", *scene, "--uncalibrated", "--seed", seed)
        assert emulator.says("watch at"), emulator.output
        for command in (["init"], ["calibrate", *CONFIG], ["doctor", *CONFIG]):
            processes.run(*command)
        train = processes.start(
            "train", "run", *CONFIG, "--seed", seed, "--seconds", seconds, *more
        )
        assert train.says("waiting for `robolearn arm`"), train.output
        processes.run("arm")
        stops: list[str] = []
        while train.poll() is None:  # as a user would, arm it again a few seconds after a stop
            found = re.findall(r"stopped, because (.*?)\. ", train.output)
            time.sleep(3)
            if len(found) > len(stops):
                stops = found
                print(stops[-1], file=sys.stderr)
                processes.start("arm").wait()
        train.finish()
        episodes, status = (
            list(Tail(Run(folder / "run").events).episodes()),
            support.status(folder / "run"),
        )
    returns = [episode["return"] for episode in episodes]
    skilled = first_skilled(returns, GOAL)
    report(
        seed=seed,
        first_ten=round(statistics.fmean(returns[:10]), 1),
        last_ten=round(statistics.fmean(returns[-10:]), 1),
        seconds_to_goal=None if skilled is None else round(episodes[skilled]["seconds"]),
        stops=stops,
        **{key: status[key] for key in ("steps", "updates", "missed_deadlines")},
    )
    return episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--picture", type=Path)
    parser.add_argument("--clutter", action="store_true")
    args, more = parser.parse_known_args()
    scene = ["--scene", *["--clutter"] * args.clutter]
    runs = {
        f"seed {seed}": follow_the_guide(seed, args.seconds, scene, more) for seed in args.seeds
    }
    if args.picture:
        draw_curves(
            args.picture, "Emulated SO-101: each episode's return, and the mean of ten", runs, GOAL
        )


if __name__ == "__main__":
    main()
