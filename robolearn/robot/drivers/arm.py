"""The base class of robot arms, and the action modes that they can be controlled in.

An action mode converts an action into the speeds of all joints, and back. Its `limits` hold only
what the fallback needs, because every move, of a policy or a reset, passes the arm's own guard.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from robolearn.core.errors import Fault, InputError
from robolearn.core.interfaces import Reading
from robolearn.core.spec import Array, Box, Control, Limits, Spec
from robolearn.robot.drivers.hardware import HardwareRobot
from robolearn.robot.drivers.kinematics import REACHING, Joints
from robolearn.robot.drivers.planning import plan
from robolearn.robot.guard import Guard

_TIP_SPEED = 0.1  # m/s
_DAMPING = 0.01  # m; keeps joint speeds finite where the arm is stretched out
_DRAW_BACK = 0.002  # m a step that a moving tip is led back into the workspace
_TILT_WEIGHT = 0.03  # m of the tip's error that count as much as a radian of its tilt's

_SLACK = 0.001  # m outside the workspace, so that the tip can slide along its walls
_SAME = 1e-4  # speeds that differ by less are rounded, not limited
_APPROACH = 5.0  # of the distance left, each second, for an arm that cannot stop at once
_ARRIVED, _SETTLING = 0.3, 0.2  # degrees; seconds for servos and cameras to catch up
_AT_CORNER = 0.1  # degrees from a path's corner at which the next line may start
_POSE_DRAWS = 100


class JointActions:
    """Joint-space control: a velocity, a delta or a position for each joint that moves."""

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


class TipActions:
    """Cartesian control: a move of the tip in x, y and z, then a delta for each further joint.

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


