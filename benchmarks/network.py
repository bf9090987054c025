"""The reaching task with its learner in another network namespace, over a clean and a bad link.

    sudo .venv/bin/python benchmarks/network.py [clean] [bad] [--seconds 300]

Needs Debian's iproute2, nftables, vde-switch and vde-wirefilter. The link joins two namespaces that
this script makes and removes, and no packet leaves them.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench import REACH, report, scratch, support

from robolearn.data import experience
from robolearn.telemetry.events import Tail
from robolearn.telemetry.metrics import first_skilled

ROBOT, LEARNER = (f"robolearn-{name}-{os.getpid()}" for name in ("robot", "learner"))
ADDRESSES = {ROBOT: "192.0.2.1", LEARNER: "192.0.2.2"}
LINKS = {"clean": [], "bad": ["-d", "50+10", "-l", "2"]}  # each way: delay and jitter in ms, % lost
PARTITION_AT, PARTITION_SECONDS = 30, 60


def inside(namespace: str) -> list[str]:
    return ["ip", "netns", "exec", namespace]


def sh(namespace: str, command: str) -> None:
    subprocess.run([*inside(namespace), *command.split()], check=True)


@contextmanager
def link(folder: Path, faults: list[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for namespace in ADDRESSES:
            subprocess.run(["ip", "netns", "add", namespace], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", namespace], check=True)
        hub, quiet = folder / "hub", subprocess.DEVNULL
        for command, tap in (
            (["vde_switch", "--hub", "--tap", "near", "--sock", str(hub)], "near"),
            (["wirefilter", "-v", f"{hub}:tap://far", *faults], "far"),
        ):
            command = [*inside(ROBOT), *command]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
            stack.callback(process.kill)
            look = [*inside(ROBOT), "ip", "link", "show", tap]
            support.wait_for(lambda c=look: not subprocess.call(c, stdout=quiet, stderr=quiet), 10)
        sh(ROBOT, f"ip link set far netns {LEARNER}")
        for (namespace, address), tap in zip(ADDRESSES.items(), ("near", "far"), strict=True):
            sh(namespace, f"ip address add {address}/24 dev {tap}")
            sh(namespace, f"ip link set {tap} up")
            sh(namespace, "ip link set lo up")
        yield


def partition() -> None:
    sh(LEARNER, "nft add table inet cut")
    for hook in ("input", "output"):
        chain = f"{{ type filter hook {hook} priority 0 ; policy drop ; }}"
        sh(LEARNER, f"nft add chain inet cut {hook} {chain}")
    time.sleep(PARTITION_SECONDS)
    sh(LEARNER, "nft delete table inet cut")


def trial(name: str, seconds: int, seed: int) -> None:
    with scratch() as (folder, processes), link(folder, LINKS[name]):
        processes.run("keys", "keys")
        server, learner = f"ipc://{folder}/server", f"tcp://{ADDRESSES[LEARNER]}:7542"
        near, far, seeded = folder / "near", folder / "far", ("--seed", seed)
        learn = processes.start(
            *("learn", far, "--listen", learner, "--keys", "keys/learn", *seeded),
            prefix=inside(LEARNER),
        )
        serve = processes.start(
            *("serve", near, "--listen", server, "--learner", learner, *seeded),
            *("--keys", "keys/serve", "--jpeg", 75),
            prefix=inside(ROBOT),
        )
        robot = processes.start(
            *("robot", "--robot", REACH, "--server", server),
            *("--seconds", seconds, *seeded),
            prefix=inside(ROBOT),
        )
        support.wait_for(lambda: support.status(near)["steps"])
        backlog_seconds = None
        if name == "bad":
            time.sleep(PARTITION_AT)
            partition()
            healed = time.monotonic()
            support.wait_for(
                lambda: (s := support.status(near))["steps"] - s["stored_steps"] < 50, 600
            )
            backlog_seconds = round(time.monotonic() - healed)
        taken = int(robot.finish(seconds=2 * seconds).split("stopped after ")[1].split()[0])
        support.wait_for(lambda: support.status(near)["stored_steps"] >= taken)
        said = serve.interrupt()
        learn.interrupt()

        seen = defaultdict[tuple[int, int], int](int)
        versions = set()
        for _, record in experience.read(far / "experience"):
            seen[record.step.episode, record.step.index] += record.step.index > 0
            versions.add(record.policy_version)
        episodes = Tail(near / "events.jsonl").episodes()
        skilled = first_skilled([episode["return"] for episode in episodes], 200)
        report(
            link=name,
            seed=seed,
            taken=taken,
            stored_once=sum(count == 1 for count in seen.values()),
            doubled=sum(count > 1 for count in seen.values()),
            missed_deadlines=support.status(near)["missed_deadlines"],
            seconds_to_skill=None if skilled is None else episodes[skilled]["seconds"],
            policies_used=len(versions),
            times_learner_lost=said.count("lost the learner"),
            seconds_to_clear_backlog=backlog_seconds,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("links", nargs="*", default=list(LINKS))
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in args.links:
        trial(name, args.seconds, args.seed)


if __name__ == "__main__":
    main()
