"""Passes commands from this machine's terminals and dashboards on to the stations."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from robolearn.cluster.overview import Overview
from robolearn.cluster.remote import Remote
from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown, on_ctrl_z
from robolearn.data.run import Run
from robolearn.wire import control

_SECONDS_TO_ANSWER, _SECONDS_TO_LOAD = 1.6, 55.0  # a little less than those who ask will wait
_SECONDS_TO_SUSPEND = 0.5


class ControlProxy:
    def __init__(self, ray: Any, run: Run, stations: Sequence[Remote], overview: Overview) -> None:
        self._ray, self._run, self._stations, self._overview = ray, run, stations, overview

    @contextmanager
    def listening(self, shutdown: Shutdown) -> Iterator[None]:
        handlers: dict[Any, control.Handler] = {
            control.robot_socket(): self._tell_robots,
            control.server_socket(self._run.id): self._tell_servers,
            control.preview_socket(self._run.id): self._glimpse,
        }
        with ExitStack() as stack:
            for socket, handle in handlers.items():
                stack.enter_context(control.listening(socket, handle, shutdown))
            stack.enter_context(on_ctrl_z(self._suspending, shutdown))
            yield

    @contextmanager
    def _suspending(self) -> Iterator[None]:
        """A station that this does not reach stops a little later, for want of a heartbeat."""
        if calls := [each.actor.hold_hardware.remote() for each in self._stations]:
            self._ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_SUSPEND)
        yield

    def _tell_robots(self, verb: str, argument: str) -> str:
        if argument.partition(" ")[0] not in ("", self._run.id):
            return ""

        def call(station: Remote) -> Any:
            seen = station.report
            return station.actor.tell_robots.remote(verb, seen.get("life"), seen.get("clock"))

        return self._tell(call, _SECONDS_TO_ANSWER)

    def _tell_servers(self, verb: str, path: str) -> str:
        try:
            policy = self._ray.put(Path(path).read_bytes() if verb == "load" else b"")
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}", "Check the path") from error
        return self._tell(
            lambda s: s.actor.tell_server.remote(verb, path, policy), _SECONDS_TO_LOAD
        )

    def _tell(self, call: Callable[[Remote], Any], seconds: float) -> str:
        """All are told at once, so one that is out of reach keeps no other from obeying."""
        calls = {each: call(each) for each in self._stations if not each.is_done}
        awaited = [asked for each, asked in calls.items() if each.is_alive]
        if awaited:
            self._ray.wait(awaited, num_returns=len(awaited), timeout=seconds)
        said = []
        for station, asked in calls.items():
            outcome = {"failure": [1, "it did not answer", "See whether its node is running"]}
            with suppress(self._ray.exceptions.RayError):
                outcome = json.loads(self._ray.get(asked, timeout=0))
            if failure := station.failure(outcome):
                raise failure
            said += [f"{station.part.name}, {line}" for line in outcome["said"]]
        return "\n".join(said)

    def _glimpse(self, verb: str, which: str) -> bytes:
        robots = self._overview.robots()
        with suppress(self._ray.exceptions.RayError, IndexError, ValueError):
            station, index, _ = robots[int(which)]
            if station.is_running:
                return self._ray.get(station.actor.glimpse.remote(index), timeout=1)
        return b""
