"""The supervisor's Ray backend: it places the parts of a run on a cluster and connects them.

It also stands in for the run's policy server and robots on this machine, so that `status`, the
dashboard, `policy` and the stops work here for the whole fleet.
"""

from __future__ import annotations

import math
import secrets
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from robolearn.cluster.ray_actor import Part, RayService
from robolearn.cluster.ray_cluster import MIN_CPU, check_room, format_resources
from robolearn.cluster.supervisor import Backend, Service
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.files import write_atomically
from robolearn.core.process import SUSPENDED, Shutdown
from robolearn.data.run import Run
from robolearn.data.status import Status, last_report, reporting
from robolearn.telemetry.events import Event, EventWriter, last_episodes
from robolearn.telemetry.metrics import RECENT_EPISODES, RecentEpisodes
from robolearn.wire import control
from robolearn.wire.auth import Keys
from robolearn.wire.v1.control_pb2 import Outcome

FAN_OUT = 4  # servers that a learner, or a server, sends its weights to

_SECONDS_TO_PLACE, _SECONDS_TO_SUSPEND = 60.0, 0.5
_SECONDS_TO_ANSWER, _SECONDS_TO_LOAD = 1.6, 55.0  # a little less than those who ask will wait


class RayBackend(Backend):
    def __init__(self, ray: Any, run: Run, parts: Sequence[Part]) -> None:
        """Raise if the cluster has no room for the parts."""
        self._ray, self._run, self._parts = ray, run, _with_default_resources(ray, parts)
        check_room(ray, {part.name: part.resources for part in self._parts})
        self.services: list[RayService] = []
        robots = (part.tables["robot"] for part in parts if not part.is_learner)
        self.is_lockstep = any(str(robot.get("pace")).lower() == "lockstep" for robot in robots)
        self._placement_deadline = 0.0

    @contextmanager
    def serving(self, shutdown: Shutdown, is_over: Callable[[], bool]) -> Iterator[None]:
        run = self._run
        with closing(EventWriter(run.events)) as events, ExitStack() as stack:
            self._status = FleetStatus(self.services, events, last_report(run, "serve"))

            def report() -> Status:
                return self._status.report() | ({"ending": True} if is_over() else {})

            stack.enter_context(reporting(run, "serve", report, shutdown))
            for socket, handle in (
                (control.robot_socket(), self._tell_robots),
                (control.server_socket(run.id), self._tell_servers),
                (control.preview_socket(run.id), self._preview),
            ):
                stack.enter_context(control.listening(socket, handle, shutdown))
            yield

    def start(self) -> None:
        token, token_file = secrets.token_hex(8), self._run.live / "up.token"
        write_atomically(token_file, token.encode())
        config = {"folder": str(Path.cwd()), "token": token, "token_file": str(token_file)}
        relays = sum(not part.is_learner and part.shard == 0 for part in self._parts) > FAN_OUT
        learner_keys, server_keys = _new_keys()
        for part in self._parts:
            if part.is_learner:
                part.run.path.mkdir(parents=True, exist_ok=True)
            own = {"keys": learner_keys if part.is_learner else server_keys, "relays": relays}
            self.services.append(RayService(self._ray, part, config | own))
        self._placement_deadline = time.monotonic() + _SECONDS_TO_PLACE

    def poll(self) -> None:
        stations = _stations(self.services)
        for learner in _learners(self.services):
            route(learner, [each for each in stations if each.part.shard == learner.part.shard])
        for service in self.services:
            for event in service.poll():
                self._status.add(service, event)
        if time.monotonic() > self._placement_deadline:
            self._placement_deadline = math.inf
            for part in (each.part for each in self.services if not each.was_placed):
                needs = format_resources(part.resources)
                raise InputError(
                    f"No node has room for {part.name}, which needs {needs}",
                    "See what else is running with `ray status`, or ask for less",
                )

    def beat(self, until: float) -> None:
        """Pass on a suspension. Each poll is a heartbeat already.

        A station that this does not reach stops a little later, when the polls stop.
        """
        if until == SUSPENDED and (stations := _stations(self.services)):
            calls = [station.actor.hold_hardware.remote() for station in stations]
            self._ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_SUSPEND)

    def last_report(self, service: Service) -> Status:
        return service.status if isinstance(service, RayService) and service.is_running else {}

    def _tell_robots(self, verb: str, argument: str) -> Outcome:
        if argument.partition(" ")[0] not in ("", self._run.id):
            return Outcome()
        return self._broadcast(
            lambda each: each.actor.tell_robots.remote(verb, each.clock), _SECONDS_TO_ANSWER
        )

    def _tell_servers(self, verb: str, path: str) -> Outcome:
        try:
            policy = self._ray.put(Path(path).read_bytes() if verb == "load" else b"")
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}", "Check the path") from error
        return self._broadcast(
            lambda each: each.actor.tell_server.remote(verb, path, policy), _SECONDS_TO_LOAD
        )

    def _broadcast(self, call: Callable[[RayService], Any], seconds: float) -> Outcome:
        """Call all stations at once, so that one out of reach keeps no other from obeying."""
        calls = {each: call(each) for each in _stations(self.services) if not each.has_exited}
        if awaited := [result for each, result in calls.items() if each.is_reachable]:
            self._ray.wait(awaited, num_returns=len(awaited), timeout=seconds)
        silence = RobolearnError("it did not answer", "See whether its node is running")
        outcomes = []
        for station, result in calls.items():
            outcome = control.from_error(silence)
            with suppress(self._ray.exceptions.RayError):
                outcome = Outcome.FromString(self._ray.get(result, timeout=0))
            outcomes.append(station.with_name(outcome))
        return control.combine(outcomes)

    def _preview(self, verb: str, which: str) -> Outcome:
        with suppress(self._ray.exceptions.RayError, IndexError, ValueError):
            station, index, _ = self._status.robots()[int(which)]
            if station.is_running:
                return Outcome(data=self._ray.get(station.actor.preview.remote(index), timeout=1))
        return Outcome()


