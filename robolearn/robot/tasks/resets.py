"""The moves that start an episode."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.robot import Robot
from robolearn.robot.drivers.machine import Machine
from robolearn.robot.tasks.functions import find_function
from robolearn.robot.tasks.settings import TaskSettings


class Resets:
    """Waiting for the user is the control loop's part. A robot's own reset() follows these."""

    def __init__(self, robot: Robot, settings: TaskSettings) -> None:
        self._machine = machine = robot if isinstance(robot, Machine) else None
        self._function = find_function("reset_function", settings)
        known = machine.resets if machine else ("none",)
        self._moves = [kind for kind in settings.reset or known[:1] if kind != "wait"]
        for kind in set(self._moves) - set(known):
            remedy = f"Give --reset some of {', '.join(known)} and wait, or a --reset-function"
            raise InputError(f"This robot cannot reset by '{kind}'", remedy)

    def make(self, rng: np.random.Generator) -> None:
        if self._function:
            self._function(self._move_to, rng)
        elif self._machine:
            for kind in self._moves:
                if kind == "home":
                    self._machine.go_home()
                elif kind == "random":
                    self._machine.go_anywhere(rng)

    def _move_to(self, pose: Sequence[float]) -> None:
        if self._machine is None:
            raise InputError("Only the built-in arms can move to a pose", "Do not call move_to")
        self._machine.move_to(pose)
