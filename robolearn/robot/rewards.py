"""A task's reward and success, from every source that a running robot has.

`TaskReward` combines the built-in rewards of `core/rewards.py` with the user's functions, a reward
classifier and a person's success labels. `reward_definition` records all of that in the spec.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
import json
import textwrap
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from robolearn.core.compatibility import accepting
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.interfaces import Reading
from robolearn.core.redaction import redact
from robolearn.core.rewards import GoalReward, GoalSettings
from robolearn.core.settings import read_assignments
from robolearn.core.spec import Array, Limits, Observation, Spec
from robolearn.policy.classifier import Classifier
from robolearn.robot.settings import DriverSettings

REACTION_TIME = 0.5  # seconds for a person to see what happened and press a key
_GYMNASIUM_ARGUMENTS = ("max_episode_steps", "render_mode")  # These do not affect the reward.
_CONSTANTS = (int, float, str, list, tuple, dict, np.ndarray, np.generic)


class TaskReward:
    """Computes each step's reward, and decides whether the episode ends in success or failure."""

    def __init__(self, spec: Spec, limits: Limits, settings: DriverSettings) -> None:
        self._settings, self._built_in = settings, GoalReward(spec, settings, limits.positions)
        self.goals = self._built_in.goals
        self._reward_function = settings.load_function("reward_function")
        self._success_function = settings.load_function("success_function")
        if settings.action_penalty and limits.control == "position":
            cause = "--action-penalty would pull every joint's position to zero"
            raise InputError(cause, "Use --change-penalty")
        self._previous_action: Array | None = None
        self.labels = SuccessLabels() if settings.key_reward else None
        self.classifier = RewardClassifier(spec, settings) if settings.classifier else None

    @property
    def is_defined(self) -> bool:
        """Whether anything can give a positive reward."""
        has_bonus = self._success_function and self._settings.success_ends
        return any([self.goals, self._reward_function, has_bonus, self.labels, self.classifier])

    def reset(self) -> None:
        self._previous_action = None

    def score(self, reading: Reading, observation: Observation, action: Array) -> Reading:
        """Add the built-in reward to the robot's own, then apply the user's functions."""
        built_in = self._built_in(observation, action, self._previous_action)
        self._previous_action = action
        reward = reading.reward + built_in.reward
        success = reading.success if built_in.success is None else built_in.success
        if self._success_function:
            success = bool(self._success_function(observation))
        if self._reward_function:
            reward = self._reward_function(observation, action, reward)
        return replace(reading, reward=reward, success=success)

    def terminate_on_outcome(
        self, reading: Reading, observation: Observation, stop_robot: Callable[[], None]
    ) -> Reading:
        """End the episode at a success or a label. A person's label overrides all else."""
        detected = self.classifier is not None and self.classifier.detects_success(observation)
        success = True if detected or (reading.success and self._settings.success_ends) else None
        if (self.classifier or self.labels) and not reading.terminated:
            reading = replace(reading, success=bool(reading.success))
        if self.labels:
            if is_over := bool(success or reading.terminated or reading.truncated):
                stop_robot()  # It must not keep moving while we wait for a late label.
            label = self.labels.take(is_over)
            success = success if label is None else label
        if success is None:
            return reading
        reward = reading.reward + success * self._settings.success_reward
        return replace(reading, reward=reward, terminated=True, truncated=False, success=success)

    def close(self) -> None:
        if self.classifier:
            self.classifier.close()


