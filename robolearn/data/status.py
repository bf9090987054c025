"""A run's status. Each service keeps a small report file up to date, and readers merge them.

Reading therefore never waits for a service, and also works on a run that has ended or crashed. A
stale report is not trusted for the present state; the robots are then queried directly.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.files import write_atomically
from robolearn.core.process import Shutdown
from robolearn.data import experience, journal
from robolearn.data.checkpoint import read_manifest
from robolearn.data.run import ROLES, Run
from robolearn.wire import control
from robolearn.wire.endpoint import runtime_folder

Status = dict[str, Any]

STALE_AFTER = 3.0  # seconds without a new report
SERVICE_NAMES = {"serve": "server", "learn": "learner"}

_HEALTHY, _UNKNOWN = ("running", "connected"), ("silent", "unknown")  # of a robot's states
_REPLY_TIMEOUT = 0.3
_INTERVAL = 0.2
_URL_FILE = "watch.url"
_REPORTS_TO_DIAGNOSE = 150  # half a minute of updates, which the learner's diagnostics need
_ON_DISK = ("steps_on_disk", "log_bytes", "deleted_steps")
_SERVICES = ("serve", "learn")


@contextmanager
def announcing(run: Run, url: str, token: str) -> Iterator[str]:
    """Publish the dashboard's address, unless the run has one already. Yield its full link.

    The link holds the token, so it is kept with the user's sockets and not in the run, which others
    may be able to read.
    """
    link, lock = f"{url}#token={token}", run.lock("watch")
    with ExitStack() as stack:
        with suppress(OSError, RobolearnError):  # a run that is read-only can be watched too
            run.live.mkdir(exist_ok=True)
            if lock.acquire():
                stack.callback(lock.release)
                for path, text in ((run.live / _URL_FILE, url), (_link_file(run), link)):
                    write_atomically(path, text.encode(), durable=False)
                    stack.callback(path.unlink, missing_ok=True)
        yield link


def dashboard_link(run: Run) -> str | None:
    return _read_announcement(run, _link_file(run))


def _link_file(run: Run) -> Path:
    return runtime_folder() / f"dashboard-{run.id}.link"


def _read_announcement(run: Run, path: Path) -> str | None:
    with suppress(OSError):
        if run.lock("watch").holder() is not None:
            return path.read_text()
    return None


def service_state(pid: int | None, report: Status) -> str:
    """Return a service's state. `pid` is the process that holds its lock, if any."""
    if pid is None:
        return "not running"
    if not report or report.get("pid", pid) != pid:
        return "starting"
    return "not responding" if time.time() - report["time"] > STALE_AFTER else "running"


def _robots(
    run: Run, server: Status, is_fresh: bool, always_ask: bool
) -> tuple[list[Status], list[Status]]:
    """Return the robots in the server's report, and the run's other robots on this machine."""
    listed = server.get("robots", [])
    if not is_fresh:
        listed = [robot | {"state": "unknown"} for robot in listed]
    is_known = listed and not any(robot["state"] in _UNKNOWN for robot in listed)
    if server.get("parts") or (is_known and not always_ask):
        return listed, []  # querying a fleet would delay its stops, which share the channel
    replies, known = _ask_robots(run), set()
    for index, robot in enumerate(listed):
        if (pid := robot.get("process", robot["pid"])) in replies:
            known.add(pid)
            listed[index] = robot | _parse_reply(pid, replies[pid], robot["name"])
    others = [pid for pid in replies if pid not in known]
    return listed, [_parse_reply(pid, replies[pid], "") for pid in others]


def _ask_robots(run: Run) -> dict[int, str]:
    sockets = control.robot_sockets()
    replies = control.ask(sockets, "state", run.id, _REPLY_TIMEOUT)
    return {
        int(socket.path.stem.removeprefix("robot-")): reply.text
        for socket, reply in zip(sockets, replies, strict=True)
        if socket.path and reply.text and not reply.exit_code
    }


def _parse_reply(pid: int, reply: str, name: str) -> Status:
    """A reply is "NAME: STATE", and either part may hold a colon."""
    if name and reply.startswith(f"{name}: "):
        return {"pid": pid, "state": reply.removeprefix(f"{name}: ")}
    given, _, state = reply.partition(": ")
    return {"name": name or given, "pid": pid, "state": state}


def run_state(
    services: Mapping[str, str],
    reports: Mapping[str, Status],
    robots: list[Status],
    waiting_for: str | None,
) -> str:
    """Summarise the run's state in a few words. It is "running" only when all is well."""
    alive = [role for role, state in services.items() if state != "not running"]
    if not alive and not robots:
        return "not running"
    if alive and services[alive[0]] != "starting" and reports[alive[0]].get("ending"):
        return "ending"
    held = Counter(robot["state"] for robot in robots if robot["state"] not in _HEALTHY)
    if held.keys() - {"unknown"}:
        return ", ".join(
            state if count == len(robots) else f"{state} ({count} of {len(robots)} robots)"
            for state, count in held.most_common()
        )
    for role, name in SERVICE_NAMES.items():
        if services[role] == "not responding":
            return f"the {name} is not responding"
    if services["serve"] == "not running" and reports["serve"].get("ending") is False:
        return "the server is not running"
    if waiting_for and not (robots and waiting_for == "a robot"):  # in a long reset, for instance
        return f"waiting for {waiting_for}"
    return "running" if robots or services["learn"] == "running" else "starting"


@contextmanager
def reporting(
    run: Run, role: str, collect: Callable[[], Status], shutdown: Shutdown
) -> Iterator[Callable[[], None]]:
    """Write `collect()` several times a second and at the end. Yield a function to do so now."""
    done, writing = threading.Event(), threading.Lock()

    if role == "learn":
        collect = _keeping_findings(collect, last_report(run, role).get("findings", []))

    def write() -> None:
        with writing, suppress(RobolearnError):  # a full disk is reported where it matters
            write_report(run, role, {"ending": shutdown.requested or done.is_set()} | collect())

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


