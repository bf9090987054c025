"""The built-in rewards, the relabelling of stored steps, and the clipping of outliers.

They depend only on what a step stores, so the data layer can recompute them. `robot/rewards.py`
adds those that need a running robot: the user's functions, a reward classifier and success labels.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from robolearn.core.errors import InputError
from robolearn.core.settings import Numbers, Positive, Settings, Share, Weight, flag, plain_key
from robolearn.core.spec import Array, Box, Image, Observation, Spec
from robolearn.core.step import Step

_DARKEST = 45  # Below this sum of red, green and blue, a pixel's hue is mostly noise.
_TIP_TOLERANCE = 0.02  # metres
_JOINT_TOLERANCE = 0.02  # share of the widest joint's range
_FALLOFF = 10  # The reward falls to a quarter at this many tolerances from the goal.
_OUTLIER_RATIO, _TERMINAL_RATIO = 100.0, 10_000.0  # times the largest ordinary reward, or 1
_USUAL_COUNT, _USUAL_SHARE = 3, 0.01  # Outliers that are this common set a new scale.

Level = Annotated[int, Field(ge=0, le=255)]


class GoalSettings(Settings):
    colour: Annotated[list[Level], Field(min_length=3, max_length=3)] | None = None
    """Reward getting this colour large and central in the picture: red, green, blue, to 255."""
    colour_camera: str | None = None
    """The camera to look for it in. The default is the first by name."""
    colour_tolerance: Share = 0.2
    """How far a pixel's shares of red, green and blue may be from the colour's."""
    colour_share: Share = 0.1
    """The share of the picture that the colour must fill, at its centre, for the full reward."""
    joint_goal: Numbers | None = None
    """Reward being near these positions, one for each of the joints that the policy moves."""
    tip_goal: Annotated[list[float], Field(min_length=3, max_length=3)] | None = None
    """Reward the tip for being near this x, y and z, in metres."""
    goal_tolerance: Positive | None = None
    """How near counts as a success. The default is 2 cm, or 2% of the widest joint's range."""
    success_reward: float = 1.0
    """The extra reward for the step on which a success ends the episode."""
    action_penalty: Weight = 0.0
    """The cost of moving at full speed for a step."""
    change_penalty: Weight = 0.0
    """The cost of changing every action by half of its range from one step to the next."""


class Score(NamedTuple):
    reward: float
    success: bool | None  # None if there is no goal


Goal = Callable[[Observation], Score]


class ColourGoal:
    """Gives a reward from 0 to 1 for a colour that is large and central in a camera's frame.

    Pixels are compared by their shares of red, green and blue, which shade changes little.
    """

    def __init__(self, colour: Sequence[int], spec: Spec, settings: GoalSettings) -> None:
        self.camera = plain_key(settings.colour_camera or next(iter(spec.cameras), ""))
        space = spec.observations.get(self.camera)
        if not isinstance(space, Image) or space.channels != 3:
            cause = f"--colour needs a colour camera, and '{self.camera}' is none"
            raise InputError(cause, "Give a --camera, and its name as --colour-camera")
        if sum(colour) < _DARKEST:
            raise InputError(f"The colour {colour} is too dark to find", "Use a brighter target")
        self._shares = np.array(colour, np.float32).reshape(3, 1, 1) / sum(colour)
        self._tolerance = settings.colour_tolerance
        rows, columns = (1 - abs(np.linspace(-1, 1, size + 2)[1:-1]) for size in space.shape[:2])
        centredness = np.outer(rows, columns)
        enough = max(1, round(settings.colour_share * centredness.size))
        self._weights = centredness / np.sort(centredness, None)[-enough:].sum()

    def mask(self, frame: Array) -> Array:
        """Return which pixels have the colour."""
        planes = frame.transpose(2, 0, 1).astype(np.float32, order="C")
        brightness = planes.sum(0)
        difference = abs(planes - self._shares * brightness).max(0)
        return (difference <= self._tolerance * brightness) & (brightness >= _DARKEST)

    def __call__(self, observation: Observation) -> Score:
        covered = float(self._weights[self.mask(observation[self.camera])].sum())
        return Score(min(covered, 1.0), covered >= 1)


class PositionGoal:
    """Gives a reward from 0 to 1 for an observation that is near the setting `key`."""

    def __init__(self, key: str, name: str, spec: Spec, settings: GoalSettings) -> None:
        self._name, self._target = name, np.array(getattr(settings, key))
        space = spec.observations.get(name)
        if not isinstance(space, Box):
            cause = f"{flag(key)} needs the observation '{name}', which this robot does not have"
            raise InputError(cause, f"Use a --reward-function of {', '.join(spec.observations)}")
        if len(self._target) != len(space.low):
            cause = f"{flag(key)} has {len(self._target)} values"
            raise InputError(cause, f"Give {len(space.low)}, one for each of the robot's '{name}'")
        if ((self._target < space.low) | (self._target > space.high)).any():
            ends = f"{np.round(space.low, 2)} to {np.round(space.high, 2)}"
            raise InputError(f"{flag(key)} is out of reach", f"Stay from {ends}")
        widest = np.subtract(space.high, space.low).max()
        default = _TIP_TOLERANCE if key == "tip_goal" else _JOINT_TOLERANCE * widest
        self._tolerance = settings.goal_tolerance or default
        if not 0 < self._tolerance < np.inf:
            raise InputError(f"The robot's '{name}' has no range", "Give --goal-tolerance")

    def __call__(self, observation: Observation) -> Score:
        distance = float(np.linalg.norm(observation[self._name] - self._target)) / self._tolerance
        return Score(1 - float(np.tanh(distance / _FALLOFF)), distance <= 1)


