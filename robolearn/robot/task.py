"""A task wraps a robot, and adds cameras, a reward, a time limit and resets."""

from __future__ import annotations

import json
import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from typing import Any

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.interfaces import Reading, Robot
from robolearn.core.spec import Array, Limits, Observation, Spec
from robolearn.core.web import LocalSite, respond
from robolearn.robot.cameras import open_cameras
from robolearn.robot.drivers.hardware import HardwareRobot, Reset
from robolearn.robot.rewards import TaskReward
from robolearn.robot.settings import DriverSettings, TaskSettings

log = logging.getLogger(__name__)

_EPISODE_SECONDS = 5.0  # the built-in drivers' default time limit
_CAMERA_START = 2.0  # seconds for a camera that has just been plugged in again
_MOTIONLESS_RESETS = ("wait", "none")

# These are the values of Yuan and Mahmood (2022), on a monitor 160 units wide and 90 high.
_SCREEN_SIZE, _DISC_RADIUS, _DISC_SPEED = np.array([160, 90]), 7, 1 / 0.032


def needs_task(robot: Robot, settings: DriverSettings) -> bool:
    """Whether the robot is a built-in driver, or the settings ask for any part of a task."""
    fields = TaskSettings.model_fields.items()
    is_changed = (getattr(settings, key) != field.default for key, field in fields)
    return isinstance(robot, HardwareRobot) or any(is_changed)


class Task(Robot):
    def __init__(self, robot: Robot, limits: Limits, settings: DriverSettings) -> None:
        self._robot, self.limits = robot, limits
        self._rng = np.random.default_rng()
        self._unscored_action: Array | None = None
        self._steps, self._is_engaged = 0, False
        self._reset_moves = _reset_moves(robot, settings)
        self._end_function = settings.load_function("end_function")
        for name in settings.sources.keys() & robot.spec.observations.keys():
            raise InputError(f"The robot has a '{name}' already", "Give the camera another NAME")
        with ExitStack() as resources:
            self.cameras = [resources.enter_context(closing(c)) for c in open_cameras(settings)]
            self.spec = self._with_cameras(robot.spec)
            self.reward = resources.enter_context(closing(TaskReward(self.spec, limits, settings)))
            self.screen = Screen(settings) if settings.screen else None
            if self.screen:
                resources.callback(self.screen.close)
            self._resources = resources.pop_all()
        self._max_steps = settings.episode_steps or math.inf
        if isinstance(robot, HardwareRobot):
            default = max(1, round(_EPISODE_SECONDS / self.spec.period))
            self._max_steps = settings.episode_steps or default
            if not self.reward.is_defined:
                log.warning("nothing is rewarded: give --colour, --joint-goal or another reward")

    def engage(self) -> None:
        for camera in self.cameras:
            camera.await_fresh(_CAMERA_START)
        self._unscored_action, self._is_engaged = None, True
        if self.reward.classifier:
            self.reward.classifier.reset()
        self._robot.engage()

    def reset(self, seed: int | None, **options: Any) -> Reading:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        if self.screen:
            self.screen.reset(self._rng)
        for move in self._reset_moves:
            move(self._rng)
        self._steps = 0
        self.reward.reset()
        reading = self._robot.reset(seed, **options)
        self._await_cameras()
        return self._with_frames(reading)

    def apply(self, action: Array) -> Any:
        self._unscored_action = applied = self._robot.apply(action)  # type: ignore[assignment]
        if self.screen:
            self.screen.start()
        if self.reward.labels:
            self.reward.labels.open()
        return applied

    def read(self) -> Reading:
        self._await_cameras()
        reading = self._with_frames(self._robot.read())
        action, self._unscored_action = self._unscored_action, None
        if action is None:
            return reading
        self._steps += 1
        observation = self.spec.conform(reading.observation)
        reading = self.reward.score(reading, observation, np.array(action, ndmin=1))
        if self._is_time_up(observation):
            reading = replace(reading, truncated=True)
        return self.reward.terminate_on_outcome(reading, observation, self._robot.stop)

    def stop(self) -> None:
        self._is_engaged = False
        if self.reward.labels:
            self.reward.labels.close()
        self._robot.stop()

    def estop(self) -> None:
        self._is_engaged = False
        self._robot.estop()

    def render(self) -> Array | None:
        return self._robot.render()

    def close(self) -> None:
        with self._resources:
            self._robot.close()

    def _is_time_up(self, observation: Observation) -> bool:
        if self._end_function:
            return bool(self._end_function(observation, self._steps))
        return self._steps >= self._max_steps

    def _await_cameras(self) -> None:
        """Keep the robot stopped while a camera's frame is late."""
        late = [camera for camera in self.cameras if not camera.is_fresh()]
        for camera in late:
            self._robot.stop()
            camera.await_fresh(self.limits.max_sensor_age - camera.newest.age)
        if late and self._is_engaged:
            self._robot.engage()

    def _with_cameras(self, spec: Spec) -> Spec:
        spaces = {camera.name: camera.space for camera in self.cameras}
        crops = {camera.name: camera.crop for camera in self.cameras}
        provenance = replace(spec.provenance, cameras={**spec.provenance.cameras, **crops})
        return replace(spec, observations={**spec.observations, **spaces}, provenance=provenance)

    def _with_frames(self, reading: Reading) -> Reading:
        if not isinstance(reading, Reading):
            return reading  # The driver refuses it with a clear message.
        frames = {camera.name: camera.newest for camera in self.cameras}
        images = {name: frame.pixels for name, frame in frames.items()}
        age = max([reading.age, *(frame.age for frame in frames.values())])
        return replace(reading, observation={**reading.observation, **images}, age=age)


