"""What an arm's action means. Each kind turns it into speeds of all joints, and those back."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from robolearn.core.spec import Array, Box, Control, Limits
from robolearn.robot.drivers.kinematics import REACHING, Joints

_TIP_SPEED = 0.1  # m/s
_DAMPING = 0.01  # m; keeps joint speeds finite where the arm is stretched out
_DRAW_BACK = 0.002  # m a step that a moving tip is led back into the workspace
_TILT_WEIGHT = 0.03  # m of the tip's error that count as much as a radian of its tilt's


class ActionMode(ABC):
    space: Box
    limits: Limits  # only what the fallback needs: the arm's own guard has the rest

    @abstractmethod
    def speeds(self, action: Array, pose: Array) -> Array: ...

    @abstractmethod
    def action(self, speeds: Array, pose: Array) -> Array: ...


class JointActions(ActionMode):
    """A speed, a move for each tick or a position, for each joint that the policy moves."""

    def __init__(self, joints: Joints, control: Control, period: float) -> None:
        self._moving, self._is_absolute = joints.moving, control == "position"
        self._stride = 1.0 if control == "velocity" else period
        fastest = joints.max_speed[self._moving]
        if self._is_absolute:
            self.space = joints.range
            self.limits = Limits(control, "joints", max_speed=fastest.tolist())
        else:
            most, units = fastest * self._stride, joints.units + "/s" * (control == "velocity")
            self.space = Box((-most).tolist(), most.tolist(), units, joints.range.names)
            self.limits = Limits(control)

    def speeds(self, action: Array, pose: Array) -> Array:
        speeds = np.zeros(len(pose))
        speeds[self._moving] = (action - self._is_absolute * pose[self._moving]) / self._stride
        return speeds

    def action(self, speeds: Array, pose: Array) -> Array:
        return (speeds * self._stride + self._is_absolute * pose)[self._moving]


class TipActions(ActionMode):
    """A move of the tip in x, y and z, then one of each further joint that the policy moves.

    The gripper keeps the tilt that it has at home, as far as it can reach so.
    """

    def __init__(self, joints: Joints, period: float) -> None:
        self._joints, self._period = joints, period
        self._others = joints.moving[joints.moving >= REACHING]
        most = period * np.array([*[_TIP_SPEED] * 3, *joints.max_speed[self._others]])
        names = [*"xyz", *(joints.names[index] for index in self._others)]
        self.space, self.limits = Box((-most).tolist(), most.tolist(), names=names), Limits("delta")

    def speeds(self, action: Array, pose: Array) -> Array:
        joints, tip, tilting = self._joints, self._joints.tip(pose), np.array([0.0, 1, 1, 1])
        target = np.clip(tip + action[:3], *joints.box_around(tip, _DRAW_BACK * action[:3].any()))
        rows = np.vstack([joints.jacobian(pose)[:, :REACHING], _TILT_WEIGHT * tilting])
        tilt = np.clip(tilting @ (joints.home - pose)[:REACHING] * joints.radians, -0.02, 0.02)
        wanted = np.append(target - tip, _TILT_WEIGHT * tilt * action[:3].any())
        solve = np.linalg.solve(rows.T @ rows + _DAMPING**2 * np.eye(REACHING), rows.T)
        move = np.zeros(len(pose))
        move[:REACHING] = solve @ wanted / joints.radians
        # Joints move the tip in arcs. Without this correction it would drift through a wall.
        move[:REACHING] += solve[:, :3] @ (target - joints.tip(pose + move)) / joints.radians
        speeds = joints.slowed(move / self._period)
        speeds[self._others] = action[3:] / self._period
        return speeds

    def action(self, speeds: Array, pose: Array) -> Array:
        move = speeds * self._period
        moved = [*(self._joints.tip(pose + move) - self._joints.tip(pose)), *move[self._others]]
        return np.clip(moved, self.space.low, self.space.high)
