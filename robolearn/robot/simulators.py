"""The built-in simulators: four reaching tasks and a drawing task. They need no OpenGL."""

from __future__ import annotations

from abc import abstractmethod
from itertools import pairwise, product
from pathlib import Path

import numpy as np

from robolearn.core.interfaces import Reading, Robot
from robolearn.core.spec import Array, Box, Discrete, Image, Spec
from robolearn.data.images import read_images

PERIOD = 0.04  # s
EPISODE_STEPS = 100
CAMERA = Image(90, 160)
FOCAL_LENGTH = 130.0  # px
MAX_SPEED, MAX_ACCELERATION = 0.3, 1.4  # rad/s, rad/s^2
TRAVEL = 1.0  # rad, either side of home
HOME = np.array([0.0, -1.9, -2.0, 3.9 - np.pi, np.pi / 2])
SCREEN_DISTANCE, CLOSEST = 0.35, 0.08  # m: from the camera at home; the nearest it may come
SCREEN_HALF_SIZE = np.array([0.22, 0.13])  # m
DISC_RADIUS = 0.0125  # m
# Denavit-Hartenberg rows (d, a, alpha). The sixth joint is held at zero.
LINKS = (
    (0.089159, 0.0, np.pi / 2),
    (0.0, -0.425, 0.0),
    (0.0, -0.39225, 0.0),
    (0.10915, 0.0, np.pi / 2),
    (0.09465, 0.0, -np.pi / 2),
    (0.0823, 0.0, 0.0),
)
WALL, SCREEN, DISC = range(3)


def _flange_pose(joints: Array) -> Array:
    pose = np.eye(4)
    for angle, (d, a, alpha) in zip((*joints, 0.0), LINKS, strict=True):
        c, s, ca, sa = np.cos(angle), np.sin(angle), np.cos(alpha), np.sin(alpha)
        link = [[c, -s * ca, s * sa, a * c], [s, c * ca, -c * sa, a * s], [0, sa, ca, d]]
        pose = pose @ np.array([*link, [0, 0, 0, 1]])
    return pose


_FROM_BASE = np.linalg.inv(_flange_pose(HOME))


def _camera_pose(offsets: Array) -> Array:
    """Return the pose relative to home, with x to the right, y down and z towards the screen."""
    return _FROM_BASE @ _flange_pose(HOME + offsets)


class Reach(Robot):
    """A five-joint arm with a wrist camera, which closes in on a red disc on a screen.

    The set-up is that of Yuan and Mahmood (2022): a UR5's geometry, joint speeds commanded at
    25 Hz, 160x90 images, 4 s episodes and a reward read from the image. Random actions earn about
    10 an episode, and a skilled arm 200.
    """

    spec = Spec(
        observations={
            "image": CAMERA,
            "joints": Box([-TRAVEL] * 5 + [-MAX_SPEED] * 5, [TRAVEL] * 5 + [MAX_SPEED] * 5),
        },
        action=Box([-MAX_SPEED] * 5, [MAX_SPEED] * 5),
        period=PERIOD,
        simulated=True,
    )
    colours = np.array([(70, 75, 80), (225, 225, 220), (205, 25, 30)], np.uint8)  # by surface
    disc_speed = 0.0  # m/s
    skilled_return = 200.0

    def __init__(self) -> None:
        height, width = CAMERA.height, CAMERA.width
        y, x = np.indices((height, width), np.float32).reshape(2, -1)
        x, y = x - (width - 1) / 2, y - (height - 1) / 2
        self._rays = np.stack([x / FOCAL_LENGTH, y / FOCAL_LENGTH, np.ones_like(x)])
        self._centredness = (0.5 - abs(x) / width) * (0.5 - abs(y) / height)
        self._grain = np.random.default_rng(0).integers(0, 16, 2 * height * width * 3, np.uint8)
        self._rng = np.random.default_rng()

    def reset(self, seed: int | None) -> Reading:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._offsets, self._speeds, self._steps = np.zeros(5), np.zeros(5), 0
        self._disc = self._rng.uniform(-1, 1, 2) * SCREEN_HALF_SIZE * 0.7
        heading = self._rng.uniform(0, 2 * np.pi)
        self._drift = self.disc_speed * np.array([np.cos(heading), np.sin(heading)])
        self._reading = self._sense()
        return self._reading

    def read(self) -> Reading:
        return self._reading

    def apply(self, action: Array) -> Array:
        max_change = MAX_ACCELERATION * PERIOD
        speeds = self._speeds + np.clip(action - self._speeds, -max_change, max_change)
        offsets = np.clip(self._offsets + speeds * PERIOD, -TRAVEL, TRAVEL)
        if _camera_pose(offsets)[2, 3] > SCREEN_DISTANCE - CLOSEST:
            offsets = self._offsets
        self._speeds, self._offsets = (offsets - self._offsets) / PERIOD, offsets
        self._disc += self._drift * PERIOD
        self._drift[abs(self._disc) > SCREEN_HALF_SIZE - DISC_RADIUS] *= -1
        self._steps += 1
        self._reading = self._sense()
        return action

    def stop(self) -> None:
        self._speeds = np.zeros(5)

    def _sense(self) -> Reading:
        pose = _camera_pose(self._offsets)
        surfaces = self._cast_rays(pose.astype(np.float32))
        pixels = self._shade(pose.astype(np.float32), surfaces).ravel()
        start = self._rng.integers(pixels.size)
        image = (pixels + self._grain[start : start + pixels.size]).reshape(CAMERA.shape)
        joints = np.concatenate([self._offsets, self._speeds.clip(-MAX_SPEED, MAX_SPEED)])
        closeness = min(800 * float(self._centredness[surfaces == DISC].sum()) / surfaces.size, 4.0)
        tilt = float(np.arccos(np.clip(pose[2, 2], -1, 1)))
        observation = {"image": image, "joints": joints.astype(np.float32)}
        return Reading(observation, closeness - tilt, truncated=self._steps >= EPISODE_STEPS)

    def _shade(self, pose: Array, surfaces: Array) -> Array:
        """Return each pixel's colour."""
        return self.colours.take(surfaces, axis=0)

    def _on_wall(self, pose: Array) -> Array:
        """Return the x and the y at which each pixel's ray meets the screen's plane."""
        rays = pose[:3, :3] @ self._rays
        distance = (SCREEN_DISTANCE - pose[2, 3]) / np.maximum(rays[2], 1e-3)
        return pose[:2, 3:] + rays[:2] * distance

    def _cast_rays(self, pose: Array) -> Array:
        """Return the surface that each pixel sees: WALL, SCREEN or DISC."""
        x, y = self._on_wall(pose)
        on_screen = (abs(x) < SCREEN_HALF_SIZE[0]) & (abs(y) < SCREEN_HALF_SIZE[1])
        surfaces = on_screen.astype(np.uint8)
        surfaces[(x - self._disc[0]) ** 2 + (y - self._disc[1]) ** 2 < DISC_RADIUS**2] = DISC
        return surfaces


