"""docs/teaching.md as typed: the emulated SO-101 learns to push a cube to a target, in real time.

python benchmarks/teaching.py [--seeds 0 1 2] [--rounds N] [--without demos takeovers] [--keep DIR]
python benchmarks/teaching.py --draw DIR/* --picture FILE.png

A script plays the person. After each round of 450 s the policy is evaluated, until the cube
really ends on the target in 90% of episodes.
"""

from __future__ import annotations

import argparse
import bisect
import json
import os
import re
import shutil
import statistics
import sys
import time
from pathlib import Path

from bench import HERE, report, scratch, support

from robolearn.data.run import Run
from robolearn.telemetry.events import Event, Tail
from robolearn.telemetry.meters import moving_mean
from robolearn.telemetry.pictures import draw_curves

EXAMPLES = HERE.parent / "examples"
CONFIG = ("--config", "push.toml")
JUDGED = ("--classifier", "classifier.safetensors", "--end-function", "push_referee:watch")
TUNING = ("--updates-per-step", 2, "--imitation", 40)
TUNING += ("--target-entropy", -2, "--initial-temperature", 0.05)
ROUND, WINDOW, GOAL = 450, 20, 0.9


def attend(processes: support.Processes, *command: object) -> tuple[str, list[str]]:
    """Run a command that moves the arm, and arm it whenever it asks. Return why it stopped, too."""
    process, armed = processes.start(*command), 0
    while process.poll() is None:
        if (asked := process.output.count("waiting for `robolearn arm`")) > armed:
            armed = asked
            processes.start("arm").wait()
        time.sleep(1)
    return process.finish(), re.findall(r"stopped, because (.*?)\. ", process.output)


def teach(seed: int, args: argparse.Namespace, more: list[str]) -> None:
    with scratch() as (folder, processes):
        for name in ("push.toml", "scripted_push.py"):
            shutil.copy(EXAMPLES / name, folder)
        os.environ["PUSH_SEED"] = str(seed)
        scene = ("--push", "--link", "arm", "--camera-rate", 20, "--seed", seed)
        assert processes.start("emulate", "so101", *scene).says("watch at")
        script = ("--success-function", "scripted_push:is_done", "--success-ends")
        record = ("record", *CONFIG, "--teleop")
        attend(processes, *record, "scripted_push:demonstrate", "demos", *script)
        attend(processes, *record, "scripted_push:blunder", "failures", "--episodes", 15)
        fitted = processes.run("reward", "fit", "demos", "failures", "--seed", seed, "--json")

        helped = [] if "demos" in args.without else ["--demos", "demos"]
        helped += [] if "takeovers" in args.without else ["--teleop", "scripted_push:assist"]
        budget = ("--seed", seed, "--seconds", ROUND, *TUNING, *more)
        stops, evaluations = [], []
        for sitting in range(args.rounds):
            train = ("train", "run", *CONFIG, *JUDGED, *helped, *budget, *["--resume"][:sitting])
            stops += attend(processes, *train)[1]
            if not args.without:
                evaluations.append(evaluate(processes, folder))
                print(evaluations[-1], file=sys.stderr)
                if evaluations[-1]["true"] >= GOAL:
                    break
        episodes, status = refereed(folder), support.status(folder / "run")
        means = moving_mean([episode["true"] for episode in episodes], WINDOW)
        passed = (e for e, mean in list(zip(episodes, means, strict=True))[WINDOW:] if mean >= GOAL)
        report(
            seed=seed,
            without=args.without,
            classifier={k: v for k, v in json.loads(fitted).items() if not isinstance(v, str)},
            episodes=len(episodes),
            seconds_to_goal=next((round(episode["seconds"]) for episode in passed), None),
            last_twenty=round(means[-1], 2),
            taken_over=round(sum(e["assisted_steps"] for e in episodes) / status["steps"], 3),
            false_endings=sum(e["success"] and not e["on_target"] for e in episodes),
            evaluations=evaluations,
            stops=stops,
            **{key: status[key] for key in ("steps", "updates", "missed_deadlines")},
        )
        if args.keep:
            name = " ".join([f"seed {seed}", *(f"no {what}" for what in args.without)])
            (folder / "episodes.json").write_text(json.dumps(episodes))
            shutil.copytree(folder, args.keep / name, ignore=lambda *_: ["sockets", "arm"])


def read_truth(folder: Path) -> list[Event]:
    return list(map(json.loads, (folder / "truth.jsonl").read_text().splitlines()))


def evaluate(processes: support.Processes, folder: Path) -> dict[str, float]:
    """With no noise and nobody to help."""
    earlier = len(read_truth(folder))
    output, _ = attend(processes, "eval", "run", *CONFIG, *JUDGED, "--episodes", 40, "--json")
    lines = read_truth(folder)[earlier:]
    pairs = zip(lines, [*lines[1:], {"steps": 1}], strict=True)
    truths = [line["on_target"] for line, following in pairs if following["steps"] == 1]
    called = json.loads(output.splitlines()[-1])["success_rate"]
    return {"true": statistics.fmean(truths), "by_classifier": called}


def refereed(folder: Path) -> list[Event]:
    lines, episodes = read_truth(folder), Tail(Run(folder / "run").events).episodes()
    times = [line["time"] for line in lines]
    for episode in episodes:
        episode["on_target"] = lines[bisect.bisect(times, episode["time"] + 0.01) - 1]["on_target"]
        episode["true"] = float(episode["on_target"] and not episode["assisted_steps"])
    return episodes


def draw(folders: list[Path], picture: Path) -> None:
    runs = {}
    for folder in folders:
        episodes = json.loads((folder / "episodes.json").read_text())
        means = moving_mean([100 * episode["true"] for episode in episodes], WINDOW)
        runs[folder.name] = [e | {"share": mean} for e, mean in zip(episodes, means, strict=True)]
    title = "Pushing: true successes with no takeover, in % of the last 20 episodes"
    draw_curves(picture, title, runs, 100 * GOAL, up="share")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--without", nargs="+", choices=["demos", "takeovers"], default=[])
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--draw", nargs="+", type=Path)
    parser.add_argument("--picture", type=Path, default="teaching.png")
    args, more = parser.parse_known_args()
    if args.draw:
        draw(args.draw, args.picture)
        return
    for seed in args.seeds:
        teach(seed, args, more)


if __name__ == "__main__":
    main()
