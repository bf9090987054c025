"""What a task without code can ask for. Each goal pays from 0 to 1 a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.settings import flag, plain_key
from robolearn.core.spec import Array, Box, Image, Observation, Spec
from robolearn.robot.tasks.settings import TaskSettings

_DARKEST = 45  # red, green and blue together; below this, their shares are mostly noise
_TIP_TOLERANCE, _JOINT_TOLERANCE = 0.02, 0.02  # metres; of the widest range
_REACH = 10  # tolerances, over which the reward falls to a quarter


class Nearness(NamedTuple):
    reward: float
    is_reached: bool


Goal = Callable[[Observation], Nearness]


class ColourGoal:
    """Goes by a pixel's shares of red, green and blue, which shade changes little."""

    def __init__(self, colour: Sequence[int], spec: Spec, settings: TaskSettings) -> None:
        self.camera = plain_key(settings.colour_camera or next(iter(spec.cameras), ""))
        space = spec.observations.get(self.camera)
        if not isinstance(space, Image) or space.channels != 3:
            cause = f"--colour needs a colour camera, and '{self.camera}' is none"
            raise InputError(cause, "Give a --camera, and its name as --colour-camera")
        if sum(colour) < _DARKEST:
            raise InputError(f"The colour {colour} is too dark to find", "Use a brighter target")
        self._shares = np.array(colour, np.float32).reshape(3, 1, 1) / sum(colour)
        self._tolerance = settings.colour_tolerance
        rows, columns = (1 - abs(np.linspace(-1, 1, size + 2)[1:-1]) for size in space.shape[:2])
        centredness = np.outer(rows, columns)
        enough = max(1, round(settings.colour_share * centredness.size))
        self._worth = centredness / np.sort(centredness, None)[-enough:].sum()

    def mask(self, frame: Array) -> Array:
        planes = frame.transpose(2, 0, 1).astype(np.float32, order="C")
        light = planes.sum(0)
        apart = abs(planes - self._shares * light).max(0)
        return (apart <= self._tolerance * light) & (light >= _DARKEST)

    def __call__(self, observation: Observation) -> Nearness:
        worth = float(self._worth[self.mask(observation[self.camera])].sum())
        return Nearness(min(worth, 1.0), worth >= 1)


class PlaceGoal:
    def __init__(self, key: str, name: str, spec: Spec, settings: TaskSettings) -> None:
        self._name, self._place = name, np.array(getattr(settings, key))
        space = spec.observations.get(name)
        if not isinstance(space, Box):
            cause = f"{flag(key)} needs the observation '{name}', which this robot does not have"
            raise InputError(cause, f"Use a --reward-function of {', '.join(spec.observations)}")
        if len(self._place) != len(space.low):
            cause = f"{flag(key)} has {len(self._place)} values"
            raise InputError(cause, f"Give {len(space.low)}, one for each of the robot's '{name}'")
        if ((self._place < space.low) | (self._place > space.high)).any():
            ends = f"{np.round(space.low, 2)} to {np.round(space.high, 2)}"
            raise InputError(f"{flag(key)} is out of reach", f"Stay from {ends}")
        widest = np.subtract(space.high, space.low).max()
        usual = _TIP_TOLERANCE if key == "tip_goal" else _JOINT_TOLERANCE * widest
        self._tolerance = settings.goal_tolerance or usual
        if not 0 < self._tolerance < np.inf:
            raise InputError(f"The robot's '{name}' has no range", "Give --goal-tolerance")

    def __call__(self, observation: Observation) -> Nearness:
        distance = float(np.linalg.norm(observation[self._name] - self._place)) / self._tolerance
        return Nearness(1 - float(np.tanh(distance / _REACH)), distance <= 1)


def make_goals(spec: Spec, positions: str | None, settings: TaskSettings) -> list[Goal]:
    goals: list[Goal] = []
    if settings.colour:
        goals.append(ColourGoal(settings.colour, spec, settings))
    if settings.joint_goal:
        goals.append(PlaceGoal("joint_goal", positions or "joints", spec, settings))
    if settings.tip_goal:
        goals.append(PlaceGoal("tip_goal", "tip", spec, settings))
    return goals
