"""The policy network: normaliser, encoder and actor. Training and acting both run this module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robolearn.core.errors import InputError
from robolearn.core.spec import Array, Box, Spec
from robolearn.data.checkpoint import Checkpoint, under
from robolearn.data.preprocessing import FrozenEncoder, Inputs
from robolearn.nets.actors import ACTORS, Actor, CategoricalActor, GaussianActor
from robolearn.nets.encoders import Encoder, Keypoints
from robolearn.nets.mlp import MlpEnsemble
from robolearn.nets.preprocessing import Normaliser
from robolearn.nets.pretrained import FORMAT_1_PREFIX, ResNetFeatures, read_pretrained
from robolearn.nets.runtime import OnnxFrozenEncoder
from robolearn.nets.settings import KINDS, UR5_GRID, PolicySettings, not_as_described, settings_of


class PolicyNetwork(nn.Module):
    """`actor` decides what calling it returns. The default gives a `Gaussian` or `Choices`."""

    def __init__(
        self,
        spec: Spec,
        settings: PolicySettings,
        actor: type[Actor] | None = None,
        frozen: FrozenEncoder | None = None,
    ) -> None:
        """`frozen` is the pretrained encoder, if its weights need not be read."""
        super().__init__()
        if settings.pretrained and not spec.cameras:
            raise InputError("--pretrained is for cameras, and there is none", "Leave it out")
        if settings.pretrained and frozen is None:
            frozen = ResNetFeatures(read_pretrained(settings.pretrained), spec)
        self.settings, self.preprocessor = settings, settings.preprocessor(spec, frozen)
        self.normaliser = Normaliser(self.preprocessor, settings)
        self.encoder = Encoder(self.preprocessor, settings)
        actor = actor or (GaussianActor if isinstance(spec.action, Box) else CategoricalActor)
        self.actor = actor(self.encoder.size, spec.action, settings)

    def describe(self) -> dict[str, Any]:
        """Return the manifest's `policy`."""
        kind, frozen = self.actor.kind, self.preprocessor.frozen
        described = {"kind": kind, **KINDS[kind].pick(self.settings.model_dump(mode="json"))}
        return described | ({"features": frozen.name} if frozen else {})

    def features(self, inputs: Inputs[Tensor]) -> Tensor:
        return self.encoder(*self.normaliser(inputs, augment=False))

    def forward(self, inputs: Inputs[Tensor]) -> Any:
        return self.actor(self.features(inputs))

    @torch.no_grad()
    def camera_use(self, inputs: Inputs[Tensor]) -> Tensor:
        """Measure how much of the actions' spread over a batch comes from the cameras.

        It is 0 if swapping frames between rows changes no action, and 1 if only frames matter.
        """
        actor, features = self.actor, self.features(inputs)
        swapped = self.features(
            Inputs(tuple(each.roll(1, 0) for each in inputs.frames), inputs.state)
        )
        noise, memory = (
            features.new_zeros(len(features), n) for n in (actor.noise_size, actor.memory_size)
        )
        actions, others = (
            actor.act(each, noise, memory)["action"].float() for each in (features, swapped)
        )
        return (actions - others).norm() / (actions - actions.roll(1, 0)).norm().clamp(min=1e-6)


def rebuild(checkpoint: Checkpoint, name: str) -> PolicyNetwork:
    """Build the network that a checkpoint describes, which imports its encoder and its actor."""
    settings, tensors = settings_of(checkpoint, name), checkpoint.policy_tensors
    spec, kind = checkpoint.manifest.spec, ACTORS[checkpoint.manifest.policy["kind"]]
    try:
        frozen: FrozenEncoder | None = OnnxFrozenEncoder.of(checkpoint)
        if settings.pretrained and frozen is None:
            frozen = ResNetFeatures(under(FORMAT_1_PREFIX, tensors), spec)
        with torch.random.fork_rng([]):
            network = PolicyNetwork(spec, settings, kind, frozen)
        if UR5_GRID in tensors:
            network.get_buffer("encoder.cameras.0.pool.places").copy_(
                torch.tensor(tensors[UR5_GRID])
            )
        load_weights(network, checkpoint)
    except (RuntimeError, ValueError, KeyError, AttributeError) as error:
        raise not_as_described(name, str(error)) from error
    return network


def load_weights(network: PolicyNetwork, checkpoint: Checkpoint) -> None:
    """An imported network comes with a grid of its own, and without the normaliser's moments."""
    tensors = checkpoint.policy_tensors
    moments = {
        key: t.cpu().numpy() for key, t in network.state_dict().items() if ".moments." in key
    }
    apart = (FORMAT_1_PREFIX, UR5_GRID, "encoder.cameras.0.margins")
    load_tensors(network, moments | {k: t for k, t in tensors.items() if not k.startswith(apart)})


def load_tensors(module: nn.Module, arrays: Mapping[str, Array]) -> None:
    """Copy `arrays` into `module`, in place. A missing or extra one is an error."""
    module.load_state_dict({name: torch.from_numpy(np.array(a)) for name, a in arrays.items()})


def set_precision(networks: nn.Module, dtype: torch.dtype) -> None:
    """Run the convolutions of `Keypoints` and the hidden layers of `MlpEnsemble` in `dtype`.

    They are nearly all of the work. Weights, keypoints, values and losses stay in float32.
    """
    for module in networks.modules():
        if isinstance(module, Keypoints | MlpEnsemble):
            module.precision = dtype
