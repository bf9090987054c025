"""Memory and open files over a long run, and the time to resume a large one.

python benchmarks/growth.py soak [--steps 1000000]
python benchmarks/growth.py resume [--steps 100000]
"""

from __future__ import annotations

import argparse
import itertools
import re
import time
from pathlib import Path

import numpy as np
from bench import report, scratch, support

from robolearn.core.step import Step
from robolearn.data.experience import ExperienceLog
from robolearn.robot.simulators import Reach
from robolearn.wire import codec
from robolearn.wire.v1.learner_pb2 import Record


def footprint(pid: int) -> tuple[float, int]:
    """Return the resident megabytes and the number of open files."""
    resident = re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return round(int(resident[0]) / 1000, 1), len(list(Path(f"/proc/{pid}/fd").iterdir()))


def soak(steps: int) -> None:
    flags = ["--robot", "gym:Pendulum-v1", "--pace", "lockstep", "--replay-size", 20_000]
    flags += ["--updates-per-step", 0.01, "--log-gb", 0.05]
    with scratch() as (folder, processes):
        run, train = folder / "run", processes.start("train", "run", *flags)
        for mark in range(steps // 10, steps + 1, steps // 10):
            while (status := support.status(run))["stored_steps"] < mark:
                assert train.poll() is None, train.output
                time.sleep(1)
            pids = {"train": [train.pid], **status["pids"]}
            disk = sum(path.stat().st_size for path in run.glob("experience/*.log"))
            sizes = {role: footprint(pid) for role, [pid] in pids.items()}
            report(steps=mark, megabytes_and_files=sizes, log_megabytes=round(disk / 1e6))
        train.interrupt()


def extend_log(run: Path, start: int, stop: int) -> None:
    """Append the steps from `start` to `stop`, repeating one recorded episode of the camera arm."""
    arm, still = Reach(), np.zeros(5, np.float32)
    readings = [arm.reset(0), *((arm.apply(still), arm.read())[1] for _ in range(100))]
    log = ExperienceLog(run / "experience", Reach.spec, 10**11)
    sequence = itertools.count(1)
    for episode in range(start // 100, stop // 100):
        for index, reading in enumerate(readings):
            step = Step(episode, index, reading.observation, still, truncated=reading.truncated)
            record = Record(source=stop, sequence=next(sequence), step=codec.encode_step(step))
            log.append(record, record.SerializeToString())
    log.close()


def resume(steps: int) -> None:
    with scratch() as (folder, processes):
        run = folder / "run"
        processes.run("train", run, "--robot", "sim-reach", "--pace", "lockstep", "--steps", 100)
        for start, stop in itertools.pairwise([100, steps // 4, steps // 2, steps]):
            extend_log(run, start, stop)
            for attempt in (
                "after a crash with no checkpoint of these steps",
                "after a clean exit",
            ):
                began = time.monotonic()
                train = processes.start("train", run, "--resume", "--pace", "realtime")
                support.wait_for(lambda: support.status(run)["robots"], 300)
                report(
                    steps=stop,
                    attempt=attempt,
                    seconds_to_first_tick=round(time.monotonic() - began, 1),
                )
                train.interrupt()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["soak", "resume"])
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    if args.what == "soak":
        soak(args.steps or 1_000_000)
    else:
        resume(args.steps or 100_000)


if __name__ == "__main__":
    main()
