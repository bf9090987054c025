"""Time to skill through `robolearn train`: until ten episodes in a row average the goal.

python benchmarks/skill.py reach --seeds 0 1 2 [--picture FILE.png] [flags for train]
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

from bench import report, scratch, support

from robolearn.telemetry.events import Event, Tail
from robolearn.telemetry.meters import first_skilled
from robolearn.telemetry.pictures import draw_curves

TASKS = {
    "reach": (200, ["--robot", "gym:reach_task:YardstickReach-v0", "--seconds", "600"]),
    "track": (175, ["--robot", "gym:reach_task:YardstickTrack-v0", "--seconds", "600"]),
    "pendulum": (-250, ["--robot", "gym:Pendulum-v1", "--pace", "lockstep", "--steps", "20000"]),
}


def train_to_skill(goal: float, flags: list[str]) -> tuple[dict[str, Any], list[Event]]:
    with scratch() as (folder, processes):
        train = processes.start("train", "run", *flags)
        tail, episodes, skilled = Tail(folder / "run/events.jsonl"), [], None
        while skilled is None and train.poll() is None:
            time.sleep(1)
            episodes += [event for event in tail.events() if event["kind"] == "episode"]
            skilled = first_skilled([episode["return"] for episode in episodes], goal)
        train.interrupt()
        status = support.status(folder / "run")
    reached = {} if skilled is None else episodes[skilled]
    figures = {"seconds_to_skill": reached.get("seconds"), "steps_to_skill": reached.get("steps")}
    kept = ("steps", "updates", "missed_deadlines", "latency_ms", "mean_return")
    return figures | {key: status[key] for key in kept}, episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--picture", type=Path)
    args, extra = parser.parse_known_args()
    goal, flags = TASKS[args.task]
    curves = {}
    for seed in args.seeds:
        figures, curves[f"seed {seed}"] = train_to_skill(
            goal, [*flags, "--seed", str(seed), *extra]
        )
        report(task=args.task, flags=extra, seed=seed, **figures)
    if args.picture:
        title = f"{flags[1].rpartition(':')[2]}: each episode's return, and the mean of ten"
        draw_curves(args.picture, title, curves, goal)


if __name__ == "__main__":
    main()
