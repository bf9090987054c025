"""Clips outlier rewards, because a single glitch can set the scale of the whole value function."""

from __future__ import annotations

import math
from dataclasses import replace

from robolearn.core.step import Step

_RATIO, _ENDING_RATIO = 100.0, 10_000.0  # times the largest ordinary reward, or 1
_USUAL_COUNT, _USUAL_SHARE = 3, 0.01


class RewardClipper:
    """Tracks the scale of a task's rewards. It must be given every reward, in order."""

    def __init__(self) -> None:
        self._largest, self._count = 1.0, 0
        self.outliers = 0  # since the scale last changed because of them

    def clip_step(self, step: Step) -> Step:
        reward = self.clip(step.reward, step.ends_task) if step.is_transition else step.reward
        return step if reward == step.reward else replace(step, reward=reward)

    def clip(self, reward: float, ends_task: bool = False) -> float:
        """Return `reward`, clipped to the largest ordinary size if it is an outlier.

        A terminal reward may be far larger than the others. If outliers keep coming, they are the
        task's real scale and are no longer clipped.
        """
        self._count += 1
        if abs(reward) > self._largest * (_ENDING_RATIO if ends_task else _RATIO):
            self.outliers += 1
            if self.outliers < max(_USUAL_COUNT, _USUAL_SHARE * self._count):
                return math.copysign(self._largest, reward)
            self.outliers = 0
        self._largest = max(self._largest, abs(reward))
        return reward
