"""What a step earns, and whether it ends the episode, as far as the robot can tell by itself."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.limits import Limits
from robolearn.core.robot import Reading
from robolearn.core.spec import Array, Box, Observation, Spec
from robolearn.robot.tasks.functions import find_function
from robolearn.robot.tasks.goals import make_goals
from robolearn.robot.tasks.settings import TaskSettings


class Scoring:
    def __init__(
        self, spec: Spec, limits: Limits, settings: TaskSettings, most_steps: float
    ) -> None:
        self._settings, self._space = settings, spec.action
        self.goals = make_goals(spec, limits.positions, settings)
        self._reward = find_function("reward_function", settings)
        self._success = find_function("success_function", settings)
        self._end = find_function("end_function", settings)
        self._most_steps = math.inf if self._end else most_steps
        if (settings.action_penalty or settings.change_penalty) and not isinstance(
            spec.action, Box
        ):
            raise InputError("Discrete actions have no size to penalise", "Leave out the penalty")
        if settings.action_penalty and limits.control == "position":
            cause = "--action-penalty would pull every joint's position to zero"
            raise InputError(cause, "Use --change-penalty")
        self.begin()

    @property
    def can_pay(self) -> bool:
        return bool(self.goals or self._reward or (self._success and self._settings.success_ends))

    def begin(self) -> None:
        self._steps = 0
        self._before: Array | None = None

    def score(self, reading: Reading, observation: Observation, action: Array) -> Reading:
        nearness = [goal(observation) for goal in self.goals]
        reward = reading.reward + sum(each.reward for each in nearness) - self._cost(action)
        success = all(each.is_reached for each in nearness) if nearness else reading.success
        self._steps, self._before = self._steps + 1, action
        if self._success:
            success = bool(self._success(observation))
        if self._reward:
            reward = self._reward(observation, action, reward)
        is_late = self._end(observation, self._steps) if self._end else False
        truncated = reading.truncated or is_late or self._steps >= self._most_steps
        return replace(reading, reward=reward, truncated=bool(truncated), success=success)

    def _cost(self, action: Array) -> float:
        settings, space, cost = self._settings, self._space, 0.0
        if not isinstance(space, Box):
            return cost
        if settings.action_penalty:
            fastest = np.maximum(np.abs(space.low), np.abs(space.high))
            cost += settings.action_penalty * _mean_square(action, fastest)
        if settings.change_penalty and self._before is not None:
            half = np.subtract(space.high, space.low) / 2
            cost += settings.change_penalty * _mean_square(action - self._before, half)
        return cost


def _mean_square(values: Array, scale: Array) -> float:
    return float(np.square(values / np.where(scale > 0, scale, 1)).mean())
