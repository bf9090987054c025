"""The Ray actor. It runs one part with `robolearn up`, and speaks only JSON and bytes.

That supervisor stands between Ray and the services on purpose: Ray kills an actor's children
outright, and the services take their supervisor's death as a request to stop and save.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from robolearn.cluster.child import Child
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.files import write_atomically
from robolearn.core.process import SUSPENDED
from robolearn.data.run import Run
from robolearn.data.status import Status, last_report
from robolearn.telemetry.events import Tail
from robolearn.wire import control
from robolearn.wire.endpoint import Endpoint, runtime_folder

TOKEN = "up.token"
_SECONDS_TO_ANSWER, _SECONDS_TO_LOAD = 1.0, 50.0
_LOW_PRIORITY = "Ray gives its robots a low priority: start that node with RAY_worker_niceness=0"
_ARM_WITHIN = 3.0  # seconds of the report that the user acted on
_LONGEST_SILENCE = 2.0  # seconds for which hardware moves without word from the fleet's `up`


class NodeActor:
    def __init__(self, orders: str) -> None:
        """Ray gives the same orders again when it restarts this on another node."""
        import ray

        self._orders = json.loads(orders)
        self._run, self._tables = Run(self._orders["run"]), self._orders["tables"]
        self._role = "learn" if "learn" in self._tables else "serve"
        self._host, self._life = ray.util.get_node_ip_address(), secrets.token_hex(4)
        self._keys = runtime_folder() / f"keys-{self._run.id}"
        self._child: Child | None = None
        self._events: Tail | None = None
        self._started = 0.0
        with suppress(OSError):
            os.chdir(self._orders["folder"])

    def poll(self, route: str, ends: bool) -> str:
        """Keep the part running, or end it. Return all that is new."""
        report: Status = {"node": self._host, "life": self._life, "clock": time.monotonic()}
        try:
            report |= self._attend(route, ends)
        except RobolearnError as error:
            report |= {"failure": [error.exit_code, error.cause, error.remedy], "done": True}
        if report.get("done"):
            shutil.rmtree(self._keys, ignore_errors=True)
        return json.dumps(report)

    def _attend(self, route: str, ends: bool) -> Status:
        if self._child is None:
            if ends:
                return {"done": True}
            if any(self._run.lock(role).holder() is not None for role in ("train", self._role)):
                return {}  # its earlier services are still saving
            self._child = self._start()
            return {"lines": [_LOW_PRIORITY] * (self._role == "serve" and os.nice(0) > 0)}
        self._child.beat(time.monotonic() + _LONGEST_SILENCE)
        if ends and not self._child.was_asked_to_end:
            self._child.ask_to_end()
        code, own = self._child.exit_code, last_report(self._run, self._role)
        own = own if own.get("time", 0) > self._started else {}
        news = {"lines": self._child.news(), "status": own, "done": code is not None}
        if self._role == "serve":
            news["events"] = self._events.events() if self._events else []
            if route and own and own["route"] != route:
                control.ask([control.server_socket(self._run.id)], "route", route, 0.2)
        if code is not None and code < 0 and not ends:
            self._child, news["done"] = None, False
        elif code and code > 0:
            raise self._child.failure()
        return news

    def _start(self) -> Child:
        if self._role == "learn":
            self._check_storage()
        for name, key in self._orders["keys"].items():
            write_atomically(self._keys / name, key.encode(), durable=False)
        host = f"[{self._host}]" if ":" in self._host else self._host
        own = {"keys": str(self._keys)}
        tables = {"run": str(self._run), **self._tables}
        if self._role == "learn":
            tables["learn"] = tables["learn"] | own | {"listen": f"tcp://{host}:0"}
        else:
            local, nowhere = (self._socket(name) for name in ("serve", "unrouted"))
            tables["robot"] = tables["robot"] | {"server": local}
            tables["serve"] = tables["serve"] | own | {"listen": local, "learner": nowhere}
            tables["serve"] |= {"relay": f"tcp://{host}:0"} if self._orders["relays"] else {}
        self._events, self._started = Tail(self._run.events, from_start=False), time.time()
        command = ["up", "-", "--dashboard", "off"]
        log = self._run.logs / "up.log"
        return Child(command, tables, log, keeps_output=False, needs_heartbeat=True)

    def _socket(self, name: str) -> str:
        return str(Endpoint.local(runtime_folder() / f"{name}-{self._run.id}"))

    def _check_storage(self) -> None:
        """A learner that came back on another node would otherwise start from nothing."""
        token = Path(self._orders["token_file"])
        with suppress(OSError):
            if token.read_text() == self._orders["token"]:
                return
        raise InputError(
            f"The node {self._host} does not see the run in {token.parents[1]}",
            "Put the run on storage that the learners' nodes share with this machine",
        )

    def tell_robots(self, verb: str, life: str, clock: float) -> str:
        """A command can be held up on its way, and a late `arm` would come at no chosen moment."""
        if verb == "arm" and (life != self._life or time.monotonic() - clock > _ARM_WITHIN):
            return _outcome([RobolearnError("The command came too late", "Give it again")])
        sockets = map(control.robot_socket, last_report(self._run, "train").get("robots", []))
        ours = list(filter(control.is_live, sockets))  # not all here: `up` itself may be one
        return _outcome(control.ask(ours, verb, self._run.id, _SECONDS_TO_ANSWER))

    def hold_hardware(self) -> None:
        if child := self._child:
            child.beat(SUSPENDED)

    def tell_server(self, verb: str, name: str, policy: bytes) -> str:
        path = self._run.path / "loaded" / Path(name).name
        if verb == "load":
            write_atomically(path, policy, durable=False)
        socket = control.server_socket(self._run.id)
        replies = control.ask([socket], verb, str(path), _SECONDS_TO_LOAD)
        if verb == "load":
            path.unlink()
        return _outcome(replies)

    def glimpse(self, robot: int) -> bytes:
        return control.fetch(control.preview_socket(self._run.id), str(robot), _SECONDS_TO_ANSWER)


def _outcome(replies: list[str | RobolearnError]) -> str:
    outcome: dict[str, Any] = {"said": [each for each in replies if each and isinstance(each, str)]}
    for error in replies:
        if isinstance(error, RobolearnError):
            outcome["failure"] = [error.exit_code, error.cause, error.remedy]
    return json.dumps(outcome)
