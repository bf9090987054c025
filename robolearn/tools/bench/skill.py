"""Time to skill through `robolearn train`: until ten episodes in a row average the goal."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from robolearn.cluster.child import Child
from robolearn.data.run import Run
from robolearn.data.status import read_status
from robolearn.telemetry.events import Event, Tail
from robolearn.telemetry.metrics import first_skilled

_KEPT = ("steps", "updates", "mean_return", "missed_deadlines", "latency_ms")


class Trial(NamedTuple):
    figures: dict[str, Any]
    episodes: list[Event]


def train_to_skill(values: Mapping[str, Any], goal: float) -> Trial:
    """Train with these settings until skilled or out of budget, and keep nothing of the run."""
    with tempfile.TemporaryDirectory(prefix="robolearn-") as folder:
        run = Run(Path(folder, "run"))
        train = Child(["train", str(run)], values, Path(folder, "train.log"))
        tail, episodes, skilled, ended = Tail(run.events), [], None, False
        try:
            while skilled is None and not ended:
                time.sleep(0.5)
                ended = train.exit_code is not None
                episodes += tail.episodes()
                skilled = first_skilled([episode["return"] for episode in episodes], goal)
            train.check()
        finally:
            train.ask_to_end()
            train.wait()
        status = read_status(run)
    reached = {} if skilled is None else episodes[skilled]
    figures = {"seconds_to_skill": reached.get("seconds"), "steps_to_skill": reached.get("steps")}
    return Trial(figures | {key: status[key] for key in _KEPT}, episodes)
