"""`robolearn data list`, `check`, `drop` and `restore`: review a run's episodes before learning."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.rewards import RewardClipper
from robolearn.core.spec import Array, Spec
from robolearn.core.step import Source
from robolearn.data.episodes import (
    Episode,
    StoredEpisode,
    is_imitated,
    numbered_episodes,
    outcome,
    set_dropped,
    stored_episodes,
    stored_spec,
)
from robolearn.data.run import Run
from robolearn.telemetry.diagnostics import saturation
from robolearn.telemetry.events import Tail, cut_reasons
from robolearn.telemetry.metrics import end_reason

_MAX_INTERVAL = 1.75  # periods between two observations
_EXAMPLES = 5  # shown for each problem
_SAME_SCALE = 10.0
_MAX_GAPS, _MAX_REPEATS, _MAX_SATURATED = 0.01, 0.05, 0.5  # shares of steps


def list_episodes(run: Run) -> list[dict[str, Any]]:
    cuts = cut_reasons(Tail(run.events).events())
    listed = (_describe(each, cuts.get(each.id, "unfinished")) for each in stored_episodes(run))
    return sorted(listed, key=lambda each: each["number"])


def drop_episodes(run: Run, numbers: Sequence[int], dropped: bool) -> list[int]:
    """Drop or restore episodes. Return their numbers, including other parts of a split episode."""
    ids = {each.number: each.id for each in stored_episodes(run)}
    if unknown := [number for number in numbers if number not in ids]:
        cause = f"{run} has no episode {unknown[0]}: it holds {len(ids):,}, numbered from 1"
        raise InputError(cause, "Take the numbers from `robolearn data list`")
    chosen = dict.fromkeys(ids[number] for number in numbers)
    set_dropped(run, chosen, dropped)
    return sorted(number for number in ids if ids[number] in chosen)


def _describe(episode: StoredEpisode, cut_by: str) -> dict[str, Any]:
    steps, last = episode.steps[1:], episode.steps[-1]
    sources = Counter(step.source for step in steps)
    return {
        "number": episode.number,
        "steps": len(steps),
        "return": sum(step.reward for step in steps),
        "outcome": outcome(last),
        "end_reason": end_reason(last) if last.is_last else cut_by,
        "sources": {source.name.lower(): sources[source] for source in Source},
        "imitated": Source.HUMAN in sources and is_imitated(last) and not episode.is_dropped,
        "dropped": episode.is_dropped,
        "session": str(episode.id[0]),
        "episode": episode.id[1],
    }


def check_data(run: Run) -> dict[str, Any]:
    """Look for timing gaps, repeated frames, saturated actions and unusable rewards."""
    spec, counts = stored_spec(run), Counter[str]()
    gaps, repeats = list[str](), {name: list[str]() for name in spec.cameras}
    actions, rewards = list[Array](), set[float]()
    outliers = _RewardOutliers()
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
    if len(gaps) > _MAX_GAPS * total:
        remedy = "The robot could not keep its rate: see `robolearn doctor`"
        problems.append(f"{len(gaps):,} gaps, as at {'; '.join(gaps[:_EXAMPLES])}. {remedy}")
    for name, found in repeats.items():
        if len(found) > _MAX_REPEATS * total:
            problems.append(
                f"The camera '{name}' repeats its frame in {len(found) / total:.0%} of steps, as "
                f"at {'; '.join(found[:_EXAMPLES])}. Add light, or lengthen --period"
            )
    for name, share in saturated.items():
        if share > _MAX_SATURATED:
            remedy = "Teleoperate more gently, or raise the robot's limits"
            problems.append(f"'{name}' is at a limit in {share:.0%} of steps. {remedy}")
    if places := outliers.found():
        problems.append(
            f"The reward is out of all scale with the others at {'; '.join(places[:_EXAMPLES])}. "
            "Fix the reward, and leave those episodes out with `robolearn data drop`"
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


class _RewardOutliers:
    """Collects the rewards that a learner would clip, unless that size is normal for the task."""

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
        is_late = step.capture_time - before.capture_time > _MAX_INTERVAL * spec.period
        if step.skipped_ticks or (is_late and not (spec.simulated or step.is_last)):
            gaps.append(step.index)
    return gaps


def _repeats(episode: Episode, camera: str) -> list[int]:
    pairs = pairwise(episode)
    return [
        b.index for a, b in pairs if np.array_equal(a.observation[camera], b.observation[camera])
    ]
