"""A robot with cameras and something to do, so that one arm serves many tasks."""

from __future__ import annotations

import logging
import math
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.interfaces import Reading, Robot
from robolearn.core.spec import Array, Limits
from robolearn.robot.cameras import CameraSettings, open_cameras
from robolearn.robot.drivers.hardware import HardwareRobot
from robolearn.robot.settings import DriverSettings
from robolearn.robot.tasks.judge import ClassifierThread
from robolearn.robot.tasks.marks import Marks
from robolearn.robot.tasks.resets import Resets
from robolearn.robot.tasks.scoring import Scoring
from robolearn.robot.tasks.screen import Screen
from robolearn.robot.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

_EPISODE_SECONDS = 5.0
_CAMERA_START = 2.0  # seconds for a camera that has just been plugged in again


def wants_task(robot: Robot, settings: DriverSettings) -> bool:
    fields = TaskSettings.model_fields | CameraSettings.model_fields
    is_changed = (getattr(settings, key) != field.default for key, field in fields.items())
    return isinstance(robot, HardwareRobot) or any(is_changed)


class Task(Robot):
    def __init__(self, robot: Robot, limits: Limits, settings: DriverSettings) -> None:
        self._robot, self.limits, self._settings = robot, limits, settings
        self._rng = np.random.default_rng()
        self._applied: Array | None = None  # and not scored yet
        self._is_engaged = False
        self.marks = Marks() if settings.key_reward else None
        self._resets = Resets(robot, settings)
        for name in settings.sources.keys() & robot.spec.observations.keys():
            raise InputError(f"The robot has a '{name}' already", "Give the camera another NAME")
        with ExitStack() as opened:
            self.cameras = open_cameras(settings)
            for camera in self.cameras:
                opened.callback(camera.close)
            seen = {**robot.spec.observations, **{each.name: each.space for each in self.cameras}}
            crops = {**robot.spec.provenance.cameras, **{c.name: c.crop for c in self.cameras}}
            provenance = replace(robot.spec.provenance, cameras=crops)
            self.spec = replace(robot.spec, observations=seen, provenance=provenance)
            self.scoring = Scoring(self.spec, limits, settings, self._most_steps())
            self._judge = ClassifierThread(self.spec, settings) if settings.classifier else None
            if self._judge:
                opened.callback(self._judge.close)
            self.screen = self._open_screen()
            if self.screen:
                opened.callback(self.screen.close)
            self._opened = opened.pop_all()
        if isinstance(robot, HardwareRobot) and not (
            self.scoring.can_pay or self.marks or self._judge
        ):
            log.warning("nothing is rewarded: give --colour, --joint-goal or another reward")

    def _most_steps(self) -> float:
        usual = round(_EPISODE_SECONDS / self.spec.period)
        is_machine = isinstance(self._robot, HardwareRobot)
        return self._settings.episode_steps or (max(1, usual) if is_machine else math.inf)

    def _open_screen(self) -> Screen | None:
        settings = self._settings
        if settings.screen is None:
            return None
        if settings.colour is None:
            raise InputError("--screen has no colour for its disc", "Give --colour")
        return Screen(settings.screen == "track", settings.colour, settings.screen_port)

    def engage(self) -> None:
        for camera in self.cameras:
            camera.await_fresh(_CAMERA_START)
        self._applied, self._is_engaged = None, True
        if self._judge:
            self._judge.begin()
        self._robot.engage()

    def reset(self, seed: int | None, **options: Any) -> Reading:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        if self.screen:
            self.screen.place(self._rng)
        self._resets.make(self._rng)
        self.scoring.begin()
        reading = self._robot.reset(seed, **options)
        self._await_cameras()
        return self._with_frames(reading)

    def apply(self, action: Array) -> Any:
        self._applied = applied = self._robot.apply(action)  # type: ignore[assignment]
        if self.screen:
            self.screen.release()
        if self.marks:
            self.marks.open()
        return applied

    def read(self) -> Reading:
        self._await_cameras()
        reading = self._with_frames(self._robot.read())
        applied, self._applied = self._applied, None
        if applied is None:
            return reading
        seen = self.spec.conform(reading.observation)
        reading = self.scoring.score(reading, seen, np.array(applied, ndmin=1))
        return self._settle(reading, bool(self._judge and self._judge.sees_success(seen)))

    def stop(self) -> None:
        self._is_engaged = False
        if self.marks:
            self.marks.close()
        self._robot.stop()

    def estop(self) -> None:
        self._is_engaged = False
        self._robot.estop()

    def render(self) -> Array | None:
        return self._robot.render()

    def close(self) -> None:
        with self._opened:
            self._robot.close()

    def _await_cameras(self) -> None:
        """Hold the robot while a camera is late."""
        late = [camera for camera in self.cameras if not camera.is_fresh()]
        for camera in late:
            self._robot.stop()
            camera.await_fresh(self.limits.max_sensor_age - camera.newest.age)
        if late and self._is_engaged:
            self._robot.engage()

    def _with_frames(self, reading: Reading) -> Reading:
        if not isinstance(reading, Reading):
            return reading  # for the driver to refuse
        frames = {camera.name: camera.newest for camera in self.cameras}
        seen = {**reading.observation, **{name: frame.pixels for name, frame in frames.items()}}
        age = max([reading.age, *(frame.age for frame in frames.values())])
        return replace(reading, observation=seen, age=age)

    def _settle(self, reading: Reading, looks_done: bool) -> Reading:
        """End the episode at a success or a mark. A person's word counts over the robot's."""
        verdict = True if looks_done or (reading.success and self._settings.success_ends) else None
        if (self._judge or self.marks) and not reading.terminated:
            reading = replace(reading, success=bool(reading.success))
        if self.marks:
            if is_over := bool(verdict or reading.terminated or reading.truncated):
                self._robot.stop()
            mark = self.marks.take(is_over)
            verdict = verdict if mark is None else mark
        if verdict is None:
            return reading
        reward = reading.reward + verdict * self._settings.success_reward
        return replace(reading, reward=reward, terminated=True, truncated=False, success=verdict)