class RewardClassifier:
    """Runs the success classifier in a thread, so that the control loop never waits for it.

    A frame's result is collected one tick later. Only in lockstep does that tick wait for it.
    """

    def __init__(self, spec: Spec, settings: DriverSettings) -> None:
        self._classifier = Classifier.load(Path(settings.classifier or "").expanduser())
        self._classifier.check(accepting(spec, *settings.accept_changes))
        self._threshold = settings.classifier_threshold or self._classifier.threshold
        self._frames_needed = settings.classifier_frames
        self._is_lockstep = settings.pace == "lockstep"
        self._thread = ThreadPoolExecutor(1)
        self.reset()

    def reset(self) -> None:
        self._probability: Future[float] | None = None
        self._streak = 0

    def detects_success(self, observation: Observation) -> bool:
        """Submit a frame, and return whether enough of the earlier ones in a row showed success."""
        if self._probability is not None:
            if not (self._is_lockstep or self._probability.done()):
                return False
            self._streak = self._streak + 1 if self._probability.result() >= self._threshold else 0
        self._probability = self._thread.submit(self._classifier.chance, observation)
        return self._streak >= self._frames_needed

    def close(self) -> None:
        self._thread.shutdown()


class SuccessLabels:
    """Passes a person's success or failure label from another thread to the right episode.

    People react late. A label still counts just after its episode's end, and one that comes just
    after a start is refused, because it was meant for the episode before.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._started: float | None = None
        self._label: bool | None = None

    def open(self) -> None:
        """Start to accept a label, unless this episode has already done so."""
        if self._started is None:
            self._started = time.monotonic()

    def close(self) -> None:
        with self._changed:
            self._started = self._label = None

    def put(self, success: bool) -> str:
        with self._changed:
            if self._started is None or time.monotonic() < self._started + REACTION_TIME:
                remedy = f"Mark it while it runs, or up to {REACTION_TIME:g} s after its end"
                raise RobolearnError("The mark came too late for its episode", remedy)
            self._label = success
            self._changed.notify()
        return f"marked as a {'success' if success else 'failure'}"

    def take(self, is_over: bool) -> bool | None:
        """Return the episode's label, if it has one. If the episode is over, wait a moment."""
        with self._changed:
            if is_over:
                self._changed.wait_for(lambda: self._label is not None, REACTION_TIME)
            label = self._label
            if is_over or label is not None:
                self.close()
        return label


def reward_definition(settings: DriverSettings, limits: Limits) -> dict[str, str]:
    """Describe all that the reward depends on, so that a later run can detect a change."""
    found = settings.model_dump(include=set(GoalSettings.model_fields), exclude_none=True)
    found |= {key: True for key in ("key_reward", "success_ends") if getattr(settings, key)}
    arguments = read_assignments(settings.env_arg).items()
    found |= {f"env_arg.{key}": arg for key, arg in arguments if key not in _GYMNASIUM_ARGUMENTS}
    name = settings.robot.lower()
    if ":" not in name.removeprefix("gym:"):  # The name of a user's class says little of its code.
        found["robot"] = name
    if settings.classifier:
        found["classifier"] = _digest(Path(settings.classifier).expanduser().read_bytes())
    for key in ("reward_function", "success_function"):
        if function := settings.load_function(key):
            found[key] = _digest(_source(function, set()).encode())
    if settings.joint_goal:
        found["positions"] = settings.positions or limits.positions or "joints"
    return {
        key: redact(json.dumps(value, sort_keys=True, default=repr)) for key, value in found.items()
    }


def _source(function: Callable[..., Any], visited: set[object]) -> str:
    """Return a function's source without comments, and the constants and helpers it uses."""
    visited.add(function)
    parts = [getattr(function, "__name__", type(function).__name__)]
    with suppress(OSError, TypeError, SyntaxError):  # Without source, only its name counts.
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        parts, module = [ast.unparse(tree)], getattr(function, "__globals__", {})
        for name in sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}):
            value = module.get(name)
            if inspect.isfunction(value) and value.__globals__ is module and value not in visited:
                parts.append(_source(value, visited))
            elif isinstance(value, _CONSTANTS):
                parts.append(json.dumps(value, default=_as_json))
    return "\n".join(parts)


def _as_json(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else type(value).__name__


def _digest(data: bytes) -> str:
    return f"version {hashlib.sha256(data).hexdigest()[:8]}"