class Arm(HardwareRobot):
    """A hardware robot with joints. Speeds are in the joints' units per second.

    A subclass connects to its device, and then calls `_describe` with its joints.
    """

    default_reset = "home"
    default_control: ClassVar[Control] = "delta"
    acceleration: float = np.inf  # the most that the device itself will do

    @abstractmethod
    def _sense(self) -> tuple[Array, Array]:
        """Return the positions and speeds of all joints, or raise the fault that they show."""

    @abstractmethod
    def _drive(self, speeds: Array) -> None:
        """Move the joints at these speeds for one period."""

    @property
    @abstractmethod
    def pose(self) -> Array:
        """The joint positions that the next move starts from."""

    def _allowed(self, speeds: Array) -> Array:
        return speeds

    def _describe(self, joints: Joints) -> None:
        self.joints, control = joints, self.settings.control or self.default_control
        self.resets = {"home": lambda _: self._go_home(), "random": self._go_to_random_pose}
        resets: Sequence[str] = self.settings.reset or [self.default_reset]
        if self.resets.keys() & resets and not self.settings.reset_function:
            joints.check_home()
        self._action_mode = self._choose_action_mode(control)
        fastest, moving = joints.max_speed, joints.moving
        most, units = fastest[moving], f"{joints.units}/s"
        speeds = Box((-most).tolist(), most.tolist(), units, joints.range.names)
        observations = {"joints": joints.range, "speeds": speeds}
        if joints.chain is not None:
            observations["tip"] = Box([-np.inf] * 3, [np.inf] * 3, "m", tuple("xyz"))
        self.spec = Spec(observations, self._action_mode.space, self.period)
        self.limits = replace(self._action_mode.limits, max_sensor_age=self._sensor_age)

        change = joints.setting("max_change", np.full(len(fastest), np.inf))
        if control == "position":  # the guard before this one cannot know the arm's own pose
            fastest, change = np.minimum(fastest, change / self.period), change * np.inf
        change = change / self.period if control == "delta" else change
        self._change = np.minimum(change, self.acceleration * self.period)
        self._fastest, self._last_speeds = fastest, np.zeros(len(fastest))
        bounds = (each.tolist() for each in (joints.low, joints.high, fastest, self._change))
        whole = Box((-fastest).tolist(), fastest.tolist())
        self._guard = Guard(
            Spec({"pose": whole}, whole, self.period), Limits("velocity", "pose", *bounds)
        )

    def _choose_action_mode(self, control: Control) -> JointActions | TipActions:
        if not self.settings.move_tip:
            return JointActions(self.joints, control, self.period)
        if self.joints.workspace is None or control != "delta":
            remedy = "Give --workspace, and leave out --control"
            raise InputError("--move-tip makes small moves inside a workspace", remedy)
        if missing := {0, 1, 2, 3} - set(self.joints.moving):
            remedy = f"Add {self.joints.names[min(missing)]} to --joints"
            raise InputError("--move-tip needs the first four joints", remedy)
        return TipActions(self.joints, self.period)

    def engage(self) -> None:
        self._guard.reset()
        self._last_speeds = np.zeros_like(self._last_speeds)
        super().engage()

    def _read(self) -> Reading:
        return Reading(self.observation(*self._sense()))

    def observation(self, pose: Array, speeds: Array) -> dict[str, Array]:
        joints = self.joints
        seen = {"joints": pose[joints.moving], "speeds": speeds[joints.moving]}
        return seen if joints.chain is None else seen | {"tip": joints.tip(pose)}

    def action_between(self, pose: Array, target: Array) -> Array:
        """Return the action that moves all joints from `pose` to `target` within one period."""
        return self._action_mode.action((target - pose) / self.period, pose)

    def _apply(self, action: Array) -> Array:
        pose = self.pose
        speeds = self._action_mode.speeds(action, pose)
        if self.joints.workspace is not None and self._would_leave(speeds, pose):
            speeds = np.zeros_like(speeds)
        return self._action_mode.action(self._move(speeds), pose)

    def _idle_action(self) -> Array:
        return self.action_between(self.pose, self.pose)

    def _would_leave(self, speeds: Array, pose: Array) -> bool:
        """Return whether the tip would come to rest further outside the workspace than it is.

        A limit that holds back one joint turns the whole move, so the limited one is tried too.
        """
        joints, furthest = self.joints, np.maximum(self.joints.beyond(pose), _SLACK)
        asked = np.clip(speeds, -joints.max_speed, joints.max_speed)
        limited = self._guard.nearest(self._allowed(speeds), {"pose": pose})
        tried = [asked] if abs(asked - limited).max() < _SAME else [asked, limited]
        rests = (pose + self.period * (1 + (abs(v) / self._change).max()) * v for v in tried)
        return any((joints.beyond(rest) > furthest).any() for rest in rests)

    def _move(self, speeds: Array) -> Array:
        speeds, _ = self._guard.filter(self._allowed(speeds), {"pose": self.pose})
        self._drive(speeds)
        self._last_speeds = speeds
        return speeds

    def _go_home(self) -> None:
        self._go_to(self.joints.home)

    def _go_to_random_pose(self, rng: np.random.Generator) -> None:
        joints, pose = self.joints, self.joints.home.copy()
        moving, width = joints.moving, np.minimum(joints.high - joints.low, 360 * joints.degree)
        reach = self.settings.reset_spread * width
        low, high = np.maximum(pose - reach, joints.low), np.minimum(pose + reach, joints.high)
        for _ in range(_POSE_DRAWS):
            pose[moving] = rng.uniform(low[moving], high[moving])
            if not joints.outside(pose):
                return self._go_to(pose, joints.home)
        return self._go_home()

    def move_to(self, pose: Sequence[float]) -> None:
        self._go_to(self.joints.pose(pose, "the pose given to move_to"))

    def _go_to(self, *targets: Array) -> None:
        """Go to the first target that can be reached without leaving the workspace."""
        self.read()
        if not self._may_move:
            return
        joints, start = self.joints, self.pose
        path = next(filter(None, (plan(joints, start, target) for target in targets)), None)
        if path is None:
            raise Fault(
                f"The arm finds no way from {joints.tip(start).round(3)} to its reset pose that "
                "keeps the tip inside the workspace",
                "Move it nearer to that pose yourself, or widen --workspace or the joints' limits",
            )
        for corner in path[:-1]:
            self._move_straight(corner, _AT_CORNER * joints.degree)
        self._move_straight(path[-1], _ARRIVED * joints.degree)
        for _ in self._ticks(_SETTLING):
            with self._lock:
                self._sense()
                if self._may_move:
                    self._move(np.zeros_like(start))

    def _move_straight(self, target: Array, tolerance: float) -> None:
        """Move along a straight line in joint space, and fail if the target comes no nearer."""
        gain = 1 / self.period
        if np.isfinite(self._change).any():  # slowly enough that braking never lags behind
            gain = min(gain / 2, _APPROACH, (self._change / self.period / self._fastest).min())
        while self._may_move:
            before = abs(left := target - self.pose).max()
            for _ in self._ticks(10 / min(gain, 4)):
                with self._lock:
                    self._sense()
                    if abs(left := target - self.pose).max() < tolerance or not self._may_move:
                        return
                    self._move(self._in_line(gain * left))
            if self._may_move and abs(left).max() > before - tolerance:
                name = self.joints.names[abs(left).argmax()]
                raise Fault(f"The joint {name} does not reach its reset pose", "Clear its way")

    def _in_line(self, speeds: Array) -> Array:
        """Scale all speeds alike, because the guard would limit one joint and bend the path."""
        speeds = speeds / max(1.0, (abs(speeds) / self._fastest).max())
        change = speeds - self._last_speeds
        speeds = self._last_speeds + change / max(1.0, (abs(change) / self._change).max())
        moving = speeds != 0
        return speeds * (self._allowed(speeds)[moving] / speeds[moving]).min(initial=1.0)
