"""Writes down how a robot's reward is defined, so that a change to it can be noticed."""

from __future__ import annotations

import ast
import hashlib
import inspect
import json
import textwrap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from robolearn.core.goals import GoalSettings
from robolearn.core.interfaces import Robot
from robolearn.core.redaction import redact
from robolearn.core.settings import read_assignments
from robolearn.core.spec import Provenance
from robolearn.robot.settings import DriverSettings
from robolearn.robot.tasks.functions import find_function

_NOT_OF_THE_REWARD = ("max_episode_steps", "render_mode")  # Gymnasium's own arguments


def provenance(robot: Robot, settings: DriverSettings) -> Provenance:
    """Add to what the robot declares."""
    own, definition = robot.spec.provenance, _reward_definition(settings)
    if settings.joint_goal:
        definition["positions"] = settings.positions or robot.limits.positions or "joints"
    reward = {
        key: redact(json.dumps(value, sort_keys=True, default=repr))
        for key, value in definition.items()
    }
    return replace(own, reward=reward, accepted=settings.accept_changes)


def _reward_definition(settings: DriverSettings) -> dict[str, Any]:
    found = settings.model_dump(include=set(GoalSettings.model_fields), exclude_none=True)
    found |= {key: True for key in ("key_reward", "success_ends") if getattr(settings, key)}
    arguments = read_assignments(settings.env_arg).items()
    found |= {f"env_arg.{key}": value for key, value in arguments if key not in _NOT_OF_THE_REWARD}
    name = settings.robot.lower()
    if ":" not in name.removeprefix("gym:"):  # the name of a user's class says little of its code
        found["robot"] = name
    if settings.classifier:
        found["classifier"] = _digest(Path(settings.classifier).expanduser().read_bytes())
    for key in ("reward_function", "success_function"):
        if function := find_function(key, settings):
            found[key] = _digest(_code(function, set()).encode())
    return found


def _code(function: Callable[..., Any], seen: set[object]) -> str:
    """Return its code without comments, with the constants and helpers that its module gives it."""
    seen.add(function)
    parts = [getattr(function, "__name__", type(function).__name__)]
    with suppress(OSError, TypeError, SyntaxError):  # it has no source, and only its name counts
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        parts, known = [ast.unparse(tree)], getattr(function, "__globals__", {})
        for name in sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}):
            value = known.get(name)
            if inspect.isfunction(value) and value.__globals__ is known and value not in seen:
                parts.append(_code(value, seen))
            elif isinstance(
                value, int | float | str | list | tuple | dict | np.ndarray | np.generic
            ):
                parts.append(json.dumps(value, default=_plain))
    return "\n".join(parts)


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else type(value).__name__


def _digest(data: bytes) -> str:
    return f"version {hashlib.sha256(data).hexdigest()[:8]}"
