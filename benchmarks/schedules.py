"""The three schedules of Yuan and Mahmood on the yardstick, with cheap and with expensive updates.

python benchmarks/schedules.py FOLDER [--seconds 240] [--seed 0]

Draws schedules-cheap.png and schedules-expensive.png into FOLDER.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, get_args

from bench import REACH, report, scratch

from robolearn.learn.settings import Schedule
from robolearn.telemetry.plots import draw_curves
from robolearn.tools.bench import train_to_skill

# The expensive update is the paper's high-resolution case: the camera's own 160x90.
COSTS: dict[str, dict[str, Any]] = {"cheap": {}, "expensive": {"image_size": 120, "channels": 32}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    shared = {"robot": REACH, "seconds": args.seconds, "seed": args.seed}
    for cost, settings in COSTS.items():
        curves = {}
        for schedule in get_args(Schedule):
            with scratch():
                trial = train_to_skill(shared | settings | {"schedule": schedule}, 200)
            report(cost=cost, schedule=schedule, **trial.figures)
            curves[schedule] = trial.episodes
        draw_curves(
            args.folder / f"schedules-{cost}.png", f"Return with {cost} updates", curves, 200
        )


if __name__ == "__main__":
    main()
