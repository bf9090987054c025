"""Finds the field for each of a robot's observations, and refuses one that means something else."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.plugins import suggestion
from robolearn.core.settings import read_assignments
from robolearn.core.spec import Array, Box, Image, Space
from robolearn.datasets.settings import MappingSettings
from robolearn.datasets.table import Dataset

_OVERSHOOT = 0.25  # of a range; sensors pass their limits by a little, and other units by a lot
_RADIANS = 2 * math.pi


@dataclass(frozen=True)
class Field:
    """Where the robot's `name` is in a dataset."""

    name: str
    space: Space
    column: str
    picks: Sequence[int] | None = None
    scale: Array | None = None
    offset: Array | float = 0.0

    def values(self, episode: Mapping[str, Array]) -> Array:
        values = episode[self.column]
        if isinstance(self.space, Image):
            return values
        return values[:, self.picks] * (1 if self.scale is None else self.scale) + self.offset

    def check_units(self, values: Array) -> None:
        """`values` are those of the whole dataset."""
        if not isinstance(space := self.space, Box):
            return
        if not np.isfinite(values).all():
            raise InputError(
                f"The field '{self.column}' holds NaN or infinity", "Repair the dataset"
            )
        low, high = np.array(space.low), np.array(space.high)
        slack = _OVERSHOOT * (high - low)
        units = f" {space.units}" * bool(space.units)
        remedy = f"If its units are others, convert them with --scale {self.name}=X and --offset"
        if self.name == "action":
            remedy += "; if it holds an arm's positions, give --from-positions"
        is_outside = ((values < low - slack) | (values > high + slack)).mean(0) > 0.05
        for index in np.flatnonzero(is_outside).tolist():
            which = space.names[index] if space.names else f"value {index + 1}"
            raise InputError(
                f"The field '{self.column}' has {which} from {values[:, index].min():.4g} to "
                f"{values[:, index].max():.4g}, and the robot's '{self.name}' goes from "
                f"{low[index]:.4g} to {high[index]:.4g}{units}",
                remedy,
            )
        looks_small = abs(values).max() <= _RADIANS < (high - low).min() / 4
        if space.units == "deg" and looks_small and self.scale is None:
            raise InputError(
                f"The field '{self.column}' stays within ±{abs(values).max():.2g}, as radians "
                f"would, and the robot's '{self.name}' is in degrees",
                f"Give --scale {self.name}=57.2958, or --scale {self.name}=1 if it is in degrees",
            )


class Fields:
    def __init__(self, dataset: Dataset, settings: MappingSettings, names: Sequence[str]) -> None:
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
        picks = self._picks(name, space.shape[0], space.names, column)
        scale, offset = (self._numbers(option, name, len(picks)) for option in _OPTIONS[1:])
        return Field(name, space, column, picks, scale, 0.0 if offset is None else offset)

    def _picks(self, name: str, size: int, ours: Sequence[str], column: str) -> list[int]:
        found = self._dataset.columns[column]
        theirs = [each.lower() for each in found.names]
        if ours and set(map(str.lower, ours)) <= set(theirs):
            picks = [theirs.index(each.lower()) for each in ours]
            if picks != list(range(len(theirs))) and not self._reorder:
                raise InputError(
                    f"The field '{column}' holds {', '.join(found.names)}, in that order, and the "
                    f"robot's '{name}' is {', '.join(ours)}",
                    "Give --reorder to pick them by name",
                )
            return picks
        is_mixed_up = any(a != b and b in theirs for a, b in zip(theirs, ours, strict=False))
        if found.shape != (size,) or is_mixed_up:
            held, wanted = ", ".join(found.names) or found.shape[0], ", ".join(ours) or size
            remedy = f"Choose another with --field {name}=FIELD"
            raise InputError(
                f"The field '{column}' has the values {held}, and the robot's '{name}' {wanted}",
                remedy
                + "; if it holds an arm's positions, give --from-positions" * (name == "action"),
            )
        return list(range(size))

    def _numbers(self, option: str, name: str, size: int) -> Array | None:
        given: Any = self._given[option].get(name)
        try:
            return None if given is None else np.broadcast_to(np.array(given, float), size)
        except (ValueError, TypeError) as error:
            remedy = f"Give one number, or {size} in brackets"
            raise InputError(f"--{option} {name} cannot be {given}", remedy) from error


_OPTIONS = ("field", "scale", "offset")
