"""The highest rate that a state-only robot holds while learning, beside an empty loop's.

python benchmarks/rate.py [--hertz 300 500 1000] [--seconds 20]
"""

from __future__ import annotations

import argparse
import subprocess
import sys

from bench import report, scratch, support

from robolearn.core.clock import Ticker


def empty_loop(hertz: int, seconds: float) -> float:
    """Return the share of ticks that the machine itself takes away, with one core kept busy."""
    with subprocess.Popen(["nice", sys.executable, "-c", "while True: pass"]) as load:
        ticker, ticks = Ticker(1 / hertz, 0.8), round(hertz * seconds)
        skipped = sum(ticker.wait() for _ in range(ticks))
        load.kill()
    return skipped / (ticks + skipped)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hertz", type=int, nargs="+", default=[200, 300, 400, 500, 750])
    parser.add_argument("--seconds", type=float, default=20)
    args = parser.parse_args()
    for hertz in args.hertz:
        with scratch() as (folder, processes):
            flags = ("--robot", "gym:Pendulum-v1", "--period", 1 / hertz, "--seconds", args.seconds)
            processes.run("train", "run", *flags, "--seed", 0)
            status = support.status(folder / "run")
        report(
            hertz=hertz,
            missed_percent=round(100 * status["missed_deadlines"] / (hertz * args.seconds), 2),
            empty_loop_percent=round(100 * empty_loop(hertz, args.seconds / 2), 2),
            **{key: status[key] for key in ("steps", "updates", "latency_ms")},
        )


if __name__ == "__main__":
    main()
