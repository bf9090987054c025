"""Finding an algorithm, and settling its settings. Only `find_algorithm` imports torch."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from robolearn.core import plugins
from robolearn.core.errors import InputError
from robolearn.core.settings import Settings
from robolearn.core.spec import Spec
from robolearn.data.checkpoint import Manifest

if TYPE_CHECKING:
    import torch

    from robolearn.algos.base import Algorithm

BUILT_IN = {"sac-rad": "robolearn.algos.sac_rad:SacRad"}


def find_algorithm(name: str) -> type[Algorithm]:
    kind = plugins.find("algorithm", name, BUILT_IN)
    from robolearn.algos.base import Algorithm

    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise InputError(f"'{name}' is not an algorithm", f"Choose one of {', '.join(BUILT_IN)}")
    return kind


def read_preset(name: str | None, algorithm: str) -> dict[str, Any]:
    if name is None:
        return {}
    presets = {
        path.name.removesuffix(".toml"): tomllib.loads(path.read_text("utf-8"))
        for path in (files("robolearn") / "presets").iterdir()
        if path.name.endswith(".toml")
    }
    usable = {key: tables[algorithm] for key, tables in presets.items() if algorithm in tables}
    if name.lower() not in usable:
        raise InputError(
            f"There is no preset '{name}' for {algorithm}{plugins.suggestion(name, usable)}",
            f"Leave it out, or choose one of: {', '.join(usable)}" if usable else "Leave it out",
        )
    return usable[name.lower()]


def configure(
    algorithm: str,
    spec: Spec,
    device: torch.device,
    preset: str | None,
    tuning: Mapping[str, Any],
    resumed: Manifest | None = None,
) -> Settings:
    """Later ones win: the defaults, the recipe, a resumed run's, the preset, the user's own."""
    kind = find_algorithm(algorithm)
    earlier = resumed.settings if resumed and resumed.algorithm == algorithm else {}
    layers = (kind.recipe(spec, device), earlier, read_preset(preset, algorithm), tuning)
    return kind.Config.parse({key: value for layer in layers for key, value in layer.items()})
