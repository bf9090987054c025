"""Forward kinematics of the built-in arms, and an arm's joint limits and workspace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.plugins import suggestion
from robolearn.core.spec import Array, Box
from robolearn.robot.settings import DriverSettings

Vector = tuple[float, float, float]

REACHING = 4  # joints, from the base: a turn, and three that tilt in one plane
_OUTWARDS = np.array([[-1], [1]])  # from the workspace's lowest corner, and from its highest


class Chain:
    """A serial chain of revolute joints, each given as a point and an axis at the zero pose."""

    def __init__(self, hinges: Sequence[tuple[Vector, Vector]], tip: Vector) -> None:
        self.points, self.axes = np.array(hinges, float).transpose(1, 0, 2)
        self.end = np.array(tip)
        self._links = np.diff([*self.points, tip], axis=0)
        self._turns = np.cross(np.eye(3), self.axes[:, None])  # each axis as a cross product
        self._twice = self._turns @ self._turns

    def tip(self, angles: Array) -> Array:
        return self._forward(angles)[1][-1]

    def jacobian(self, angles: Array) -> Array:
        """Return the tip's speed for each hinge's, with a row for each of x, y and z."""
        frames, ends = self._forward(angles)
        axes = np.einsum("nij,nj->ni", frames, self.axes)
        return np.cross(axes, ends[-1] - np.vstack([self.points[:1], ends[:-1]])).T

    def _forward(self, angles: Array) -> tuple[Array, Array]:
        """Return the rotation and the end point of each link."""
        angles = angles[: len(self.axes), None, None]
        frames = np.eye(3) + np.sin(angles) * self._turns + (1 - np.cos(angles)) * self._twice
        for index in range(1, len(frames)):
            frames[index] = frames[index - 1] @ frames[index]
        links = np.einsum("nij,nj->ni", frames, self._links)
        return frames, self.points[0] + links.cumsum(0)


# From TheRobotStudio's model, with each joint in the middle of its range: the upper arm stands, and
# the forearm points forwards, along x. The tip is the fixed jaw's.
SO101 = Chain(
    [
        ((0.0388, 0, 0.0624), (0, 0, -1)),
        ((0.0692, 0, 0.1166), (0, 1, 0)),
        ((0.0972, 0, 0.2292), (0, 1, 0)),
        ((0.2321, 0, 0.2344), (0, 1, 0)),
        ((0.2932, 0, 0.2344), (-1, 0, 0)),
    ],
    (0.3914, 0, 0.2265),
)

# From the UR5's Denavit-Hartenberg parameters. The tip is the flange's centre.
UR5 = Chain(
    [
        ((0, 0, 0), (0, 0, 1)),
        ((0, 0, 0.089159), (0, -1, 0)),
        ((-0.425, 0, 0.089159), (0, -1, 0)),
        ((-0.81725, 0, 0.089159), (0, -1, 0)),
        ((-0.81725, -0.10915, 0.089159), (0, 0, -1)),
        ((-0.81725, -0.10915, -0.005491), (0, -1, 0)),
    ],
    (-0.81725, -0.19145, -0.005491),
)


@dataclass(frozen=True)
class Joint:
    name: str
    low: float
    high: float
    default_speed: float
    top_speed: float
    home: float | None = None


class Joints:
    """The limits, home pose and workspace of an arm.

    Its arrays have a value for every joint. A setting has one for each joint that the policy moves.
    """

    def __init__(
        self,
        joints: Sequence[Joint],
        pose: Array,
        settings: DriverSettings,
        units: Literal["deg", "rad"],
        chain: Chain | None = None,
        default_moving: Sequence[str] | None = None,
    ) -> None:
        self.names, self.units, self.chain = [joint.name for joint in joints], units, chain
        self.radians = np.pi / 180 if units == "deg" else 1.0  # in one of its units
        self.degree = np.pi / 180 / self.radians
        self._settings = settings
        self.moving = self._chosen(settings.joints or default_moving or self.names)
        low, high, default, top = np.array(
            [(j.low, j.high, j.default_speed, j.top_speed) for j in joints], float
        ).T
        self.low = np.maximum(low, self.setting("min_position", low))
        self.high = np.minimum(high, self.setting("max_position", high))
        self.max_speed = self.setting("max_speed", default)
        self._check(self.low <= self.high, "has no range left", "Widen its limits")
        is_possible = (self.max_speed > 0) & (self.max_speed <= top)
        self._check(is_possible, "cannot have that --max-speed", f"Stay from 0 to {top.min():g}")
        self.workspace = self._workspace()
        known = [now if j.home is None else j.home for j, now in zip(joints, pose, strict=True)]
        self.home = np.clip(known, self.low, self.high)
        self._is_home_calibrated = any(joint.home is not None for joint in joints)
        if settings.home is not None:
            self.home = self.pose(settings.home, "--home")

    def setting(self, key: str, default: Array) -> Array:
        """Return `default`, with the user's values for the joints that move."""
        values, moving = default.copy(), [self.names[index] for index in self.moving]
        values[self.moving] = self._settings.limit(key, moving, default[self.moving])
        return values

    def pose(self, values: Sequence[float], label: str) -> Array:
        """Return a pose that the user gave, after checking it against the limits."""
        if len(values) != len(self.names):
            remedy = f"Give one for each of {', '.join(self.names)}"
            raise InputError(f"{label} has {len(values)} values", remedy)
        pose = np.array(values, float)
        inside = (self.low <= pose) & (pose <= self.high)
        self._check(inside, f"would be out of its range at {label}", "Choose a pose within them")
        self._check_tip(pose, label, "Change the pose, or --workspace")
        return pose

    def check_home(self) -> None:
        """Refuse a default home pose that puts the tip outside the workspace."""
        if self._is_home_calibrated:
            label = "the calibration's home"
            remedy = "Record another with `robolearn calibrate --keep-ranges`"
        else:
            label = "the pose that the arm was found in, which is its home,"
            remedy = "Put the tip inside before you start"
        self._check_tip(self.home, label, f"{remedy}, give --home, or change --workspace")

    @property
    def range(self) -> Box:
        low, high = self.low[self.moving].tolist(), self.high[self.moving].tolist()
        return Box(low, high, self.units, [self.names[index] for index in self.moving])

    def slowed(self, speeds: Array) -> Array:
        """Slow all joints alike until none is too fast, which keeps the direction."""
        return speeds / max(1.0, (abs(speeds) / self.max_speed).max())

    def tip(self, pose: Array) -> Array:
        assert self.chain is not None
        return self.chain.tip(pose * self.radians)

    def jacobian(self, pose: Array) -> Array:
        assert self.chain is not None
        return self.chain.jacobian(pose * self.radians)

    def box_around(self, tip: Array, short: float) -> tuple[Array, Array]:
        """Return the workspace, widened to within `short` of a tip that is outside it."""
        assert self.workspace is not None
        low, high = self.workspace
        return np.minimum(low, tip + short), np.maximum(high, tip - short)

    def outside(self, pose: Array) -> float:
        """Return how many metres the tip is from the workspace."""
        return float(np.linalg.norm(self.beyond(pose)))

    def beyond(self, pose: Array) -> Array:
        """Return how many metres the tip is past each of the workspace's six walls, or 0."""
        if self.workspace is None:
            return np.zeros((2, 3))
        return np.maximum((self.tip(pose) - self.workspace) * _OUTWARDS, 0)

    def _chosen(self, names: Sequence[str]) -> Array:
        for name in names:
            if name not in self.names or names.count(name) > 1:
                near = suggestion(name, self.names) if name not in self.names else " twice"
                remedy = f"Give --joints some of {', '.join(self.names)}"
                raise InputError(f"The policy cannot move '{name}'{near}", remedy)
        return np.array([self.names.index(name) for name in names])

    def _workspace(self) -> Array | None:
        if self._settings.workspace is None:
            return None
        corners = np.reshape(self._settings.workspace, (2, 3))
        if (corners[0] >= corners[1]).any():
            remedy = "Give the lowest x, y and z, and then the highest"
            raise InputError(f"The workspace {self._settings.workspace} is empty", remedy)
        return corners

    def _check_tip(self, pose: Array, label: str, remedy: str) -> None:
        if self.outside(pose):
            cause = f"At {label} the tip is outside the workspace, at {self.tip(pose).round(3)}"
            raise InputError(cause, remedy)

    def _check(self, holds: Array, problem: str, remedy: str) -> None:
        for index in np.flatnonzero(~holds):
            span = f"{self.low[index]:.4g} to {self.high[index]:.4g}"
            raise InputError(f"The joint {self.names[index]} ({span}) {problem}", remedy)
