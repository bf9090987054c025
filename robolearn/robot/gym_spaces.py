"""Converts Gymnasium's spaces and values to ours, and checks that images have the right scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from robolearn.core.errors import InputError
from robolearn.core.spec import Array, Box, Discrete, Image, Space, conform

_MIN_IMAGE_SIDE = 5  # pixels a side; anything smaller is a table of numbers
_REMEDY = "Fix the environment, or the observation_space that it declares"
_DIM_FRAMES = 50  # This many dim frames show a wrong scale before the episode ends.
_NOISE, _MAX_OUTSIDE = 0.1, 0.25  # shares of the range, and of the values
_FAR_BELOW, _FAR_ABOVE = -0.5, 2.0  # where the range is from 0 to 1

Path = tuple[str | int, ...]


@dataclass(frozen=True)
class ObservationPart:
    """One named observation: where it is in the environment's, and how to convert it."""

    name: str
    space: Space
    path: Path
    shape: tuple[int, ...]
    convert: Callable[[Array], Array]
    scale: ScaleCheck | None = None

    def take(self, observation: Any) -> Array:
        try:
            for key in self.path:
                observation = observation[key]
        except (LookupError, TypeError) as error:
            raise InputError(f"The observation has no '{self.name}'", _REMEDY) from error
        value = np.asarray(observation)
        if value.shape != self.shape and not value.size == math.prod(self.shape) == 1:
            cause = f"Observation '{self.name}' has the shape {value.shape}, not {self.shape}"
            raise InputError(cause, _REMEDY)
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            raise InputError(f"Observation '{self.name}' holds NaN or infinity", _REMEDY)
        if self.scale:
            self.scale.check(value)
        return self.convert(value)


def observation_parts(space: spaces.Space[Any], path: Path = ()) -> list[ObservationPart]:
    """Flatten dicts and tuples into names such as `arm.joints` and `cameras.0`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [part for key, child in children for part in observation_parts(child, (*path, key))]
    name = ".".join(map(str, path)) or "observation"
    shape = space.shape or ()
    if isinstance(space, spaces.Box):
        cameras = list(_cameras(space))
        scale = _scale_check(name, space, bool(cameras))
        if cameras:  # They share one value, so only the first checks its scale.
            names = [name] if len(cameras) == 1 else [f"{name}.{i}" for i in range(len(cameras))]
            return [
                ObservationPart(names[i], image, path, shape, convert, None if i else scale)
                for i, (image, convert) in enumerate(cameras)
            ]
        box = Box(space.low.tolist(), space.high.tolist())
        return [ObservationPart(name, box, path, shape, np.ravel, scale)]
    if isinstance(space, spaces.MultiBinary):
        size = int(np.prod(shape))
        return [ObservationPart(name, Box([0] * size, [1] * size), path, shape, np.ravel)]
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        ours, start = _discrete(space), space.start
        return [ObservationPart(name, ours, path, shape, lambda value: np.ravel(value - start))]
    raise InputError(
        f"Observation '{name}' is a {type(space).__name__} space, which a network cannot take",
        "Wrap the environment so that it gives boxes or discrete values",
    )


def _scale_check(name: str, space: spaces.Box, is_camera: bool) -> ScaleCheck | None:
    """Return a check for an image of floats, even one from -1 to 1, which is used as a vector."""
    if np.dtype(space.dtype).kind != "f":
        return None
    if is_camera:
        return ScaleCheck(name, 0, float(space.high.max()))
    sides = sorted(space.shape)
    is_picture = len(sides) == 3 and sides[0] in (1, 3) and sides[1] >= _MIN_IMAGE_SIDE
    is_centred = (space.low == -1).all() and (space.high == 1).all()
    return ScaleCheck(name, -1, 1) if is_picture and is_centred else None


def _cameras(space: spaces.Box) -> Iterator[tuple[Image, Callable[[Array], Array]]]:
    """Yield the pictures in a box, if it holds any: several for a frame stack or for RGB-D."""
    shape, top = space.shape, float(space.high.max(initial=0))
    is_bytes = space.dtype == np.uint8 and top > 1
    spans_a_range = (space.low == 0).all() and (space.high == top).all() and top in (1, 255)
    if not (2 <= len(shape) <= 4 and (is_bytes or spans_a_range)):
        return
    if len(shape) == 2 and top != 255:
        return  # This is a game board, not a grey image.

    def as_stack(value: Array) -> Array:
        """View as (pictures, height, width, channels)."""
        if value.ndim == 2:
            value = value[..., None]
        elif value.shape[-1] > 4:
            value = np.moveaxis(value, -3, -1)
        value = value.reshape(-1, *value.shape[-3:])
        return value if value.shape[-1] in (1, 3) else _planes(value)

    pictures, height, width, channels = as_stack(space.low).shape
    if min(height, width) < _MIN_IMAGE_SIDE:
        return

    def picture(index: int, value: Array) -> Array:
        pixels = as_stack(value)[index]
        return pixels if is_bytes else (pixels * (255 / top)).round().clip(0, 255).astype("u1")

    for index in range(pictures):
        yield Image(height, width, channels), partial(picture, index)


def _planes(stack: Array) -> Array:
    """Make each channel a grey picture of its own."""
    return np.moveaxis(stack, -1, 1).reshape(-1, *stack.shape[1:3], 1)


def _discrete(space: spaces.Discrete[Any] | spaces.MultiDiscrete) -> Discrete:
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return Discrete(np.ravel(counts).tolist())


def action_adapter(space: spaces.Space[Any]) -> tuple[Box | Discrete, Callable[[Array], Any]]:
    """Return the spec's action space, and what turns such an action into the environment's."""
    if isinstance(space, spaces.Discrete):
        return _discrete(space), lambda action: int(action[0] + space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return _discrete(space), lambda action: action.reshape(space.shape) + space.start
    if isinstance(space, spaces.MultiBinary):
        counts = [2] * int(np.prod(space.shape))
        return Discrete(counts), lambda action: action.reshape(space.shape).astype(space.dtype)
    flat = spaces.flatten_space(space) if _is_continuous(space) else None
    if not isinstance(flat, spaces.Box):
        raise InputError(
            f"The action space {space} is not supported",
            "Use boxes of floats, or one Discrete, MultiDiscrete or MultiBinary space",
        )

    def to_env(action: Array) -> Any:
        # Rounding a bound to float32 can take it just outside a float64 box.
        return spaces.unflatten(space, action.astype(flat.dtype).clip(flat.low, flat.high))

    return Box(flat.low.tolist(), flat.high.tolist()), to_env


def action_from_env(
    label: str, space: spaces.Space[Any], ours: Box | Discrete, action: Any
) -> Array:
    """Undo `action_adapter`. HIL-SERL reports a person's action before it is clipped."""
    try:
        if isinstance(ours, Box):
            values = np.asarray(spaces.flatten(space, action), np.float64)
        else:
            values = np.ravel(np.asarray(action, np.float64))
        is_whole = isinstance(ours, Box) or (values == values.round()).all()
        if not (values.shape == ours.shape and np.isfinite(values).all() and is_whole):
            raise ValueError(action)
    except (LookupError, TypeError, ValueError) as error:
        cause = f"{label} is {action!r}, which is not in the action space {space}"
        raise InputError(cause, "Report the action in the form that step() takes") from error
    if isinstance(ours, Box):
        return conform(label, ours, values.clip(ours.low, ours.high))
    return conform(label, ours, values.astype(np.int64) - np.ravel(getattr(space, "start", 0)))


