"""The dashboard's routes. Each button sends what the command of the same name does."""

from __future__ import annotations

import json
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from robolearn.core.errors import InputError, RobolearnError, describe
from robolearn.core.web import LocalSite, respond
from robolearn.data.policy_store import PolicyStore, resolve
from robolearn.data.run import Run
from robolearn.data.status import Status, announcing, read_status
from robolearn.telemetry.dashboard import views
from robolearn.telemetry.dashboard.access import Access, DashboardSettings, Forbidden, Visitors
from robolearn.telemetry.dashboard.history import HistoryWorker
from robolearn.telemetry.metrics import LATENCY_EDGES
from robolearn.wire import control

_FOR_ONE_ROBOT = ("success", "failure", "redo", "takeover", "steer")
_FOR_THE_SERVER = ("load", "pin", "rollback", "follow")
_SECONDS_TO_ANSWER, _SECONDS_TO_LOAD = 2.0, 60.0
_SECONDS_TO_ARRIVE = 2.0


def press(run: Run, order: Mapping[str, Any]) -> str:
    """Robots are reached directly, so that a stop works while the server hangs.

    An order's `clock` is when it was given, on this process's monotonic clock. Requests wait while
    the process is suspended, and a late `arm` would come at no chosen moment.
    """
    match order:
        case {"verb": str(verb)} if verb in control.STOPS:
            return "; ".join(control.tell_robots(verb, run.id))
        case {"clock": float(at) | int(at)} if at < time.monotonic() - _SECONDS_TO_ARRIVE:
            raise InputError("The command came too late, and was ignored", "Give it again")
        case {"verb": "arm"}:
            return "; ".join(control.tell_robots("arm", run.id))
        case {"verb": str(verb), "pid": int(pid)} if verb in _FOR_ONE_ROBOT:
            axes = order.get("axes")
            return _tell_robot(
                run, verb, pid, " ".join(map(str, axes)) if isinstance(axes, list) else ""
            )
        case {"verb": str(verb)} if verb in _FOR_THE_SERVER:
            return _tell_server(run, verb, str(order.get("ref", "")))
    raise InputError("The dashboard has no such control", "See docs/dashboard.md")


def reaches_all_robots(status: Status) -> bool:
    """Whether a stop from here gets to every robot that may be moving."""
    robots = [*status["robots"], *status["unconnected_robots"]]
    if status["parts"]:
        return not any(part["state"] == "lost" for part in status["parts"])
    if not robots:  # a learner alone, whose robots are elsewhere
        has_server_here = status["services"]["serve"] != "not running" or status["pids"]["robot"]
        return bool(has_server_here) or status["state"] != "running"
    return all(_is_here(robot["pid"]) for robot in robots if robot["state"] != "silent")


def _is_here(pid: int) -> bool:
    return 0 < pid < 2**32 and control.is_live(control.robot_socket(pid))


def _tell_robot(run: Run, verb: str, pid: int, detail: str) -> str:
    if _is_here(pid):
        socket = control.robot_socket(pid)
        if said := control.ask_one(socket, verb, f"{run.id} {detail}", _SECONDS_TO_ANSWER):
            return said
    remedy = "Use the dashboard or the keys on the robot's own machine"
    raise InputError("No robot of this run is running on this machine", remedy)


def _tell_server(run: Run, verb: str, ref: str) -> str:
    if verb == "load" and not ref:
        raise InputError("No policy is chosen", "Choose one from the list")
    path = str(resolve(ref)) if verb == "load" else ""
    if not control.is_live(control.server_socket(run.id)):
        raise InputError("No policy server is running here", "Start `robolearn train` or `serve`")
    return control.ask_one(control.server_socket(run.id), verb, path, _SECONDS_TO_LOAD)


_STATIC = Path(__file__).with_name("static")
_KINDS = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_JSON = "application/json"
_LONGEST_ORDER = 2**16
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


