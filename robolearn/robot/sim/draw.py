"""A pen on a canvas, which has a few strokes to copy a target."""

from __future__ import annotations

from itertools import pairwise, product
from pathlib import Path

import numpy as np

from robolearn.core.interfaces import Reading, Robot
from robolearn.core.spec import Array, Discrete, Image, Spec
from robolearn.data.images import read_images

Point = tuple[float, float]

_CANVAS = Image(32, 32, 1)
_BORDER, _NIB = 5, 2.5  # pixels
_STROKES = 5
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


class Draw(Robot):
    """Each action moves the pen to a point of a grid, raised or drawing. Ink is white on black.

    The only reward is the last: minus the mean squared error of the pixels, in percent.
    """

    def __init__(self, targets: str | None = None, grid: int = 3, strokes: int = _STROKES) -> None:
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


_PIXELS = np.array(list(product(range(_CANVAS.height), range(_CANVAS.width))))[:, ::-1] + 0.5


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
