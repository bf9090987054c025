"""Running statistics that are cheap enough to update on every step."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from robolearn.core.step import Source, Step
from robolearn.telemetry.events import Event

RECENT_EPISODES = 10
LATENCY_EDGES = (0.0005, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128)  # seconds
_MAX_OPEN_EPISODES, _MAX_LATENCIES = 1024, 1000
_RATE_SECONDS = 3.0


class Rate:
    """Measures how fast a counter has grown over the last few seconds."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def measure(self, count: int) -> float:
        now = time.monotonic()
        while len(self._samples) > 1 and self._samples[1][0] < now - _RATE_SECONDS:
            self._samples.popleft()
        self._samples.append((now, count))
        then, before = self._samples[0]
        return round(max(0, count - before) / (now - then), 1) if now > then else 0.0


class Latencies:
    """Keeps the most recent latencies, which are added in seconds."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_MAX_LATENCIES)
        self.add = self._recent.append

    def milliseconds(self) -> dict[str, float] | None:
        if not (recent := self._recent.copy()):
            return None
        median, high = np.percentile(recent, [50, 99]) * 1000
        return {"median": round(float(median), 2), "p99": round(float(high), 2)}

    def histogram(self) -> list[int]:
        """Count the latencies up to each of `LATENCY_EDGES`, with a last bin for the rest."""
        bins = np.searchsorted(LATENCY_EDGES, self._recent.copy())
        return np.bincount(bins, minlength=len(LATENCY_EDGES) + 1).tolist()


@dataclass
class EpisodeStats:
    """An episode's latest step, its return, and how many of its steps were interventions."""

    last: Step
    reward: float = 0.0
    assisted_steps: int = 0


class Returns:
    """Sums each robot's rewards into returns. Only episodes seen from start to end count."""

    def __init__(self) -> None:
        self._open: dict[int, EpisodeStats] = {}
        self._recent: deque[float] = deque(maxlen=RECENT_EPISODES)

    def add(self, stream: int, step: Step) -> EpisodeStats | None:
        """Return the episode if `step` completes one."""
        episode = self._open.pop(stream, None)
        if not step.is_transition:
            episode = EpisodeStats(step)
        elif episode and step.follows(episode.last):
            episode.last, episode.reward = step, episode.reward + step.reward
            episode.assisted_steps += step.source is Source.HUMAN
        else:
            return None
        if not step.is_last:
            self._open[stream] = episode
            if len(self._open) > _MAX_OPEN_EPISODES:  # forget the longest-silent robot
                del self._open[next(iter(self._open))]
        elif step.is_transition and not step.partial:
            self._recent.append(episode.reward)
            return episode
        return None

    @property
    def recent_mean(self) -> float | None:
        recent = self._recent.copy()
        return fmean(recent) if recent else None


class RecentEpisodes:
    """Counts a run's episodes and summarises the last ten, from their events."""

    def __init__(self, earlier: Iterable[Event], count: int) -> None:
        """Resume counting. A killed server may have written events after it reported `count`."""
        self._events = deque(earlier, maxlen=RECENT_EPISODES)
        self.count: int = max([count, *(each.get("episodes", 0) for each in self._events)])

    def add(self, event: Event) -> Event:
        """Return the event with the count of episodes so far."""
        self.count += 1
        self._events.append(event)
        return event | {"episodes": self.count}

    def report(self) -> dict[str, float | None]:
        recent = self._events.copy()
        has_success = any(each.get("success") is not None for each in recent)
        unassisted = fmean(map(is_unassisted_success, recent)) if has_success else None
        return {
            "episodes": self.count,
            "mean_return": fmean(each["return"] for each in recent) if recent else None,
            "unassisted_success": unassisted,
        }


def is_unassisted_success(episode: Event) -> bool:
    return bool(episode.get("success")) and not episode.get("assisted_steps")


def end_reason(last: Step) -> str:
    """Return why an episode ended: the robot's own reason, or one derived from the flags."""
    if last.end_reason:
        return last.end_reason
    if last.terminated:
        return {True: "success", False: "failure", None: "terminated"}[last.success]
    return "time limit" if last.truncated and not last.partial else "cut short"


class Curve:
    """The moving mean of a run's returns, subsampled evenly to at most `size` points."""

    def __init__(self, size: int) -> None:
        self._size, self._stride, self._count = size, 1, 0
        self._recent: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._kept: list[float] = []
        self._newest: list[float] = []

    def add(self, episode_return: float) -> None:
        if (self._count - 1) % self._stride == 0:
            self._kept += self._newest
        if len(self._kept) >= self._size:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._recent.append(episode_return)
        self._newest = [sum(self._recent) / len(self._recent)]
        self._count += 1

    @property
    def points(self) -> list[float]:
        return self._kept + self._newest


def moving_mean(returns: Sequence[float], window: int = RECENT_EPISODES) -> list[float]:
    """Return the mean of the last `window` values at each position, or of fewer at the start."""
    if not returns:
        return []
    sums = np.convolve(returns, np.ones(window))[: len(returns)]
    return (sums / np.arange(1, len(returns) + 1).clip(max=window)).tolist()


def first_skilled(returns: Sequence[float], goal: float) -> int | None:
    """Return the index of the first episode at which the mean of ten returns reaches `goal`."""
    means = enumerate(moving_mean(returns))
    return next((i for i, mean in means if i + 1 >= RECENT_EPISODES and mean >= goal), None)
