"""The learner's end of `robolearn set`."""

from __future__ import annotations

import json
import logging
from typing import Any

from robolearn.core.errors import InputError
from robolearn.core.plugins import suggestion
from robolearn.core.settings import LIVE
from robolearn.data.run import Run
from robolearn.learn.trainer import Trainer
from robolearn.telemetry.events import EventWriter

log = logging.getLogger(__name__)


class Tuner:
    """Takes all of a command's changes or none, and keeps them for a restart or a resume."""

    def __init__(self, run: Run, trainer: Trainer, events: EventWriter) -> None:
        self._run, self._trainer, self._events = run, trainer, events
        self.tuned: dict[str, Any] = {}

    def __call__(self, verb: str, argument: str) -> str:
        if verb != "set":
            raise InputError(f"A learner cannot '{verb}'", "Use set")
        old, asked = self._trainer.config, json.loads(argument)
        fields = type(old).model_fields
        live = [key for key, field in fields.items() if LIVE in field.metadata]
        for key in asked.keys() - live:
            raise InputError(
                f"'{key}' cannot change while the learner runs"
                if key in fields
                else f"This learner has no setting '{key}'{suggestion(key, live)}",
                f"These can be set: {', '.join(live)}",
            )
        new = old.parse(old.model_dump() | asked)
        changes = new.model_dump(mode="json", include=set(asked))
        self._run.save_settings(self._run.settings() | changes)
        self._trainer.config, self.tuned = new, self.tuned | changes
        before = old.model_dump(mode="json", include=set(asked))
        self._events.emit("set", updates=self._trainer.updates, settings=changes, before=before)
        news = ", ".join(f"{key} from {before[key]} to {value}" for key, value in changes.items())
        log.info("set %s", news)
        return f"set {news}"