def _reset_moves(robot: Robot, settings: DriverSettings) -> list[Reset]:
    """Return the moves before the robot's own reset(). The control loop handles `--reset wait`."""
    hardware = robot if isinstance(robot, HardwareRobot) else None
    known, default = (hardware.resets, hardware.default_reset) if hardware else ({}, "none")
    requested: Sequence[str] = settings.reset or (default,)
    kinds = [kind for kind in requested if kind not in _MOTIONLESS_RESETS]
    for kind in set(kinds) - set(known):
        choices = ", ".join([*known, *_MOTIONLESS_RESETS])
        remedy = f"Give --reset some of {choices}, or a --reset-function"
        raise InputError(f"This robot cannot reset by '{kind}'", remedy)
    if function := settings.load_function("reset_function"):
        return [partial(function, hardware.move_to if hardware else _cannot_move_to)]
    return [known[kind] for kind in kinds]


def _cannot_move_to(pose: Sequence[float]) -> None:
    raise InputError("Only the built-in arms can move to a pose", "Do not call move_to")


class Screen:
    """Serves a page for a monitor in front of the robot, with a disc to reach or to follow.

    The page asks for each episode's path, and moves the disc itself, which is smoother.
    """

    def __init__(self, settings: TaskSettings) -> None:
        if settings.colour is None:
            raise InputError("--screen has no colour for its disc", "Give --colour")
        self._drifts = settings.screen == "track"
        self._disc: dict[str, Any] = {"colour": settings.colour, "radius": _DISC_RADIUS}
        self._disc |= {"size": _SCREEN_SIZE.tolist(), "start": (_SCREEN_SIZE / 2).tolist()}
        self._disc["velocity"] = [0, 0]
        self._started = math.inf
        self.site = LocalSite(settings.screen_port, self._answer, "--screen-port")
        log.info("show %s on the monitor, and click it for the full screen", self.site.url)

    def reset(self, rng: np.random.Generator) -> None:
        self._started = math.inf
        if self._drifts:
            angle = rng.uniform(0, 2 * math.pi)
            self._disc["velocity"] = [_DISC_SPEED * math.cos(angle), _DISC_SPEED * math.sin(angle)]
        else:
            self._disc["start"] = rng.uniform(_DISC_RADIUS, _SCREEN_SIZE - _DISC_RADIUS).tolist()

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
