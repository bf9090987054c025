"""A page for a monitor in front of the robot, with the disc that it is to reach or follow."""

from __future__ import annotations

import json
import logging
import math
import time
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from typing import Any

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.web import LocalSite, respond
from robolearn.robot.settings import TaskSettings

log = logging.getLogger(__name__)

# These are the values of Yuan and Mahmood (2022), on a monitor 160 units wide and 90 high.
_SIZE, _RADIUS, _SPEED = np.array([160, 90]), 7, 1 / 0.032


class Screen:
    """The page asks for each episode's path, and moves the disc itself, which is smoother."""

    def __init__(self, settings: TaskSettings) -> None:
        if settings.colour is None:
            raise InputError("--screen has no colour for its disc", "Give --colour")
        self._drifts = settings.screen == "track"
        self._disc: dict[str, Any] = {"colour": settings.colour, "radius": _RADIUS}
        self._disc |= {"size": _SIZE.tolist(), "start": (_SIZE / 2).tolist(), "velocity": [0, 0]}
        self._started = math.inf
        self.site = LocalSite(settings.screen_port, self._answer, "--screen-port")
        log.info("show %s on the monitor, and click it for the full screen", self.site.url)

    def reset(self, rng: np.random.Generator) -> None:
        self._started = math.inf
        if self._drifts:
            angle = rng.uniform(0, 2 * math.pi)
            self._disc["velocity"] = [_SPEED * math.cos(angle), _SPEED * math.sin(angle)]
        else:
            self._disc["start"] = rng.uniform(_RADIUS, _SIZE - _RADIUS).tolist()

    def start(self) -> None:
        """Let the disc start to drift, unless it already has."""
        self._started = min(self._started, time.monotonic())

    def close(self) -> None:
        self.site.close()

    def _answer(self, request: BaseHTTPRequestHandler) -> None:
        if request.path == "/disc":
            seconds = time.monotonic() - self._started
            disc = self._disc | {"seconds": seconds if seconds >= 0 else None}
            respond(request, "application/json", json.dumps(disc).encode())
        else:
            respond(request, "text/html", (files(__package__) / "screen.html").read_bytes())
