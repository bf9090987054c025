"""The dashboard's web server: its address, access control, routes and commands."""

from __future__ import annotations

import hmac
import json
import re
import secrets
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qsl

from pydantic import BeforeValidator

from robolearn.core.errors import InputError, RobolearnError, describe
from robolearn.core.settings import Settings
from robolearn.core.web import LOOPBACK, LocalSite, respond
from robolearn.data.policy_store import PolicyStore, resolve
from robolearn.data.run import Run
from robolearn.data.status import Status, announcing, read_status
from robolearn.telemetry.dashboard import views
from robolearn.telemetry.dashboard.history import HistoryWorker
from robolearn.telemetry.metrics import LATENCY_EDGES
from robolearn.wire import control

DEFAULT_PORT = 7540

_ADDRESS = re.compile(r"(?:([a-z0-9.-]+):)?([0-9]{1,5})")
_LOOPBACK_HOST = re.compile(r"(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_PAGE_TIMEOUT, _CLOSING_TIMEOUT = 4.0, 4.0  # seconds
_LAST_REPORTS = 0.3  # seconds for the services to report that they are ending
_ROBOT_VERBS = ("success", "failure", "redo", "takeover", "steer")
_SERVER_VERBS = ("load", "pin", "rollback", "follow")
_REPLY_TIMEOUT, _LOAD_TIMEOUT = 2.0, 60.0
_MAX_COMMAND_AGE = 2.0  # seconds

_STATIC = Path(__file__).with_name("static")
_CONTENT_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_JSON = "application/json"
_MAX_COMMAND_BYTES = 2**16
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def _as_address(value: Any) -> str:
    text = str(value).strip().lower()
    if text != "off" and not ((found := _ADDRESS.fullmatch(text)) and int(found[2]) < 2**16):
        raise ValueError("it is not PORT, HOST:PORT or off")
    return text


class DashboardSettings(Settings):
    dashboard: Annotated[str, BeforeValidator(_as_address)] | None = None
    """The dashboard's PORT, HOST:PORT to reach it from a phone, or off. Default: 7540, if free."""


class Forbidden(RobolearnError):
    """The request lacks the token, or comes from another site."""


class Access:
    """Each check raises `Forbidden` unless the request is allowed."""

    def __init__(self, host: str) -> None:
        self.token, self.is_local = secrets.token_urlsafe(24), bool(_LOOPBACK_HOST.fullmatch(host))

    def check_read(self, request: BaseHTTPRequestHandler) -> None:
        given = request.headers.get("Authorization", "")
        if not hmac.compare_digest(given.encode(), f"Bearer {self.token}".encode()):
            remedy = "Open the whole link that `robolearn status` prints, with its #token"
            raise Forbidden("This needs the dashboard's token", remedy)

    def check_metrics(self, request: BaseHTTPRequestHandler) -> None:
        """Allow loopback without the token. The Host header must match, against DNS rebinding."""
        if not (self.is_local and _LOOPBACK_HOST.fullmatch(request.headers.get("Host", ""))):
            self.check_read(request)

    def check_control(self, request: BaseHTTPRequestHandler) -> None:
        self.check_read(request)
        origin, own = request.headers.get("Origin", ""), request.headers.get("Host")
        if origin not in (f"http://{own}", f"https://{own}"):
            raise Forbidden("The request is not from the dashboard's own page", "Use that page")


class OpenPages:
    """Tracks the browser tabs that show the dashboard, so that they can be told when it closes."""

    def __init__(self) -> None:
        self._heartbeats: dict[str, float] = {}
        self.closing: dict[str, str | None] | None = None

    def heartbeat(self, tab: str) -> None:
        for gone in self._heartbeats.copy().keys() - self._open().keys():
            self.leave(gone)
        self._heartbeats[tab] = time.monotonic()

    def leave(self, tab: str) -> None:
        self._heartbeats.pop(tab, None)

    def announce_closing(self, failure: str | None) -> None:
        """Wait until every page has seen the notice and left, or for a few seconds."""
        deadline = time.monotonic() + _CLOSING_TIMEOUT
        if self._open():
            time.sleep(_LAST_REPORTS)
        self.closing = {"failure": failure}
        while self._open() and time.monotonic() < deadline:
            time.sleep(0.02)

    def _open(self) -> dict[str, float]:
        since = time.monotonic() - _PAGE_TIMEOUT
        return {tab: seen for tab, seen in self._heartbeats.copy().items() if seen > since}


def send_command(run: Run, command: Mapping[str, Any]) -> str:
    """Send what a button stands for, as the `robolearn` command of the same name does.

    Robots are contacted directly, so that a stop works while the server hangs. The command's
    `clock` is when it was given, on this process's monotonic clock. Requests queue while the
    process is suspended, and a stale `arm` must not move the robot later.
    """
    match command:
        case {"verb": str(verb)} if verb in control.STOPS:
            return "; ".join(control.tell_robots(verb, run.id))
        case {"clock": float(at) | int(at)} if at < time.monotonic() - _MAX_COMMAND_AGE:
            raise InputError("The command came too late, and was ignored", "Give it again")
        case {"verb": "arm"}:
            return "; ".join(control.tell_robots("arm", run.id))
        case {"verb": str(verb), "pid": int(pid)} if verb in _ROBOT_VERBS:
            axes = command.get("axes")
            detail = " ".join(map(str, axes)) if isinstance(axes, list) else ""
            return _send_to_robot(run, verb, pid, detail)
        case {"verb": str(verb)} if verb in _SERVER_VERBS:
            return _send_to_server(run, verb, str(command.get("ref", "")))
    raise InputError("The dashboard has no such control", "See docs/dashboard.md")


def reaches_all_robots(status: Status) -> bool:
    """Return whether a stop from this machine reaches every robot that may be moving."""
    robots = [*status["robots"], *status["unconnected_robots"]]
    if status["parts"]:
        return not any(part["state"] == "lost" for part in status["parts"])
    if not robots:  # a learner alone, whose robots are elsewhere
        has_server_here = status["services"]["serve"] != "not running" or status["pids"]["robot"]
        return bool(has_server_here) or status["state"] != "running"
    return all(_is_local(robot["pid"]) for robot in robots if robot["state"] != "silent")


def _is_local(pid: int) -> bool:
    return 0 < pid < 2**32 and control.is_live(control.robot_socket(pid))


def _send_to_robot(run: Run, verb: str, pid: int, detail: str) -> str:
    if _is_local(pid):
        endpoint = control.robot_socket(pid)
        if reply := control.ask_one(endpoint, verb, f"{run.id} {detail}", _REPLY_TIMEOUT):
            return reply
    remedy = "Use the dashboard or the keys on the robot's own machine"
    raise InputError("No robot of this run is running on this machine", remedy)


def _send_to_server(run: Run, verb: str, ref: str) -> str:
    if verb == "load" and not ref:
        raise InputError("No policy is chosen", "Choose one from the list")
    path = str(resolve(ref)) if verb == "load" else ""
    if not control.is_live(control.server_socket(run.id)):
        raise InputError("No policy server is running here", "Start `robolearn train` or `serve`")
    return control.ask_one(control.server_socket(run.id), verb, path, _LOAD_TIMEOUT)


@contextmanager
def dashboard(run: Run, settings: DashboardSettings) -> Iterator[str | None]:
    """Serve the dashboard from background threads. Yield its link with the token, or None."""
    if settings.dashboard == "off":
        yield None
        return
    host, _, port = (settings.dashboard or str(DEFAULT_PORT)).rpartition(":")
    host = host or LOOPBACK
    routes = Routes(run, Access(host))
    try:
        site = LocalSite(int(port), routes.answer, "--dashboard", host)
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
            routes.pages.announce_closing(failure)


class Routes:
    """Answers the HTTP requests: static files, `/metrics` and `/api/...`."""

    def __init__(self, run: Run, access: Access) -> None:
        self._run, self.access = run, access
        self.history, self.pages = HistoryWorker(run), OpenPages()
        files = (path for path in _STATIC.rglob("*") if path.suffix in _CONTENT_TYPES)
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
            command = _read_command(request)
            self.access.check_control(request)
            if path != "/api/control":
                raise FileNotFoundError(path)
            return _json({"text": send_command(self._run, command)})
        if file := self._files.get(path):
            return f"{_CONTENT_TYPES[file.suffix]}; charset=utf-8", file.read_bytes()
        if path == "/metrics":
            self.access.check_metrics(request)
            status = read_status(self._run, exact=False)
            return views.PROMETHEUS_TYPE, views.exposition(status)
        self.access.check_read(request)
        parameters = dict(parse_qsl(query))
        match path.split("/")[1:]:
            case ["api", "status"]:
                if "tab" in parameters:
                    self.pages.heartbeat(parameters["tab"])
                return _json(self._status())
            case ["api", "leave"]:
                self.pages.leave(parameters.get("tab", ""))
                return _json({})
            case ["api", "policies"]:
                return _json(self._policies())
            case ["api", "history"] if _is_number(up_to := parameters.get("up_to", "0")):
                return _JSON, self.history.ask("report", int(up_to))
            case ["api", "live", robot] if _is_number(robot):
                return _json(views.live(self._run, int(robot)))
            case ["api", "episode", number] if _is_number(number):
                return _JSON, self.history.ask("playback", int(number))
        raise FileNotFoundError(path)

    def _status(self) -> dict[str, Any]:
        closing = self.pages.closing  # read first, so that the status sent with it is final
        status = read_status(self._run, exact=False, ask_robots=True)
        return status | {
            "name": Path(str(self._run)).name,  # str() follows a renamed folder
            "id": self._run.id,
            "edges": [1000 * edge for edge in LATENCY_EDGES],
            "reaches_all_robots": reaches_all_robots(status),
            "closing": closing,
            "clock": time.monotonic(),
        }

    def _policies(self) -> list[dict[str, str]]:
        saved = reversed(self._run.checkpoints().items())
        own = [{"name": f"step {step:,}", "ref": str(path)} for step, path in saved]
        store = PolicyStore()
        return own + [{"name": name, "ref": str(store.path(name))} for name in store.names()]


def _read_command(request: BaseHTTPRequestHandler) -> Any:
    length = request.headers.get("Content-Length", "")
    if _is_number(length) and int(length) <= _MAX_COMMAND_BYTES:
        try:
            return json.loads(request.rfile.read(int(length)))
        except (ValueError, RecursionError):
            pass
    return None


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 10


def _json(value: object) -> tuple[str, bytes]:
    return _JSON, json.dumps(value).encode()
