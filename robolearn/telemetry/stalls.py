"""Tells a run that has stalled from one that is still improving, or that has its skill.

A robot states no goal, so a flat return alone means nothing. The evidence for a stall is that the
return is flat far below what the robot has already shown to be possible.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from robolearn.core.step import Step
from robolearn.telemetry.metrics import EpisodeStats

_FIRST_EPISODES = 3
_WINDOW_EPISODES, _WINDOW_STEPS = 10, 2500  # each of the two windows holds at least both
_MOST_EPISODES = 5000
_BEST_STRETCH = 10  # steps
_POOR_SHARE = 1 / 3  # of the way from the first episodes to the best that has been seen
_SIGNIFICANT = 2.0  # standard errors


class _Episode(NamedTuple):
    reward: float
    length: int
    terminated: bool
    success: bool


class StallDetector:
    """One thread adds steps, and another may ask."""

    def __init__(self) -> None:
        self._first: list[float] = []
        self._episodes: deque[_Episode] = deque(maxlen=_MOST_EPISODES)
        self._stretches: dict[int, tuple[float, int]] = {}  # each robot's sum and count
        self._best_reward = self._best_return = -math.inf

    def add(self, stream: int, step: Step, episode: EpisodeStats | None) -> None:
        """`episode` is the one that `step` completes, if any."""
        total, count = self._stretches.pop(stream, (0.0, 0))
        total, count = total + step.reward, count + step.is_transition
        if count == _BEST_STRETCH:
            self._best_reward = max(self._best_reward, total / count)
        elif not step.is_last:
            self._stretches[stream] = total, count
        if episode and not episode.assisted_steps:
            ended = _Episode(episode.reward, step.index, step.terminated, bool(step.success))
            self._episodes.append(ended)
            self._best_return = max(self._best_return, episode.reward)
            if len(self._first) < _FIRST_EPISODES:
                self._first.append(episode.reward)

    def stalled_return(self) -> float | None:
        """Return the recent mean return if learning has stalled there."""
        episodes = list(self._episodes)
        recent = _take_window(episodes)
        if not (earlier := _take_window(episodes)):
            return None
        if statistics.fmean(each.success for each in recent) >= 0.5:
            return None
        now, before = ([each.reward for each in window] for window in (recent, earlier))
        if _is_higher(now, before):
            return None
        best, mean, first = self._best_return, statistics.fmean(now), statistics.fmean(self._first)
        if not any(each.terminated for each in recent):  # then a good stretch could have lasted
            best = max(best, self._best_reward * statistics.fmean(e.length for e in recent))
        return mean if mean - first < _POOR_SHARE * (best - first) else None


def _take_window(episodes: list[_Episode]) -> list[_Episode]:
    """Remove and return the newest window, or nothing if there is no whole one."""
    window, steps = list[_Episode](), 0
    while episodes and (len(window) < _WINDOW_EPISODES or steps < _WINDOW_STEPS):
        window.append(episodes.pop())
        steps += window[-1].length
    return window if len(window) >= _WINDOW_EPISODES and steps >= _WINDOW_STEPS else []


def _is_higher(sample: Sequence[float], other: Sequence[float]) -> bool:
    error = math.sqrt(sum(statistics.variance(each) / len(each) for each in (sample, other)))
    return statistics.fmean(sample) - statistics.fmean(other) > _SIGNIFICANT * error
