"""Checks whether a policy, or stored experience, fits a robot, and converts steps to fit.

Harmless changes pass: a camera's size, a range in known units, a recalibration within the joints'
backlash, and a reward that can be recomputed. Any other change is refused with an error that
names it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Annotated, Literal, NamedTuple

import numpy as np
import PIL.Image
from pydantic import Field

from robolearn.core.errors import InputError
from robolearn.core.rewards import GoalReward, GoalSettings, Relabeller
from robolearn.core.settings import AS_WORDS, Settings, flag
from robolearn.core.spec import Array, Box, Crop, Discrete, Image, Space, Spec
from robolearn.core.step import Step

_JOINT_TOLERANCE = 3.0  # degrees: a hobby servo's backlash, and the error of calibrating by hand
_CROP_TOLERANCE = 0.01  # of a frame's height
_TARGETS = ("colour", "joint_goal", "tip_goal")
# The task stays the same when a person marks the demonstrations and a classifier takes over later.
_SUCCESS_DETECTORS = ("key_reward", "classifier", "success_function")


class AcceptSettings(Settings):
    accept_changes: Annotated[list[Literal["joints", "cameras", "reward"]], AS_WORDS] = Field([])
    """Use checkpoints and experience although these have changed since they were made."""


class _Change(NamedTuple):
    cause: str
    remedy: str


def check_policy(robot: Spec, trained_on: Spec, context: str) -> None:
    """Raise unless the policy fits. The reward does not matter, nor does a simulator's rate."""
    if robot.simulated:
        trained_on = replace(trained_on, period=robot.period)
    _refuse(context, *_interface_changes(robot, trained_on))


def check_experience(robot: Spec, stored: Spec, context: str) -> None:
    """Raise unless the stored steps fit the robot, or can be converted to fit it."""
    changes = _reward_changes(robot, stored, may_recompute=True)
    _refuse(context, *_interface_changes(robot, stored), *changes)


def check_peer(robot: Spec, other: Spec, context: str) -> None:
    """Raise unless two robots can share one stream of steps, in which nothing is converted."""
    changes = _reward_changes(robot, other, may_recompute=False)
    _refuse(context, *_interface_changes(robot, other), *changes)
    for name, image in robot.cameras.items():
        if image != other.cameras[name]:
            _refuse(context, _other_size(name, image, other.cameras[name]))


def accepting(spec: Spec, *parts: str) -> Spec:
    """Return `spec` with changes to those parts accepted, as `--accept-changes` does."""
    provenance = replace(spec.provenance, accepted=[*spec.provenance.accepted, *parts])
    return replace(spec, provenance=provenance)


def continued(run: Spec, robot: Spec) -> Spec:
    """Return a run's spec after `robot` has joined it. The spaces stay, as the network needs.

    Joints and cameras keep their first values unless accepted, so small changes cannot add up.
    """
    old, new = run.provenance, robot.provenance
    joints, crops = {**new.joints, **old.joints}, {**new.cameras, **old.cameras}
    if "joints" in new.accepted:
        joints = {**old.joints, **new.joints}
    if "cameras" in new.accepted:
        crops = {**old.cameras, **new.cameras}
    accepted = [*old.accepted, *new.accepted]
    merged = replace(old, joints=joints, cameras=crops, reward=new.reward or old.reward)
    simulated = run.simulated and robot.simulated
    return replace(run, simulated=simulated, provenance=replace(merged, accepted=accepted))


def can_recompute(old: Mapping[str, str], new: Mapping[str, str]) -> bool:
    """Return whether the built-in goal reward has changed, and can be separated from the rest."""
    is_known = bool(old and new) and "reward_function" not in old
    return is_known and GoalSettings.pick(old) != GoalSettings.pick(new)


def has_success_detector(reward: Mapping[str, str]) -> bool:
    """Return whether success depends on more than the goals and the last observation."""
    return any(key in reward for key in (*_SUCCESS_DETECTORS, "success_ends"))


def _refuse(context: str, *changes: _Change) -> None:
    if changes:
        raise InputError(f"{context}: here, {changes[0].cause}", changes[0].remedy)


def _interface_changes(here: Spec, there: Spec) -> Iterator[_Change]:
    same_robot = "Use the robot and the settings that it was made with, or start a new run"
    if here.observations.keys() != there.observations.keys():
        cause = f"observations are {list(here.observations)}, not {list(there.observations)}"
        yield _Change(cause, same_robot)
        return
    for name, space in here.observations.items():
        if found := _difference(f"observations.{name}", space, there.observations[name]):
            yield _Change(found, same_robot)
            return
    if found := _difference("action", here.action, there.action):
        yield _Change(found, same_robot)
    if _takes_positions(here) != _takes_positions(there):
        kinds = ["moves", "positions"][:: -1 if _takes_positions(here) else 1]
        yield _Change("actions are {}, not {}".format(*kinds), "Give the --control that it had")
    if not math.isclose(here.period, there.period, rel_tol=1e-6):
        cause = f"period is {here.period:g}, not {there.period:g}"
        yield _Change(cause, f"Give --period {there.period:g}, or start a new run")
    if "joints" not in here.provenance.accepted:
        yield from _joint_changes(here, there)
    if "cameras" not in here.provenance.accepted:
        yield from _camera_changes(here, there)


