"""Joins the emulated servos to the physics: their goals go in, and positions and loads come out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from robolearn.robot.drivers.so101 import NAMES
from robolearn.testing.devices.device import EmulatorSettings
from robolearn.testing.devices.servos import TOP_SPEED, Motor
from robolearn.testing.devices.so101 import HOME, PUSH_HOME
from robolearn.testing.scene.model import CUBE, STEP, TARGET, TARGET_RADIUS, build_model, engine

_STALL_TORQUE = 2.9  # N m
_PATCH = (0.17, -0.10), (0.29, 0.10)  # corners of where the cube is put, in metres
_PUSH_PATCH = (0.185, -0.05), (0.21, 0.05)
_AT_HOME, _AWAY = 0.7, 3.0  # degrees


class World:
    """Whenever the arm is sent home, someone puts the cube somewhere else."""

    def __init__(self, motors: Sequence[Motor], settings: EmulatorSettings) -> None:
        self.model = build_model(settings.model, settings.push)
        self._home, self._patch = (PUSH_HOME, _PUSH_PATCH) if settings.push else (HOME, _PATCH)
        self.data = engine().MjData(self.model)
        self._joints = [self.data.joint(name) for name in NAMES]
        self._actuators = [self.data.actuator(name) for name in NAMES]
        self._rng = np.random.default_rng(settings.seed)
        self._owed, self._was_away = 0.0, False
        self._place_cube()
        self.advance(motors, STEP)

    def advance(self, motors: Sequence[Motor], seconds: float) -> None:
        steps, self._owed = divmod(self._owed + seconds, STEP)
        if not steps:
            return
        parts = list(zip(motors, self._joints, self._actuators, strict=True))
        for motor, _, actuator in parts:
            told = math.degrees(actuator.ctrl[0])
            most = min(motor.most_speed, TOP_SPEED) * steps * STEP
            told += min(max(motor.goal - told, -most), most)
            actuator.ctrl[0] = math.radians(told if motor.powered else motor.position)
        engine().mj_step(self.model, self.data, int(steps))
        for motor, joint, actuator in parts:
            if motor.blocked or not motor.powered:  # it is wherever a hand holds it
                joint.qpos[0], joint.qvel[0] = math.radians(motor.position), 0
            motor.position, motor.speed = math.degrees(joint.qpos[0]), math.degrees(joint.qvel[0])
            motor.load = motor.powered * min(max(actuator.force[0] / _STALL_TORQUE, -1), 1)
        self._tidy(motors)
        self.pose = self.data.qpos.copy()  # for other threads

    def truth(self) -> dict[str, Any]:
        """Return what someone beside the table sees, for a script that plays that person."""
        start = self.model.joint("cube").qposadr[0]
        cube = self.pose[start : start + 2].tolist()
        is_done = math.dist(cube, TARGET) <= TARGET_RADIUS
        return {"cube": cube, "target": TARGET, "on_target": is_done}

    def _tidy(self, motors: Sequence[Motor]) -> None:
        pairs = zip(motors, self._home, strict=True)
        away = max(abs((m.goal if m.powered else m.position) - rest) for m, rest in pairs)
        if away < _AT_HOME and self._was_away:
            self._place_cube()
        self._was_away = away > (_AT_HOME if self._was_away else _AWAY)

    def _place_cube(self) -> None:
        cube, turn = self.data.joint("cube"), self._rng.uniform(0, math.pi)
        cube.qpos[:] = [
            *self._rng.uniform(*self._patch),
            CUBE,
            math.cos(turn),
            0,
            0,
            math.sin(turn),
        ]
        cube.qvel[:] = 0