class Track(Reach):
    """The disc drifts, and bounces off the screen's edges."""

    disc_speed = 0.05
    skilled_return = 175.0


class Room(Reach):
    """The reaching task with a texture, which `paint` draws anew for each episode.

    The light also has another strength and tint in each. Dynamics and reward are unchanged.
    """

    _TEXEL, _HALF_SIZE = 0.0015, SCREEN_HALF_SIZE + 0.25  # m; it covers some of the wall too

    def __init__(self) -> None:
        super().__init__()
        axes = (np.arange(-half, half, self._TEXEL, dtype=np.float32) for half in self._HALF_SIZE)
        self._x, self._y = np.meshgrid(*axes)
        on_screen = (abs(self._x) < SCREEN_HALF_SIZE[0]) & (abs(self._y) < SCREEN_HALF_SIZE[1])
        self._bare = self.colours[on_screen.astype(int)]

    @abstractmethod
    def paint(self) -> None: ...

    def _shade(self, pose: Array, surfaces: Array) -> Array:
        if self._steps == 0:
            self._texture = self._bare.copy()
            self.paint()
            light = self._rng.uniform(0.6, 1.0) * self._rng.uniform(0.88, 1.0, 3)
            self._light = light.astype(np.float32)
        column, row = ((self._on_wall(pose) + self._HALF_SIZE[:, None]) / self._TEXEL).astype(int)
        rows, columns = self._x.shape
        texels = row.clip(0, rows - 1) * columns + column.clip(0, columns - 1)
        return (self._texture.reshape(-1, 3).take(texels, 0) * self._light).astype(np.uint8)

    def _patch(self, centre: Array, half_size: Array | float) -> tuple[slice, slice]:
        """Return the texture's rows and columns within `half_size` of `centre`."""
        corners = (centre + side * half_size + self._HALF_SIZE for side in (-1, 1))
        low, high = ((corner / self._TEXEL).astype(int) for corner in corners)
        return slice(max(low[1], 0), high[1] + 1), slice(max(low[0], 0), high[0] + 1)

    def _paint_disc(self, centre: Array, radius: float, colour: Array | int) -> None:
        near = self._patch(centre, radius)
        inside = (self._x[near] - centre[0]) ** 2 + (self._y[near] - centre[1]) ** 2 < radius**2
        self._texture[near][inside] = colour


class Clutter(Room):
    """The red disc lies among 24 blocks of other colours."""

    def paint(self) -> None:
        colours, red = self._rng.integers(0, 236, (200, 3)), self.colours[DISC]
        for colour in colours[np.linalg.norm(colours - red, axis=1) > 110][:24]:
            centre = self._rng.uniform(-1.3, 1.3, 2) * SCREEN_HALF_SIZE
            self._texture[self._patch(centre, self._rng.uniform(0.008, 0.03, 2))] = colour
        self._paint_disc(self._disc, DISC_RADIUS, red)


