"""A part on its Ray node, as `robolearn up` sees it."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from typing import Any

from robolearn.cluster.placement import Part
from robolearn.cluster.ray_actor import NodeActor
from robolearn.cluster.ray_cluster import Resources, as_options
from robolearn.core.errors import InputError, RobolearnError
from robolearn.data.status import Status

_LOST_AFTER = 3.0  # seconds without a report
_CALLS_AT_ONCE = 4  # so that a stop never waits behind a report, a load or a picture


class Remote:
    def __init__(self, ray: Any, part: Part, needs: Resources, orders: Mapping[str, Any]) -> None:
        self._ray, self.part, self.needs = ray, part, needs
        kind = ray.remote(NodeActor).options(
            **as_options(needs), max_restarts=-1, max_concurrency=_CALLS_AT_ONCE
        )
        self.actor = kind.remote(
            json.dumps({"run": str(part.run), "tables": part.tables, **orders})
        )
        self._asked: Any = None
        self._heard: float | None = None
        self.report: Status = {}  # the outpost's last
        self.status: Status = {}  # its service's last, which may be from an earlier life
        self.route, self.ends = "", False

    @property
    def was_placed(self) -> bool:
        return self._heard is not None

    @property
    def is_alive(self) -> bool:
        return self._heard is not None and time.monotonic() - self._heard < _LOST_AFTER

    @property
    def is_done(self) -> bool:
        return bool(self.report.get("done"))

    @property
    def is_running(self) -> bool:
        return self.is_alive and not self.is_done and bool(self.report.get("status"))

    @property
    def state(self) -> str:
        if self.is_done:
            return "failed" if "failure" in self.report else "finished"
        if self.was_placed and not self.is_alive:
            return "lost"
        return "running" if self.is_running else "starting"

    def poll(self) -> Status:
        """Never waits. Return the report that has come since the last call, if one has."""
        report: Status = {}
        if self._asked is not None and self._ray.wait([self._asked], timeout=0)[0]:
            try:
                report = json.loads(self._ray.get(self._asked))
            except self._ray.exceptions.RayTaskError as error:
                cause = f"{self.part.name} broke down: {str(error).strip().splitlines()[-1]}"
                report = self.report | {"failure": [1, cause, _SAME_VERSION], "done": True}
            except self._ray.exceptions.RayError as error:
                if (
                    isinstance(error, self._ray.exceptions.ActorDiedError)
                    and error.actor_init_failed
                ):
                    cause = f"it cannot start: {str(error).strip().splitlines()[-1]}"
                    report = self.report | {"failure": [2, cause, _SAME_VERSION], "done": True}
            self._asked = None
        if report:
            self._heard, self.report = time.monotonic(), report
            self.status = report.get("status") or self.status
        if self._asked is None and not self.is_done:
            self._asked = self.actor.poll.remote(self.route, self.ends)
        return report

    def failure(self, outcome: Mapping[str, Any]) -> RobolearnError | None:
        if "failure" not in outcome:
            return None
        code, cause, remedy = outcome["failure"]
        kind = InputError if code == InputError.exit_code else RobolearnError
        return kind(f"In {self.part.name}: {cause}", remedy)


_SAME_VERSION = "Install the same robolearn on every node, in the environment that Ray runs in"
