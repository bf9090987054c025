"""Films the world, and serves the pictures as motion JPEG, as a network camera does."""

from __future__ import annotations

import io
import json
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler
from typing import Any

import numpy as np
from PIL import Image

from robolearn.core.web import LocalSite, respond
from robolearn.testing.devices.device import Switches
from robolearn.testing.scene.model import engine
from robolearn.testing.scene.world import World

_VIEWS = {"wrist": (120, 160), "front": (120, 160), "side": (300, 400)}  # height and width
_NOISE = 4  # levels of a sensor's
_PART = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"


class Renderer:
    """Only a view that someone is watching is drawn."""

    def __init__(self, world: World, port: int, switches: Callable[[], Switches]) -> None:
        self._world, self._switches = world, switches
        self._watchers = Counter[str]()
        self._frames: dict[str, bytes] = {}
        self._news, self._closed = threading.Condition(), threading.Event()
        self._rng = np.random.default_rng(0)
        self.site = LocalSite(port, self._answer, "--camera-port")
        ready = threading.Event()
        self._thread = threading.Thread(target=self._film, args=(ready,), daemon=True)
        self._thread.start()
        while self._thread.is_alive() and not ready.wait(0.05):
            pass  # making renderers holds the interpreter, which would silence the servos

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.site.close()

    def _film(self, ready: threading.Event) -> None:
        mujoco, model = engine(), self._world.model
        data, due = mujoco.MjData(model), time.monotonic()
        with ExitStack() as stack:
            lenses = {v: stack.enter_context(mujoco.Renderer(model, *_VIEWS[v])) for v in _VIEWS}
            ready.set()
            while not self._closed.wait(due - time.monotonic()):
                due = max(due + 1 / self._switches().camera_rate, time.monotonic())
                data.qpos[:] = self._world.pose
                mujoco.mj_kinematics(model, data)
                mujoco.mj_camlight(model, data)
                for view, lens in lenses.items():
                    is_frozen = self._switches().frozen and view in self._frames
                    if self._watchers[view] and not is_frozen:
                        lens.update_scene(data, view)
                        self._frames[view] = self._developed(lens.render())
                with self._news:
                    self._news.notify_all()

    def _developed(self, pixels: Any) -> bytes:
        noise = self._rng.integers(_NOISE, size=pixels.shape, dtype=np.uint8)
        file = io.BytesIO()
        Image.fromarray(np.minimum(pixels, 256 - _NOISE) + noise).save(file, "JPEG", quality=90)
        return file.getvalue()

    def _answer(self, request: BaseHTTPRequestHandler) -> None:
        if request.path == "/truth":
            return respond(request, "application/json", json.dumps(self._world.truth()).encode())
        if (view := request.path.strip("/") or "side") not in _VIEWS:
            return request.send_error(404)
        respond(request, "multipart/x-mixed-replace; boundary=frame")
        with self._news:
            self._watchers[view] += 1
        try:
            while not self._closed.is_set():
                with self._news:
                    self._news.wait(1.0)
                if frame := self._frames.get(view):
                    request.wfile.write(_PART % (len(frame), frame))
        finally:
            with self._news:
                self._watchers[view] -= 1
        return None
