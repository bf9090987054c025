"""One part of a run on a Ray node: the actor that runs it, and the supervisor's handle on it.

The actor runs `robolearn up` with the local backend, and does not start the services itself. Ray
kills an actor's children outright, whereas services stop and save when their supervisor dies.
Only JSON and protobuf bytes pass between the two ends.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from robolearn.cluster.local import Child, describe_exit
from robolearn.cluster.ray_cluster import MIN_CPU, Resources, as_options, format_resources
from robolearn.cluster.supervisor import Service
from robolearn.core.clock import Every
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.files import write_atomically
from robolearn.core.process import SUSPENDED
from robolearn.data.run import Run
from robolearn.data.status import STALE_AFTER, Status, last_report
from robolearn.telemetry.events import Event, Tail
from robolearn.wire import control
from robolearn.wire.endpoint import Endpoint, runtime_folder
from robolearn.wire.v1.control_pb2 import Outcome

_POLL = 0.2  # seconds
_LOST_AFTER = 3.0  # seconds without a report
_HEARTBEAT_TIMEOUT = 2.0  # seconds for which hardware moves without a poll from the supervisor
_ARM_WITHIN = 3.0  # seconds of the report that the user acted on
_SECONDS_TO_ANSWER, _SECONDS_TO_LOAD = 1.0, 50.0
_CALLS_AT_ONCE = 4  # so that a stop never waits behind a report, a load or a preview
_LOW_PRIORITY = "Ray gives its robots a low priority: start that node with RAY_worker_niceness=0"
_SAME_VERSION = "Install the same robolearn on every node, in the environment that Ray runs in"

Goal = Literal["run", "end", "kill"]


@dataclass(frozen=True)
class Part:
    """What runs together on one node: a learner, or a station of robots and their server."""

    name: str
    run: Run
    shard: int
    tables: Mapping[str, Any]
    resources: Resources

    @property
    def is_learner(self) -> bool:
        return "learn" in self.tables


class NodeActor:
    def __init__(self, config: str) -> None:
        import ray

        self._config = json.loads(config)
        self._run, self._tables = Run(self._config["run"]), self._config["tables"]
        self._role = "learn" if "learn" in self._tables else "serve"
        self._host = ray.util.get_node_ip_address()
        self._keys = runtime_folder() / f"keys-{self._run.id}"
        self._child: Child | None = None
        self._events: Tail | None = None
        self._attempt, self._started = 0, 0.0
        with suppress(OSError):
            os.chdir(self._config["folder"])

    def poll(self, goal: Goal, attempt: int, route: str) -> tuple[str, bytes]:
        """Start or end the part; a new `attempt` starts it again. This is also its heartbeat.

        Return a report of all that is new, and an `Outcome` with the failure, if it gave up.
        """
        if attempt != self._attempt:
            self._child, self._attempt = None, attempt
        report: Status = {"node": self._host, "clock": time.monotonic()}
        outcome = Outcome()
        try:
            report |= self._watch(self._child, goal, route) if self._child else self._start(goal)
            if self._child and (report.get("exit_code") or 0) > 0:
                raise self._child.failure()
        except RobolearnError as error:
            report["exit_code"], outcome = error.exit_code, control.from_error(error)
        code = report.get("exit_code")
        if code is not None and (code >= 0 or goal != "run"):  # after a crash they are still in use
            shutil.rmtree(self._keys, ignore_errors=True)
        return json.dumps(report), outcome.SerializeToString()

    def _watch(self, child: Child, goal: Goal, route: str) -> Status:
        child.beat(time.monotonic() + _HEARTBEAT_TIMEOUT)
        if goal == "kill":
            child.kill()
        elif goal == "end" and not child.was_asked_to_end:
            child.ask_to_end()
        report: Status = {"exit_code": child.exit_code, "lines": child.new_output()}
        status = last_report(self._run, self._role)
        if status.get("time", 0) > self._started:
            report |= {"status": status, "status_age": time.time() - status["time"]}
            if route and status["route"] != route:
                control.ask([control.server_socket(self._run.id)], "route", route, 0.2)
        if self._events and self._role == "serve":
            report["events"] = self._events.events()
        return report

    def _start(self, goal: Goal) -> Status:
        if goal != "run":
            return {"exit_code": 0}
        if any(self._run.lock(role).holder() is not None for role in ("train", self._role)):
            return {}  # its earlier services are still saving
        if self._role == "learn":
            self._check_storage()
        for name, key in self._config["keys"].items():
            write_atomically(self._keys / name, key.encode(), durable=False)
        self._events, self._started = Tail(self._run.events, from_start=False), time.time()
        command, log = ["up", "-", "--dashboard", "off"], self._run.logs / "up.log"
        self._child = Child(
            command, self._topology(), log, keeps_output=False, needs_heartbeat=True
        )
        return {"lines": [_LOW_PRIORITY] * (self._role == "serve" and os.nice(0) > 0)}

    def _topology(self) -> dict[str, Any]:
        """Return the part's tables, with this node's addresses and keys."""
        any_port = f"tcp://[{self._host}]:0" if ":" in self._host else f"tcp://{self._host}:0"
        tables, keys = {"run": str(self._run), **self._tables}, {"keys": str(self._keys)}
        if self._role == "learn":
            return tables | {"learn": tables["learn"] | keys | {"listen": any_port}}
        server, nowhere = (
            str(Endpoint.local(runtime_folder() / f"{name}-{self._run.id}"))
            for name in ("serve", "unrouted")
        )
        serve = tables["serve"] | keys | {"listen": server, "learner": nowhere}
        serve |= {"relay": any_port} if self._config["relays"] else {}
        return tables | {"robot": tables["robot"] | {"server": server}, "serve": serve}

    def _check_storage(self) -> None:
        """Refuse a node that cannot see the run, where a learner would start from nothing."""
        token = Path(self._config["token_file"])
        with suppress(OSError):
            if token.read_text() == self._config["token"]:
                return
        raise InputError(
            f"The node {self._host} does not see the run in {token.parents[1]}",
            "Put the run on storage that the learners' nodes share with this machine",
        )

    def hold_hardware(self) -> None:
        if child := self._child:
            child.beat(SUSPENDED)

    def tell_robots(self, verb: str, clock: float | None) -> bytes:
        """Pass on a command. Refuse a delayed `arm`; `clock` is from the last report."""
        if verb == "arm" and (clock is None or not 0 <= time.monotonic() - clock <= _ARM_WITHIN):
            late = RobolearnError("The command came too late", "Give it again")
            return control.from_error(late).SerializeToString()
        # Not every robot socket on this node will do: the cluster's supervisor has one too.
        sockets = map(control.robot_socket, last_report(self._run, "train").get("robots", []))
        ours = list(filter(control.is_live, sockets))
        outcomes = control.ask(ours, verb, self._run.id, _SECONDS_TO_ANSWER)
        return control.combine(outcomes).SerializeToString()

    def tell_server(self, verb: str, name: str, policy: bytes) -> bytes:
        path = self._run.path / "loaded" / Path(name).name
        if verb == "load":
            write_atomically(path, policy, durable=False)
        socket = control.server_socket(self._run.id)
        [outcome] = control.ask([socket], verb, str(path), _SECONDS_TO_LOAD)
        if verb == "load":
            path.unlink()
        return outcome.SerializeToString()

    def preview(self, robot: int) -> bytes:
        return control.fetch(control.preview_socket(self._run.id), str(robot), _SECONDS_TO_ANSWER)


class RayService(Service):
    """The supervisor's handle on a `NodeActor`. None of its methods waits for the node."""

    seconds_to_end = 180.0  # longer than the node's own supervisor gives its services

    def __init__(self, ray: Any, part: Part, config: Mapping[str, Any]) -> None:
        self._ray, self.part = ray, part
        self.role = "learn" if part.is_learner else "station"
        self._config = json.dumps({"run": str(part.run), "tables": part.tables, **config})
        self._goal: Goal = "run"
        self._attempt, self._timer = 0, Every(_POLL)
        self._call: Any = None
        self._heard: float | None = None
        self._exit_code: int | None = None
        self._outcome, self._is_actor_dead, self._has_status = Outcome(), False, False
        self._lines: list[str] = []
        self._shown_state = "starting"
        self.node: str | None = None
        self.clock: float | None = None  # the node's monotonic time in its last report
        self.status: Status = {}  # its server's or learner's last, perhaps from before a restart
        self.route = ""  # the endpoints of a station's learner and relay
        self.actor = self._new_actor()

    def _new_actor(self) -> Any:
        options = as_options(self.part.resources) | {"max_concurrency": _CALLS_AT_ONCE}
        return self._ray.remote(NodeActor).options(**options).remote(self._config)

    @property
    def was_placed(self) -> bool:
        return self._heard is not None

    @property
    def is_reachable(self) -> bool:
        return self._heard is not None and time.monotonic() - self._heard < _LOST_AFTER

    @property
    def has_exited(self) -> bool:
        return self._exit_code is not None

    @property
    def is_running(self) -> bool:
        return self.is_reachable and self._has_status and not self.has_exited

    @property
    def state(self) -> str:
        if self.has_exited:
            return "failed" if self._exit_code else "finished"
        if self.was_placed and not self.is_reachable:
            return "lost"
        if not self.is_running:
            return "starting"
        return "not responding" if time.time() - self.status["time"] > STALE_AFTER else "running"

    @property
    def exit_code(self) -> int | None:
        """An unreachable node counts as ended, because it stops without a heartbeat."""
        if self.was_asked_to_end and not (self.has_exited or self.is_reachable):
            return 0
        return self._exit_code

    @property
    def gave_up(self) -> bool:
        return bool(self._outcome.exit_code)

    def failure(self) -> RobolearnError:
        if self.gave_up:
            return control.to_error(self.with_name(self._outcome))
        how = "lost its node" if self._is_actor_dead else describe_exit(self._exit_code or 0)
        return RobolearnError(f"{self.part.name} {how}", f"See {self.part.run.logs} on its node")

    def with_name(self, outcome: Outcome) -> Outcome:
        """Return an outcome from this part, with a text that says where it is from."""
        name, lines = self.part.name, outcome.text.splitlines()
        named = "\n".join(f"{name}, {line}" for line in lines)
        text = f"In {name}: {outcome.text}" if outcome.exit_code else named
        return Outcome(exit_code=outcome.exit_code, text=text, remedy=outcome.remedy)

    def new_output(self) -> list[str]:
        lines, self._lines = self._lines, []
        if (state := self.state) not in (self._shown_state, "failed", "not responding"):
            self._shown_state = state
            needs = {name: n for name, n in self.part.resources.items() if n > MIN_CPU}
            wait = "waits for a node" + f" with {format_resources(needs)}" * bool(needs)
            news = f"is lost, and {wait}" if state == "lost" else f"is {state} on {self.node}"
            lines.append(f"{self.part.name} {news}")
        return lines

    def restart(self) -> None:
        """Start again on the same node if that is alive, because a station's outbox is there."""
        self._attempt, self._exit_code, self._has_status = self._attempt + 1, None, False
        if self._is_actor_dead:
            self.clock, self._is_actor_dead = None, False
            self.actor = self._new_actor()

    def ask_to_end(self, save: bool = True) -> None:
        self.was_asked_to_end, self._goal = True, "end"

    def kill(self) -> None:
        self._goal = "kill"

    def poll(self) -> list[Event]:
        """Take in the actor's report if one has come, ask for the next, and return its events."""
        events = []
        if self._call is not None and self._ray.wait([self._call], timeout=0)[0]:
            call, self._call = self._call, None
            try:
                events = self._on_report(*self._ray.get(call))
            except self._ray.exceptions.RayError as error:
                self._on_error(error)
        if self._call is None and not self.has_exited and self._timer.due():
            self._call = self.actor.poll.remote(self._goal, self._attempt, self.route)
        return events

    def _on_report(self, text: str, outcome: bytes) -> list[Event]:
        report = json.loads(text)
        self._heard, self.node, self.clock = time.monotonic(), report["node"], report["clock"]
        if "status" in report:  # the node's clock need not agree with ours
            self.status = report["status"] | {"time": time.time() - report["status_age"]}
        self._has_status = "status" in report
        self._outcome, self._exit_code = Outcome.FromString(outcome), report.get("exit_code")
        lines = (line for line in report.get("lines", []) if not line.startswith("starting in"))
        self._lines += [f"{self.part.name}, {line}" for line in lines]
        return report.get("events", [])

    def _on_error(self, error: Exception) -> None:
        """Handle a dead or broken actor. After any other error, the node is asked again."""
        kinds, detail = self._ray.exceptions, str(error).strip().rpartition("\n")[2]
        if isinstance(error, kinds.RayTaskError):
            self._give_up(RobolearnError(f"Its actor failed: {detail}", _SAME_VERSION))
        elif isinstance(error, kinds.ActorDiedError) and error.actor_init_failed:
            self._give_up(InputError(f"Its actor cannot start: {detail}", _SAME_VERSION))
        elif isinstance(error, kinds.ActorDiedError):
            self._is_actor_dead = True
            self._exit_code = 0 if self.was_asked_to_end else -signal.SIGKILL

    def _give_up(self, error: RobolearnError) -> None:
        self._outcome, self._exit_code = control.from_error(error), error.exit_code
