"""What a robot senses and accepts, its limits, and what its numbers mean.

It is stored with experience and checkpoints, so that steps which only look alike are not mixed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from robolearn.core.errors import InputError

PerAction = float | Sequence[float]
Control = Literal["velocity", "position", "delta"]


@dataclass(frozen=True)
class Limits:
    """Limits in the robot's own units: one number for all actions, or one for each.

    control: what an action is to its joint: a speed, a position to go to, or a move per tick.
    positions: the observation whose first values are the joints' positions, one for each action.
    min_position, max_position: the range that no command may take a joint out of.
    max_speed: the fastest a joint may be told to move, per second.
    max_change: the most an action may differ from the one before it.
    max_sensor_age: the oldest a reading may be, in seconds, for the robot to act on it.
    fallback: the action for when no answer comes. By default, the one that holds the robot still.
    """

    control: Control = "velocity"
    positions: str | None = None
    min_position: PerAction | None = None
    max_position: PerAction | None = None
    max_speed: PerAction | None = None
    max_change: PerAction | None = None
    max_sensor_age: float = 0.5
    fallback: PerAction | None = None


class JointFrame(NamedTuple):
    """A joint at `value` has its bare encoder at `zero + scale * value` degrees."""

    zero: float
    scale: float


class Crop(NamedTuple):
    """The part of a camera's frame that is kept, in units of the whole frame's height."""

    left: float
    top: float
    width: float
    height: float


@dataclass(frozen=True)
class Provenance:
    """Whatever is left out is unknown, and is not held against a robot.

    reward: the settings that define the reward, each as JSON.
    accepted: the parts whose changes the user has called harmless.
    """

    joints: Mapping[str, JointFrame] = field(default_factory=dict)
    cameras: Mapping[str, Crop] = field(default_factory=dict)
    reward: Mapping[str, str] = field(default_factory=dict)
    accepted: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, kind in (("joints", JointFrame), ("cameras", Crop)):
            entries = sorted(getattr(self, name).items())
            object.__setattr__(self, name, {k: kind(*map(float, v)) for k, v in entries})
        object.__setattr__(self, "reward", dict(sorted(self.reward.items())))
        object.__setattr__(self, "accepted", tuple(sorted(set(self.accepted))))

    def to_json(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if part}


Array = NDArray[Any]
Observation = Mapping[str, Array]

MAX_CAMERAS = 8
MAX_ROBOTS = 256
MAX_STATE_VALUES = 2**16
MAX_MESSAGE_BYTES = 16 * 2**20
_ENVELOPE_BYTES = 2**16  # room in a message for all that is not an observation
_SHORTEST_PERIOD, _LONGEST_PERIOD = 1e-5, 3600.0


@dataclass(frozen=True)
class Image:
    """A camera: uint8 frames of shape (height, width, channels), RGB or grey."""

    height: int
    width: int
    channels: int = 3
    dtype: ClassVar[np.dtype[Any]] = np.dtype(np.uint8)

    def __post_init__(self) -> None:
        if min(self.height, self.width) < 1 or self.channels not in (1, 3):
            raise InputError(
                f"An image cannot have the shape {self.shape}",
                "Give a positive height and width, and 1 or 3 channels",
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.height, self.width, self.channels


@dataclass(frozen=True)
class Box:
    """A float32 vector with a range for each value. An observation's range may be infinite."""

    low: Sequence[float]
    high: Sequence[float]
    units: str = ""
    names: Sequence[str] = ()
    dtype: ClassVar[np.dtype[Any]] = np.dtype(np.float32)

    def __post_init__(self) -> None:
        with np.errstate(over="ignore"):  # as on the wire, what float32 cannot hold is infinite
            low, high = (np.asarray(bound, np.float32).ravel() for bound in (self.low, self.high))
        if not 0 < len(low) == len(high) or not (low <= high).all():
            raise InputError(
                f"A box cannot range from {low} to {high}",
                "Give one low and one high for each value, with low <= high",
            )
        object.__setattr__(self, "low", tuple(low.tolist()))
        object.__setattr__(self, "high", tuple(high.tolist()))
        object.__setattr__(self, "names", _checked_names(self.names, len(low), "values"))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.low),)


@dataclass(frozen=True)
class Discrete:
    """One or more choices, as an int64 vector: value i is one of 0 to counts[i] - 1."""

    counts: Sequence[int]
    names: Sequence[str] = ()
    dtype: ClassVar[np.dtype[Any]] = np.dtype(np.int64)

    def __post_init__(self) -> None:
        counts = tuple(int(count) for count in np.ravel(self.counts))
        if min(counts, default=0) < 1:
            raise InputError(
                f"A discrete space cannot have the counts {counts}",
                "Give the number of options of each choice, at least 1",
            )
        object.__setattr__(self, "counts", counts)
        object.__setattr__(self, "names", _checked_names(self.names, len(counts), "choices"))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.counts),)


def _checked_names(names: Sequence[str], count: int, what: str) -> tuple[str, ...]:
    if names and not count == len(names) == len(set(names)):
        cause = f"{count} {what} cannot have the names {list(names)}"
        raise InputError(cause, "Give each a name of its own, or none at all")
    return tuple(map(str, names))


Space = Image | Box | Discrete
_SPACES = {kind.__name__.lower(): kind for kind in (Image, Box, Discrete)}