def _keeping_findings(collect: Callable[[], Status], earlier: list[Status]) -> Callable[[], Status]:
    """Keep a learner's earlier findings until it has run long enough to diagnose itself again."""
    busy_reports = 0

    def collect_with_earlier() -> Status:
        nonlocal busy_reports
        report = collect()
        busy_reports += bool(report.get("updates_per_second"))
        known = [
            *(earlier if busy_reports < _REPORTS_TO_DIAGNOSE else ()),
            *report.get("findings", ()),
        ]
        return report | {"findings": list({each["kind"]: each for each in known}.values())}

    return collect_with_earlier


def write_report(run: Run, role: str, report: Status) -> None:
    text = json.dumps({"time": time.time(), "pid": os.getpid(), **report})
    write_atomically(run.live / f"{role}.json", text.encode(), durable=False)


def last_report(run: Run, role: str) -> Status:
    try:
        report = json.loads((run.live / f"{role}.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return report if isinstance(report, dict) else {}


def disk_usage(run: Run, exact: bool = True) -> Status:
    """Return how much the run's experience logs hold. Unknown values are None."""
    shards = [run, *map(Run, run.path.glob("shards/[0-9]*"))]
    known = [found for shard in shards if (found := _on_disk(shard, exact))]
    return {key: sum(each[key] for each in known) if known else None for key in _ON_DISK}


def _on_disk(run: Run, exact: bool) -> Status | None:
    learn, serve = last_report(run, "learn"), last_report(run, "serve")
    if not exact or run.lock("learn").holder() is not None:
        return learn if "steps_on_disk" in learn else None
    writer = serve if serve.get("recording") else learn
    if not (writer or journal.files_in(run.experience)):
        return None  # the log is on another machine
    steps, size, deleted = experience.on_disk(run.experience)
    deleted = max(deleted, writer.get("stored_steps", 0) - steps)
    return dict(zip(_ON_DISK, (steps, size, deleted), strict=True))


def read_status(run: Run, exact: bool = True, ask_robots: bool = False) -> Status:
    """Merge the services' reports into the run's status.

    If `exact` and no learner is alive, count the log instead of trusting a report that may be from
    just before a crash. The server hears of a stop a little late, so `exact` and `ask_robots`
    always query this machine's robots. Otherwise they are queried only if the server cannot tell.
    """
    pids = {role: run.lock(role).holder() for role in ROLES}
    reports = {role: last_report(run, role) for role in ROLES}
    states = {role: service_state(pids[role], reports[role]) for role in ROLES}
    serve, learn = reports["serve"], reports["learn"]
    serving, learning = (reports[role] if states[role] == "running" else {} for role in _SERVICES)
    loaded = serve if states["serve"] in ("running", "not responding") else {}
    checkpoint = run.newest_checkpoint()
    saved: Status = {}
    if checkpoint:
        with suppress(InputError):
            saved = vars(read_manifest(checkpoint))

    stored = max(learn.get("stored_steps", 0), serve.get("stored_steps", 0))
    if exact and pids["learn"] is None:
        stored = max(stored, experience.tally(run.experience).steps)
    robots, unconnected = _robots(run, loaded, bool(serving), exact or ask_robots)
    robot_pids = [robot["pid"] for robot in robots if robot["pid"]]
    if pids["train"] is not None:
        robot_pids = list(dict.fromkeys(reports["train"].get("robots", []) + robot_pids))
    waiting_for = serving.get("waiting_for") or learning.get("waiting_for")
    return {
        "running": any(pid is not None for pid in pids.values()),
        "state": run_state(states, reports, robots + unconnected, waiting_for),
        "services": {role: states[role] for role in _SERVICES},
        "steps": max(serve.get("steps", 0), stored),
        "stored_steps": stored,
        **disk_usage(run, exact),
        "updates": learn.get("updates", saved.get("updates", serve.get("updates", 0))),
        "policy_version": loaded.get(
            "policy_version", max(serve.get("policy_version", 0), saved.get("policy_version", 0))
        ),
        "pinned": loaded.get("pinned", False),
        "missed_deadlines": serve.get("missed_deadlines", 0),
        "checkpoint": str(checkpoint) if checkpoint else None,
        "dashboard": _read_announcement(run, run.live / _URL_FILE),
        "pids": {
            "robot": robot_pids,
            "serve": [pids["serve"]] if pids["serve"] else [],
            "learn": [pids["learn"]] if pids["learn"] else [],
        },
        "episodes": serve.get("episodes", 0),
        "mean_return": serve.get("mean_return", learn.get("mean_return")),
        "policy": loaded.get("policy"),
        "policy_age": serving.get("policy_age"),
        "steps_per_second": serving.get("steps_per_second", 0.0),
        "updates_per_second": learning.get("updates_per_second", 0.0),
        "lag": learn.get("lag"),
        "dropped_share": learn.get("dropped_share"),
        "latency_ms": serve.get("latency_ms"),
        "latency_counts": serve.get("latency_counts"),
        "unassisted_success": serve.get("unassisted_success"),
        "end_reasons": serve.get("end_reasons", []),
        "findings": serve.get("findings", []) + learn.get("findings", []),
        "recording": serve.get("recording", False),
        "robots": robots,
        "unconnected_robots": unconnected,
        "server": loaded.get("endpoint"),
        "parts": serving.get("parts", []),
        "waiting_for": waiting_for,
        "refused_messages": serve.get("refused_messages", 0) + learn.get("refused_messages", 0),
    }
