"""One frozen model gives a setting its flag, its file key, its help and its reference entry."""

from __future__ import annotations

import ast
import io
import json
import tomllib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from robolearn.core.errors import SettingsError
from robolearn.core.plugins import suggestion

MAX_CONFIG_BYTES = 2**20
_CASE_SENSITIVE = ("env_arg", "reset_option", "resources")  # their keys are passed on unchanged

Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**62)]
Weight = Annotated[float, Field(ge=0)]

LIVE = "live"  # marks a setting that `robolearn set` may change in a running learner
REPEATED = "repeated"  # marks a list whose flag is given once for each item
Rate = Annotated[float, Field(gt=0), LIVE]


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_words(value: Any) -> Any:
    return [plain_key(str(item)) for item in as_list(value)]


def _as_assignments(value: Any) -> Any:
    """Take a mapping too, from a config file or from Python."""
    if isinstance(value, Mapping):
        return [f"{key}={item!r}" for key, item in value.items()]
    read_assignments(map(str, as_list(value)))
    return as_list(value)


AS_WORDS = BeforeValidator(_as_words)  # one or a list, in any letter case
Numbers = Annotated[list[float], BeforeValidator(as_list), Field(min_length=1)]
Assignments = Annotated[list[str], BeforeValidator(_as_assignments), REPEATED]


class Settings(BaseModel):
    """The docstring under each field is its help text."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """A field that is declared again, for another default, keeps its help text."""
        for base in cls.__mro__[1:]:
            for key, field in getattr(base, "model_fields", {}).items():
                mine = cls.model_fields[key]
                mine.description = mine.description or field.description

    @field_validator("*", mode="before")
    @classmethod
    def _normalise(cls, value: Any, info: ValidationInfo) -> Any:
        """Take choices in any letter case, and do not let `true` pass for the number 1."""
        parts = type_parts(cls.model_fields[info.field_name or ""].annotation)
        if isinstance(value, bool) and bool not in parts:
            raise ValueError("it is not a true-or-false setting")
        return value.lower() if isinstance(value, str) and value.lower() in parts else value

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, and name the first that is unknown, missing or wrong."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        key = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            cause = f"There is no setting '{key}' here{suggestion(key, cls.model_fields)}"
            raise SettingsError(cause, "See `--help all` for this command's settings")
        remedy = f"Set it with {flag(key)}, or as `{key}` in a config file"
        if fault["type"] == "missing":
            raise SettingsError(f"The setting '{key}' is missing", remedy)
        why = fault["msg"].removeprefix("Value error, ")
        raise SettingsError(
            f"The setting '{key}' cannot be {fault['input']!r}: {why[0].lower()}{why[1:]}", remedy
        )

    @classmethod
    def parse_own(cls, values: Mapping[str, Any]) -> Self:
        """Validate those of `values` that are this model's, and ignore the rest."""
        return cls.parse(cls.pick(values))

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of `values` that are this model's."""
        return {key: value for key, value in values.items() if key in cls.model_fields}

    @classmethod
    def others(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of `values` that are not this model's."""
        return {key: value for key, value in values.items() if key not in cls.model_fields}


def type_parts(annotation: Any) -> list[Any]:
    """Return an annotation and all that is nested in it, a Literal's choices included."""
    return [annotation, *(part for inner in get_args(annotation) for part in type_parts(inner))]


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def plain_key(spelling: str) -> str:
    return spelling.lower().strip("-").replace("-", "_")


def read_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read each KEY=VALUE. A value is JSON or a Python literal if it can be, and otherwise text."""
    values = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise SettingsError(f"'{assignment}' is not KEY=VALUE", "Write it as in gravity=9.8")
        values[key] = _literal(text)
    return values


def read_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Read each KEY=VALUE, where a key may be spelt as its flag is."""
    return {plain_key(key): value for key, value in read_assignments(assignments).items()}


def _literal(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return read(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def read_toml(path: Path) -> dict[str, Any]:
    """Read a config file. Its keys may be spelt as the flags are, and in any letter case."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}", "Check the path") from error
    if len(data) > MAX_CONFIG_BYTES:
        raise SettingsError(f"{path} is over the 1 MiB limit of a config file", "Check the path")
    # Windows PowerShell writes UTF-16.
    encoding = "utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return _plain_keys(tomllib.loads(io.TextIOWrapper(io.BytesIO(data), encoding).read()), path)
    except UnicodeError as error:
        raise SettingsError(f"{path} is not UTF-8 text", "Save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise SettingsError(
            f"{path} is not valid TOML: {error}",
            'Write one `key = value` a line, with text in straight quotes: robot = "sim-reach"',
        ) from error


def _plain_keys(value: Any, path: Path) -> Any:
    if isinstance(value, list):
        return [_plain_keys(item, path) for item in value]
    if not isinstance(value, dict):
        return value
    table: dict[str, Any] = {}
    for spelling, item in value.items():
        key = plain_key(spelling)
        if key in table:
            raise SettingsError(f"{path} sets '{key}' twice", "Keep one of the two")
        table[key] = item if key in _CASE_SENSITIVE else _plain_keys(item, path)
    return table
