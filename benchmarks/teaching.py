"""docs/teaching.md as typed: the emulated SO-101 learns to push a cube to a target, in real time.

python benchmarks/teaching.py [--seeds 0 1 2] [--rounds N] [--baseline] [--keep DIR]
python benchmarks/teaching.py --draw DIR/*/seed* --picture FILE.png

A script plays the person. After each round of 450 s the policy is evaluated, until the cube
really ends on the target in 90% of episodes. The baseline then trains for as long, with no help and
the default exploration.
"""

from __future__ import annotations

import argparse
import bisect
import json
import os
import re
import shutil
import statistics
import time
from pathlib import Path

from bench import HERE, report, scratch, support

from robolearn.data.run import Run
from robolearn.telemetry.events import Event, Tail
from robolearn.telemetry.metrics import moving_mean
from robolearn.telemetry.plots import draw_curves

EXAMPLES = HERE.parent / "examples"
CONFIG = ("--config", "push.toml")
JUDGED = ("--classifier", "classifier.safetensors", "--end-function", "push_referee:watch")
HELPED = ("--demos", "demos", "--teleop", "scripted_push:assist")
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
        report(seed=seed, **{k: v for k, v in json.loads(fitted).items() if not isinstance(v, str)})

        train = (*CONFIG, *JUDGED, *TUNING, *more, "--seed", seed)
        run, stops, evaluations = Run(folder / f"seed {seed}"), [], []
        while len(evaluations) < args.rounds and not any(e["true"] >= GOAL for e in evaluations):
            sitting = (*HELPED, "--seconds", ROUND, *["--resume"][: len(evaluations)])
            stops += attend(processes, "train", run, *train, *sitting)[1]
            evaluations.append(evaluate(processes, run))
        conclude(run, evaluations=evaluations, stops=stops)
        if args.baseline:
            run = Run(folder / f"seed {seed} with no demonstrations or takeovers")
            sitting = (*CONFIG, *JUDGED, *TUNING[:2], "--seconds", ROUND * len(evaluations))
            conclude(run, stops=attend(processes, "train", run, *sitting, "--seed", seed)[1])
        if args.keep:
            shutil.copytree(folder, args.keep / str(seed), ignore=lambda *_: ["sockets", "arm"])


def conclude(run: Run, **figures: object) -> None:
    episodes, status = refereed(run), support.status(run.path)
    (run.path / "episodes.json").write_text(json.dumps(episodes))
    report(
        run=run.path.name,
        episodes=len(episodes),
        true_and_unassisted=sum(episode["true"] for episode in episodes),
        last_twenty=statistics.fmean(episode["true"] for episode in episodes[-WINDOW:]),
        taken_over=round(sum(e["assisted_steps"] for e in episodes) / status["steps"], 3),
        false_endings=sum(e["success"] and not e["on_target"] for e in episodes),
        **{key: status[key] for key in ("steps", "updates", "missed_deadlines")},
        **figures,
    )


def read_truth(folder: Path) -> list[Event]:
    return list(map(json.loads, (folder / "truth.jsonl").read_text().splitlines()))


def evaluate(processes: support.Processes, run: Run) -> dict[str, float]:
    """With no noise and nobody to help."""
    folder = run.path.parent
    earlier = len(read_truth(folder))
    output, _ = attend(processes, "eval", run, *CONFIG, *JUDGED, "--episodes", 40, "--json")
    lines = read_truth(folder)[earlier:]
    pairs = zip(lines, [*lines[1:], {"steps": 1}], strict=True)
    truths = [line["on_target"] for line, following in pairs if following["steps"] == 1]
    called = json.loads(output.splitlines()[-1])["success_rate"]
    return {"true": statistics.fmean(truths), "by_classifier": called}


def refereed(run: Run) -> list[Event]:
    lines, episodes = read_truth(run.path.parent), Tail(run.events).episodes()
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
        runs[folder.name] = [
            e | {"success, %": mean} for e, mean in zip(episodes, means, strict=True)
        ]
    title = "Pushing: true successes with no intervention, in % of the last 20 episodes"
    draw_curves(picture, title, runs, 100 * GOAL, y="success, %")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--baseline", action="store_true")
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
