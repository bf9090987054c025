"""Importing MuJoCo with a renderer that needs no screen, which must be chosen beforehand."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from ctypes.util import find_library
from functools import cache
from typing import Any

from robolearn.core import plugins
from robolearn.core.errors import InputError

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
