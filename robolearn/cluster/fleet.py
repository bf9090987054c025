"""`robolearn up` on Ray: places the parts, tells them where each other are, and ends them in order.

It stands in for the run's policy server, so `status`, `watch`, `policy` and the stops work here.
"""

from __future__ import annotations

import secrets
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from robolearn.cluster.control_proxy import ControlProxy
from robolearn.cluster.overview import Overview
from robolearn.cluster.placement import Part
from robolearn.cluster.ray_actor import TOKEN
from robolearn.cluster.ray_cluster import Resources, check_room, listed
from robolearn.cluster.remote import Remote
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.files import write_atomically
from robolearn.core.process import Shutdown
from robolearn.data.run import Run
from robolearn.data.status import last_report, read_status, reporting
from robolearn.telemetry.events import EventWriter
from robolearn.telemetry.terminal import Display
from robolearn.wire.keys import Keys

FAN_OUT = 4  # servers that a learner, or a server, sends its weights to
_POLL = 0.2
_SECONDS_TO_PLACE, _SECONDS_TO_END = 60.0, 180.0
_LEAST_CPU = 0.01  # with none at all, Ray would not spread the parts


def run_fleet(
    ray: Any,
    run: Run,
    parts: Sequence[Part],
    needs: Mapping[str, Resources],
    display: Display,
    shutdown: Shutdown,
) -> None:
    with ExitStack() as stack:
        for part in (part for part in parts if part.is_learner):
            part.run.path.mkdir(parents=True, exist_ok=True)
        orders = _orders(run, parts)
        remotes = [Remote(ray, part, needs[part.name], orders(part)) for part in parts]
        events = stack.enter_context(closing(EventWriter(run.events)))
        overview = Overview(remotes, events, last_report(run, "serve"))
        fleet = Fleet(run, remotes, overview, display)
        stack.enter_context(reporting(run, "serve", overview.report, shutdown))
        stack.enter_context(ControlProxy(ray, run, fleet.stations, overview).listening(shutdown))
        fleet.run(shutdown)
    shutdown.check()


def check_needs(ray: Any, parts: Sequence[Part]) -> dict[str, Resources]:
    """Learners get a GPU each if there are enough, unless the file says otherwise."""
    learners = [part for part in parts if part.is_learner]
    is_auto = str(learners[0].tables["learn"].get("device", "auto")).lower() == "auto"
    gpu = {"GPU": 1} if is_auto and ray.available_resources().get("GPU", 0) >= len(learners) else {}
    needs: dict[str, Resources] = {
        part.name: {"CPU": _LEAST_CPU, **(gpu if part.is_learner else {}), **part.resources}
        for part in parts
    }
    check_room(ray, needs)
    return needs


def _orders(run: Run, parts: Sequence[Part]) -> Callable[[Part], dict[str, Any]]:
    """Each part gets only its own keys, which are new for each `up`."""
    with tempfile.TemporaryDirectory() as folder:
        learn = Keys.create(Path(folder, "learn"))
        serve = Keys.create(Path(folder, "serve"), upstream=learn)
        learners, servers = (
            {str(path.relative_to(own)): path.read_text() for path in own.rglob("*.key")}
            for own in (learn.folder, serve.folder)
        )
    token = secrets.token_hex(8)
    write_atomically(run.live / TOKEN, token.encode())
    common = {"folder": str(Path.cwd()), "token": token, "token_file": str(run.live / TOKEN)}
    relays = sum(not part.is_learner and part.shard == 0 for part in parts) > FAN_OUT
    return lambda part: (
        common | {"keys": learners if part.is_learner else servers, "relays": relays}
    )


class Fleet:
    def __init__(
        self, run: Run, parts: Sequence[Remote], overview: Overview, display: Display
    ) -> None:
        self._run, self._parts, self._overview, self._display = run, parts, overview, display
        self.stations = [each for each in parts if not each.part.is_learner]
        self._learners = [each for each in parts if each.part.is_learner]
        self._states = dict.fromkeys(parts, "starting")
        self._failure: RobolearnError | None = None
        self._began = time.monotonic()

    def run(self, shutdown: Shutdown) -> None:
        self._display.say(f"starting in {self._run}")
        try:
            while not (shutdown.requested or self._is_over):
                self._turn()
                self._check_placed()
            self._end(self.stations)
            while self._is_catching_up and not shutdown.requested:
                self._turn()
        finally:
            self._end(self.stations)
            self._end(self._learners)
        if self._failure:
            raise self._failure

    @property
    def _is_over(self) -> bool:
        return all(each.is_done for each in self.stations) or any(
            each.is_done for each in self._learners
        )

    @property
    def _is_catching_up(self) -> bool:
        """In lockstep, the last steps get the updates that they have earned."""
        paces = {str(each.part.tables["robot"].get("pace")).lower() for each in self.stations}
        is_owed = any(not each.status.get("caught_up", True) for each in self._learners)
        return "lockstep" in paces and is_owed and all(e.is_running for e in self._learners)

    def _turn(self) -> None:
        time.sleep(_POLL)
        for learner in self._learners:
            route(
                learner, [each for each in self.stations if each.part.shard == learner.part.shard]
            )
        for each in self._parts:
            report = each.poll()
            for line in report.get("lines", []):
                if not line.startswith("starting in"):
                    self._display.say(f"{each.part.name}, {line}")
            for event in report.get("events", []):
                self._overview.add(each, event)
            self._failure = self._failure or each.failure(report)
            if each.state != self._states[each]:
                self._states[each] = each.state
                self._display.say(self._news(each))
        self._display.show(read_status(self._run, exact=False))

    def _news(self, each: Remote) -> str:
        if each.state == "lost":
            needs = listed({name: n for name, n in each.needs.items() if n > _LEAST_CPU})
            return f"{each.part.name} is lost, and waits for a node{f' with {needs}' * bool(needs)}"
        if (failure := each.failure(each.report)) and not self._is_over:
            return f"{failure.cause}; the others go on"
        return f"{each.part.name} is {each.state} on {each.report.get('node')}"

    def _check_placed(self) -> None:
        for each in self._parts:
            if not each.was_placed and time.monotonic() - self._began > _SECONDS_TO_PLACE:
                raise InputError(
                    f"No node has room for {each.part.name}, which needs {listed(each.needs)}",
                    "See what else is running with `ray status`, or ask for less",
                )

    def _end(self, group: Sequence[Remote]) -> None:
        deadline = time.monotonic() + _SECONDS_TO_END
        for each in group:
            each.ends = True
        while any(e.is_alive and not e.is_done for e in group) and time.monotonic() < deadline:
            self._turn()


def route(learner: Remote, stations: Sequence[Remote]) -> None:
    """All send their steps to the learner, and weights come down a tree of those that run."""
    if not (learner.is_running and (endpoint := learner.status.get("endpoint"))):
        return
    running = [each for each in stations if each.is_running]
    for place, station in enumerate(running):
        parent = running[place // FAN_OUT - 1].status.get("relay", "") if place >= FAN_OUT else ""
        station.route = f"{endpoint} {parent}".strip()
