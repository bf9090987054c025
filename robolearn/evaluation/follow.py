"""The evaluator beside a training run: it scores each checkpoint, the newest first."""

from __future__ import annotations

import logging
import time
from contextlib import closing
from pathlib import Path

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.process import Shutdown, give_way
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.run import Run
from robolearn.evaluation.episodes import evaluate
from robolearn.evaluation.settings import EvalSettings
from robolearn.telemetry.events import EventWriter

log = logging.getLogger(__name__)

_INTERVAL = 0.25
_KEPT = ("mean_return", "confidence_interval", "success_rate")


def follow(run: Run, settings: EvalSettings, shutdown: Shutdown) -> None:
    if settings.sample or settings.parameter_noise or settings.log or settings.video:
        raise InputError(
            "--follow scores checkpoints without noise, and keeps no log or video",
            "Evaluate the one that interests you on its own",
        )
    give_way(leave_a_core=False)
    unreadable: set[Path] = set()
    with closing(EventWriter(run.events)) as events:
        while not shutdown.requested:
            paths = reversed(run.checkpoints().values())
            waiting = (p for p in paths if p not in unreadable and run.evaluation(p) is None)
            if (path := next(waiting, None)) is None:
                time.sleep(_INTERVAL)
                continue
            try:
                checkpoint = Checkpoint.load(path)
            except InputError:  # pruned since, or damaged
                unreadable.add(path)
                continue
            try:
                _score(run, checkpoint, path, settings, events, shutdown)
            except RobolearnError:
                if not shutdown.requested:
                    raise


def _score(
    run: Run,
    checkpoint: Checkpoint,
    path: Path,
    settings: EvalSettings,
    events: EventWriter,
    shutdown: Shutdown,
) -> None:
    manifest = checkpoint.manifest
    if not manifest.spec.simulated:
        raise InputError(
            "Evaluating beside training takes a second copy of the robot, and this one is hardware",
            "Leave that out, and use `robolearn eval` when the robot is free",
        )
    result = evaluate(checkpoint, path, settings, shutdown)
    events.emit("evaluation", steps=manifest.steps, **{key: result[key] for key in _KEPT})
    run.save_evaluation(path, manifest.updates, result["mean_return"])
    log.info("step %d earns %.4g without noise", manifest.steps, result["mean_return"])
