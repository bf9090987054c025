"""The user's own functions, for any part of a task."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from robolearn.core import plugins
from robolearn.core.errors import InputError
from robolearn.core.settings import Settings, flag

_PARAMETERS = {
    "reward_function": ("observation", "action", "reward"),
    "success_function": ("observation",),
    "end_function": ("observation", "steps"),
    "reset_function": ("move_to", "rng"),
    "teleop": ("observation", "steps"),
}


def find_function(key: str, settings: Settings) -> Callable[..., Any] | None:
    """Return it if it was given, having made sure now that it can be called later."""
    if (name := getattr(settings, key)) is None:
        return None
    remedy = f"Give {flag(key)} the module:name of a function({', '.join(_PARAMETERS[key])})"
    if ":" not in name:
        raise InputError(f"'{name}' names no module", remedy)
    function = plugins.find("function", name, {})
    try:
        inspect.signature(function).bind(*_PARAMETERS[key])
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be called so: {error}", remedy) from error
    return function
