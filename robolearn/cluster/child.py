"""One service as a child process, running the same command that a user would type."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robolearn.core.errors import ERROR_PREFIX, REMEDY_PREFIX, InputError, RobolearnError
from robolearn.core.files import writing
from robolearn.core.process import (
    HEARTBEAT_VARIABLE,
    SETTINGS_VARIABLE,
    SUPERVISOR_VARIABLE,
    HeartbeatSender,
)
from robolearn.telemetry.events import Tail

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Child:
    """Its output goes to a file, not a pipe, so a stalled supervisor can never block it."""

    def __init__(
        self,
        command: list[str],
        settings: Mapping[str, Any],
        log: Path,
        keeps_output: bool = True,
        needs_heartbeat: bool = False,
    ) -> None:
        """Its error output is always kept. If it needs a heartbeat, keep calling `beat`."""
        self._needs_heartbeat = needs_heartbeat
        self.role, self._keeps_output = command[0], keeps_output
        self._command, self._settings = command, dict(settings)
        self._log, self._tail = log, Tail(log, from_start=False)
        self.was_asked_to_end = False
        self.start()

    def start(self, **changes: Any) -> None:
        self._settings |= changes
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
        """Say until when, on the monotonic clock, its hardware may move without another beat."""
        self._heartbeat.beat(until)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def news(self) -> list[str]:
        """Return its new lines of output, except a failure's: that is for `failure` to tell."""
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
        """Whether it ended by explaining a failure, which a restart would only repeat."""
        return bool(self._cause and self._remedy) and self.exit_code in (1, 2)

    def failure(self) -> RobolearnError:
        if self.gave_up:
            kind = InputError if self.exit_code == InputError.exit_code else RobolearnError
            return kind(self._cause, self._remedy)
        code = self.exit_code or 0
        how = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
        return RobolearnError(f"`robolearn {self.role}` {how}", f"See {self._log}")

    def check(self) -> None:
        """Raise its failure, if it has ended with one."""
        if self.exit_code:
            self.news()
            raise self.failure()

    def ask_to_end(self) -> None:
        self.was_asked_to_end = True
        self._process.send_signal(signal.SIGTERM)
        self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self.wait()

    def wait(self) -> None:
        self._process.wait()