@contextmanager
def dashboard(run: Run, settings: DashboardSettings) -> Iterator[str | None]:
    """Serve it from this process's threads. Yield its link, with the token, unless it is off."""
    if settings.dashboard == "off":
        yield None
        return
    host, port = settings.dashboard_address
    routes = Routes(run, Access(host))
    try:
        site = LocalSite(port, routes.answer, "--dashboard", host)
    except InputError:
        if settings.dashboard is not None:
            raise
        site = LocalSite(0, routes.answer, "--dashboard", host)
    url = f"http://{socket.gethostname() if host == '0.0.0.0' else host}:{site.port}/"
    failure = None
    with closing(routes.history), closing(site), announcing(run, url, routes.access.token) as link:
        try:
            yield link
        except Exception as error:
            failure = error.cause if isinstance(error, RobolearnError) else describe(error)
            raise
        finally:
            routes.visitors.tell_of_closing(failure)


class Routes:
    def __init__(self, run: Run, access: Access) -> None:
        self._run, self.access = run, access
        self.history, self.visitors = HistoryWorker(run), Visitors()
        files = (path for path in _STATIC.rglob("*") if path.suffix in _KINDS)
        self._files = {f"/{path.relative_to(_STATIC)}": path for path in files}
        self._files["/"] = _STATIC / "index.html"

    def answer(self, request: BaseHTTPRequestHandler) -> None:
        try:
            kind, body, code = *self._route(request), 200
        except RobolearnError as error:
            code = 403 if isinstance(error, Forbidden) else 400
            kind, body = _json({"cause": error.cause, "remedy": error.remedy})
        except FileNotFoundError:
            kind, body, code = "text/plain", b"Not found\n", 404
        respond(request, kind, body, code, _HEADERS)

    def _route(self, request: BaseHTTPRequestHandler) -> tuple[str, bytes]:
        path, _, query = request.path.partition("?")
        if request.command == "POST":
            order = _read_order(request)
            self.access.may_control(request)
            if path != "/api/control":
                raise FileNotFoundError(path)
            return _json({"text": press(self._run, order)})
        if file := self._files.get(path):
            return f"{_KINDS[file.suffix]}; charset=utf-8", file.read_bytes()
        if path == "/metrics":
            from robolearn.telemetry.dashboard import prometheus

            self.access.may_scrape(request)
            return prometheus.KIND, prometheus.exposition(read_status(self._run, exact=False))
        self.access.may_look(request)
        asked = dict(parse_qsl(query))
        match path.split("/")[1:]:
            case ["api", "status"]:
                if "tab" in asked:
                    self.visitors.arrive(asked["tab"])
                return _json(self._status())
            case ["api", "leave"]:
                self.visitors.leave(asked.get("tab", ""))
                return _json({})
            case ["api", "policies"]:
                return _json(self._policies())
            case ["api", "history"] if _is_number(up_to := asked.get("up_to", "0")):
                return _JSON, self.history.ask("report", int(up_to))
            case ["api", "live", robot] if _is_number(robot):
                return _json(views.live(self._run, int(robot)))
            case ["api", "episode", number] if _is_number(number):
                return _JSON, self.history.ask("playback", int(number))
        raise FileNotFoundError(path)

    def _status(self) -> dict[str, Any]:
        closing = self.visitors.closing  # first, so that the figures which go with it are the last
        status = read_status(self._run, exact=False, ask_robots=True)
        return status | {
            "name": Path(str(self._run)).name,  # which follows a rename
            "id": self._run.id,
            "edges": [1000 * edge for edge in LATENCY_EDGES],
            "reaches_all_robots": reaches_all_robots(status),
            "closing": closing,
            "clock": time.monotonic(),
        }

    def _policies(self) -> list[dict[str, str]]:
        saved = reversed(self._run.checkpoints().items())
        own = [{"name": f"step {step:,}", "ref": str(path)} for step, path in saved]
        return own + [
            {"name": name, "ref": str(PolicyStore().path(name))} for name in PolicyStore().names()
        ]


def _read_order(request: BaseHTTPRequestHandler) -> Any:
    length = request.headers.get("Content-Length", "")
    if _is_number(length) and int(length) <= _LONGEST_ORDER:
        try:
            return json.loads(request.rfile.read(int(length)))
        except (ValueError, RecursionError):
            pass
    return None


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 10


def _json(value: object) -> tuple[str, bytes]:
    return _JSON, json.dumps(value).encode()
