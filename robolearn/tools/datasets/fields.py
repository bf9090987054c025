"""Maps a dataset's fields to a robot's observations and action, and checks their units."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pydantic

from robolearn.core.errors import InputError
from robolearn.core.plugins import suggestion
from robolearn.core.settings import Assignments, Positive, read_assignments
from robolearn.core.spec import Array, Box, Image, Space, Spec
from robolearn.robot.settings import DriverSettings
from robolearn.tools.datasets.table import ACTION, Dataset

_OVERSHOOT = 0.25  # of a range; sensors pass their limits by a little, and other units by a lot
_ROUNDED = 0.02  # of a range
_RADIANS = 2 * math.pi
_OR_POSITIONS = "; if it holds an arm's positions, give --from-positions"
_OPTIONS = ("field", "scale", "offset")


class ImportSettings(DriverSettings):
    robot: str = ""
    like: str | None = None
    """A run or checkpoint of the robot that the steps are for, in place of opening --robot."""
    field: Assignments = pydantic.Field([])
    """Which field holds an observation, the action or the reward, as NAME=FIELD. Repeat it."""
    scale: Assignments = pydantic.Field([])
    """What to multiply by, as NAME=57.2958, or NAME=[...] with a number for each value."""
    offset: Assignments = pydantic.Field([])
    """What to add after that, likewise."""
    units: Literal["degrees", "normalised", "legacy"] | None = None
    """A LeRobot arm's: degrees, -100 to 100, or the degrees of its old calibration format."""
    dataset_calibration: str | None = None
    """The recorded arm's calibration file, which turns its -100 to 100 into degrees."""
    fps: Positive | None = None
    """The dataset's steps a second, where it does not state them."""
    reorder: bool = False
    """Pick values by their names, where the dataset has them in another order or has more."""
    resample: bool = False
    """Interpolate the readings at the robot's ticks, where the dataset has a higher rate."""
    resample_actions: Literal["last", "mean", "sum"] | None = None
    """How actions are merged then: the last for positions, mean for speeds, sum for moves."""
    from_positions: bool = False
    """Work out an arm's observations and actions from where its joints were."""
    assume_success: bool = False
    """Every episode that is not known to have failed ends in a success, which earns 1."""


@dataclass(frozen=True)
class Field:
    """The dataset column, and the conversion, for the robot's observation or action `name`."""

    name: str
    space: Space
    column: str
    indices: Sequence[int] | None = None
    scale: Array | None = None
    offset: Array | float = 0.0
    holds_positions: bool = False
    has_known_units: bool = False  # the dataset states them, and they are the robot's

    @property
    def units(self) -> str:
        return self.space.units if isinstance(self.space, Box) else ""

    def raw_values(self, episode: Mapping[str, Array]) -> Array:
        return episode[self.column][:, self.indices]

    def values(self, episode: Mapping[str, Array]) -> Array:
        if isinstance(self.space, Image):
            return episode[self.column]
        return self.raw_values(episode) * (1 if self.scale is None else self.scale) + self.offset

    def check_range(self, values: Array) -> None:
        """Refuse values far outside the robot's range. `values` covers the whole dataset."""
        if not isinstance(space := self.space, Box) or self.has_known_units:
            return
        low, high = np.array(space.low), np.array(space.high)
        slack = _OVERSHOOT * (high - low)
        remedy = f"If its units are others, convert them with --scale {self.name}=X and --offset"
        remedy += _OR_POSITIONS * (self.name == ACTION)
        is_outside = ((values < low - slack) | (values > high + slack)).mean(0) > 0.05
        self._refuse(values, is_outside, remedy)
        self.check_radians(values)

    def check_limits(self, actions: Array) -> None:
        """Refuse actions beyond the robot's limits. Clipped, they would not explain the motion."""
        if isinstance(space := self.space, Box):
            low, high = np.array(space.low), np.array(space.high)
            beyond = abs(actions - np.clip(actions, low, high)).max(0)
            remedy = "Raise the robot's limits, such as --max-speed, or convert it with --scale"
            self._refuse(actions, beyond > _ROUNDED * (high - low), remedy)

    def check_radians(self, values: Array) -> None:
        if self.units != "deg" or self.scale is not None:
            return
        assert isinstance(self.space, Box)
        if abs(values).max() <= _RADIANS < np.subtract(self.space.high, self.space.low).min() / 4:
            raise InputError(
                f"The field '{self.column}' stays within ±{abs(values).max():.2g}, as radians "
                f"would, and the robot's '{self.name}' is in degrees",
                f"Give --scale {self.name}=57.2958, or --scale {self.name}=1 if it is in degrees",
            )

    def _refuse(self, values: Array, is_outside: Array, remedy: str) -> None:
        space = self.space
        assert isinstance(space, Box)
        for index in np.flatnonzero(is_outside).tolist():
            which = space.names[index] if space.names else f"value {index + 1}"
            raise InputError(
                f"The field '{self.column}' has {which} from {values[:, index].min():.4g} to "
                f"{values[:, index].max():.4g}, and the robot's '{self.name}' goes from "
                f"{space.low[index]:.4g} to {space.high[index]:.4g} {space.units}".rstrip(),
                remedy,
            )


def takes_positions(spec: Spec) -> bool:
    """Return whether the robot's action is a target for one of its observations."""
    units = spec.action.units if isinstance(spec.action, Box) else ""
    return bool(units) and not units.endswith("/s") and spec.action in spec.observations.values()


