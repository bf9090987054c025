"""Look up an algorithm by name and resolve its settings. Importing this needs no torch."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from robolearn.core import plugins
from robolearn.core.errors import InputError
from robolearn.core.spec import Box, Spec
from robolearn.data.checkpoint import Manifest
from robolearn.nets.settings import ENCODERS, MLPS

if TYPE_CHECKING:
    import torch

    from robolearn.algos.base import Algorithm, AlgorithmSettings

BUILT_IN = {
    "sac-rad": "robolearn.algos.sac_rad:SacRad",
    "ddpg": "robolearn.algos.ddpg:Ddpg",
    "ppo": "robolearn.algos.ppo:Ppo",
    "dppo": "robolearn.algos.ppo:Dppo",
    "trpo": "robolearn.algos.trpo:Trpo",
    "a3c": "robolearn.algos.a3c:A3c",
    "acer": "robolearn.algos.acer:Acer",
    "spiral": "robolearn.algos.spiral:Spiral",
}
_NETWORKS = {"encoder": ENCODERS, "actor": MLPS, "critic": MLPS}  # any other name is imported
_KEYPOINT_SETTINGS = {"keypoints", "strides", "padding", "pretrained"}


def find_algorithm(name: str) -> type[Algorithm]:
    kind = plugins.find("algorithm", name, BUILT_IN)
    from robolearn.algos.base import Algorithm

    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise InputError(
            f"'{name}' is not an algorithm",
            f"Subclass robolearn.kit.Algorithm, or choose one of {', '.join(BUILT_IN)}",
        )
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
    has_demonstrations: bool = False,
) -> AlgorithmSettings:
    """Return the algorithm's settings for this robot.

    Each source overrides those before it: the defaults, the algorithm's recipe or else the
    settings of the `resumed` run, the preset, and the user's own `tuning`. A checkpoint cannot name
    code to import, so networks of the user's must be in `tuning` again.
    """
    from robolearn.algos import base

    kind = find_algorithm(algorithm)
    if not kind.fits(spec):
        others = ", ".join(name for name in BUILT_IN if find_algorithm(name).fits(spec))
        raise InputError(
            f"{algorithm} needs {kind.takes}, and this robot has {_describe_actions(spec)}",
            f"Give --algo one that fits it: {others}",
        )
    chosen = read_preset(preset, algorithm) | dict(tuning)
    if resumed and resumed.algorithm == algorithm:
        defaults = {
            key: value
            for key, value in kind.Config.pick(resumed.settings).items()
            if key not in _NETWORKS or value in _NETWORKS[key]
        }
    else:
        defaults = kind.recipe(spec, device)
        if defaults.get("encoder") == "heatmaps" and _wants_another_encoder(chosen):
            defaults = base.Algorithm.recipe(spec, device)
        if has_demonstrations:
            defaults |= kind.demonstration_recipe
    return kind.Config.parse(defaults | chosen)


def _wants_another_encoder(chosen: Mapping[str, Any]) -> bool:
    """A setting that only the keypoints encoder has selects that encoder."""
    implied = "keypoints" if chosen.keys() & _KEYPOINT_SETTINGS else "heatmaps"
    return chosen.get("encoder", implied) != "heatmaps"


def _describe_actions(spec: Spec) -> str:
    [count] = spec.action.shape
    kind = "continuous action" if isinstance(spec.action, Box) else "discrete choice"
    return f"{count} {kind}{'s' * (count > 1)}{'' if spec.cameras else ' and no camera'}"
