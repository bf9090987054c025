"""Calibration files, in robolearn's format and in LeRobot's, which has no home pose."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from robolearn.core.errors import InputError, NewerFormatError
from robolearn.core.files import write_atomically
from robolearn.core.settings import MAX_CONFIG_BYTES, plain_key

FORMAT = 1
TURN = 4096  # ticks
TICK = 360 / TURN  # degrees

_RANGE_TOLERANCE = 10.0  # degrees, since whoever calibrates may stop short of a joint's end
_AGAIN = "Run `robolearn calibrate`, or name another file"


class Servo(BaseModel):
    """The calibration of one servo, in the encoder ticks that it reports."""

    model_config = ConfigDict(frozen=True)

    id: int = Field(ge=0, le=252)
    drive_mode: int = Field(0, ge=0, le=1)
    homing_offset: int
    range_min: int
    range_max: int
    home: int | None = None

    @property
    def has_factory_range(self) -> bool:
        return (self.range_min, self.range_max) == (0, TURN - 1)

    def degrees_outside(self, ticks: int) -> float:
        """Return how far a position is outside the range, or 0 if that is within the tolerance."""
        degrees = max(self.range_min - ticks, ticks - self.range_max) * TICK
        return degrees if degrees > _RANGE_TOLERANCE else 0.0


Calibration = dict[str, Servo]


class Sweep(NamedTuple):
    """The extremes and the home of a joint that was moved by hand, in unwrapped ticks."""

    low: int
    high: int
    home: int


class Travel(NamedTuple):
    """The plausible range of motion of a joint, and the designed one, in degrees."""

    least: float
    most: float
    designed: float | None = None

    def problem(self, name: str, ticks: int) -> str | None:
        """Return why a range of so many ticks is implausible for the joint, or None."""
        if self.least <= (degrees := ticks * TICK) <= self.most:
            return None
        truth = f"about {self.designed}°" if self.designed else f"{self.least}° to {self.most}°"
        cause = f"gives {name} a travel of {degrees:.0f}°, and it really has {truth}"
        if degrees < self.least:
            return f"{cause}: it was not moved to both of its ends"
        return f"{cause}: its encoder wrapped round, or its horn is loose"


def read_calibration(name: str | Path) -> Calibration:
    path = Path(name).expanduser()
    document, calibration = _document(path), {}
    if isinstance(found := document.get("format", FORMAT), int) and found > FORMAT:
        raise NewerFormatError(path, found, FORMAT)
    if found != FORMAT:
        raise InputError(f"{path} has the format {found!r}, and not the number {FORMAT}", _AGAIN)
    if isinstance(document.get("motor_names"), list):
        raise InputError(
            f"{path} is in LeRobot's old format, of lists, which does not hold the joints' ranges",
            "Calibrate the arm into a new file, with `robolearn calibrate` or a newer LeRobot",
        )
    joints = document.get("joints") if "format" in document else document
    if not isinstance(joints, dict) or not joints:
        raise InputError(f"{path} calibrates no joints", _AGAIN)
    for joint, entry in joints.items():
        try:
            servo = calibration[joint] = Servo.model_validate(entry)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, (joint, *fault["loc"])))
            raise InputError(f"{path} is wrong at {where}: {fault['msg']}", _AGAIN) from error
        if servo.range_min >= servo.range_max:
            raise InputError(f"{path} gives {joint} no range", _AGAIN)
    if len({servo.id for servo in calibration.values()}) < len(calibration):
        raise InputError(f"{path} gives two joints the same id", _AGAIN)
    return calibration


def is_ours(path: Path) -> bool:
    try:
        return "format" in _document(path)
    except InputError:
        return False


def write_calibration(path: Path, calibration: Mapping[str, Servo]) -> None:
    joints = {name: servo.model_dump() for name, servo in calibration.items()}
    text = json.dumps({"format": FORMAT, "joints": joints}, indent=2) + "\n"
    write_atomically(path, text.encode())


def lerobot_files() -> list[Path]:
    """Return the calibrations of follower arms that LeRobot has left on this computer."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    home = os.environ.get("HF_LEROBOT_HOME") or Path(os.environ.get("HF_HOME") or cache, "lerobot")
    root = os.environ.get("HF_LEROBOT_CALIBRATION") or Path(home, "calibration")
    return sorted(Path(root).expanduser().glob("robots/so*_follower/*.json"))


def _document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(MAX_CONFIG_BYTES), object_pairs_hook=_table)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}", _AGAIN) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a calibration in JSON: {error}", _AGAIN) from error
    if not isinstance(document, dict):
        raise InputError(f"{path} calibrates no joints", _AGAIN)
    return document


def _table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = {plain_key(key): value for key, value in pairs}
    if len(table) < len(pairs):
        raise ValueError("it has a key twice")
    return table