def _difference(name: str, mine: Space, theirs: Space) -> str | None:
    if type(mine) is not type(theirs):
        return f"{name} is {type(mine).__name__}, not {type(theirs).__name__}"
    if isinstance(mine, Image):
        compared = ["channels"]
    elif mine.shape != theirs.shape:
        return f"{name}.shape is {mine.shape}, not {theirs.shape}"
    elif isinstance(mine, Box) and (mine.units or mine.names):
        compared = ["names", "units"]
    else:  # only the range tells what such numbers are
        compared = [each.name for each in reversed(fields(mine))]
    for key in compared:
        if (this := getattr(mine, key)) != (that := getattr(theirs, key)):
            return f"{name}.{key} is {_brief(this)}, not {_brief(that)}"
    return None


def _takes_positions(spec: Spec) -> bool:
    """Deltas and positions have the same units, but only positions have the joints' range."""
    return spec.action == spec.observations.get("joints")


def _joint_changes(here: Spec, there: Spec) -> Iterator[_Change]:
    remedy = (
        "Put the earlier calibration back with `robolearn calibrate --config CONFIG --restore "
        "FILE`. If the same numbers still mean the same pose, as on another arm or after "
        "remounting a servo, give --accept-changes joints. Or start a new run"
    )
    mine, theirs, moved = here.provenance.joints, there.provenance.joints, []
    for name in sorted(mine.keys() & theirs.keys()):
        zero, scale = np.subtract(mine[name], theirs[name])
        apart = max(abs((zero + scale * value + 180) % 360 - 180) for value in (0, 100))
        if apart > _JOINT_TOLERANCE:
            moved.append(f"{name} by {apart:.0f}°")
    if moved:
        yield _Change(f"the calibration has moved {', '.join(moved)}", remedy)


def _camera_changes(here: Spec, there: Spec) -> Iterator[_Change]:
    for name, image in here.cameras.items():
        other = there.cameras[name]
        mine, theirs = here.provenance.cameras.get(name), there.provenance.cameras.get(name)
        if mine is None or theirs is None:  # then only the proportions tell
            skew = abs(image.height * other.width - other.height * image.width)
            if skew > max(*image.shape, *other.shape) / 2:  # more than rounding explains
                yield _other_size(name, image, other)
        elif abs(np.subtract(mine, theirs)).max() > _CROP_TOLERANCE:
            yield _Change(
                f"the camera '{name}' shows {_describe_crop(mine)}, not {_describe_crop(theirs)}",
                "Give the --camera-crop and the camera that it had. If the view is the same, give "
                "--accept-changes cameras. Or start a new run",
            )


def _other_size(name: str, image: Image, other: Image) -> _Change:
    cause = f"observations.{name}.shape is {image.shape}, not {other.shape}"
    return _Change(cause, f"Send its frames {other.width} wide and {other.height} high")


def _describe_crop(crop: Crop) -> str:
    return "{2:.2f} by {3:.2f} frame heights from ({0:.2f}, {1:.2f})".format(*crop)


def _reward_changes(here: Spec, there: Spec, may_recompute: bool) -> Iterator[_Change]:
    new, old = here.provenance.reward, there.provenance.reward
    if not (new and old) or "reward" in here.provenance.accepted:
        return
    harmless = {key for key in (*_SUCCESS_DETECTORS, "robot") if (key in old) != (key in new)}
    if any(key in old or key in new for key in _SUCCESS_DETECTORS):
        harmless.add("success_ends")
    if may_recompute and can_recompute(old, new):
        detected = {key for key in _TARGETS if key in old and has_success_detector(old)}
        harmless |= {*GoalSettings.model_fields, "positions"} - detected
    for key in sorted((old.keys() | new.keys()) - harmless):
        if old.get(key) != new.get(key):
            setting, _, argument = key.partition(".")
            name = f"{flag(setting)} {argument}".strip()
            yield _Change(
                f"the reward has another definition: {name} is {new.get(key, 'not set')}, "
                f"and was {old.get(key, 'not set')}",
                "Set it as it was. If the stored rewards and successes are still right, give "
                "--accept-changes reward. Or start a new run",
            )


def _brief(value: object) -> str:
    if isinstance(value, tuple):
        return np.array2string(np.array(value), precision=6, threshold=16, separator=", ")
    return repr(value)


def resized(step: Step, spec: Spec) -> Step:
    """Return `step` with its frames at the sizes of `spec`."""
    frames = {
        name: _resize(step.observation[name], space)
        for name, space in spec.observations.items()
        if isinstance(space, Image) and step.observation[name].shape != space.shape
    }
    return replace(step, observation={**step.observation, **frames}) if frames else step


def _resize(frame: Array, to: Image) -> Array:
    picture = PIL.Image.fromarray(frame if to.channels == 3 else frame[..., 0])
    sized = picture.resize((to.width, to.height), PIL.Image.Resampling.BILINEAR)
    return np.asarray(sized).reshape(to.shape)


def within(action: Array, space: Box | Discrete) -> Array:
    """Clip an action to the robot's range, which may be narrower than the policy's."""
    if isinstance(space, Discrete):
        return action
    return np.minimum(np.maximum(action, space.low), space.high, dtype=np.float32)


class Conversion:
    """Resizes and relabels steps that were stored under `source`, so that they fit `target`."""

    def __init__(self, source: Spec, target: Spec) -> None:
        self._target, self._relabel = target, None
        old, new = source.provenance.reward, target.provenance.reward
        if can_recompute(old, new):
            before, after = (GoalReward.from_definition(source, each) for each in (old, new))
            self._relabel = Relabeller(before, after, keep_success=has_success_detector(old))

    def __call__(self, session: int, step: Step) -> Step:
        """Convert a step. Each session's steps must come in order."""
        return resized(self._relabel(session, step) if self._relabel else step, self._target)
