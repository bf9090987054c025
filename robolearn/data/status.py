"""A run's status. Each service keeps a small file of its own up to date, and readers merge them.

So asking never waits for a service, and works the same on a run that has ended or crashed.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.files import write_atomically
from robolearn.core.process import Shutdown
from robolearn.data import experience
from robolearn.data.announcement import dashboard_url
from robolearn.data.checkpoint import read_manifest
from robolearn.data.run import ROLES, Run

Status = dict[str, Any]

_INTERVAL = 0.2


@contextmanager
def reporting(
    run: Run, role: str, collect: Callable[[], Status], shutdown: Shutdown
) -> Iterator[Callable[[], None]]:
    """Write `collect()` several times a second and at the end. Yields a way to write it now."""
    done, writing = threading.Event(), threading.Lock()

    def write() -> None:
        with writing, suppress(RobolearnError):  # a full disk is reported where it matters
            leave_report(run, role, collect())

    def keep_writing() -> None:
        while not done.wait(_INTERVAL):
            write()

    write()
    thread = shutdown.spawn(keep_writing)
    try:
        yield write
    finally:
        done.set()
        thread.join()
        write()


def leave_report(run: Run, role: str, report: Status) -> None:
    text = json.dumps({"time": time.time(), **report})
    write_atomically(run.live / f"{role}.json", text.encode(), durable=False)


def last_report(run: Run, role: str) -> Status:
    try:
        report = json.loads((run.live / f"{role}.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return report if isinstance(report, dict) else {}


def read_status(run: Run, exact: bool = True) -> Status:
    """Merge the reports. If `exact` and no learner is alive, count the log instead of trusting its
    last report, which may be from just before a crash.
    """
    pids = {role: run.lock(role).holder() for role in ROLES}
    serve, learn = last_report(run, "serve"), last_report(run, "learn")
    serving = serve if pids["serve"] is not None else {}
    learning = learn if pids["learn"] is not None else {}
    checkpoint = run.newest_checkpoint()
    saved: Status = {}
    if checkpoint:
        with suppress(InputError):
            saved = vars(read_manifest(checkpoint))

    stored = max(learn.get("stored_steps", 0), serve.get("stored_steps", 0))
    if exact and pids["learn"] is None:
        stored = max(stored, experience.tally(run.experience).steps)
    robots = serving.get("robots", [])
    robot_pids = [robot["pid"] for robot in robots if robot["pid"]]
    if pids["train"] is not None:
        robot_pids = list(dict.fromkeys(last_report(run, "train").get("robots", []) + robot_pids))
    return {
        "running": any(pid is not None for pid in pids.values()),
        "steps": max(serve.get("steps", 0), stored),
        "stored_steps": stored,
        "updates": learn.get("updates", saved.get("updates", serve.get("updates", 0))),
        "policy_version": serving.get(
            "policy_version", max(serve.get("policy_version", 0), saved.get("policy_version", 0))
        ),
        "pinned": serving.get("pinned", False),
        "missed_deadlines": serve.get("missed_deadlines", 0),
        "checkpoint": str(checkpoint) if checkpoint else None,
        "dashboard": dashboard_url(run),
        "pids": {
            "robot": robot_pids,
            "serve": [pids["serve"]] if pids["serve"] else [],
            "learn": [pids["learn"]] if pids["learn"] else [],
        },
        "episodes": serve.get("episodes", 0),
        "mean_return": serve.get("mean_return", learn.get("mean_return")),
        "policy": serving.get("policy"),
        "policy_age": serving.get("policy_age"),
        "steps_per_second": serving.get("steps_per_second", 0.0),
        "updates_per_second": learning.get("updates_per_second", 0.0),
        "lag": learn.get("lag"),
        "dropped_share": learn.get("dropped_share"),
        "latency_ms": serve.get("latency_ms"),
        "latency_counts": serve.get("latency_counts"),
        "unassisted_success": serve.get("unassisted_success"),
        "findings": serve.get("findings", []) + learn.get("findings", []),
        "recording": serve.get("recording", False),
        "robots": robots,
        "server": serving.get("endpoint"),
        "parts": serving.get("parts", []),
        "waiting_for": serving.get("waiting_for") or learning.get("waiting_for"),
        "refused_messages": serve.get("refused_messages", 0) + learn.get("refused_messages", 0),
    }