class FieldMapper:
    """Finds each field's column, following `--field`, `--scale`, `--offset` and `--reorder`."""

    def __init__(self, dataset: Dataset, settings: ImportSettings, names: Sequence[str]) -> None:
        self._dataset, self._reorder = dataset, settings.reorder
        self._given = {key: read_assignments(getattr(settings, key)) for key in _OPTIONS}
        for option, given in self._given.items():
            for name in given.keys() - set(names):
                cause = f"--{option} names '{name}', which is not imported{suggestion(name, names)}"
                raise InputError(cause, f"Name one of {', '.join(names)}")

    def column(self, name: str, usual: Sequence[str]) -> str | None:
        columns = self._dataset.columns
        if (given := self._given["field"].get(name)) is None:
            return next((column for column in usual if column in columns), None)
        if str(given) not in columns:
            cause = f"The dataset has no field '{given}'{suggestion(str(given), columns)}"
            raise InputError(cause, f"Give --field {name}= one of {', '.join(columns)}")
        return str(given)

    def find(self, name: str, space: Space, usual: Sequence[str]) -> Field:
        if (column := self.column(name, usual)) is None:
            remedy = f"Give --field {name}= one of {', '.join(self._dataset.columns)}"
            if name in ("speeds", "tip"):
                remedy += ", or give --from-positions"
            raise InputError(
                f"The dataset has no field '{usual[0]}', for the robot's '{name}'", remedy
            )
        shape = self._dataset.columns[column].shape
        if isinstance(space, Image) != (len(shape) > 1):
            cause = f"The field '{column}' has the shape {shape}, and '{name}' has {space.shape}"
            raise InputError(cause, f"Choose another with --field {name}=FIELD")
        if isinstance(space, Image):
            return Field(name, space, column)
        indices = self._indices(name, space.shape[0], space.names, column)
        scale, offset = (self._numbers(option, name, len(indices)) for option in _OPTIONS[1:])
        is_position = self._dataset.columns[column].holds_positions or name == "joints"
        shift = 0.0 if offset is None else offset
        field = Field(name, space, column, indices, scale, shift, is_position)
        if isinstance(space, Box) and scale is None:
            return replace(field, has_known_units=self._check_declared(field, space))
        return field

    def _check_declared(self, field: Field, space: Box) -> bool:
        """Refuse a field that is declared in other units. Return whether they surely match."""
        dataset, column = self._dataset, self._dataset.columns[field.column]
        theirs, ours = f"The field '{field.column}'", f"the robot's '{field.name}'"
        remedy = f"Convert it with --scale {field.name}=X and --offset"
        if column.holds_positions and field.units.endswith("/s"):
            cause = f"{theirs} holds positions, and {ours} is in {field.units}"
            raise InputError(cause, "Give --from-positions, or choose another with --field")
        if dataset.metadata:
            spec, origin = dataset.metadata.spec, dataset.origin(field.column)
            is_action = field.column in dataset.roles[ACTION]
            exported = spec.action if is_action else spec.observations.get(origin)
            units = exported.units if isinstance(exported, Box) else ""
            if units and field.units not in ("", units):
                raise InputError(f"{theirs} is in {units}, and {ours} in {field.units}", remedy)
            return bool(units and field.units)
        if column.bounds is not None:
            declared, wanted = np.array(column.bounds)[:, field.indices], [space.low, space.high]
            is_normalised = np.isin(declared, (-100, -1, 0, 1, 100)).all()
            if is_normalised and np.isfinite(wanted).all() and not np.allclose(declared, wanted):
                raise InputError(
                    f"{theirs} is declared from {declared.min():g} to {declared.max():g}, and "
                    f"{ours} goes from {min(space.low):.4g} to {max(space.high):.4g}",
                    f"{remedy}, or give --scale {field.name}=1 if the units are the same",
                )
        return False

    def _indices(self, name: str, size: int, ours: Sequence[str], column: str) -> list[int]:
        found = self._dataset.columns[column]
        theirs = [each.lower() for each in found.names]
        if ours and set(map(str.lower, ours)) <= set(theirs):
            indices = [theirs.index(each.lower()) for each in ours]
            if indices != list(range(len(theirs))) and not self._reorder:
                raise InputError(
                    f"The field '{column}' holds {', '.join(found.names)}, in that order, and the "
                    f"robot's '{name}' is {', '.join(ours)}",
                    "Give --reorder to pick them by name",
                )
            return indices
        is_mixed_up = any(a != b and b in theirs for a, b in zip(theirs, ours, strict=False))
        if found.shape != (size,) or is_mixed_up:
            held, wanted = ", ".join(found.names) or found.shape[0], ", ".join(ours) or size
            remedy = f"Choose another with --field {name}=FIELD{_OR_POSITIONS * (name == ACTION)}"
            raise InputError(
                f"The field '{column}' has the values {held}, and the robot's '{name}' {wanted}",
                remedy,
            )
        return list(range(size))

    def _numbers(self, option: str, name: str, size: int) -> Array | None:
        given: Any = self._given[option].get(name)
        try:
            numbers = None if given is None else np.asarray_chkfinite(given, float)
            return None if numbers is None else np.broadcast_to(numbers, size)
        except (ValueError, TypeError) as error:
            remedy = f"Give one number, or {size} in brackets"
            raise InputError(f"--{option} {name} cannot be {given}", remedy) from error
