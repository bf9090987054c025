"""`--from-positions`: an arm's observations and actions, from where its joints were.

The recorded goals are of no use for this. They are a leader arm's, which starts elsewhere, runs
ahead, and goes on where the follower is blocked. So each action is the move that the follower made.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.spec import Array, Box
from robolearn.robot.drivers.arm import Arm
from robolearn.tools.datasets.table import ACTION, Rows

log = logging.getLogger(__name__)

_TOO_QUICK = 0.25  # the share of rows that may be beyond the arm's speed, and are slowed to it
_STILL = 5.0  # degrees that a joint may sag or shake while it counts as held
_BEYOND = 10.0  # degrees; a recording rests on the stops, which the arm's range stays short of


class Positions:
    """`stride` is how many of the dataset's rows make a step."""

    def __init__(self, arm: Arm, stride: float) -> None:
        self._arm, self._joints, self._stride = arm, arm.joints, stride
        joints = arm.joints
        self.space = Box(joints.low.tolist(), joints.high.tolist(), joints.units, joints.names)
        self._takes_positions = (arm.settings.control or arm.default_control) == "position"

    def check(self, episodes: Sequence[Array]) -> None:
        """Refuse motion that this arm's actions cannot account for."""
        self._check_held(episodes)
        self._check_speeds(episodes)
        if self._takes_positions:
            poses = np.concatenate(episodes)
            beyond = abs(poses - self._in_range(poses)).max(0)
            if beyond.max() > _BEYOND * self._joints.degree:
                raise InputError(
                    f"The recording takes {self._joints.names[beyond.argmax()]} "
                    f"{beyond.max():.3g} {self._joints.units} beyond this arm's range",
                    "Widen --min-position and --max-position, or check the units",
                )

    def durations(self, poses: Array) -> Array:
        """Return how many steps each move between two rows takes: more, if it is too quick."""
        joints, period = self._joints, self._arm.period
        needed = (abs(np.diff(poses, axis=0)) / (joints.max_speed * period))[:, joints.moving]
        if self._arm.settings.move_tip:
            action = self._arm.spec.action
            assert isinstance(action, Box)
            tips = np.array([joints.tip(pose) for pose in poses])
            needed = np.hstack([needed, abs(np.diff(tips, axis=0)) / action.high[:3]])
        return np.maximum(needed.max(1), 1 / self._stride)

    def steps(self, poses: Array) -> Rows:
        """Return the arm's observations at these poses, one for each tick, and its actions."""
        arm = self._arm
        poses = self._in_range(poses) if self._takes_positions else poses
        speeds = np.diff(poses, axis=0, prepend=poses[:1]) / arm.period
        seen = list(map(arm.observation, poses, speeds))
        actions = np.array(list(map(arm.action_between, poses[:-1], poses[1:])))
        return {name: np.array([each[name] for each in seen]) for name in seen[0]} | {
            ACTION: actions
        }

    def _in_range(self, poses: Array) -> Array:
        """A position that is an action must be one that the arm may be sent to."""
        joints, inside = self._joints, poses.copy()
        inside[:, joints.moving] = np.clip(poses, joints.low, joints.high)[:, joints.moving]
        return inside

    def _check_held(self, episodes: Sequence[Array]) -> None:
        joints = self._joints
        held = np.setdiff1d(np.arange(len(joints.names)), joints.moving)
        travel = np.array([np.ptp(poses, axis=0) for poses in episodes])
        moved = held[travel.max(0)[held] > _STILL * joints.degree]
        if len(moved):
            name, each = joints.names[moved[0]], travel[:, moved[0]]
            wanted = " ".join(joints.names[index] for index in sorted([*joints.moving, *moved]))
            raise InputError(
                f"In episode {each.argmax() + 1}, {name} moves by {each.max():.3g} {joints.units}, "
                "and no action of this arm moves it",
                f"Import and train with --joints {wanted}",
            )
        usual = np.median(np.concatenate(episodes), 0)
        for index in held[abs(usual - joints.home)[held] > _STILL * joints.degree]:
            found = joints.names[index], usual[index], joints.home[index]
            log.warning("%s was held at %.3g, and this arm's --home has it at %.3g", *found)

    def _check_speeds(self, episodes: Sequence[Array]) -> None:
        joints = self._joints
        moves = np.concatenate([np.diff(poses, axis=0) for poses in episodes])
        speeds = abs(moves)[:, joints.moving] * self._stride / self._arm.period
        share = (speeds > 1.1 * joints.max_speed[joints.moving]).any(1).mean()
        if share > _TOO_QUICK:
            enough = np.ceil(np.quantile(speeds.max(1), 0.9))
            cause = f"In {share:.0%} of steps the recorded arm moves faster than this arm may"
            raise InputError(cause, f"Raise --max-speed, to about {enough:g}")
        steps = sum(self.durations(poses).sum() for poses in episodes)
        if (longer := steps * self._stride / len(moves) - 1) > 0.005:
            log.info("moves beyond this arm's speed are slowed, which adds %.0f%%", 100 * longer)
