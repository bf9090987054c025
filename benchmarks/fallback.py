"""How long after a reading the fallback is applied, when the server freezes without warning.

python benchmarks/fallback.py [--freezes 20]
"""

from __future__ import annotations

import argparse
import itertools
import os
import signal
import time

import numpy as np
from bench import report, scratch, support

from robolearn.core.step import Source
from robolearn.robot.simulators import PERIOD


def oversleep(seconds: float) -> float:
    began = time.monotonic()
    time.sleep(seconds)
    return time.monotonic() - began - seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--freezes", type=int, default=20)
    args = parser.parse_args()
    with scratch() as (folder, processes):
        run, train = folder / "run", processes.start("train", "run", "--robot", "sim-reach")
        support.wait_for(lambda: support.status(run)["updates"])
        [server] = support.status(run)["pids"]["serve"]
        overslept = []
        for number in [signal.SIGSTOP, signal.SIGCONT] * args.freezes:
            os.kill(server, number)
            overslept += [oversleep(PERIOD) for _ in range(12)]
        train.interrupt()
        delays = [
            1000 * (step.applied_time - before.capture_time)
            for before, step in itertools.pairwise(support.stored_steps(run))
            if step.source == Source.FALLBACK
        ]
        report(
            fallbacks=len(delays),
            period_ms=1000 * PERIOD,
            median_99th_and_latest_ms=np.percentile(delays, [50, 99, 100]).round(1).tolist(),
            most_that_an_empty_loop_overslept_ms=round(1000 * max(overslept), 1),
        )


if __name__ == "__main__":
    main()
