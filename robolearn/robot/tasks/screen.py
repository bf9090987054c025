"""A page for a monitor in front of the robot, with the disc that it is to reach or follow."""

from __future__ import annotations

import json
import logging
import math
import time
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from typing import Any

import numpy as np

from robolearn.core.web import LocalSite, respond

log = logging.getLogger(__name__)

# The published experiment's, in units of which a monitor is 160 wide and 90 high.
_SIZE, _RADIUS, _SPEED = np.array([160, 90]), 7, 1 / 0.032


class Screen:
    """The page asks for each episode's path, and moves the disc itself, which is smoother."""

    def __init__(self, drifts: bool, colour: Sequence[int], port: int) -> None:
        self._drifts = drifts
        self._disc: dict[str, Any] = {"colour": list(colour), "radius": _RADIUS}
        self._disc |= {"size": _SIZE.tolist(), "start": (_SIZE / 2).tolist(), "velocity": [0, 0]}
        self._began = math.inf
        self.site = LocalSite(port, self._answer, "--screen-port")
        log.info("show %s on the monitor, and click it for the full screen", self.site.url)

    def place(self, rng: np.random.Generator) -> None:
        self._began = math.inf
        if self._drifts:
            angle = rng.uniform(0, 2 * math.pi)
            self._disc["velocity"] = [_SPEED * math.cos(angle), _SPEED * math.sin(angle)]
        else:
            self._disc["start"] = rng.uniform(_RADIUS, _SIZE - _RADIUS).tolist()

    def release(self) -> None:
        """Let it drift, if it is not drifting yet."""
        self._began = min(self._began, time.monotonic())

    def close(self) -> None:
        self.site.close()

    def _answer(self, request: BaseHTTPRequestHandler) -> None:
        if request.path == "/disc":
            seconds = time.monotonic() - self._began
            disc = self._disc | {"seconds": seconds if seconds >= 0 else None}
            respond(request, "application/json", json.dumps(disc).encode())
        else:
            respond(request, "text/html", (files(__package__) / "screen.html").read_bytes())
