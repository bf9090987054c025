"""Runs this machine's services together: restarts those that die, and ends them in a safe order."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from robolearn.cluster.child import Child
from robolearn.core.clock import Every
from robolearn.core.errors import RobolearnError
from robolearn.core.process import SUSPENDED, Shutdown, on_ctrl_z
from robolearn.data.run import Run
from robolearn.data.status import last_report, read_status, reporting
from robolearn.robot.settings import MOST_IN_A_PROCESS, RobotSettings
from robolearn.telemetry.terminal import Display
from robolearn.wire.endpoint import runtime_folder

Values = Mapping[str, Any]

_POLL = 0.05
_HEARTBEAT, _LONGEST_SILENCE = 0.1, 1.0  # seconds
_MOST_RESTARTS = 10  # with no step stored in between
_SECONDS_TO_END = {"robot": 15.0, "serve": 60.0, "learn": 120.0, "eval": 15.0}
_SECONDS_TO_DELIVER = 60.0


@dataclass(frozen=True)
class Plan:
    """The settings of each service to run here."""

    robots: Sequence[Values] = ()
    serve: Values | None = None
    learn: Values | None = None
    eval: Values | None = None


def _processes(fleets: Sequence[Values]) -> Iterator[Values]:
    """Each copy of a robot gets a process of its own, unless they can be a vector."""
    for values in fleets:
        settings = RobotSettings.parse(values)
        for share in settings.shares(MOST_IN_A_PROCESS if settings.is_vector else 1):
            yield {**values, **share}


class Supervisor:
    def __init__(self, run: Run, plan: Plan, display: Display, shutdown: Shutdown) -> None:
        self._run, self._plan, self._display, self._shutdown = run, plan, display, shutdown
        self._robots: list[Child] = []
        self._services: list[Child] = []
        self._failure: RobolearnError | None = None
        self._lost: set[Child] = set()
        self._restarts, self._stored_at_restart = 0, -1
        self._refresh = Every(0.25)
        self._private = f"ipc://{runtime_folder()}/"

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Return when the robots have finished, `until()` is true or the user interrupts."""
        with reporting(self._run, "train", self._report, self._shutdown), self._beating():
            try:
                self._start()
                while not (self._shutdown.requested or self._is_over or until()):
                    self._turn()
                interrupted = self._shutdown.requested or until()
                self._end(self._robots)
                self._deliver(catch_up=not interrupted)
                if self._plan.eval is not None and not interrupted:
                    self._await_last_evaluation()
            finally:
                for group in (self._robots, *([child] for child in self._services)):
                    self._end(group)
        self._display.show(read_status(self._run))
        if self._failure:
            raise self._failure

    @contextmanager
    def _beating(self) -> Iterator[None]:
        """Let hardware move only while this process, with the keys and the dashboard, runs.

        Like those, the heartbeat has a thread of its own, and goes on during a slow callback.
        """
        ended, above, limit = threading.Event(), self._shutdown.heartbeat, math.inf

        def beat(until: float) -> None:
            for robot in self._robots:
                robot.beat(min(until, limit))

        def keep_beating() -> None:
            while not ended.wait(_HEARTBEAT):
                until = time.monotonic() + _LONGEST_SILENCE
                beat(min(until, above.until()) if above else until)

        @contextmanager
        def suspending() -> Iterator[None]:
            nonlocal limit
            beat(limit := SUSPENDED)
            yield
            limit = math.inf

        with on_ctrl_z(suspending, self._shutdown):
            self._shutdown.spawn(keep_beating)
            try:
                yield
            finally:
                ended.set()

    def _report(self) -> dict[str, Any]:
        alive = [robot.pid for robot in self._robots if robot not in self._lost]
        return {"robots": alive} | ({"ending": True} if self._is_over else {})

    def _start(self) -> None:
        self._display.say(f"starting in {self._run}")
        for role in ("serve", "learn", "eval"):
            if (settings := getattr(self._plan, role)) is not None:
                log = self._run.logs / f"{role}.log"
                self._services.append(Child([role, str(self._run)], settings, log))
        for index, settings in enumerate(_processes(self._plan.robots)):
            log = self._run.logs / f"robot-{index}.log"
            own = {**settings, "run": str(self._run)}
            self._robots.append(Child(["robot"], own, log, needs_heartbeat=True))

    @property
    def _is_over(self) -> bool:
        robots_done = bool(self._robots) and self._lost.issuperset(self._robots)
        return robots_done or not self._lost.isdisjoint(self._services)

    @property
    def _false_start(self) -> bool:
        """Then there is nothing to save, and no call to wait while torch is imported."""
        return self._failure is not None and not self._run.has_data

    def _turn(self) -> None:
        time.sleep(_POLL)
        for child in (*self._robots, *self._services):
            code = child.exit_code
            for line in child.news():
                if self._private not in line:  # the services finding each other is no news
                    self._display.say(line)
            if code is None or child in self._lost:
                continue
            may_go_on = child in self._services and not (child.was_asked_to_end or child.gave_up)
            if may_go_on and self._may_restart():
                self._display.say(f"{child.failure().cause}; starting it again")
                child.start(**last_report(self._run, child.role).get("tuned", {}))
                continue
            self._lost.add(child)
            if not (code == 0 or (child.was_asked_to_end and code == -signal.SIGTERM)):
                self._failure = self._failure or child.failure()
                if self._run.has_experience and not (self._is_over or child.was_asked_to_end):
                    self._display.say(f"{child.failure().cause}; the other robots go on")
        if self._refresh.due():
            self._display.show(read_status(self._run, exact=False))

    def _may_restart(self) -> bool:
        stored = read_status(self._run, exact=False)["stored_steps"]
        self._restarts = self._restarts + 1 if stored == self._stored_at_restart else 1
        self._stored_at_restart = stored
        return self._restarts <= _MOST_RESTARTS

    def _deliver(self, catch_up: bool) -> None:
        """Let the last steps reach the learner, which may be restarting.

        A lockstep run that ended by itself also gets the updates that those steps have earned.
        """
        if self._plan.serve is None or self._plan.learn is None or self._false_start:
            return
        deadline = time.monotonic() + _SECONDS_TO_DELIVER
        self._await_report("serve", lambda r: not r.get("unstored") or time.monotonic() > deadline)
        if catch_up and any(robot.get("pace") == "lockstep" for robot in self._plan.robots):
            self._await_report(
                "learn", lambda r: r.get("caught_up", True) or self._shutdown.requested
            )

    def _await_last_evaluation(self) -> None:
        *others, evaluator = self._services
        for child in others:
            self._end([child])
        last = self._run.newest_checkpoint()
        while last and not (self._failure or self._shutdown.requested or evaluator in self._lost):
            if self._run.evaluation(last) is not None:
                return
            self._turn()

    def _await_report(self, role: str, ready: Callable[[Values], bool]) -> None:
        since, reminder = time.time() + _POLL, Every(5, at_once=False)
        while self._lost.isdisjoint(self._services):
            report = last_report(self._run, role)
            overdue = time.time() > since + 2  # it is starting or hung, and reports nothing new
            if (report.get("time", 0) > since or overdue) and ready(report):
                return
            if reminder.due():
                self._display.say("waiting for the learner to take in the last steps")
            self._turn()

    def _end(self, group: Sequence[Child]) -> None:
        began = time.monotonic()
        false_start = self._false_start
        for child in group:
            child.ask_to_end()
            if false_start and child in self._services:
                child.kill()
        while not self._lost.issuperset(group):
            self._turn()
            for child in group:
                if time.monotonic() - began > _SECONDS_TO_END[child.role]:
                    child.kill()
