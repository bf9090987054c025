"""The buttons. Each sends what the command of the same name does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from robolearn.core.errors import InputError, RobolearnError
from robolearn.data.ref import resolve
from robolearn.data.run import Run
from robolearn.wire import control

_FOR_ALL_ROBOTS = ("arm", "pause", "stop", "estop")
_FOR_ONE_ROBOT = ("success", "failure", "redo", "takeover", "steer")
_FOR_THE_SERVER = ("load", "pin", "rollback", "follow")
_SECONDS_TO_ANSWER, _SECONDS_TO_LOAD = 2.0, 60.0


def press(run: Run, order: Mapping[str, Any]) -> str:
    match order:
        case {"verb": str(verb)} if verb in _FOR_ALL_ROBOTS:
            return _tell_robots(run, verb, None, "")
        case {"verb": str(verb), "pid": int(pid)} if verb in _FOR_ONE_ROBOT:
            axes = order.get("axes")
            return _tell_robots(
                run, verb, pid, " ".join(map(str, axes)) if isinstance(axes, list) else ""
            )
        case {"verb": str(verb)} if verb in _FOR_THE_SERVER:
            return _tell_server(run, verb, str(order.get("ref", "")))
    raise InputError("The dashboard has no such control", "See docs/dashboard.md")


def _tell_robots(run: Run, verb: str, pid: int | None, detail: str) -> str:
    """They are reached directly, so that a stop works while the server hangs."""
    robots = control.robot_sockets()
    if pid is not None:
        robots = [each for each in robots if pid and each == control.robot_socket(pid)]
    replies = control.ask(robots, verb, f"{run.id} {detail}", _SECONDS_TO_ANSWER)
    for reply in replies:
        if isinstance(reply, RobolearnError):
            remedy = "If a robot is moving, cut its power" if "stop" in verb else reply.remedy
            raise RobolearnError(reply.cause, remedy)
    if not any(replies):
        remedy = "Use the dashboard or the keys on the robot's own machine"
        raise InputError("No robot of this run is running on this machine", remedy)
    return "; ".join(filter(None, map(str, replies)))


def _tell_server(run: Run, verb: str, ref: str) -> str:
    path = str(resolve(ref)) if verb == "load" else ""
    if not control.is_live(control.server_socket(run.id)):
        raise InputError("No policy server is running here", "Start `robolearn train` or `serve`")
    return control.ask_one(control.server_socket(run.id), verb, path, _SECONDS_TO_LOAD)
