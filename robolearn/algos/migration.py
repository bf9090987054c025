"""Migrates the SAC state of release 0.1, whose critics also read a `forecast` network's output."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robolearn.nets.mlp import MlpEnsemble
from robolearn.nets.settings import PolicySettings

_PREFIX, _ACTION_GAIN, _SAMPLES = "forecast.layers.", 4.0, 8192


def fold_forecast(_: nn.Module, state: dict[str, Tensor], *__: Any) -> None:
    """Replace the forecast by its best linear fit, and fold that into the critics' first layers.

    The policy is untouched. The critics' values stay close, and training mends the rest.
    """
    old = {name: state.pop(name) for name in list(state) if name.startswith("forecast")}
    if not old:
        return
    forecast = {
        name.removeprefix(_PREFIX): t for name, t in old.items() if name.startswith(_PREFIX)
    }
    (inputs, width), features = forecast["weights.0"].shape[1:], forecast["weights.2"].shape[2]
    network = MlpEnsemble(1, inputs, features, PolicySettings(width=width))
    network.load_state_dict(forecast)
    # Features and actions both have about this spread.
    samples = 0.5 * torch.randn(_SAMPLES, inputs, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        change = network(
            torch.cat([samples[:, :features], _ACTION_GAIN * samples[:, features:]], 1)
        )
    fit = torch.linalg.lstsq(functional.pad(samples, (0, 1), value=1.0), change[0]).solution

    def split(weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows of the features and the action, and those of the forecast."""
        of_features, of_forecast, of_action = weight.split(
            [features, features, inputs - features], 1
        )
        return torch.cat([of_features, of_action], 1), of_forecast

    for critics in ("critics.layers", "target_critics.layers"):
        kept, folded = split(state[f"{critics}.weights.0"])
        state[f"{critics}.weights.0"] = kept + fit[:-1] @ folded
        state[f"{critics}.biases.0"] = state[f"{critics}.biases.0"] + fit[-1:] @ folded
    for moment in ("critic_optimiser.mean_0", "critic_optimiser.square_0"):
        state[moment] = split(state[moment])[0]
