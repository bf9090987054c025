"""Converts steps and actions between specs that `core/compatibility.py` finds compatible."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import PIL.Image

from robolearn.core.compatibility import can_recompute, has_success_detector
from robolearn.core.rewards import GoalReward, Relabeller
from robolearn.core.spec import Array, Box, Discrete, Image, Spec
from robolearn.core.step import Step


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
