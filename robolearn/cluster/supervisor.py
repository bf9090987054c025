"""The supervisor: it runs the services of a run, restarts any that crash, and ends them in order.

A backend decides where they run: `local` as child processes, and `ray_backend` on a cluster.
"""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from robolearn.core.clock import Every
from robolearn.core.errors import RobolearnError
from robolearn.core.process import SUSPENDED, Shutdown, on_ctrl_z
from robolearn.data.run import Run
from robolearn.data.status import Status, read_status
from robolearn.telemetry.terminal import Display
from robolearn.wire.endpoint import runtime_folder

# Robots stop first, and their last steps then flow through the server to the learner's disk.
SHUTDOWN_ORDER = ("robot", "station", "serve", "learn", "eval")

_POLL, _HEARTBEAT_INTERVAL, _HEARTBEAT_TIMEOUT = 0.05, 0.1, 1.0  # seconds
_MAX_RESTARTS = 10  # of one service, with no step stored in between
_SECONDS_TO_DELIVER = 60.0


class Service(Protocol):
    """One supervised process, on this machine or on another node."""

    role: str  # one of SHUTDOWN_ORDER; a station is a policy server together with its robots
    was_asked_to_end: bool = False

    @property
    def exit_code(self) -> int | None:
        """None while it runs, and negative if a signal killed it."""

    @property
    def gave_up(self) -> bool:
        """Whether it ended by explaining a failure, which a restart would only repeat."""

    @property
    def seconds_to_end(self) -> float:
        """How long it may take to stop and save before it is killed."""

    def failure(self) -> RobolearnError:
        """Say why it ended."""

    def new_output(self) -> list[str]:
        """Return the lines that it has printed since the last call."""

    def restart(self) -> None: ...

    def ask_to_end(self, save: bool = True) -> None:
        """Ask it to stop, without waiting. If there is nothing to `save`, it may be killed."""

    def kill(self) -> None: ...


class Backend(Protocol):
    """Places the services of a run, and connects them."""

    services: Sequence[Service]  # those that `start` has started
    is_lockstep: bool

    def serving(
        self, shutdown: Shutdown, is_over: Callable[[], bool]
    ) -> AbstractContextManager[object]:
        """Keep the run's status up to date, and accept control commands, within this context."""

    def start(self) -> None: ...

    def beat(self, until: float) -> None:
        """Let hardware move until that monotonic time. Any thread may call this."""

    def last_report(self, service: Service) -> Status:
        """Return its last status report, timed by this machine's clock, or an empty one."""

    def poll(self) -> None:
        """Exchange reports with the services, without waiting."""