def _is_continuous(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.values() if isinstance(space, spaces.Dict) else space
        return all(map(_is_continuous, children))
    return isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f"


class ScaleCheck:
    """Checks an image's values against its declared range, until one episode has passed.

    Values far outside the range prove a wrong scale at once. Values that only fill the lowest of
    its 255 levels may be a camera that is starting up, so they must stay there.
    """

    def __init__(self, name: str, low: float, high: float) -> None:
        self._name, self._low, self._high = name, low, high
        self._min, self._max = np.inf, -np.inf
        self._dim_frames, self._has_light, self._has_passed = 0, False, False

    def check(self, picture: Array) -> None:
        if self._has_passed:
            return
        self._min = min(self._min, float(picture.min()))
        self._max = max(self._max, float(picture.max()))
        shares = (picture.astype(np.float32) - self._low) / (self._high - self._low)
        outside = np.mean((shares < -_NOISE) | (shares > 1 + _NOISE))
        if shares.min() < _FAR_BELOW or shares.max() > _FAR_ABOVE or outside > _MAX_OUTSIDE:
            raise self._error()
        if not self._has_light:
            self._track_brightness(255 * shares)

    def end_episode(self) -> None:
        if self._dim_frames > 1 and not self._has_light:
            raise self._error()
        self._has_passed = self._has_light

    def _track_brightness(self, levels: Array) -> None:
        is_centred = levels.min() < -0.5 and levels.max() < 8  # as standardised pictures are
        if levels.max() > 1.5 and not is_centred:
            self._has_light = True
        elif _shows_more_than_darkness(levels):
            self._dim_frames += 1
            if self._dim_frames >= _DIM_FRAMES:
                raise self._error()

    def _error(self) -> InputError:
        return InputError(
            f"Observation '{self._name}' is declared as a picture from {self._low:g} to "
            f"{self._high:g}, but its values are from {round(self._min, 3):g} to "
            f"{round(self._max, 3):g}",
            "Scale it to the declared range, or declare the one that it has: 0 to 1, or 0 to 255. "
            "Then start a new run, since any frames stored so far have the wrong scale",
        )


def _shows_more_than_darkness(levels: Array) -> bool:
    """Tell a wrongly scaled image from a dark one, whose levels are whole and form no shapes."""
    if np.ptp(levels) == 0:
        return False
    if not np.allclose(levels, levels.round(), atol=1e-3):
        return True
    lit = np.moveaxis(levels > 0.5, int(np.argmax(levels.shape)), 0)
    return bool(lit.any() and (lit[1:] & lit[:-1]).sum() / lit.sum() > lit.mean() + 0.4)