class GoalReward:
    """The sum of the goals' rewards, less the penalties. Success is reaching every goal."""

    def __init__(self, spec: Spec, settings: GoalSettings, positions: str | None) -> None:
        self.settings, self._space = settings, spec.action
        self.goals: list[Goal] = []
        if settings.colour:
            self.goals.append(ColourGoal(settings.colour, spec, settings))
        if settings.joint_goal:
            self.goals.append(PositionGoal("joint_goal", positions or "joints", spec, settings))
        if settings.tip_goal:
            self.goals.append(PositionGoal("tip_goal", "tip", spec, settings))
        is_penalised = settings.action_penalty or settings.change_penalty
        if is_penalised and not isinstance(spec.action, Box):
            raise InputError("Discrete actions have no size to penalise", "Leave out the penalty")

    @classmethod
    def from_definition(cls, spec: Spec, definition: Mapping[str, str]) -> GoalReward:
        """Rebuild the reward that a spec's provenance records."""
        values = {key: json.loads(text) for key, text in GoalSettings.pick(definition).items()}
        positions = json.loads(definition.get("positions", "null"))
        return cls(spec, GoalSettings.parse(values), positions)

    def __call__(self, observation: Observation, action: Array, previous: Array | None) -> Score:
        scores = [goal(observation) for goal in self.goals]
        reward = sum(score.reward for score in scores) - self._penalty(action, previous)
        return Score(reward, all(score.success for score in scores) if scores else None)

    def _penalty(self, action: Array, previous: Array | None) -> float:
        settings, space, cost = self.settings, self._space, 0.0
        if not isinstance(space, Box):
            return cost
        if settings.action_penalty:
            fastest = np.maximum(np.abs(space.low), np.abs(space.high))
            cost += settings.action_penalty * _mean_square(action, fastest)
        if settings.change_penalty and previous is not None:
            half = np.subtract(space.high, space.low) / 2
            cost += settings.change_penalty * _mean_square(action - previous, half)
        return cost


class Relabeller:
    """Replaces the built-in part of stored rewards, and keeps what the robot itself added.

    With `keep_success`, the stored successes ended episodes or came from outside the goals, so
    they stay as they are, and only their bonus changes.
    """

    def __init__(self, old: GoalReward, new: GoalReward, keep_success: bool) -> None:
        self._old, self._new, self._keep_success = old, new, keep_success
        self._previous_actions: dict[int, Array | None] = {}

    def __call__(self, session: int, step: Step) -> Step:
        """Relabel a step. The change penalty needs each session's steps in order."""
        old, new, previous = self._old, self._new, self._previous_actions.get(session)
        self._previous_actions[session] = step.applied
        if step.applied is None:
            return step
        was, now = (each(step.observation, step.applied, previous) for each in (old, new))
        reward, success = step.reward - was.reward + now.reward, step.success
        if self._keep_success and step.terminated and step.success:
            reward += new.settings.success_reward - old.settings.success_reward
        if not self._keep_success and (old.goals or new.goals):
            success = now.success
        return replace(step, reward=reward, success=success)


class RewardClipper:
    """Clips outliers, because a single glitch can set the scale of the whole value function.

    It tracks the scale of a task's rewards, so it must be given every reward, in order.
    """

    def __init__(self) -> None:
        self._largest, self._count = 1.0, 0
        self.outliers = 0  # since the scale last changed because of them

    def clip_step(self, step: Step) -> Step:
        reward = self.clip(step.reward, step.ends_task) if step.is_transition else step.reward
        return step if reward == step.reward else replace(step, reward=reward)

    def clip(self, reward: float, ends_task: bool = False) -> float:
        """Return `reward`, clipped to the largest ordinary size if it is an outlier.

        A terminal reward may be far larger than the others. If outliers keep coming, they are the
        task's real scale and are no longer clipped.
        """
        self._count += 1
        if abs(reward) > self._largest * (_TERMINAL_RATIO if ends_task else _OUTLIER_RATIO):
            self.outliers += 1
            if self.outliers < max(_USUAL_COUNT, _USUAL_SHARE * self._count):
                return math.copysign(self._largest, reward)
            self.outliers = 0
        self._largest = max(self._largest, abs(reward))
        return reward


def _mean_square(values: Array, scale: Array) -> float:
    return float(np.square(values / np.where(scale > 0, scale, 1)).mean())
