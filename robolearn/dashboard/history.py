"""A run's curves and episodes, from its events."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from robolearn.core.errors import InputError
from robolearn.data.episodes import Episode, find_episode
from robolearn.data.run import Run
from robolearn.telemetry.events import Event, Tail, curves
from robolearn.telemetry.meters import moving_mean

Chart = dict[str, list[float | None]]  # "steps", and each line's values at those

_POINTS, _LISTED = 400, 200
_RATE_SPAN = 10  # update events, over which updates for each step are counted


class History:
    def __init__(self, run: Run) -> None:
        self._run, self._tail, self._lock = run, Tail(run.events), threading.Lock()
        self._episodes: list[Event] = []
        self._figures: dict[str, list[tuple[int, float]]] = {}

    def report(self) -> dict[str, Any]:
        with self._lock:
            self._catch_up()
            first = max(0, len(self._episodes) - _LISTED)
            shown = ("return", "length", "success", "assisted_steps")
            listed = [
                {"number": number} | {key: episode.get(key) for key in shown}
                for number, episode in enumerate(self._episodes[first:], first + 1)
            ]
            return {"charts": self._episode_charts() | self._figure_charts(), "episodes": listed}

    def episode(self, number: int) -> Episode:
        with self._lock:
            self._catch_up()
            event = self._episodes[number - 1] if 0 < number <= len(self._episodes) else {}
        if "session" in event and (
            found := find_episode(
                self._run, int(event["session"]), event["episode"], event["steps"]
            )
        ):
            return found
        raise InputError(
            f"Episode {number} is not in this run's experience",
            "It is kept on the learner's machine, until --log-gb is full",
        )

    def _catch_up(self) -> None:
        for event in self._tail.events():
            if event["kind"] == "episode":
                self._episodes.append(event)
                continue
            for name, value in curves(event).items():
                self._figures.setdefault(name, []).append((event["steps"], value))

    def _episode_charts(self) -> dict[str, Chart]:
        episodes = sorted(self._episodes, key=lambda episode: episode["steps"])
        steps, returns = ([each[key] for each in episodes] for key in ("steps", "return"))
        charts = {"return": _chart(steps, {"mean of ten": moving_mean(returns), "each": returns})}
        if any(each.get("success") is not None for each in episodes):
            won = np.array([100.0 * bool(each.get("success")) for each in episodes])
            alone = won * [not each.get("assisted_steps") for each in episodes]
            lines = {"unassisted": alone.tolist(), "with help too": won.tolist()}
            charts["success, % of ten"] = _chart(
                steps, {k: moving_mean(v) for k, v in lines.items()}
            )
        return charts

    def _figure_charts(self) -> dict[str, Chart]:
        charts = {}
        for name, points in sorted(self._figures.items()):
            steps, values = np.array(sorted(points)).T
            if name == "updates":
                earlier = np.maximum(0, np.arange(len(steps)) - _RATE_SPAN)
                taken = steps - steps[earlier]
                values = (values - values[earlier])[taken > 0] / taken[taken > 0]
                name, steps = "updates per step", steps[taken > 0]
            charts[name.replace("_", " ")] = _chart(steps.tolist(), {"value": values.tolist()})
        return charts


def _chart(steps: list[float], lines: dict[str, list[float]]) -> Chart:
    kept = np.unique(np.linspace(0, len(steps) - 1, min(len(steps), _POINTS)).round()).astype(int)
    chart: Chart = {"steps": [steps[index] for index in kept]}
    return chart | {name: [float(f"{line[i]:.5g}") for i in kept] for name, line in lines.items()}
