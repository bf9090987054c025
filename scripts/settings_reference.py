"""Rewrite the reference at the end of docs/configuration.md from the settings models."""

from __future__ import annotations

import pkgutil
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from robolearn.algos.registry import BUILT_IN, find_algorithm, read_preset
from robolearn.cli.commands import COMMANDS, GROUPS
from robolearn.cli.flags import Parser, show
from robolearn.core.settings import LIVE, Settings, flag

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARK = "<!-- `make docs` writes the rest of this page. -->\n"

Fields = dict[str, FieldInfo]


class _Declared(Exception):
    """The command has declared its flags, and is about to parse its arguments."""


class _FieldCollector(Parser):
    def __init__(self, command: str) -> None:
        super().__init__(command)
        self.fields: Fields = {}

    def add_settings(self, model: type[Settings]) -> None:
        self.fields = model.model_fields | self.fields

    def parse_known_args(self, *_: Any) -> NoReturn:
        raise _Declared


def command_fields() -> dict[str, Fields]:
    """Return each command's settings, without running it."""
    found = {}
    for name, command in COMMANDS.items():
        if command.function:
            parser = _FieldCollector(name)
            with suppress(_Declared):
                pkgutil.resolve_name(f"robolearn.cli.{command.function}")(parser, [])
            found[name] = parser.fields
    return found


def algorithm_fields() -> dict[str, Fields]:
    return {name: find_algorithm(name).Config.model_fields for name in BUILT_IN}


def rows(key: str, owners: dict[str, Fields], everyone: list[str]) -> Iterator[list[str]]:
    """Yield a row for each meaning that the key has among these commands or algorithms."""
    meanings: dict[str, Fields] = {}
    for name, fields in owners.items():
        if key in fields:
            meanings.setdefault(fields[key].description or "", {})[name] = fields[key]
    for meaning, fields in meanings.items():
        is_live = any(LIVE in field.metadata for field in fields.values())
        who = "all" if list(fields) == everyone else ", ".join(fields)
        default = defaults(fields)
        paper = read_preset("paper", "sac-rad") if "sac-rad" in fields else {}
        if key in paper and paper[key] != fields["sac-rad"].default:
            default += f"; {show(paper[key])} with `--preset paper`"
        yield [f"`{flag(key)}`{' ↻' * is_live}", who, default, " ".join(meaning.split())]


def defaults(fields: Fields) -> str:
    """Give the commonest default, and then the exceptions."""
    owners: dict[str, list[str]] = {}
    for name, field in fields.items():
        shown = "" if field.default is None else show(field.default)
        owners.setdefault("required" if field.is_required() else shown, []).append(name)
    usual, *others = sorted(owners, key=lambda value: -len(owners[value]))
    exceptions = (f"{value or 'none'} for {', '.join(owners[value])}" for value in others)
    return "; ".join(filter(None, [usual, *exceptions]))


def table(lines: Iterable[list[str]]) -> str:
    heads = ["Flag", "For", "Default", "Meaning"]
    return "".join(f"| {' | '.join(row)} |\n" for row in [heads, ["---"] * len(heads), *lines])


def section(name: str, commands: dict[str, Fields], algorithms: dict[str, Fields]) -> str:
    group, keys = GROUPS[name], GROUPS[name].keys.split()
    if group.is_algorithms:
        owners, everyone = algorithms | commands, list(algorithms)
        about = "These belong to the algorithm that `--algo` chooses."
    else:
        owners = commands
        everyone = [command for command, fields in commands.items() if fields.keys() & keys]
        about = f"Commands: {', '.join(f'`{command}`' for command in everyone)}."
    text = textwrap.fill(f"{group.title}. {about}", 100, break_on_hyphens=False)
    lines = (row for key in keys for row in rows(key, owners, everyone))
    return f"\n### {name}\n\n{text}\n\n{table(lines)}"


def page() -> str:
    commands, algorithms = command_fields(), algorithm_fields()
    contents = "\n".join(f"- [{name}](#{name}): {group.title}." for name, group in GROUPS.items())
    sections = "".join(section(name, commands, algorithms) for name in GROUPS)
    return f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n{contents}\n{sections}"


if __name__ == "__main__":
    PAGE.write_text(page())