def _stations(services: Sequence[RayService]) -> list[RayService]:
    return [service for service in services if not service.part.is_learner]


def _learners(services: Sequence[RayService]) -> list[RayService]:
    return [service for service in services if service.part.is_learner]


def _with_default_resources(ray: Any, parts: Sequence[Part]) -> list[Part]:
    """Give each learner a GPU if there are enough, unless the topology says otherwise."""
    learners = [part for part in parts if part.is_learner]
    is_auto = str(learners[0].tables["learn"].get("device", "auto")).lower() == "auto"
    gpu = {"GPU": 1} if is_auto and ray.available_resources().get("GPU", 0) >= len(learners) else {}
    usual = [{"CPU": MIN_CPU, **(gpu if part.is_learner else {})} for part in parts]
    return [replace(p, resources={**d, **p.resources}) for p, d in zip(parts, usual, strict=True)]


def _new_keys() -> list[dict[str, str]]:
    """Return the files of the learners' key folder, and those of the servers'."""
    with tempfile.TemporaryDirectory() as temporary:
        learn = Keys.create(Path(temporary, "learn"))
        serve = Keys.create(Path(temporary, "serve"), upstream=learn)
        return [
            {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.key")}
            for folder in (learn.folder, serve.folder)
        ]


def route(learner: RayService, stations: Sequence[RayService]) -> None:
    """Have all stations send steps to the learner, and get weights through a tree of relays."""
    if not (learner.is_running and (endpoint := learner.status.get("endpoint"))):
        return
    running = [each for each in stations if each.is_running]
    for place, station in enumerate(running):
        parent = running[place // FAN_OUT - 1].status.get("relay", "") if place >= FAN_OUT else ""
        station.route = f"{endpoint} {parent}".strip()


class FleetStatus:
    """Merges the stations' reports and events into those of a single policy server."""

    def __init__(
        self, services: Sequence[RayService], events: EventWriter, earlier: Status
    ) -> None:
        self._services, self._events, self._earlier = services, events, earlier
        self._episodes = RecentEpisodes(
            last_episodes(events.path, RECENT_EPISODES), earlier.get("episodes", 0)
        )
        self._end_reasons = deque[str](earlier.get("end_reasons", []), RECENT_EPISODES)
        self._first_step: float | None = None

    def add(self, station: RayService, event: Event) -> None:
        """Log a station's event. An episode gets the whole run's steps and seconds."""
        if event["kind"] == "episode":
            others = (
                each for each in _learners(self._services) if each.part.shard != station.part.shard
            )
            steps = event["steps"] + sum(each.status.get("stored_steps", 0) for each in others)
            event = self._episodes.add(event | {"steps": steps, "seconds": round(self._seconds, 3)})
            self._end_reasons.append(event["end_reason"])
        self._events.emit(**event)

    @property
    def _seconds(self) -> float:
        now = time.monotonic()
        return self._earlier.get("seconds", 0.0) + now - (self._first_step or now)

    def robots(self) -> list[tuple[RayService, int, Status]]:
        """Return each robot's report, after its station and its index in that station."""
        listed = []
        for station in (each for each in _stations(self._services) if not each.has_exited):
            for index, robot in enumerate(station.status.get("robots", [])):
                changes = {"name": f"{station.part.name}, {robot['name']}", "pid": 0, "process": 0}
                lost = {} if station.state == "running" else {"state": "silent"}
                listed.append((station, index, robot | changes | lost))
        return listed

    def report(self) -> Status:
        known = [each.status for each in _stations(self._services) if each.status]
        live = [each.status for each in _stations(self._services) if each.state == "running"]
        if self._first_step is None and any(each["steps_per_second"] for each in live):
            self._first_step = time.monotonic()
        episodes = self._episodes.report() | {"end_reasons": list(self._end_reasons.copy())}
        return episodes | self._totals(known) | self._health(known, live) | self._policy(live)

    def _totals(self, known: list[Status]) -> Status:
        totals = {"seconds": self._seconds}
        for key in ("steps", "stored_steps"):
            shards = Counter[int]()
            for each in self._services:
                count = each.status.get(key) or each.status.get("stored_steps") or 0
                shards[each.part.shard] = max(shards[each.part.shard], count)
            totals[key] = max(shards.total(), self._earlier.get(key, 0))
        for key in ("missed_deadlines", "refused_messages"):
            totals[key] = sum(each[key] for each in known)
        return totals

    def _health(self, known: list[Status], live: list[Status]) -> Status:
        latencies = [each["latency_ms"] for each in known if each["latency_ms"]]
        histograms = (each["latency_counts"] for each in known)
        reports = known or [self._earlier]
        findings = {found["kind"]: found for each in reports for found in each.get("findings", [])}
        return {
            "steps_per_second": round(sum(each["steps_per_second"] for each in live), 1),
            "latency_ms": max(latencies, key=lambda each: each["p99"], default=None),
            "latency_counts": list(map(sum, zip(*histograms, strict=True))),
            "findings": list(findings.values()),
            "waiting_for": next(filter(None, (each["waiting_for"] for each in live)), None),
            "robots": [robot for *_, robot in self.robots()],
            "parts": [
                {"name": each.part.name, "node": each.node, "state": each.state}
                for each in self._services
            ],
        }

    def _policy(self, live: list[Status]) -> Status:
        """Describe the policy of the station that is furthest behind."""
        driving = [each for each in live if each["policy"]]
        oldest = max(driving, key=lambda each: (each["pinned"], each["policy_age"]), default={})
        defaults = {"policy": None, "policy_age": None, "pinned": False, "policy_version": 0}
        return {key: oldest.get(key, default) for key, default in defaults.items()}
