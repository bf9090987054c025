"""Where an arm's tip is, and how its joints move it. Metres and radians."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from robolearn.core.spec import Array

Vector = tuple[float, float, float]


class Chain:
    """Hinges one after another, each as a point and an axis when all angles are zero."""

    def __init__(self, hinges: Sequence[tuple[Vector, Vector]], tip: Vector) -> None:
        self.points, self.axes = np.array(hinges, float).transpose(1, 0, 2)
        self.end = np.array(tip)
        self._links = np.diff([*self.points, tip], axis=0)
        self._turns = np.cross(np.eye(3), self.axes[:, None])  # each axis as a cross product
        self._twice = self._turns @ self._turns

    def tip(self, angles: Array) -> Array:
        return self._walk(angles)[1][-1]

    def jacobian(self, angles: Array) -> Array:
        """Return the tip's speed for each hinge's, with a row for each of x, y and z."""
        frames, ends = self._walk(angles)
        axes = np.einsum("nij,nj->ni", frames, self.axes)
        return np.cross(axes, ends[-1] - np.vstack([self.points[:1], ends[:-1]])).T

    def _walk(self, angles: Array) -> tuple[Array, Array]:
        """Return how each link is turned, and where it ends."""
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
