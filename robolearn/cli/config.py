"""One config file serves every command, and each command takes its part.

A key at the top of the file goes to every command that has that setting. A table such as
`[command.eval]` holds keys for one command alone, and wins over the top.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from robolearn.algos.registry import BUILT_IN
from robolearn.cli.commands import ALGORITHM_KEYS, COMMANDS, GROUP_OF
from robolearn.core.errors import SettingsError
from robolearn.core.plugins import suggestion
from robolearn.core.settings import plain_key, read_toml

log = logging.getLogger(__name__)

# These keys mean something else to these commands than to `train`. At the top of a file that other
# commands share, they are taken to be `train`'s.
MEANT_FOR_TRAIN = {
    "bench": ("seconds",),
    "demo": ("seconds",),
    "doctor": ("seconds",),
    "eval": ("seed",),
    "policy": ("crop",),
    "reward": ("image_size", "pretrained", "seed"),
    "sweep": ("seed", "resume"),
}
_ALWAYS_SHARED = ("doctor", "sweep")  # their file is `train`'s, whatever it holds
# The robot, the server and the learner each need a value of their own for these.
PER_SERVICE = ("listen", "keys", "jpeg")


class ConfigFile:
    """A config file, as one command reads it."""

    def __init__(self, path: Path, command: str) -> None:
        self._path, self._command = path, command
        self._top = read_toml(path)
        self._tables = self._top.pop("command", {})
        self._check_tables()
        self._own = self._tables.get(_table_name(command), {})

    def unchecked(self) -> dict[str, Any]:
        """Return all that could be this command's, to find out which algorithm is chosen."""
        return self._top | self._own

    def values(
        self, keys: Collection[str], flags: Mapping[str, Any], takes_algorithm: bool
    ) -> dict[str, Any]:
        """Return the part for a command that has these settings and was given these flags."""
        self._check_spelling(keys, (self.unchecked() | dict(flags)).get("algo"))
        mine = {
            key: value
            for key, value in self._top.items()
            if key in keys or (takes_algorithm and (key in ALGORITHM_KEYS or key not in GROUP_OF))
        }
        others = [key for key in self._top if key not in mine]
        name = self._command.split()[0]
        if name == "train" and others:  # they may be slips, such as `cameras` for `camera`
            log.info("ignoring %s, which only other commands take", ", ".join(others))
        if others or self._tables or name in _ALWAYS_SHARED:
            for key in MEANT_FOR_TRAIN.get(name, ()):
                mine.pop(key, None)
            for key in PER_SERVICE:
                if key in mine and key not in self._own and key not in flags:
                    raise SettingsError(
                        f"{self._path} is shared by several commands, so its '{key}' is ambiguous",
                        f"Move it into the table of the one it is for, such as [command.{name}]",
                    )
        return mine | self._own

    def _check_tables(self) -> None:
        remedy = "Write the settings of one command under a heading such as [command.eval]"
        if not isinstance(self._tables, dict):
            raise SettingsError(f"'command' in {self._path} is not a table", remedy)
        known = [_table_name(name) for name, command in COMMANDS.items() if command.function]
        for name, table in self._tables.items():
            if name not in known or not isinstance(table, dict):
                hint = suggestion(name, set(known) - {name})
                raise SettingsError(f"{self._path} has a stray 'command.{name}'{hint}", remedy)
        for name, value in self._top.items():
            if name in COMMANDS and name not in GROUP_OF and isinstance(value, dict):
                raise SettingsError(
                    f"{self._path} has a table [{name}]", f"Name it [command.{name}]"
                )

    def _check_spelling(self, keys: Collection[str], algorithm: object) -> None:
        """Refuse a key that no command knows.

        Only a user's own algorithm knows its settings, and asking it would import torch. So with
        one, a key is refused here only if it is nearly one of this command's, such as a limit.
        """
        has_own_algorithm = algorithm is not None and str(algorithm).lower() not in BUILT_IN
        for table in (self._top, *self._tables.values()):
            for key in table:
                if key in GROUP_OF or key in keys:
                    continue
                if has_own_algorithm and not get_close_matches(key, keys, cutoff=0.85):
                    log.info("assuming that '%s' is a setting of %s", key, algorithm)
                    continue
                hint = suggestion(key, [*GROUP_OF, *keys])
                raise SettingsError(
                    f"There is no setting '{key}', which {self._path} sets{hint}",
                    f"See `robolearn {self._command} --help all`",
                )


def _table_name(command: str) -> str:
    return plain_key(command.replace(" ", "-"))
