"""The policy as it is trained, with its preprocessing. `policy.py` computes the same to act."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robolearn.core.errors import InputError
from robolearn.core.spec import Array, Box, Spec
from robolearn.data.preprocessing import Inputs
from robolearn.nets.actors import Actor, ChoiceActor, GaussianActor
from robolearn.nets.encoder import Encoder, Keypoints
from robolearn.nets.mlp import MlpEnsemble
from robolearn.nets.normaliser import Normaliser
from robolearn.nets.pretrained import read_pretrained
from robolearn.nets.resnet import ResNet
from robolearn.nets.settings import PolicySettings


class PolicyNetwork(nn.Module):
    """`actor` decides what calling it returns. The default gives a `Gaussian` or `Choices`."""

    def __init__(
        self, spec: Spec, settings: PolicySettings, actor: type[Actor] | None = None
    ) -> None:
        super().__init__()
        self.settings = settings
        self.preprocessor = settings.preprocessor(spec, self._take_in(settings.pretrained, spec))
        self.normaliser = Normaliser(self.preprocessor, settings)
        self.encoder = Encoder(self.preprocessor, settings)
        actor = actor or (GaussianActor if isinstance(spec.action, Box) else ChoiceActor)
        self.actor = actor(self.encoder.size, spec.action, settings)

    def _take_in(self, pretrained: str | None, spec: Spec) -> ResNet | None:
        """Its weights become buffers, so that every checkpoint and published policy has them."""
        if pretrained is None:
            return None
        if not spec.cameras:
            raise InputError("--pretrained is for cameras, and there is none", "Leave it out")
        tensors, self.frozen = read_pretrained(pretrained), nn.Module()
        for name, tensor in tensors.items():
            self.frozen.register_buffer(name, torch.tensor(tensor))
        return ResNet(tensors)

    def describe(self) -> dict[str, Any]:
        """Return what a manifest needs for `NumpyPolicy.from_checkpoint`."""
        acting = self.actor.acting
        return {"kind": acting.kind, **acting.Settings.pick(self.settings.model_dump(mode="json"))}

    def features(self, inputs: Inputs[Tensor]) -> Tensor:
        return self.encoder(*self.normaliser(inputs, augment=False))

    def forward(self, inputs: Inputs[Tensor]) -> Any:
        return self.actor(self.features(inputs))


def set_precision(networks: nn.Module, dtype: torch.dtype) -> None:
    """Run convolutions and the products between hidden layers in `dtype`.

    They are nearly all of the work. Weights, keypoints, values and losses stay in float32.
    """
    for module in networks.modules():
        if isinstance(module, Keypoints | MlpEnsemble):
            module.precision = dtype


def load_tensors(module: nn.Module, arrays: dict[str, Array]) -> None:
    """Copy `arrays` into `module`, in place. A missing or extra one is an error."""
    module.load_state_dict({name: torch.from_numpy(np.array(a)) for name, a in arrays.items()})
