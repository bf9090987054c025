"""Changes the settings of a running learner on this machine."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from robolearn.core.errors import InputError
from robolearn.data.run import Run
from robolearn.wire import control

_SECONDS_TO_ANSWER = 60.0  # it may be starting, with a replay to read back


def tune(run: Run, changes: Mapping[str, Any]) -> str:
    """Return what was changed, in words."""
    if all(run.require().lock(role).holder() is None for role in ("learn", "train")):
        raise InputError(
            f"No learner is running in {run}",
            "Give the settings as flags when you go on with `robolearn train RUN --resume`",
        )
    socket = control.learner_socket(run.id)
    return control.ask_one(socket, "set", json.dumps(changes, default=float), _SECONDS_TO_ANSWER)
