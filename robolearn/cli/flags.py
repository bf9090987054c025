"""The argument parser, which makes flags and help from the settings models, and text layout."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar, get_args, get_origin

from robolearn.algos.registry import BUILT_IN
from robolearn.cli.commands import COMMANDS, GROUPS, grouped, verbs_of
from robolearn.cli.config import ConfigFile
from robolearn.core.errors import SettingsError
from robolearn.core.plugins import suggestion
from robolearn.core.process import SETTINGS_VARIABLE
from robolearn.core.settings import REPEATED, Settings, flag, type_parts

if TYPE_CHECKING:
    from robolearn.data.run import Run
    from robolearn.learn.settings import ComputeSettings

Values = dict[str, Any]
Model = TypeVar("Model", bound=Settings)
Resumed = Callable[[argparse.Namespace, Values], "Run | None"]  # finds the run to go on with

_WIDEST_NAME = 28  # a longer one gets a line to itself


def supervisor_settings() -> Values:
    """Take the settings that a supervisor gave this process. Only the first call gets them.

    Every user can read a command line, but not an environment. They are removed from it so that
    no process started from here takes them for its own.
    """
    try:
        return dict(json.loads(os.environ.pop(SETTINGS_VARIABLE, "") or "{}"))
    except (ValueError, TypeError) as error:
        raise SettingsError(f"{SETTINGS_VARIABLE} is not a JSON object", "Unset it") from error


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str) -> None:
        super().__init__(f"robolearn {command}", allow_abbrev=False, add_help=False)
        self.command = command
        self.is_supervised = SETTINGS_VARIABLE in os.environ
        self.settings: dict[str, argparse.Action] = {}
        self.add_argument("-h", "--help", nargs="?", action=_HelpAction, default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: --"):
            message += suggestion(message.split()[2].partition("=")[0], map(flag, self.settings))
        raise SettingsError(message[0].upper() + message[1:], f"See `{self.prog} --help`")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="Print JSON, and nothing else.")

    def add_settings(self, model: type[Settings]) -> None:
        """Add a flag for each field. The model, not argparse, converts and checks the values."""
        if not self.settings:
            about = "A TOML file of settings, for all commands."
            self.add_argument("--config", type=Path, metavar="FILE", help=about)
        for key, field in model.model_fields.items():
            if key in self.settings:
                continue
            about = field.description or ""
            if not field.is_required() and field.default not in (None, False, [], ""):
                about += f" Default: {show(field.default)}."
            options = _flag_options(field.annotation)
            if REPEATED in field.metadata:
                options = {"action": "append", "metavar": "KEY=VALUE"}
            self.settings[key] = self.add_argument(
                flag(key), default=argparse.SUPPRESS, help=about.replace("%", "%%"), **options
            )

    def values(self, parsed: argparse.Namespace, takes_algorithm: bool = False) -> Values:
        """Return the settings that the user gave: flags over this command's part of the file."""
        flags = self._flags(parsed)
        if not parsed.config:
            return flags
        config = ConfigFile(parsed.config, self.command)
        return config.values(self.settings, flags, takes_algorithm) | flags

    def _flags(self, parsed: argparse.Namespace) -> Values:
        typed = {key: value for key, value in vars(parsed).items() if key in self.settings}
        return self._from_supervisor | typed

    @cached_property
    def _from_supervisor(self) -> Values:
        return supervisor_settings()

    def parse_settings(self, model: type[Model], arguments: Sequence[str]) -> tuple[Any, Model]:
        """Return the arguments, and the checked settings of `model`."""
        self.add_settings(model)
        parsed = self.parse_args(arguments)
        return parsed, model.parse(self.values(parsed))

    def parse_with_algorithm(
        self,
        model: type[ComputeSettings],
        arguments: Sequence[str],
        resumed: Resumed = lambda *_: None,
    ) -> tuple[argparse.Namespace, Values]:
        """Return the arguments, and the checked settings of `model` and of the algorithm."""
        from robolearn.learn.settings import validated

        parsed = self.parse_algorithm_flags(model, arguments, resumed)
        given = self.values(parsed, takes_algorithm=True)
        run = resumed(parsed, given)
        return parsed, validated(model, run.reuse_settings(given) if run else given)

    def parse_algorithm_flags(
        self,
        model: type[ComputeSettings],
        arguments: Sequence[str],
        resumed: Resumed = lambda *_: None,
    ) -> argparse.Namespace:
        """Parse the chosen algorithm's flags too. It imports torch, so only ask it if need be."""
        from robolearn.learn.settings import with_algorithm

        self.add_settings(model)
        rest = [each for each in arguments if each.partition("=")[0] not in ("-h", "--help")]
        wants_help = len(rest) < len(arguments)
        parsed, unknown = self.parse_known_args([*rest, "RUN"] if wants_help else rest)
        if not (unknown or wants_help or parsed.config):
            return parsed
        given = ConfigFile(parsed.config, self.command).unchecked() if parsed.config else {}
        given |= self._flags(parsed)
        if run := resumed(parsed, given):
            given = run.reuse_settings(given, ["algo"])
        if unknown or wants_help or given.get("algo") not in (None, *BUILT_IN):
            self.add_settings(with_algorithm(model, given))
        return self.parse_args(arguments)

    def help_text(self, topic: str | None) -> str:
        """Return the short help, or the flags of one group, or with "all" every flag."""
        groups = grouped(list(self.settings))
        if topic is None or not groups:
            return self._short_help(list(groups))
        if (topic := topic.lower()) not in (*groups, "all"):
            raise SettingsError(
                f"`{self.prog}` has no group of flags '{topic}'{suggestion(topic, groups)}",
                f"Choose one of {', '.join(groups)}, or all",
            )
        sections = []
        if topic == "all":
            sections.append(self._heading() + _columns(map(_describe, self._own_arguments())))
        for name, keys in groups.items():
            if topic in (name, "all"):
                rows = _columns(_describe(self.settings[key]) for key in keys)
                sections.append(_wrap(f"{name}: {GROUPS[name].title}.") + rows)
        return "\n\n".join(map("\n".join, sections))

    def _short_help(self, groups: list[str]) -> str:
        command, lines = COMMANDS[self.command], self._heading()
        if command.function is None:
            verbs = verbs_of(self.command).items()
            lines += _columns((verb, f"{each.summary}.") for verb, each in verbs)
            return "\n".join([*lines, "", f"`{self.prog} VERB --help` tells more."])
        rows = list(map(_describe, self._own_arguments()))
        if command.main_settings is None:
            return "\n".join(lines + _columns([*rows, *map(_describe, self.settings.values())]))
        main = (self.settings[key] for key in command.main_settings.split() if key in self.settings)
        lines += [*_columns([*rows, *(_describe(each, brief=True) for each in main)]), ""]
        if listed := groups if command.groups is None else command.groups.split():
            lines.append("For more flags, use `--help all`, or `--help GROUP` with one of:")
            return "\n".join(lines + _wrap(", ".join(listed), "  ", "  "))
        return "\n".join([*lines, "`--help all` lists the other flags that it accepts."])

    def _heading(self) -> list[str]:
        command = COMMANDS[self.command]
        operands = [
            {"?": "[{}]", "+": "{}..."}.get(str(action.nargs), "{}").format(action.metavar)
            for action in self._actions
            if not action.option_strings
        ]
        usage = " ".join(["usage:", self.prog, *operands, "[flags]"])
        example = f"  {self.prog} {command.example}".rstrip()
        return [usage, *_wrap(f"{command.summary}."), "", "example:", example, ""]

    def _own_arguments(self) -> list[argparse.Action]:
        """Return the operands, and then the flags that are not settings."""
        own = [action for action in self._actions[1:] if action.dest not in self.settings]
        return sorted(own, key=lambda action: bool(action.option_strings))


