"""`train`, `evaluate` and `tune` from Python. Settings are the flags' names, with underscores."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any

from robolearn.cluster import train as training
from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown
from robolearn.data.policy_store import resolve
from robolearn.data.run import Run
from robolearn.data.status import read_status
from robolearn.learn.settings import validated
from robolearn.policy.loading import read_policy
from robolearn.robot.settings import EvalSettings
from robolearn.telemetry.events import Tail
from robolearn.telemetry.terminal import Display
from robolearn.tools import evaluate as evaluation

Callback = Callable[[dict[str, Any]], object]
StrPath = str | os.PathLike[str]


def train(
    run: StrPath, *, callbacks: Iterable[Callback] = (), quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Train as `robolearn train` does, and return the run's last status.

    Each callback gets every event of the run, in this process, where it cannot delay the robot.
    When one returns True or raises, the run is saved and ends.
    """
    target, callbacks = Run(os.fspath(run)), list(callbacks)
    given = target.reuse_settings(_plain(settings)) if settings.get("resume") else _plain(settings)
    values = validated(training.TrainSettings, given)
    tail, should_stop = Tail(target.events, from_start=False), False

    def call_callbacks() -> bool:
        nonlocal should_stop
        for event in tail.events():
            answers = [callback(event) for callback in callbacks]
            should_stop = should_stop or any(answers)
        return should_stop

    budget = {key: values.get(key) for key in ("seconds", "steps")}
    with closing(Display(values["robot"], target.events, quiet=quiet, **budget)) as display:
        training.train(target, values, display, Shutdown(), call_callbacks)
    call_callbacks()
    return read_status(target)


def evaluate(ref: StrPath, **settings: Any) -> dict[str, Any]:
    """Return what `robolearn eval --json` prints. A run supplies its own robot's settings."""
    path = resolve(os.fspath(ref))
    chosen = EvalSettings.parse(evaluation.with_recorded_settings(os.fspath(ref), _plain(settings)))
    if chosen.follow:
        raise InputError("evaluate() cannot follow a run", "Give train() eval_episodes instead")
    return evaluation.evaluate(read_policy(path), path, chosen, Shutdown())


def tune(run: StrPath, **settings: Any) -> None:
    """Change a running learner as `robolearn set` does. A callback may call this."""
    training.tune(Run(os.fspath(run)), settings)


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items()}
