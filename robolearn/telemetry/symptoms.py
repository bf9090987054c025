"""Signs in a robot's steps that it will not learn, each said with what to do about it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from robolearn.core.spec import Array, Box, Spec
from robolearn.core.step import Source, Step

SATURATED_SHARE = 0.9  # of steps
_AT_LIMIT = 0.02  # of an action's range
_ACTIONS_KEPT = 300
_SAME_EPISODES, _SAME_STEPS = 5, 2000  # of either, with one reward and no sign of a task's ending
_FROZEN_STEPS, _PIXELS = 50, 4096
_ROBOTS_WATCHED = 512


class Symptom(TypedDict):
    kind: str
    text: str


class Symptoms:
    """`add` is cheap enough for the answering thread, and `findings` may be called from another."""

    def __init__(self) -> None:
        self._actions: deque[Array] = deque(maxlen=_ACTIONS_KEPT)
        self._reward: float | None = None
        self._has_varied, self._steps, self._endings = False, 0, 0
        self._last_length: int | None = None
        self._pictures: dict[tuple[int, str], tuple[bytes, int]] = {}  # and for how many steps

    def add(self, stream: int, step: Step) -> None:
        if step.applied is None:
            return
        if step.source is Source.POLICY:
            self._actions.append(step.applied)
        if not self._has_varied:
            self._note_reward(step)
        is_moving = len(self._actions) > 1 and step.applied.tobytes() != self._actions[-2].tobytes()
        for name, frame in step.observation.items():
            if frame.ndim == 3:
                self._note_picture((stream, name), frame, is_moving)

    def _note_reward(self, step: Step) -> None:
        """A steady reward still teaches if episodes end sooner or later, as in balancing."""
        self._has_varied = self._reward not in (None, step.reward)
        self._reward, self._steps = step.reward, self._steps + 1
        self._endings += step.is_last and not step.partial
        if step.is_last and step.reward and not step.partial:
            self._has_varied |= self._last_length not in (None, step.index)
            self._last_length = step.index

    def _note_picture(self, key: tuple[int, str], frame: Array, is_moving: bool) -> None:
        pixels = frame.reshape(-1)[:: 1 + frame.size // _PIXELS].tobytes()
        before, steps = self._pictures.pop(key, (b"", 0))
        self._pictures[key] = pixels, steps + is_moving if pixels == before else 0
        if len(self._pictures) > _ROBOTS_WATCHED:
            del self._pictures[next(iter(self._pictures))]

    def findings(self, spec: Spec) -> list[Symptom]:
        found = []
        if not self._has_varied and (self._endings >= _SAME_EPISODES or self._steps >= _SAME_STEPS):
            text = (
                f"The reward never changes: it has been {self._reward:g} for {self._steps:,} steps."
                " Check the task; if success is rare, give --demos or take over"
            )
            found.append(Symptom(kind="constant_reward", text=text))
        if len(actions := self._actions.copy()) == _ACTIONS_KEPT and (
            names := [
                n for n, share in saturation(spec, actions).items() if share > SATURATED_SHARE
            ]
        ):
            text = (
                f"Actions sit at their limits: {', '.join(names)}. Unless that is the skill, widen "
                "the limits, or try --action-penalty or a higher --target-entropy"
            )
            found.append(Symptom(kind="saturated_actions", text=text))
        pictures = self._pictures.copy().items()
        for name in sorted({name for (_, name), (_, n) in pictures if n >= _FROZEN_STEPS}):
            text = (
                f"The camera '{name}' is frozen: its picture stays exactly the same while the "
                "actions change. Check its cable, and that it sees the scene"
            )
            found.append(Symptom(kind="frozen_camera", text=text))
        return found


def saturation(spec: Spec, actions: Sequence[Array]) -> dict[str, float]:
    """Return, for each action, the share of these that are at either of its limits."""
    if not isinstance(space := spec.action, Box) or not len(actions):
        return {}
    low, high = np.array(space.low), np.array(space.high)
    room = np.minimum(np.array(actions) - low, high - np.array(actions))
    shares = ((room <= _AT_LIMIT * (high - low)) & (high > low)).mean(0)
    return dict(zip(action_names(spec), shares.tolist(), strict=True))


def action_names(spec: Spec) -> list[str]:
    return list(spec.action.names) or [f"action {n + 1}" for n in range(spec.action.shape[0])]