class Marker(Room):
    """A dark ring marks the target, and three dark discs with as much ink mark nothing."""

    def paint(self) -> None:
        dark, outer, inner = 30, 2.4 * DISC_RADIUS, 1.6 * DISC_RADIUS
        places = self._rng.uniform(-0.85, 0.85, (40, 2)) * SCREEN_HALF_SIZE
        for centre in places[np.linalg.norm(places - self._disc, axis=1) > 2.2 * outer][:3]:
            self._paint_disc(centre, np.sqrt(outer**2 - inner**2), dark)
        self._paint_disc(self._disc, outer, dark)
        self._paint_disc(self._disc, inner, self.colours[SCREEN])


Point = tuple[float, float]

_CANVAS = Image(32, 32, 1)
_BORDER, _NIB = 5, 2.5  # pixels
# Paths on a square of side 2, as (x, y) with y downwards.
_SHAPES: dict[str, list[Point]] = {
    "L": [(0, 0), (0, 2), (2, 2)],
    "T": [(0, 0), (2, 0), (1, 0), (1, 2)],
    "U": [(0, 0), (0, 2), (2, 2), (2, 0)],
    "V": [(0, 0), (1, 2), (2, 0)],
    "Z": [(0, 0), (2, 0), (0, 2), (2, 2)],
    "N": [(0, 2), (0, 0), (2, 2), (2, 0)],
    "diamond": [(1, 0), (2, 1), (1, 2), (0, 1), (1, 0)],
    "triangle": [(1, 0), (2, 2), (0, 2), (1, 0)],
}
_PIXELS = np.array(list(product(range(_CANVAS.height), range(_CANVAS.width))))[:, ::-1] + 0.5


class Draw(Robot):
    """A pen that has a few strokes to copy a target, in white ink on a black canvas.

    Each action moves the pen to a point of a grid, raised or drawing.
    The only reward is the last: minus the mean squared error of the pixels, in percent.
    """

    def __init__(self, targets: str | None = None, grid: int = 3, strokes: int = 5) -> None:
        if not (grid >= 2 and strokes >= 1):
            raise ValueError("grid must be at least 2, and strokes at least 1")
        self._grid, self._strokes = grid, strokes
        cameras = {"canvas": _CANVAS, "target": _CANVAS}
        self.spec = Spec(
            {**cameras, "pen": Discrete([grid, grid]), "strokes": Discrete([strokes + 1])},
            Discrete([grid, grid, 2], names=["x", "y", "ink"]),
            period=0.1,
            simulated=True,
        )
        if targets is None:
            self._targets = np.array([_rasterise(path) for path in _SHAPES.values()])
        else:
            self._targets = np.array(list(map(_as_ink, read_images(Path(targets), _CANVAS))))
        self._rng = np.random.default_rng()

    def reset(self, seed: int | None) -> Reading:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._target = self._rng.choice(self._targets)
        self._canvas = np.zeros(_CANVAS.shape, np.uint8)
        self._pen, self._steps = np.full(2, self._grid // 2), 0
        return self.read()

    def read(self) -> Reading:
        observation: dict[str, Array] = {"canvas": self._canvas, "target": self._target}
        done = self._steps == self._strokes
        error = np.square((self._canvas / 255) - (self._target / 255)).mean() if done else 0.0
        observation |= {"pen": self._pen, "strokes": np.array([self._steps])}
        return Reading(observation, -100 * float(error), terminated=done)

    def apply(self, action: Array) -> Array:
        start, self._pen, self._steps = self._pen, action[:2], self._steps + 1
        if action[2]:
            ends = (tuple(2 * point / (self._grid - 1)) for point in (start, self._pen))
            self._canvas = np.maximum(self._canvas, _rasterise(list(ends)))
        return action

    def stop(self) -> None:
        """The pen only moves in `apply`."""


def _rasterise(path: list[Point]) -> Array:
    points = _BORDER + np.array(path) / 2 * (_CANVAS.width - 2 * _BORDER)
    nearest = np.full(len(_PIXELS), np.inf)
    for start, end in pairwise(points):
        line = end - start
        along = ((_PIXELS - start) @ line / max(line @ line, 1e-9)).clip(0, 1)
        nearest = np.minimum(nearest, np.hypot(*(_PIXELS - start - along[:, None] * line).T))
    return (255 * (_NIB + 0.5 - nearest).clip(0, 1)).astype(np.uint8).reshape(_CANVAS.shape)


def _as_ink(image: Array) -> Array:
    """Invert an image whose background is light, so that ink is white on black."""
    return 255 - image if np.median(image) > 127 else image
