"""The moves that start an episode."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.interfaces import Robot
from robolearn.robot.drivers.hardware import HardwareRobot
from robolearn.robot.tasks.functions import find_function
from robolearn.robot.tasks.settings import TaskSettings

_MOTIONLESS = ("wait", "none")


class Resets:
    """Waiting for the user is the control loop's part. A robot's own reset() follows these."""

    def __init__(self, robot: Robot, settings: TaskSettings) -> None:
        self._machine = machine = robot if isinstance(robot, HardwareRobot) else None
        self._function = find_function("reset_function", settings)
        known, usual = (machine.resets, machine.usual_reset) if machine else ({}, "none")
        asked: Sequence[str] = settings.reset or (usual,)
        kinds = [kind for kind in asked if kind not in _MOTIONLESS]
        for kind in set(kinds) - set(known):
            choices = ", ".join([*known, *_MOTIONLESS])
            remedy = f"Give --reset some of {choices}, or a --reset-function"
            raise InputError(f"This robot cannot reset by '{kind}'", remedy)
        self._moves = [known[kind] for kind in kinds]

    def make(self, rng: np.random.Generator) -> None:
        if self._function:
            self._function(self._move_to, rng)
        else:
            for move in self._moves:
                move(rng)

    def _move_to(self, pose: Sequence[float]) -> None:
        if self._machine is None:
            raise InputError("Only the built-in arms can move to a pose", "Do not call move_to")
        self._machine.move_to(pose)
