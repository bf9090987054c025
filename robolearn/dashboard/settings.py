"""Where the dashboard listens."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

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
