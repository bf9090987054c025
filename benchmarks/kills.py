"""SIGKILL the services at random moments, then compare what the robot did with what was stored.

python benchmarks/kills.py [--kills 200] [--seed 0] [--victims serve ...]
"""

from __future__ import annotations

import argparse
import bisect
import itertools
import math
import os
import random
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
from bench import report, scratch, support

from robolearn import Box, Image, Reading, Robot, Spec
from robolearn.core.spec import Array
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.run import Run

PERIOD = 0.04
VICTIMS = ["learn", "learn while saving", "serve", "robot", "everything", "everything while saving"]
FLAGS = ["--robot", "kills:StampedRobot", "--warmup-steps", "20", "--checkpoint-seconds", "0.2"]


class StampedRobot(Robot):
    """Stamps each reading with its process and count, and writes down every step that it takes."""

    spec = Spec(
        {"camera": Image(90, 160), "stamp": Box([0, 0], [np.inf] * 2)}, Box([-1], [1]), PERIOD, True
    )

    def __init__(self) -> None:
        self._count = 0
        self._step_log = Path("steps-taken").open("a", buffering=1)  # noqa: SIM115

    def reset(self, seed: int | None) -> Reading:
        self._began = self._count
        return self.read()

    def read(self) -> Reading:
        picture = np.full((90, 160, 3), self._count % 256, np.uint8)
        observation = {"camera": picture, "stamp": [os.getpid(), self._count]}
        return Reading(observation, truncated=self._count - self._began == 50)

    def apply(self, action: Array) -> Array:
        self._count += 1
        self._step_log.write(f"{os.getpid()} {self._count} {time.monotonic()}\n")
        return action

    def stop(self) -> None:
        pass


def kill(run: Path, victim: str, supervisor: int, rng: random.Random) -> None:
    pids = support.status(run)["pids"]
    if victim.endswith("saving"):
        deadline = time.monotonic() + 30
        while not any((run / "checkpoints").glob(f".*.{pids['learn'][0]}.partial")):
            assert time.monotonic() < deadline, "no save began"
        time.sleep(rng.uniform(0, 0.01))  # spans writing, syncing, renaming and pruning
    role = victim.split()[0]
    for pid in pids.get(role) or [supervisor, *itertools.chain(*pids.values())]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def await_recovery(run: Path) -> None:
    """Wait until new steps flow from the robot to the disk, and the backlog is gone."""
    start = support.status(run)["steps"]

    def recovered() -> bool:
        now = support.status(run)
        flowing = now["steps"] - 15 < now["stored_steps"] > start + 10
        return flowing and all(now["pids"].values())

    support.wait_for(recovered, 120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--victims", nargs="+", choices=VICTIMS, default=VICTIMS)
    args = parser.parse_args()
    rng, kills, stored_before = random.Random(args.seed), [], 0
    candidates = args.victims * math.ceil(args.kills / len(args.victims))
    with scratch() as (folder, processes):
        run = folder / "run"
        train = processes.start("train", run, *FLAGS, "--replay-size", 1000, "--log-gb", 50)
        for victim in rng.sample(candidates, args.kills):
            await_recovery(run)
            kills.append((time.monotonic() - 15 * PERIOD, victim))
            time.sleep(rng.uniform(0, 0.5))
            stored = support.status(run)["stored_steps"]
            assert stored >= stored_before, "the count of stored steps fell"
            stored_before = stored
            kill(run, victim, train.pid, rng)
            if victim.split()[0] in ("robot", "everything"):
                train.wait()
                support.wait_for(lambda: not support.status(run)["running"])
                for path in Run(run).checkpoints().values():
                    Checkpoint.load(path)
                train = processes.start("train", run, "--resume")
        await_recovery(run)
        train.interrupt()
        assert not list(run.glob("checkpoints/*.damaged"))
        report_losses(folder, kills)


def report_losses(folder: Path, kills: list[tuple[float, str]]) -> None:
    stamps = [
        tuple(np.frombuffer(step.observation["stamp"].data, "<f4").astype(int).tolist())
        for step in support.stored_steps(folder / "run")
        if step.index
    ]
    stored, lost = set(stamps), Counter[int]()
    taken = [line.split() for line in (folder / "steps-taken").read_text().splitlines()]
    for pid, count, when in taken:
        if (int(pid), int(count)) not in stored:
            lost[bisect.bisect(kills, (float(when), "")) - 1] += 1
    losses = defaultdict(list)
    for index, (_, victim) in enumerate(kills):
        losses[victim].append(lost[index])
    for victim, steps in sorted(losses.items()):
        worst = {"most_steps_lost": max(steps), "seconds": round(max(steps) * PERIOD, 2)}
        report(victim=victim, kills=len(steps), **worst)
    counted = support.status(folder / "run")["stored_steps"]
    doubled = len(stamps) - len(stored)
    report(taken=len(taken), stored=len(stamps), counted_as_stored=counted, doubled=doubled)


if __name__ == "__main__":
    main()
