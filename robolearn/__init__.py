"""A real robot learns from its own camera, in real time.

The names below and `robolearn.kit` are the whole public Python surface: see docs/python.md.
"""

import importlib
from typing import TYPE_CHECKING, Any

from robolearn.core.errors import Fault, InputError, RobolearnError
from robolearn.core.interfaces import Reading, Robot
from robolearn.core.spec import Box, Discrete, Image, Limits, Spec

if TYPE_CHECKING:
    from robolearn.api import evaluate, train, tune

__version__ = "0.1.0"
__all__ = [
    "Box",
    "Discrete",
    "Fault",
    "Image",
    "InputError",
    "Limits",
    "Reading",
    "RobolearnError",
    "Robot",
    "Spec",
    "evaluate",
    "train",
    "tune",
]


def __getattr__(name: str) -> Any:
    """A robot's own code imports this package too, and should not wait for all the rest."""
    if name in __all__:
        return getattr(importlib.import_module("robolearn.api"), name)
    raise AttributeError(f"module 'robolearn' has no attribute '{name}'")
