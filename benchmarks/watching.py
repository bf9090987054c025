"""What an open dashboard costs: one run at 25 Hz, with the page open and closed in turns.

python benchmarks/watching.py [--seconds 20] [--rounds 4]

"open" is headless Chromium on this machine. "remote" makes the page's requests at its pace and
draws nothing, which is all that a browser on a phone or another computer costs here.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from urllib.request import ProxyHandler, Request, build_opener

from bench import REACH, report, scratch, support
from browser import chromium, visiting

from robolearn.data.run import Run
from robolearn.data.status import dashboard_link


def measure(run: Run, seconds: float, asks: bool = False) -> dict[str, float]:
    time.sleep(2)  # a browser's start or end is not to be counted
    before, began, opener = (
        support.status(run.path),
        time.monotonic(),
        build_opener(ProxyHandler({})),
    )
    url, _, token = dashboard_link(run).partition("#token=")
    headers = {"Authorization": f"Bearer {token}"}
    for count in itertools.count():
        if time.monotonic() - began > seconds:
            break
        for route, every in {"live/0": 1, "status": 5, "history": 20, "policies": 20}.items():
            if asks and count % every == 0:
                opener.open(Request(f"{url}api/{route}", headers=headers)).read()
        time.sleep(0.1)
    after, seconds = support.status(run.path), time.monotonic() - began
    grown = {key: after[key] - before[key] for key in ("steps", "missed_deadlines", "updates")}
    return grown | {"rate": round(grown["updates"] / seconds, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    with scratch() as (folder, processes):
        run = Run(folder / "run")
        saturated = ("--updates-per-step", 100, "--seed", 0)
        processes.start("train", run, "--robot", REACH, *saturated)
        support.wait_for(lambda: support.status(run.path)["updates"], 120)
        phases: dict[str, list[dict[str, float]]] = {"closed": [], "remote": [], "open": []}
        for _ in range(args.rounds):
            phases["closed"].append(measure(run, args.seconds))
            phases["remote"].append(measure(run, args.seconds, asks=True))
            with chromium() as browser, visiting(browser, dashboard_link(run)) as page:
                page.wait_for_selector("#cameras img")
                phases["open"].append(measure(run, args.seconds))
        for name, rounds in phases.items():
            report(
                page=name,
                steps=sum(each["steps"] for each in rounds),
                missed_deadlines=[each["missed_deadlines"] for each in rounds],
                updates_per_second=[each["rate"] for each in rounds],
                mean=round(statistics.fmean(each["rate"] for each in rounds), 1),
            )


if __name__ == "__main__":
    main()
