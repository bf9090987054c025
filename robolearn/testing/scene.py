"""A MuJoCo scene for the emulated SO-101: its model, its physics and its cameras."""

from __future__ import annotations

import importlib.util
import io
import json
import math
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes.util import find_library
from functools import cache
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from robolearn.core import platform, plugins
from robolearn.core.errors import InputError
from robolearn.core.web import LocalSite, respond
from robolearn.robot.drivers.so101 import NAMES
from robolearn.testing import clutter
from robolearn.testing.devices import EmulatorSettings, Switches
from robolearn.testing.devices.servos import TOP_SPEED, Motor
from robolearn.testing.devices.so101 import HOME, PUSH_HOME

_TRIAL = (
    "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8).render()"
)

CUBE = 0.015  # metres from its middle to a face
STEP = 0.005  # seconds
TARGET, TARGET_RADIUS = (0.26, 0.0), 0.025  # metres
_RED, _GREEN, _BEIGE = (0.8, 0.15, 0.15, 1), (0.2, 0.6, 0.25, 1), (0.62, 0.6, 0.52, 1)

# The wrist camera with all joints at zero: above the gripper, and tilted down to its tip.
_CAMERA, _TILT, _FIELD = np.array([0.32, 0, 0.31]), math.radians(20), 70

_STALL_TORQUE = 2.9  # N m
_PATCH = (0.17, -0.10), (0.29, 0.10)  # corners of where the cube is put, in metres
_PUSH_PATCH = (0.185, -0.05), (0.21, 0.05)
_AT_HOME, _AWAY = 0.7, 3.0  # degrees

_VIEWS = {"wrist": (120, 160), "front": (120, 160), "side": (300, 400)}  # height and width
_NOISE = 4  # levels of a sensor's
_PART = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"


@cache
def load_mujoco() -> Any:
    if importlib.util.find_spec("mujoco") and not os.environ.get("MUJOCO_GL"):
        os.environ["MUJOCO_GL"] = _working_backend()
    os.environ.setdefault("LP_NUM_THREADS", "0")  # small pictures, and the cores are the learner's
    return plugins.extra("mujoco", "scene", "--scene")


def _working_backend() -> str:
    """Return a backend that renders. Each is tried in a subprocess, because a failure is final."""
    for name, library in platform.opengl_backends().items():
        trial, environment = [sys.executable, "-P", "-c", _TRIAL], os.environ | {"MUJOCO_GL": name}
        if find_library(library) is None:
            continue
        if subprocess.run(trial, env=environment, capture_output=True).returncode == 0:
            return name
    raise InputError("MuJoCo has nothing to render with", "Run `sudo apt install libosmesa6`")


def build_model(path: str | None, with_target: bool = False, cluttered: bool = False) -> Any:
    mujoco, arm = load_mujoco(), Path(path or Path(__file__).with_name("so101.xml")).expanduser()
    try:
        spec = mujoco.MjSpec.from_file(str(arm))
        _mount_camera(spec)
        table = _add_table_and_cube(spec, with_target)
        if cluttered:
            clutter.add_clutter(mujoco, spec, table)
        model = spec.compile()
        for name in NAMES:
            model.joint(name), model.actuator(name)
    except (ValueError, KeyError) as error:
        remedy = f"Give an MJCF file with joints and position actuators named {', '.join(NAMES)}"
        raise InputError(f"{arm} is not a model of the arm: {error}", remedy) from error
    model.opt.timestep, model.opt.integrator = STEP, mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    quality = model.vis.quality  # a processor draws this
    quality.offsamples, quality.numslices, quality.numstacks, quality.numquads = 0, 8, 4, 1
    return model


def _mount_camera(spec: Any) -> None:
    mujoco, model = load_mujoco(), spec.compile()
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    body = data.body(model.joint("wrist_roll").bodyid[0])
    into_body = body.xmat.reshape(3, 3).T
    right, up = into_body @ [0, -1, 0], into_body @ [math.sin(_TILT), 0, math.cos(_TILT)]
    place = into_body @ (_CAMERA - body.xpos)
    spec.joint("wrist_roll").parent.add_camera(
        name="wrist", pos=place, xyaxes=[*right, *up], fovy=_FIELD
    )


def _add_table_and_cube(spec: Any, with_target: bool) -> Any:
    """Return the table."""
    world, shapes = spec.worldbody, load_mujoco().mjtGeom
    solid = {"contype": 1, "conaffinity": 1, "group": 0}  # whatever the arm's own defaults are
    spec.visual.headlight.ambient = [0.5] * 3
    table = world.add_geom(type=shapes.mjGEOM_PLANE, size=[1, 1, 1], rgba=_BEIGE, **solid)
    world.add_camera(name="side", pos=[0.55, -0.45, 0.4], xyaxes=[0.77, 0.64, 0, -0.3, 0.36, 0.88])
    world.add_camera(name="front", pos=[0.42, 0, 0.26], xyaxes=[0, 1, 0, -0.8, 0, 0.6], fovy=36)
    if with_target:
        paint = {"rgba": _GREEN, "contype": 0, "conaffinity": 0, "group": 0}
        size = [TARGET_RADIUS, 0.0005, 0]
        world.add_geom(type=shapes.mjGEOM_CYLINDER, pos=[*TARGET, 0], size=size, **paint)
    cube = world.add_body(name="cube", pos=[0.25, 0, CUBE])
    cube.add_freejoint(name="cube")
    cube.add_geom(type=shapes.mjGEOM_BOX, size=[CUBE] * 3, mass=0.02, rgba=_RED, **solid)
    return table


def place_for_rendering(model: Any, data: Any) -> None:
    """Work out where all bodies, cameras and lights are. The model holds the clutter's places."""
    loose = model.body_mocapid >= 0
    data.mocap_pos[:], data.mocap_quat[:] = model.body_pos[loose], model.body_quat[loose]
    load_mujoco().mj_kinematics(model, data)
    load_mujoco().mj_camlight(model, data)


class World:
    """The physics: the servos' goals go in, and their positions and loads come out.

    Whenever the arm is sent home, the cube is put in a new place, and so is any clutter.
    """

    def __init__(self, motors: Sequence[Motor], settings: EmulatorSettings) -> None:
        self.model = build_model(settings.model, settings.push, settings.clutter)
        self._is_cluttered = settings.clutter
        self._home, self._patch = (PUSH_HOME, _PUSH_PATCH) if settings.push else (HOME, _PATCH)
        self.data = load_mujoco().MjData(self.model)
        self._joints = [self.data.joint(name) for name in NAMES]
        self._actuators = [self.data.actuator(name) for name in NAMES]
        self._rng = np.random.default_rng(settings.seed)
        self._pending, self._was_away = 0.0, False
        self._place_cube()
        self.advance(motors, STEP)

    def advance(self, motors: Sequence[Motor], seconds: float) -> None:
        steps, self._pending = divmod(self._pending + seconds, STEP)
        if not steps:
            return
        parts = list(zip(motors, self._joints, self._actuators, strict=True))
        for motor, _, actuator in parts:
            target = math.degrees(actuator.ctrl[0])
            most = min(motor.max_speed, TOP_SPEED) * steps * STEP
            target += min(max(motor.goal - target, -most), most)
            actuator.ctrl[0] = math.radians(target if motor.powered else motor.position)
        load_mujoco().mj_step(self.model, self.data, int(steps))
        for motor, joint, actuator in parts:
            if motor.blocked or not motor.powered:  # it is wherever a hand holds it
                joint.qpos[0], joint.qvel[0] = math.radians(motor.position), 0
            motor.position, motor.speed = math.degrees(joint.qpos[0]), math.degrees(joint.qvel[0])
            motor.load = motor.powered * min(max(actuator.force[0] / _STALL_TORQUE, -1), 1)
        self._reset_cube_at_home(motors)
        self.pose = self.data.qpos.copy()  # for other threads

    def truth(self) -> dict[str, Any]:
        """Return the true state of the task, for a script that plays the teleoperator."""
        start = self.model.joint("cube").qposadr[0]
        cube = self.pose[start : start + 2].tolist()
        is_done = math.dist(cube, TARGET) <= TARGET_RADIUS
        return {"cube": cube, "target": TARGET, "on_target": is_done}

    def _reset_cube_at_home(self, motors: Sequence[Motor]) -> None:
        pairs = zip(motors, self._home, strict=True)
        away = max(abs((m.goal if m.powered else m.position) - rest) for m, rest in pairs)
        if away < _AT_HOME and self._was_away:
            self._place_cube()
        self._was_away = away > (_AT_HOME if self._was_away else _AWAY)

    def _place_cube(self) -> None:
        cube, turn = self.data.joint("cube"), self._rng.uniform(0, math.pi)
        place = self._rng.uniform(*self._patch)
        cube.qpos[:] = [*place, CUBE, math.cos(turn), 0, 0, math.sin(turn)]
        cube.qvel[:] = 0
        if self._is_cluttered:
            clutter.rearrange(self.model, self._rng, [place, np.array(TARGET)], np.array(_RED[:3]))


class Renderer:
    """Serves the views as motion JPEG, like a network camera, and renders only those in use."""

    def __init__(self, world: World, port: int, switches: Callable[[], Switches]) -> None:
        self._world, self._switches = world, switches
        self._viewers = Counter[str]()
        self._frames: dict[str, bytes] = {}
        self._new_frame, self._closed = threading.Condition(), threading.Event()
        self._rng = np.random.default_rng(0)
        self.site = LocalSite(port, self._answer, "--camera-port")
        ready = threading.Event()
        self._thread = threading.Thread(target=self._render_loop, args=(ready,), daemon=True)
        self._thread.start()
        while self._thread.is_alive() and not ready.wait(0.05):
            pass  # making renderers holds the interpreter, which would silence the servos

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.site.close()

    def _render_loop(self, ready: threading.Event) -> None:
        mujoco, model = load_mujoco(), self._world.model
        data, due = mujoco.MjData(model), time.monotonic()
        with ExitStack() as stack:
            renderers = {v: stack.enter_context(mujoco.Renderer(model, *_VIEWS[v])) for v in _VIEWS}
            ready.set()
            while not self._closed.wait(due - time.monotonic()):
                due = max(due + 1 / self._switches().camera_rate, time.monotonic())
                data.qpos[:] = self._world.pose
                place_for_rendering(model, data)
                for view, renderer in renderers.items():
                    is_frozen = self._switches().frozen and view in self._frames
                    if self._viewers[view] and not is_frozen:
                        renderer.update_scene(data, view)
                        self._frames[view] = self._encode(renderer.render())
                with self._new_frame:
                    self._new_frame.notify_all()

    def _encode(self, pixels: Any) -> bytes:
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
        with self._new_frame:
            self._viewers[view] += 1
        try:
            while not self._closed.is_set():
                with self._new_frame:
                    self._new_frame.wait(1.0)
                if frame := self._frames.get(view):
                    request.wfile.write(_PART % (len(frame), frame))
        finally:
            with self._new_frame:
                self._viewers[view] -= 1
        return None
