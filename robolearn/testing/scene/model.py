"""The MuJoCo model: an arm on a table, with a cube and cameras."""

from __future__ import annotations

import importlib.util
import math
import os
import subprocess
import sys
from ctypes.util import find_library
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from robolearn.core import plugins
from robolearn.core.errors import InputError
from robolearn.robot.drivers.so101 import NAMES

_RENDERERS = {"egl": "EGL", "osmesa": "OSMesa"}  # and their libraries; the first can use a GPU
_TRIAL = (
    "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8).render()"
)


@cache
def engine() -> Any:
    if importlib.util.find_spec("mujoco") and not os.environ.get("MUJOCO_GL"):
        os.environ["MUJOCO_GL"] = _working_renderer()
    os.environ.setdefault("LP_NUM_THREADS", "0")  # small pictures, and the cores are the learner's
    return plugins.extra("mujoco", "scene", "--scene")


def _working_renderer() -> str:
    """Each is tried in a process of its own, because a failure cannot be taken back."""
    for name, library in _RENDERERS.items():
        trial, environment = [sys.executable, "-P", "-c", _TRIAL], os.environ | {"MUJOCO_GL": name}
        if find_library(library) is None:
            continue
        if subprocess.run(trial, env=environment, capture_output=True).returncode == 0:
            return name
    raise InputError("MuJoCo has nothing to render with", "Run `sudo apt install libosmesa6`")


CUBE = 0.015  # metres from its middle to a face
STEP = 0.005  # seconds
TARGET, TARGET_RADIUS = (0.26, 0.0), 0.025  # metres
_RED, _GREEN = (0.8, 0.15, 0.15, 1), (0.2, 0.6, 0.25, 1)

# The wrist camera with all joints at zero: above the gripper, and tilted down to its tip.
_LENS, _TILT, _FIELD = np.array([0.32, 0, 0.31]), math.radians(20), 70


def build_model(path: str | None, with_target: bool = False) -> Any:
    mujoco, arm = engine(), Path(path or Path(__file__).with_name("arm.xml")).expanduser()
    try:
        spec = mujoco.MjSpec.from_file(str(arm))
        _mount_camera(spec)
        _furnish(spec, with_target)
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
    mujoco, model = engine(), spec.compile()
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    body = data.body(model.joint("wrist_roll").bodyid[0])
    into_body = body.xmat.reshape(3, 3).T
    right, up = into_body @ [0, -1, 0], into_body @ [math.sin(_TILT), 0, math.cos(_TILT)]
    place = into_body @ (_LENS - body.xpos)
    spec.joint("wrist_roll").parent.add_camera(
        name="wrist", pos=place, xyaxes=[*right, *up], fovy=_FIELD
    )


def _furnish(spec: Any, with_target: bool) -> None:
    world, shapes = spec.worldbody, engine().mjtGeom
    solid = {"contype": 1, "conaffinity": 1, "group": 0}  # whatever the arm's own defaults are
    spec.visual.headlight.ambient = [0.5] * 3
    world.add_geom(type=shapes.mjGEOM_PLANE, size=[1, 1, 1], rgba=[0.62, 0.6, 0.52, 1], **solid)
    world.add_camera(name="side", pos=[0.55, -0.45, 0.4], xyaxes=[0.77, 0.64, 0, -0.3, 0.36, 0.88])
    world.add_camera(name="front", pos=[0.42, 0, 0.26], xyaxes=[0, 1, 0, -0.8, 0, 0.6], fovy=36)
    if with_target:
        paint = {"rgba": _GREEN, "contype": 0, "conaffinity": 0, "group": 0}
        size = [TARGET_RADIUS, 0.0005, 0]
        world.add_geom(type=shapes.mjGEOM_CYLINDER, pos=[*TARGET, 0], size=size, **paint)
    cube = world.add_body(name="cube", pos=[0.25, 0, CUBE])
    cube.add_freejoint(name="cube")
    cube.add_geom(type=shapes.mjGEOM_BOX, size=[CUBE] * 3, mass=0.02, rgba=_RED, **solid)
