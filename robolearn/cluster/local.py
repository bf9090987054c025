"""The supervisor's local backend: each service is a child process, run as a user would run it."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robolearn.cluster.supervisor import Backend, Service
from robolearn.core.errors import ERROR_PREFIX, REMEDY_PREFIX, InputError, RobolearnError
from robolearn.core.files import writing
from robolearn.core.process import (
    HEARTBEAT_VARIABLE,
    SETTINGS_VARIABLE,
    SUPERVISOR_VARIABLE,
    HeartbeatSender,
    Shutdown,
)
from robolearn.data.run import Run
from robolearn.data.status import Status, last_report, reporting
from robolearn.robot.settings import MOST_IN_A_PROCESS, RobotSettings
from robolearn.telemetry.events import Tail

Values = Mapping[str, Any]

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_SECONDS_TO_END = {"robot": 15.0, "serve": 60.0, "learn": 120.0, "eval": 15.0}


class Child(Service):
    """A `robolearn` command. It writes to a file, since a pipe blocks if its reader stalls."""

    def __init__(
        self,
        command: list[str],
        settings: Values,
        log: Path,
        keeps_output: bool = True,
        needs_heartbeat: bool = False,
    ) -> None:
        """Start it. Error output is always logged. With `needs_heartbeat`, call `beat` often."""
        self._needs_heartbeat = needs_heartbeat
        self.role, self._keeps_output = command[0], keeps_output
        self._command, self._settings = command, dict(settings)
        self._log, self._tail = log, Tail(log, from_start=False)
        self._start()

    def restart(self) -> None:
        self._start()

    def _start(self) -> None:
        self._heartbeat = heartbeat = HeartbeatSender()
        environment = dict(os.environ, **{SUPERVISOR_VARIABLE: str(os.getpid())})
        environment[SETTINGS_VARIABLE] = json.dumps(self._settings)  # `ps` would show a password
        if self._needs_heartbeat:
            environment[HEARTBEAT_VARIABLE] = str(heartbeat.childs_end)
        for name in _THREAD_VARIABLES:  # the learner raises torch's own to its budget
            environment.setdefault(name, "1")
        self._cause = self._remedy = ""
        with writing(self._log), os.fdopen(heartbeat.childs_end, "rb"):
            self._log.parent.mkdir(parents=True, exist_ok=True)
            with self._log.open("ab") as output:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-m", "robolearn", *self._command],
                    stdin=subprocess.DEVNULL,
                    stdout=output if self._keeps_output else subprocess.DEVNULL,
                    stderr=output,
                    env=environment,
                    pass_fds=[heartbeat.childs_end] * self._needs_heartbeat,
                    process_group=0,  # Ctrl-C reaches the supervisor, which keeps the order
                )

    def beat(self, until: float) -> None:
        """Let its hardware move until that monotonic time."""
        self._heartbeat.beat(until)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    @property
    def seconds_to_end(self) -> float:
        return _SECONDS_TO_END[self.role]

    def new_output(self) -> list[str]:
        """Return its new lines, except an error message, which `failure` reports."""
        lines = []
        for line in self._tail.lines():
            if line.startswith(ERROR_PREFIX):
                self._cause = line.removeprefix(ERROR_PREFIX)
            elif line.startswith(REMEDY_PREFIX):
                self._remedy = line.removeprefix(REMEDY_PREFIX)
            else:
                lines.append(line)
        return lines

    @property
    def gave_up(self) -> bool:
        return bool(self._cause and self._remedy) and self.exit_code in (1, 2)

    def failure(self) -> RobolearnError:
        if self.gave_up:
            kind = InputError if self.exit_code == InputError.exit_code else RobolearnError
            return kind(self._cause, self._remedy)
        how = describe_exit(self.exit_code or 0)
        return RobolearnError(f"`robolearn {self.role}` {how}", f"See {self._log}")

    def check(self) -> None:
        """Raise its failure, if it has ended with one."""
        if self.exit_code:
            self.new_output()
            raise self.failure()

    def ask_to_end(self, save: bool = True) -> None:
        self.was_asked_to_end = True
        self._process.send_signal(signal.SIGTERM if save else signal.SIGKILL)
        self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self.wait()

    def close(self) -> None:
        self.ask_to_end()
        self.wait()

    def wait(self) -> None:
        self._process.wait()


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"


@dataclass(frozen=True)
class Plan:
    """The settings of each service to run on this machine."""

    robots: Sequence[Values] = ()
    serve: Values | None = None
    learn: Values | None = None
    eval: Values | None = None


class LocalBackend(Backend):
    def __init__(self, run: Run, plan: Plan) -> None:
        self._run, self._plan = run, plan
        self.services: list[Child] = []
        self.is_lockstep = any(robot.get("pace") == "lockstep" for robot in plan.robots)

    def serving(
        self, shutdown: Shutdown, is_over: Callable[[], bool]
    ) -> AbstractContextManager[object]:
        """Report the robots' pids. The services report the rest, and take commands, themselves."""

        def report() -> Status:
            pids = [robot.pid for robot in self._robots if robot.exit_code is None]
            return {"robots": pids} | ({"ending": True} if is_over() else {})

        return reporting(self._run, "train", report, shutdown)

    def start(self) -> None:
        run = self._run
        for role in ("serve", "learn", "eval"):
            if (settings := getattr(self._plan, role)) is not None:
                self.services.append(_RunService(run, role, settings))
        for index, settings in enumerate(_robot_processes(self._plan.robots)):
            own, log = {**settings, "run": str(run)}, run.logs / f"robot-{index}.log"
            self.services.append(Child(["robot"], own, log, needs_heartbeat=True))

    def poll(self) -> None:
        """Do nothing, because local services report through files."""

    @property
    def _robots(self) -> list[Child]:
        return [child for child in self.services if child.role == "robot"]

    def beat(self, until: float) -> None:
        for robot in self._robots:
            robot.beat(until)

    def last_report(self, service: Service) -> Status:
        return last_report(self._run, service.role)


class _RunService(Child):
    """A service of a run. When restarted, it keeps the changes that `robolearn set` made."""

    def __init__(self, run: Run, role: str, settings: Values) -> None:
        super().__init__([role, str(run)], settings, run.logs / f"{role}.log")
        self._run = run

    def restart(self) -> None:
        self._settings |= last_report(self._run, self.role).get("tuned", {})
        super().restart()


def _robot_processes(robots: Sequence[Values]) -> Iterator[Values]:
    """Give each copy of a robot a process of its own, unless they form a vector environment."""
    for values in robots:
        settings = RobotSettings.parse(values)
        for share in settings.shares(MOST_IN_A_PROCESS if settings.is_vector else 1):
            yield {**values, **share}