class _HelpAction(argparse.Action):
    def __call__(self, parser: Any, namespace: object, topic: Any, flag: object = None) -> None:
        print(parser.help_text(topic))
        parser.exit()


def show(value: Any) -> str:
    """Write a value as it is typed after its flag."""
    if isinstance(value, list):
        return " ".join(map(show, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:g}" if isinstance(value, float) else str(value)


def table(rows: Iterable[Sequence[object]]) -> str:
    """Align rows in columns. Control characters, which could move the cursor, become spaces."""
    texts = (["-" if cell is None else str(cell) for cell in row] for row in rows)
    cells = [["".join(c if c.isprintable() else " " for c in t) for t in row] for row in texts]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _flag_options(annotation: Any) -> dict[str, Any]:
    parts = type_parts(annotation)
    if bool in parts:
        return {"action": argparse.BooleanOptionalAction}
    metavar = "N" if int in parts else "X" if float in parts else None
    if choices := next((get_args(part) for part in parts if get_origin(part) is Literal), None):
        metavar = "|".join(choices)
    is_list = any(get_origin(part) is list for part in parts)
    return {"metavar": metavar, "nargs": "+" if is_list else None}


def _describe(action: argparse.Action, brief: bool = False) -> tuple[str, str]:
    """Return an argument as it is typed, and its help: if brief, one sentence and the default."""
    about = (action.help or "").replace("%%", "%")
    if brief:
        first, *rest = re.split(r"(?<=\.)\s+", about)
        about = " ".join([first, *(each for each in rest if each.startswith("Default:"))])
    words = [", ".join(action.option_strings[: 1 if brief else None])]
    if action.nargs != 0:
        words.append(str(action.metavar or action.dest.upper()) + "..." * (action.nargs == "+"))
    return " ".join(words).strip(), about


def _columns(rows: Iterable[tuple[str, str]]) -> list[str]:
    rows = [(f"  {name}  ", about) for name, about in rows]
    width = max((len(name) for name, _ in rows if len(name) <= _WIDEST_NAME), default=_WIDEST_NAME)
    lines, indent = [], " " * width
    for name, about in rows:
        if len(name) > width:
            lines += [name.rstrip(), *_wrap(about, indent, indent)]
        else:
            lines += _wrap(about, name.ljust(width), indent) or [name.rstrip()]
    return lines


def _wrap(text: str, first: str = "", later: str = "") -> list[str]:
    width = min(max(shutil.get_terminal_size().columns, 60), 120)
    return textwrap.wrap(
        text, width, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )
