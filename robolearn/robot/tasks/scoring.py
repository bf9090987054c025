"""What a step earns, and whether it ends the episode, as far as the robot can tell by itself."""

from __future__ import annotations

import math
from dataclasses import replace

from robolearn.core.errors import InputError
from robolearn.core.goals import GoalReward
from robolearn.core.interfaces import Reading
from robolearn.core.spec import Array, Limits, Observation, Spec
from robolearn.robot.tasks.functions import find_function
from robolearn.robot.tasks.settings import TaskSettings


class Scoring:
    def __init__(
        self, spec: Spec, limits: Limits, settings: TaskSettings, most_steps: float
    ) -> None:
        self._settings, self._built_in = settings, GoalReward(spec, settings, limits.positions)
        self.goals = self._built_in.goals
        self._reward = find_function("reward_function", settings)
        self._success = find_function("success_function", settings)
        self._end = find_function("end_function", settings)
        self._most_steps = math.inf if self._end else most_steps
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
        earned, is_reached = self._built_in(observation, action, self._before)
        reward = reading.reward + earned
        success = reading.success if is_reached is None else is_reached
        self._steps, self._before = self._steps + 1, action
        if self._success:
            success = bool(self._success(observation))
        if self._reward:
            reward = self._reward(observation, action, reward)
        is_late = self._end(observation, self._steps) if self._end else False
        truncated = reading.truncated or is_late or self._steps >= self._most_steps
        return replace(reading, reward=reward, truncated=bool(truncated), success=success)