@dataclass(frozen=True)
class Spec:
    """A robot's named observations, its action space and its seconds per step.

    A `simulated` robot arms itself and may run in lockstep. Anything else is treated as hardware.
    """

    observations: Mapping[str, Space]
    action: Box | Discrete
    period: float
    simulated: bool = False
    provenance: Provenance = field(default_factory=Provenance)

    def __post_init__(self) -> None:
        object.__setattr__(self, "observations", dict(sorted(self.observations.items())))
        self._check_observations()
        self._check_action()
        if not _SHORTEST_PERIOD <= self.period <= _LONGEST_PERIOD:
            raise InputError(
                f"The period cannot be {self.period} s",
                f"Give the seconds per step, from {_SHORTEST_PERIOD:g} to {_LONGEST_PERIOD:g}",
            )

    def _check_observations(self) -> None:
        spaces = self.observations.values()
        if not spaces or not all(isinstance(space, Space) for space in spaces):
            raise InputError(
                "The spec's observations are empty or of an unknown kind",
                "Declare at least one, each an Image, a Box or a Discrete",
            )
        if len(self.cameras) > MAX_CAMERAS:
            raise InputError(
                f"The robot has {len(self.cameras)} cameras, over the limit of {MAX_CAMERAS}",
                "Leave some out",
            )
        if self.state_size > MAX_STATE_VALUES:
            raise InputError(
                f"The state has {self.state_size:,} values, over the limit of {MAX_STATE_VALUES:,}",
                "Declare pictures as uint8 images, and huge discrete values as a box",
            )
        if self.observation_bytes > MAX_MESSAGE_BYTES - _ENVELOPE_BYTES:
            raise InputError(
                f"One observation takes {self.observation_bytes / 2**20:.1f} MiB, "
                "and a message is limited to 16 MiB",
                "Lower the cameras' resolution",
            )

    def _check_action(self) -> None:
        if not isinstance(self.action, Box | Discrete):
            raise InputError(f"The action cannot be {self.action}", "Declare a Box or a Discrete")
        if isinstance(self.action, Box):
            widths = np.subtract(self.action.high, self.action.low)
            if not (widths < np.finfo(np.float32).max).all():
                raise InputError(
                    "The action space is unbounded, so a policy could command anything",
                    "Give every action a finite low and high",
                )

    @property
    def cameras(self) -> dict[str, Image]:
        return {name: kind for name, kind in self.observations.items() if isinstance(kind, Image)}

    @property
    def state_size(self) -> int:
        """How many numbers a network gets besides images. A choice takes one for each option."""
        others = (space for space in self.observations.values() if not isinstance(space, Image))
        return sum(len(s.low) if isinstance(s, Box) else sum(s.counts) for s in others)

    @property
    def observation_bytes(self) -> int:
        return sum(math.prod(s.shape) * s.dtype.itemsize for s in self.observations.values())

    def conform(self, observation: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Return a private copy of `observation` in the declared dtypes, or say what is wrong."""
        if observation.keys() != self.observations.keys():
            raise InputError(
                f"The observation holds {sorted(observation)}, "
                f"but the spec declares {list(self.observations)}",
                "Make the two agree",
            )
        return {
            name: conform(f"Observation '{name}'", space, observation[name])
            for name, space in self.observations.items()
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "observations": {name: _to_json(space) for name, space in self.observations.items()},
            "action": _to_json(self.action),
            "period": self.period,
            "simulated": self.simulated,
            "provenance": self.provenance.to_json(),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Spec:
        observations = {name: _from_json(space) for name, space in data["observations"].items()}
        action, provenance = _from_json(data["action"]), Provenance(**data.get("provenance", {}))
        return cls(observations, action, data["period"], data["simulated"], provenance)


def conform(label: str, space: Space, value: ArrayLike) -> Array:
    """Return a contiguous copy of `value` as a member of `space`, or say why it is none.

    A box's range is not enforced: real sensors overshoot theirs, and that should not end a run.
    """
    remedy = "Fix the robot's code or sensor, or declare what it really gives"
    array = np.atleast_1d(np.asarray(value))
    if isinstance(space, Image) and array.ndim == 2:
        array = array[..., None]
    if array.shape != space.shape:
        raise InputError(f"{label} has the shape {array.shape}, not {space.shape}", remedy)
    casting: Any = "no" if isinstance(space, Image) else "same_kind"
    if not np.can_cast(array.dtype, space.dtype, casting):
        raise InputError(f"{label} has the dtype {array.dtype}, not {space.dtype}", remedy)
    with np.errstate(over="ignore", invalid="ignore"):
        array = array.astype(space.dtype, order="C")
    if isinstance(space, Box) and not np.isfinite(array).all():
        raise InputError(f"{label} holds NaN or infinity", remedy)
    if isinstance(space, Discrete) and ((array < 0) | (array >= space.counts)).any():
        raise InputError(f"{label} is {array}, outside its counts {space.counts}", remedy)
    return array


def as_frame(picture: ArrayLike) -> Array:
    """Return a rendered picture as a camera's frame, without any alpha channel."""
    frame = np.atleast_3d(np.asarray(picture))[..., :3]
    return conform("The rendered frame", Image(*frame.shape), frame)


def _to_json(space: Space) -> dict[str, Any]:
    data = {"kind": type(space).__name__.lower(), **vars(space)}
    if isinstance(space, Box):  # JSON has no infinity, and numpy reads "inf" back
        for bound in ("low", "high"):
            data[bound] = [x if math.isfinite(x) else str(x) for x in data[bound]]
    return data


def _from_json(data: Mapping[str, Any]) -> Any:
    return _SPACES[data["kind"]](**{key: value for key, value in data.items() if key != "kind"})
