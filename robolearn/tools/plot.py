"""Draws what runs recorded: curves for `robolearn plot`, and the pictures of `robolearn demo`."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.files import output_path
from robolearn.core.plugins import suggestion
from robolearn.core.spec import Spec
from robolearn.data import experience
from robolearn.data.run import Run
from robolearn.telemetry.events import Event, Tail, curves
from robolearn.telemetry.plots import Shot, draw_animation, draw_curves
from robolearn.wire import codec

_EPISODES_SHOWN = 3


def plot_runs(runs: Mapping[str, Run], path: Path, metric: str, goal: float | None, x: str) -> None:
    output_path(path, ".png")
    points = {name: _points(run, metric) for name, run in runs.items()}
    draw_curves(path, metric, points, goal, x, metric)


def _points(run: Run, metric: str) -> list[Event]:
    events = Tail(run.events).events()
    points = [{"steps": event["steps"], **found} for event in events if (found := curves(event))]
    known = sorted({name for point in points for name in point} - {"steps"})
    if metric not in known:
        raise InputError(
            f"The run {run} has recorded no '{metric}'{suggestion(metric, known)}",
            f"Give --metric one of: {', '.join(known)}" if known else "Train it for longer",
        )
    # Only episodes record the robot's time, which leaves out the pause before a resume.
    episodes = [(e["steps"], e["seconds"]) for e in events if e["kind"] == "episode"]
    steps, seconds = np.array(sorted([(0, 0.0), *episodes])).T
    chosen = sorted((p for p in points if metric in p), key=lambda point: point["steps"])
    return [point | {"seconds": np.interp(point["steps"], steps, seconds)} for point in chosen]


def draw_demo(folder: Path, spec: Spec, episodes: Sequence[Event], goal: float) -> dict[str, Path]:
    """Draw a run's learning curve, and film its first and last episodes. Return the files."""
    first, last = _first_and_last_episodes(Run(folder), spec)
    if not first:
        return {}
    curve, animation = folder / "learning-curve.png", folder / "before-and-after.gif"
    runs = {"mean of the last ten": episodes}
    draw_curves(curve, "The return of each episode while learning to reach", runs, goal)
    draw_animation(animation, {"First episodes": first, "Last episodes": last}, spec.period)
    return {"learning curve": curve, "before and after": animation}


def _first_and_last_episodes(run: Run, spec: Spec) -> tuple[list[Shot], list[Shot]]:
    """Return what the camera really saw, from the experience log."""
    first: list[list[Shot]] = []
    last: deque[list[Shot]] = deque(maxlen=_EPISODES_SHOWN)
    shots: list[Shot] = []
    for _, record in experience.read(run.experience):
        step = codec.decode_step(spec, record.step)
        if not step.is_transition:
            shots = []
        earned = step.reward + (shots[-1].episode_return if shots else 0.0)
        shots.append(Shot(step.observation["image"], earned))
        if step.is_last and not step.partial:
            last.append(shots)
            first = [*first, shots][:_EPISODES_SHOWN]
    return list(itertools.chain(*first)) or shots, list(itertools.chain(*last)) or shots