class Supervisor:
    def __init__(self, run: Run, backend: Backend, display: Display, shutdown: Shutdown) -> None:
        self._run, self._backend, self._display, self._shutdown = run, backend, display, shutdown
        self._ended: set[Service] = set()  # these are not restarted
        self._failure: RobolearnError | None = None
        self._restarts: dict[Service, tuple[int, int]] = {}  # how many, at which stored step
        self._refresh = Every(0.25)
        self._private_sockets = f"ipc://{runtime_folder()}/"

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Return when the robots have finished, `until()` is true or the user interrupts."""
        with self._backend.serving(self._shutdown, lambda: self._is_over), self._heartbeat():
            try:
                self._display.say(f"starting in {self._run}")
                self._backend.start()
                while not (self._shutdown.requested or self._is_over or until()):
                    self._poll()
                interrupted = self._shutdown.requested or until()
                self._end(self._robots)
                self._deliver_last_steps(catch_up=not interrupted)
                if not interrupted:
                    self._await_last_evaluation()
            finally:
                for role in SHUTDOWN_ORDER:
                    self._end(self._with_role(role))
        self._display.show(read_status(self._run))
        if self._failure:
            raise self._failure
        self._shutdown.check()

    def _with_role(self, *roles: str) -> list[Service]:
        return [service for service in self._backend.services if service.role in roles]

    @property
    def _robots(self) -> list[Service]:
        return self._with_role("robot", "station")

    @property
    def _has_lost_a_service(self) -> bool:
        return not self._ended.isdisjoint(self._with_role("serve", "learn", "eval"))

    @property
    def _is_over(self) -> bool:
        robots = self._robots
        return (bool(robots) and self._ended.issuperset(robots)) or self._has_lost_a_service

    @property
    def _failed_at_start(self) -> bool:
        """Whether it failed with nothing to save, so that no one need wait for torch to load."""
        return self._failure is not None and not self._run.has_data

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """Let hardware move only while this process, which has the stop keys, is running.

        The heartbeat has a thread of its own, as the keys do, so it outlasts a slow callback. On a
        Ray node, it also stops when the heartbeat of the cluster's supervisor does.
        """
        ended, parent, limit = threading.Event(), self._shutdown.heartbeat, math.inf

        def keep_beating() -> None:
            while not ended.wait(_HEARTBEAT_INTERVAL):
                until = time.monotonic() + _HEARTBEAT_TIMEOUT
                self._backend.beat(min(until, parent.until() if parent else math.inf, limit))

        @contextmanager
        def suspending() -> Iterator[None]:
            nonlocal limit
            self._backend.beat(limit := SUSPENDED)
            yield
            limit = math.inf

        with on_ctrl_z(suspending, self._shutdown):
            self._shutdown.spawn(keep_beating)
            try:
                yield
            finally:
                ended.set()

    def _poll(self) -> None:
        time.sleep(_POLL)
        self._backend.poll()
        for service in self._backend.services:
            code = service.exit_code  # first, so that all of an ended service's output is read
            for line in service.new_output():
                if self._private_sockets not in line:  # the services finding each other
                    self._display.say(line)
            if code is not None and service not in self._ended:
                self._on_exit(service, code)
        if self._refresh.due():
            self._display.show(read_status(self._run, exact=False))

    def _on_exit(self, service: Service, code: int) -> None:
        if self._should_restart(service, code):
            self._display.say(f"{service.failure().cause}; starting it again")
            service.restart()
            return
        self._ended.add(service)
        if not (code == 0 or (service.was_asked_to_end and code == -signal.SIGTERM)):
            self._failure = self._failure or service.failure()
            if self._run.has_experience and not (self._is_over or service.was_asked_to_end):
                self._display.say(f"{service.failure().cause}; the other robots go on")

    def _should_restart(self, service: Service, code: int) -> bool:
        """Restart whatever ends unasked and unexplained, except a robot or a finished station."""
        has_finished = service.role == "station" and code == 0
        if service.role == "robot" or has_finished or service.was_asked_to_end or service.gave_up:
            return False
        stored = read_status(self._run, exact=False)["stored_steps"]
        count, stored_then = self._restarts.get(service, (0, stored))
        count = count + 1 if stored == stored_then else 1
        self._restarts[service] = count, stored
        return count <= _MAX_RESTARTS

    def _deliver_last_steps(self, catch_up: bool) -> None:
        """Let the last steps reach the learners, which may be restarting.

        A lockstep run that ended by itself also gets the updates that those steps are due.
        """
        learners, deadline = self._with_role("learn"), time.monotonic() + _SECONDS_TO_DELIVER
        if not learners or self._failed_at_start:
            return

        def are_stored(reports: list[Status]) -> bool:
            return not any(each.get("unstored") for each in reports) or time.monotonic() > deadline

        def have_caught_up(reports: list[Status]) -> bool:
            is_stuck = not all(reports)  # no learner can update while another one is away
            is_done = all(each.get("caught_up", True) for each in reports)
            return is_done or is_stuck or self._shutdown.requested

        self._await_reports(self._with_role("serve"), are_stored)
        if catch_up and self._backend.is_lockstep:
            self._await_reports(learners, have_caught_up)

    def _await_reports(self, group: list[Service], ready: Callable[[list[Status]], bool]) -> None:
        since, reminder = time.time() + _POLL, Every(5, at_once=False)
        while not self._has_lost_a_service:
            reports = [self._backend.last_report(service) for service in group]
            are_new = all(report.get("time", 0) > since for report in reports)
            is_overdue = time.time() > since + 2  # one is starting or hung, and reports nothing new
            if (are_new or is_overdue) and ready(reports):
                return
            if reminder.due():
                self._display.say("waiting for the learner to take in the last steps")
            self._poll()

    def _await_last_evaluation(self) -> None:
        for evaluator in self._with_role("eval"):
            for role in ("serve", "learn"):
                self._end(self._with_role(role))
            last = self._run.newest_checkpoint()
            while last and self._run.evaluation(last) is None:
                if self._failure or self._shutdown.requested or evaluator in self._ended:
                    break
                self._poll()

    def _end(self, group: list[Service]) -> None:
        began, failed_at_start = time.monotonic(), self._failed_at_start
        for service in group:
            service.ask_to_end(save=service in self._robots or not failed_at_start)
        while not self._ended.issuperset(group):
            self._poll()
            for service in group:
                if time.monotonic() - began > service.seconds_to_end:
                    service.kill()
