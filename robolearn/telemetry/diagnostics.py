"""Diagnostics: the findings of a check, and the signs in a robot's steps that it may not learn."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from robolearn.core.compatibility import resized
from robolearn.core.errors import RobolearnError
from robolearn.core.interfaces import Policy
from robolearn.core.rewards import RewardClipper
from robolearn.core.spec import Array, Box, Spec
from robolearn.core.step import Source, Step

SATURATED_SHARE = 0.9  # of steps
_AT_LIMIT = 0.02  # of an action's range
_ACTIONS_KEPT = 300
_SAME_EPISODES, _SAME_STEPS = 5, 2000  # a reward is constant if it lasts for either of these
_FROZEN_STEPS, _PIXELS = 50, 4096
UNFAMILIAR_STARTS = 3  # in a row
_MAX_CAMERAS = 512  # over all robots
_MIN_REWARDS = 10  # the first few rewards of a large-scale task look like outliers too

_Messages = list[str] | None  # None means that it is too early to tell


class Diagnosis(TypedDict):
    kind: str
    text: str


class RobotDiagnostics:
    """`add` is cheap enough for the server's hot path. Another thread may call `findings`."""

    def __init__(self, earlier: Sequence[Diagnosis] = (), largest_reward: float = 0.0) -> None:
        """Resume from a run's `earlier` findings and its largest reward that was no outlier."""
        self._earlier, self.largest_reward = earlier, largest_reward
        self._clipper, self._rewards = RewardClipper(), 0
        self._outlier: tuple[float, float, int] | None = None  # raw, clipped, step
        self._changing: set[str] = set()  # cameras whose frame has changed at least once
        self._actions: deque[Array] = deque(maxlen=_ACTIONS_KEPT)
        self._reward: float | None = None
        self._has_varied, self._steps, self._episodes = False, 0, 0
        self._last_length: int | None = None
        self._frames: dict[tuple[int, str], tuple[bytes, int]] = {}  # pixels, steps unchanged
        self._starts: deque[Step] = deque(maxlen=UNFAMILIAR_STARTS)

    def add(self, stream: int, step: Step, steps: int = 0) -> None:
        """Check one step. `steps` is the run's number of transitions, including this one."""
        if step.applied is None:
            self._starts.append(step)
            return
        if step.source is Source.POLICY:
            self._actions.append(step.applied)
        if not self._has_varied:
            self._check_reward(step)
        self._check_outlier(step, steps)
        is_moving = len(self._actions) > 1 and step.applied.tobytes() != self._actions[-2].tobytes()
        for name, frame in step.observation.items():
            if frame.ndim == 3:
                self._check_frame((stream, name), frame, is_moving)

    def _check_reward(self, step: Step) -> None:
        """A constant reward is still informative if episode lengths vary, as in CartPole."""
        self._has_varied = self._reward not in (None, step.reward)
        self._reward, self._steps = step.reward, self._steps + 1
        self._episodes += step.is_last and not step.partial
        if step.is_last and step.reward and not step.partial:
            self._has_varied |= self._last_length not in (None, step.index)
            self._last_length = step.index

    def _check_outlier(self, step: Step, steps: int) -> None:
        clipped, size = self._clipper.clip(step.reward, step.ends_task), abs(step.reward)
        self._rewards += 1
        if clipped == step.reward:
            self.largest_reward = max(self.largest_reward, size)
        elif size > max(self.largest_reward, abs(self._outlier[0]) if self._outlier else 0):
            self._outlier = step.reward, clipped, steps
        if not self._clipper.outliers:  # the large rewards turned out to be normal for this task
            self._outlier = None

    def _check_frame(self, key: tuple[int, str], frame: Array, is_moving: bool) -> None:
        pixels = frame.reshape(-1)[:: 1 + frame.size // _PIXELS].tobytes()
        before, steps = self._frames.pop(key, (b"", 0))
        self._frames[key] = pixels, steps + is_moving if pixels == before else 0
        if before not in (b"", pixels):
            self._changing.add(key[1])
        if len(self._frames) > _MAX_CAMERAS:
            del self._frames[next(iter(self._frames))]

    def findings(self, spec: Spec | None, policy: Policy | None = None) -> list[Diagnosis]:
        """Return the findings. Earlier ones remain until there are enough steps to check again."""
        messages = {
            "constant_reward": self._constant_reward(),
            "outlier_reward": self._outlier_reward(),
            "saturated_actions": self._saturated_actions(spec),
            "frozen_camera": self._frozen_cameras(),
            "changed_view": self._changed_views(policy),
        }
        found = [each for each in self._earlier if messages.get(each["kind"], []) is None]
        for kind, texts in messages.items():
            found += [Diagnosis(kind=kind, text=text) for text in texts or ()]
        return found

    def _constant_reward(self) -> _Messages:
        if self._has_varied:
            return []
        if self._episodes < _SAME_EPISODES and self._steps < _SAME_STEPS:
            return None
        return [
            f"The reward never changes: it has been {self._reward:g} for {self._steps:,} steps."
            " Check the task; if success is rare, give --demos or take over"
        ]

    def _outlier_reward(self) -> _Messages:
        if (outlier := self._outlier) is None or self._rewards < _MIN_REWARDS:
            return None
        reward, clipped, steps = outlier
        return [
            f"A reward of {reward:g} at step {steps:,} is far out of scale with the others, so "
            f"learning takes it as {clipped:.3g}. Look for a glitch in the reward or its sensor"
        ]

    def _saturated_actions(self, spec: Spec | None) -> _Messages:
        if spec is None or len(actions := self._actions.copy()) < _ACTIONS_KEPT:
            return None
        names = [n for n, share in saturation(spec, actions).items() if share > SATURATED_SHARE]
        text = (
            f"Actions sit at their limits: {', '.join(names)}. Unless that is the skill, widen "
            "the limits, or try --action-penalty or a higher --target-entropy"
        )
        return [text] if names else []

    def _frozen_cameras(self) -> _Messages:
        frames = self._frames.copy().items()
        frozen = {name for (_, name), (_, steps) in frames if steps >= _FROZEN_STEPS}
        if not frozen and not (frames and all(name in self._changing for (_, name), _ in frames)):
            return None
        return [
            f"The camera '{name}' is frozen: its picture stays exactly the same while the "
            "actions change. Check its cable, and that it sees the scene"
            for name in sorted(frozen)
        ]

    def _changed_views(self, policy: Policy | None) -> _Messages:
        if policy is None or len(starts := self._starts.copy()) < UNFAMILIAR_STARTS:
            return None
        return changed_views(policy, starts)


def changed_views(policy: Policy, starts: Iterable[Step]) -> list[str]:
    """Warn of each camera that looks unfamiliar at all of these episodes' starts."""
    found = [set(policy.unfamiliar_cameras(resized(step, policy.spec))) for step in starts]
    return [
        f"The view of the camera '{name}' has changed since training. Put the camera and the scene "
        "back as they were, or go on training in the new view"
        for name in sorted(set.intersection(*found))
    ]


def saturation(spec: Spec, actions: Sequence[Array]) -> dict[str, float]:
    """Return, for each action dimension, the share of `actions` that are at a limit."""
    if not isinstance(space := spec.action, Box) or not len(actions):
        return {}
    low, high = np.array(space.low), np.array(space.high)
    margin = np.minimum(np.array(actions) - low, high - np.array(actions))
    shares = ((margin <= _AT_LIMIT * (high - low)) & (high > low)).mean(0)
    return dict(zip(action_names(spec), shares.tolist(), strict=True))


def action_names(spec: Spec) -> list[str]:
    return list(spec.action.names) or [f"action {n + 1}" for n in range(spec.action.shape[0])]


class Finding(NamedTuple):
    """The result of one check, as `check` and `doctor` print it."""

    level: Literal["ok", "note", "wrong"]
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.level:7}{self.text}" + (f"\n{'':7}{self.remedy}" if self.remedy else "")


def expect(holds: object, good: str, bad: str, remedy: str) -> Finding:
    return Finding("ok", good) if holds else Finding("wrong", bad, remedy)


def failure(error: RobolearnError) -> Finding:
    return Finding("wrong", error.cause, error.remedy)
