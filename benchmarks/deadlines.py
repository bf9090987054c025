"""Missed deadlines at 25 Hz while the `paper` preset saturates the learner, then with hot-loads.

python benchmarks/deadlines.py [--seconds 180] [--loads 100]
"""

from __future__ import annotations

import argparse
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import REACH, report, scratch, support

from robolearn.core.clock import Ticker
from robolearn.core.step import Source


def empty_loop(done: threading.Event) -> int:
    """Count the ticks that the machine itself takes away, from a loop with nothing to do."""
    ticker, skipped = Ticker(0.04, 0.8), 0
    while not done.is_set():
        skipped += ticker.wait()
    return skipped


def measure(phase: str, run: Path, wait: Callable[[], object]) -> None:
    time.sleep(1)  # the status lags, and what came before must not be counted here
    before, began = support.status(run), time.monotonic()
    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        control = pool.submit(empty_loop, done)
        try:
            wait()
            time.sleep(0.5)
        finally:
            done.set()
    after, seconds = support.status(run), time.monotonic() - began
    grown = {key: after[key] - before[key] for key in ("steps", "missed_deadlines", "updates")}
    report(
        phase=phase,
        first_step=before["steps"],
        seconds=round(seconds),
        **grown,
        missed_by_an_empty_loop=control.result(),
        hertz=round(grown["steps"] / seconds, 2),
        policies_per_second=round(
            (after["policy_version"] - before["policy_version"]) / seconds, 2
        ),
        latency_ms=after["latency_ms"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--loads", type=int, default=100)
    args = parser.parse_args()
    with scratch() as (folder, processes):
        run = folder / "run"
        train = processes.start("train", run, "--robot", REACH, "--preset", "paper", "--seed", 0)
        copies = [folder / "first.safetensors", folder / "later.safetensors"]
        support.wait_for(lambda: support.status(run)["updates"], 120)
        shutil.copy(support.status(run)["checkpoint"], copies[0])
        measure("saturated", run, lambda: time.sleep(args.seconds))
        shutil.copy(support.status(run)["checkpoint"], copies[1])

        def load() -> None:
            for count in range(args.loads):
                processes.run("policy", "load", run, copies[count % 2])
            processes.run("policy", "follow", run)

        measure(f"{args.loads} loads of {copies[1].stat().st_size / 1e6:.0f} MB", run, load)
        train.interrupt()
        final = support.status(run)
        steps = [step for step in support.stored_steps(run) if step.index]
        late = [n for n, s in enumerate(steps) if s.skipped_ticks or s.source == Source.FALLBACK]
        report(
            phase="whole run",
            missed_at_steps=late,
            **{key: final[key] for key in ("steps", "missed_deadlines")},
        )


if __name__ == "__main__":
    main()
