"""Motion planning for an arm's resets, which keeps the tip inside the workspace.

Where the straight line of joint positions leaves it, the search is RRT-Connect with each step
projected back into the box (Berenson et al., 2009), and the result is shortened to a few lines.
A tip that starts outside never gets further past any wall than it has been.
"""

from __future__ import annotations

import math

import numpy as np

from robolearn.core.spec import Array
from robolearn.robot.drivers.kinematics import REACHING, Joints

_STEP, _CHECK = 3.0, 1.0  # degrees between a tree's poses, and between those checked on a line
_TOLERANCE = 0.0004  # m that a line may bulge through a wall
_CLEARANCE = 0.004  # m that a detour's corners keep from the walls, since arms cut corners
_INSET = 0.0002  # m inside a wall that a projection aims at, so that it ends in few rounds
_PROJECTIONS = 5
_DAMPING = 0.005  # m
_MOST_STEPS = 2000  # about a second of searching; paths that are found seldom take a fifth of it
_WIDENING = 8.0  # degrees further from the straight line that each random pose may lie

Tree = list[tuple[Array, int]]  # poses, each with the index of the one before it


def plan(joints: Joints, start: Array, target: Array) -> list[Array] | None:
    """Return waypoints that end at `target`, or None if no path is found."""
    if joints.workspace is None or _is_clear(joints, start, target):
        return [target]
    path = _RrtConnect(joints, start, target).path()
    return None if path is None else _shortened(joints, path)


def _is_clear(joints: Joints, start: Array, end: Array) -> bool:
    least = joints.beyond(start)
    count = math.ceil(np.linalg.norm(end - start) / (_CHECK * joints.degree))
    for pose in np.linspace(start, end, count + 1)[1:]:
        if ((beyond := joints.beyond(pose)) > least + _TOLERANCE).any():
            return False
        least = np.minimum(least, beyond)
    return True


def _shortened(joints: Joints, path: list[Array]) -> list[Array]:
    """Shortcut the path: from each waypoint, go as far as bisection finds a clear line."""
    corners, at = [], 0
    while at < len(path) - 1:
        reached, tried, blocked = at + 1, len(path) - 1, len(path)
        while tried > reached:
            if _is_clear(joints, path[at], path[tried]):
                reached = tried
            else:
                blocked = tried
            tried = (reached + blocked) // 2
        corners.append(path[at := reached])
    return corners


class _RrtConnect:
    """RRT-Connect, in which only the reaching joints that the policy moves make detours.

    The others stay between where they start and where they end, so a gripper keeps what it holds.
    """

    def __init__(self, joints: Joints, start: Array, target: Array) -> None:
        assert joints.workspace is not None
        self._joints, self._start, self._target = joints, start, target
        self._stride, self._steps_left = _STEP * joints.degree, _MOST_STEPS
        self._detours = np.isin(np.arange(len(start)), joints.moving[joints.moving < REACHING])
        self._between = np.sort(np.clip([start, target], joints.low, joints.high), axis=0)
        self._range = np.where(self._detours, [joints.low, joints.high], self._between)
        (low, high), tip = joints.workspace, joints.tip(target)
        clearance = np.minimum(_CLEARANCE, (high - low) / 4)
        self._box = np.minimum(low + clearance, tip), np.maximum(high - clearance, tip)

    def path(self) -> list[Array] | None:
        """Search with a fixed seed, so that the user can expect the same path every time."""
        rng, spread = np.random.default_rng(0), np.zeros(len(self._start))
        forward: Tree = [(self._start, -1)]
        backward: Tree = [(self._target, -1)]
        meeting = 0  # in `backward`. Only `forward` may start outside, so it closes the gap
        while self._steps_left > 0:
            reached = self._grow(forward, backward[meeting][0])
            if forward[reached][0] is backward[meeting][0]:
                return _branch(forward, reached)[::-1] + _branch(backward, meeting)[1:]
            spread += _WIDENING * self._joints.degree * self._detours
            around = np.clip([self._between[0] - spread, self._between[1] + spread], *self._range)
            reached = self._grow(forward, rng.uniform(*around))
            self._grow(backward, rng.uniform(*around))
            meeting = self._grow(backward, forward[reached][0])
        return None

    def _grow(self, tree: Tree, goal: Array) -> int:
        """Extend the tree from its nearest pose towards `goal`, and return the last index."""
        distances = np.linalg.norm([pose for pose, _ in tree] - goal, axis=1)
        at, left = int(distances.argmin()), distances.min()
        while (pose := self._step(tree[at][0], goal)) is not None:
            before, left = left, np.linalg.norm(goal - pose)
            if pose is not goal and left > before - self._stride / 10:
                break
            tree.append((pose, at))
            at = len(tree) - 1
            if pose is goal:
                break
        return at

    def _step(self, start: Array, goal: Array) -> Array | None:
        """Return a pose one stride towards `goal`, slid along any walls that are in the way."""
        joints, tip, distance = self._joints, self._joints.tip(start), np.linalg.norm(goal - start)
        low, high = np.minimum(self._box[0], tip), np.maximum(self._box[1], tip)
        least, most = np.minimum(self._range[0], start), np.maximum(self._range[1], start)
        pose = goal
        if distance > self._stride:
            pose = start + (goal - start) * self._stride / distance
        if ((pose < least) | (pose > most)).any():
            pose = np.clip(pose, least, most)
        self._steps_left -= 1
        walls = np.zeros(3, bool)
        for _ in range(_PROJECTIONS):
            tip = joints.tip(pose)
            if not (crossed := (tip < low) | (tip > high)).any():
                is_near = np.linalg.norm(pose - start) < 2 * self._stride
                is_free = is_near and (not walls.any() or _is_clear(joints, start, pose))
                return pose if is_free else None
            walls |= crossed
            error = (np.clip(tip, low + _INSET, high - _INSET) - tip)[walls]
            free = (self._detours & (least < pose) & (pose < most))[:REACHING]
            rows = joints.jacobian(pose)[walls, :REACHING] * free
            move = np.zeros(len(pose))
            damped = rows @ rows.T + _DAMPING**2 * np.eye(len(rows))
            move[:REACHING] = rows.T @ np.linalg.solve(damped, error) / joints.radians
            pose = np.clip(pose + move, least, most)
        return None


def _branch(tree: Tree, index: int) -> list[Array]:
    """Return the poses from `index` back to the root."""
    poses = []
    while index >= 0:
        pose, index = tree[index]
        poses.append(pose)
    return poses
