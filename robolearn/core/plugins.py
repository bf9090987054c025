"""Finds a robot or an algorithm by built-in name, entry point or `module:Class`."""

from __future__ import annotations

import gc
import importlib
import importlib.metadata
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from robolearn.core.errors import InputError, SettingsError, describe


def find(kind: str, name: str, built_in: Mapping[str, str]) -> Any:
    """Import what `name` stands for. Entry points are read from the group `robolearn.<kind>s`."""
    target = name if ":" in name else built_in.get(name)
    if target is None:
        points = importlib.metadata.entry_points(group=f"robolearn.{kind}s")
        known = {point.name: point.value for point in points} | dict(built_in)
        if name not in known:
            raise SettingsError(
                f"There is no {kind} named '{name}'{suggestion(name, known)}",
                f"Choose one of {', '.join(sorted(known))}, or give your own as module:Class",
            )
        target = known[name]
    module, _, attribute = target.partition(":")
    search_working_directory()
    try:
        return getattr(importlib.import_module(module), attribute)
    except InputError:
        raise
    except Exception as error:
        raise SettingsError(
            f"The {kind} '{name}' could not be imported ({describe(error)})",
            "Check the spelling, and that the module is in this folder or on PYTHONPATH",
        ) from error


def extra(module: str, name: str, purpose: str, package: str = "") -> Any:
    """Import a library that comes with the extra `name`, or as `package` if not by its own name."""
    package = package or module
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the library {package}, which is not installed",
            f"Run `pip install {package}`, or `pip install -e '.[{name}]'` in robolearn's folder",
        ) from error


def import_quickly(name: str) -> Any:
    """Import module:name with the garbage collector paused, which saves a fifth of the time."""
    if name.partition(":")[0] in sys.modules:
        return pkgutil.resolve_name(name)
    gc.disable()
    try:
        return pkgutil.resolve_name(name)
    finally:
        gc.freeze()  # modules are never garbage, and each later pass over torch's takes 0.1 s
        gc.enable()


def search_working_directory() -> None:
    """Let users name a module in the folder that they run from, after all installed ones."""
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return " (did you mean ...?)" when one of `known` is close to `name`."""
    close = get_close_matches(name, list(known), n=1)
    return f" (did you mean '{close[0]}'?)" if close else ""
