"""`data check`: what is wrong with a run's experience, before anything learns from it."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np

from robolearn.core.outliers import RewardClipper
from robolearn.core.spec import Array, Spec
from robolearn.core.step import Source
from robolearn.data.episodes import Episode, numbered_episodes, outcome, stored_spec
from robolearn.data.run import Run
from robolearn.telemetry.diagnostics import saturation

_LATE = 1.75  # periods between two readings
_NAMED = 5  # places of each trouble
_SAME_SCALE = 10.0
_MOST_GAPS, _MOST_REPEATS, _MOST_SATURATED = 0.01, 0.05, 0.5  # shares of steps


def check_data(run: Run) -> dict[str, Any]:
    spec, counts = stored_spec(run), Counter[str]()
    gaps, repeats = list[str](), {name: list[str]() for name in spec.cameras}
    actions, rewards = list[Array](), set[float]()
    outliers = _Outliers()
    for number, episode in numbered_episodes(run):
        steps, ended = episode[1:], outcome(episode[-1])
        counts.update(episodes=1, steps=len(steps))
        counts.update(successes=int(ended == "success"), cut=int(ended == "cut"))
        outliers.add(number, steps)
        counts.update(step.source.name.lower() for step in steps)
        gaps += [f"episode {number}, step {index}" for index in _gaps(spec, episode)]
        for name, found in repeats.items():
            found += [f"episode {number}, step {index}" for index in _repeats(episode, name)]
        actions += [step.applied for step in steps if step.applied is not None]
        rewards |= {step.reward for step in steps} if len(rewards) < 2 else set()
    saturated, total = saturation(spec, actions), max(1, counts["steps"])

    problems = []
    if len(gaps) > _MOST_GAPS * total:
        remedy = "The robot could not keep its rate: see `robolearn doctor`"
        problems.append(f"{len(gaps):,} gaps, as at {'; '.join(gaps[:_NAMED])}. {remedy}")
    for name, found in repeats.items():
        if len(found) > _MOST_REPEATS * total:
            problems.append(
                f"The camera '{name}' repeats its frame in {len(found) / total:.0%} of steps, as "
                f"at {'; '.join(found[:_NAMED])}. Add light, or lengthen --period"
            )
    for name, share in saturated.items():
        if share > _MOST_SATURATED:
            remedy = "Steer more gently, or raise the robot's limits"
            problems.append(f"'{name}' is at a limit in {share:.0%} of steps. {remedy}")
    if wild := outliers.found():
        problems.append(
            f"The reward is out of all scale with the others at {'; '.join(wild[:_NAMED])}. "
            "Mend what pays it, and leave those episodes out with `robolearn data drop`"
        )
    if len(rewards) < 2:
        problems.append("The reward never changes. Mark successes, or give the task a reward")
    return {
        **{key: counts[key] for key in ("episodes", "steps", "successes", "cut")},
        "sources": {source.name.lower(): counts[source.name.lower()] for source in Source},
        "gaps": len(gaps),
        "repeated_frames": {name: len(found) for name, found in repeats.items()},
        "saturated": saturated,
        "problems": problems,
    }


class _Outliers:
    """The rewards that a learner would cut, unless their size turns out to be the task's own."""

    def __init__(self) -> None:
        self._clipper, self._largest = RewardClipper(), 0.0
        self._clipped: list[tuple[float, str]] = []

    def add(self, number: int, steps: Episode) -> None:
        for step in steps:
            if self._clipper.clip(step.reward, step.ends_task) == step.reward:
                self._largest = max(self._largest, abs(step.reward))
            else:
                place = f"episode {number}, step {step.index} ({step.reward:g})"
                self._clipped.append((abs(step.reward), place))

    def found(self) -> list[str]:
        return [place for size, place in self._clipped if size > _SAME_SCALE * self._largest]


def _gaps(spec: Spec, episode: Episode) -> list[int]:
    """Return the steps before which a tick or a step is missing."""
    gaps = [episode[0].index] if episode[0].is_transition else []
    for before, step in pairwise(episode):
        # A last step may have waited for a mark, and a simulator's time is its own.
        is_late = step.capture_time - before.capture_time > _LATE * spec.period
        if step.skipped_ticks or (is_late and not (spec.simulated or step.is_last)):
            gaps.append(step.index)
    return gaps


def _repeats(episode: Episode, camera: str) -> list[int]:
    pairs = pairwise(episode)
    return [
        b.index for a, b in pairs if np.array_equal(a.observation[camera], b.observation[camera])
    ]
