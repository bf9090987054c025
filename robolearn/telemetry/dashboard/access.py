"""Where the dashboard listens, who may use it, and which pages are open."""

from __future__ import annotations

import hmac
import re
import secrets
import time
from http.server import BaseHTTPRequestHandler
from typing import Annotated, Any

from pydantic import BeforeValidator

from robolearn.core.errors import RobolearnError
from robolearn.core.settings import Settings
from robolearn.core.web import LOOPBACK

USUAL_PORT = 7540
_ADDRESS = re.compile(r"(?:([a-z0-9.-]+):)?([0-9]{1,5})")


def _as_address(value: Any) -> str:
    text = str(value).strip().lower()
    if text != "off" and not ((found := _ADDRESS.fullmatch(text)) and int(found[2]) < 2**16):
        raise ValueError("it is not PORT, HOST:PORT or off")
    return text


class DashboardSettings(Settings):
    dashboard: Annotated[str, BeforeValidator(_as_address)] | None = None
    """Its PORT, HOST:PORT for a phone to reach, or off. The default is loopback's 7540, if free."""

    @property
    def dashboard_address(self) -> tuple[str, int]:
        host, _, port = (self.dashboard or str(USUAL_PORT)).rpartition(":")
        return host or LOOPBACK, int(port)


_LOOPBACK = re.compile(r"(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)


class Forbidden(RobolearnError):
    pass


class Access:
    def __init__(self, host: str) -> None:
        self.token, self.is_local = secrets.token_urlsafe(24), bool(_LOOPBACK.fullmatch(host))

    def may_look(self, request: BaseHTTPRequestHandler) -> None:
        given = request.headers.get("Authorization", "")
        if not hmac.compare_digest(given.encode(), f"Bearer {self.token}".encode()):
            remedy = "Open the whole link that `robolearn status` prints, with its #token"
            raise Forbidden("This needs the dashboard's token", remedy)

    def may_scrape(self, request: BaseHTTPRequestHandler) -> None:
        """Another site can point its own name at loopback, so the name that was used counts too."""
        if not (self.is_local and _LOOPBACK.fullmatch(request.headers.get("Host", ""))):
            self.may_look(request)

    def may_control(self, request: BaseHTTPRequestHandler) -> None:
        self.may_look(request)
        origin, own = request.headers.get("Origin", ""), request.headers.get("Host")
        if origin not in (f"http://{own}", f"https://{own}"):
            raise Forbidden("The request is not from the dashboard's own page", "Use that page")


_GONE_AFTER, _SECONDS_TO_TELL = 4.0, 4.0
_LAST_REPORTS = 0.3  # seconds for the services to report that they are ending


class Visitors:
    def __init__(self) -> None:
        self._seen: dict[str, float] = {}
        self.closing: dict[str, str | None] | None = None

    def arrive(self, tab: str) -> None:
        for gone in self._seen.copy().keys() - self._present().keys():
            self.leave(gone)
        self._seen[tab] = time.monotonic()

    def leave(self, tab: str) -> None:
        self._seen.pop(tab, None)

    def tell_of_closing(self, failure: str | None) -> None:
        """Return when every page has been told and has left, or after a few seconds."""
        deadline = time.monotonic() + _SECONDS_TO_TELL
        if self._present():
            time.sleep(_LAST_REPORTS)
        self.closing = {"failure": failure}
        while self._present() and time.monotonic() < deadline:
            time.sleep(0.02)

    def _present(self) -> dict[str, float]:
        since = time.monotonic() - _GONE_AFTER
        return {tab: seen for tab, seen in self._seen.copy().items() if seen > since}
