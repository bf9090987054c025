"""The acting network with its preprocessing: the same module trains, serves and evaluates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robolearn.core.errors import InputError, describe
from robolearn.core.spec import Array, Spec
from robolearn.core.step import Behaviour, Decision, Step
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.view import Inputs, Moment, View
from robolearn.nets.encoder import Encoder
from robolearn.nets.heads import GaussianActor, squashed_gaussian
from robolearn.nets.normaliser import Normaliser
from robolearn.nets.settings import PolicySettings

_KIND = "squashed-gaussian"


class PolicyNetwork(nn.Module):
    def __init__(self, spec: Spec, settings: PolicySettings) -> None:
        super().__init__()
        self.settings = settings
        self.view = View(spec, settings.image_size, settings.frame_stack, settings.action_history)
        self.normaliser = Normaliser(self.view, settings)
        self.encoder = Encoder(self.view, settings)
        self.actor = GaussianActor(self.encoder.size, self.view.action_size, settings)

    def describe(self) -> dict[str, Any]:
        """Return what a manifest needs for `TorchPolicy.from_checkpoint`."""
        return {"kind": _KIND, **PolicySettings.pick(self.settings.model_dump(mode="json"))}

    def forward(self, inputs: Inputs[Tensor]) -> tuple[Tensor, Tensor]:
        return self.actor(self.encoder(*self.normaliser(inputs, augment=False)))


@dataclass
class Memory:
    view: View
    moments: list[Moment]  # the frame stack, oldest first
    noise: Array | None = None


class TorchPolicy:
    """Implements `core.policy.Policy` on the CPU. Untrained, it explores uniformly."""

    def __init__(self, network: PolicyNetwork, trained: bool) -> None:
        self._network, self._view, self._trained = network, network.view, trained

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, name: str) -> TorchPolicy:
        described = dict(checkpoint.manifest.policy)
        if (kind := described.pop("kind", None)) != _KIND:
            raise InputError(f"{name} holds a policy of the kind {kind}", "Upgrade robolearn")
        try:
            network = PolicyNetwork(checkpoint.manifest.spec, PolicySettings.parse(described))
            load_tensors(network, checkpoint.policy_tensors)
        except (InputError, RuntimeError) as error:
            cause = error.cause if isinstance(error, InputError) else describe(error)
            raise InputError(
                f"{name} does not hold the network that it describes ({' '.join(cause.split())})",
                "Use another checkpoint",
            ) from error
        return cls(network.requires_grad_(False), trained=checkpoint.manifest.updates > 0)

    @property
    def spec(self) -> Spec:
        return self._view.spec

    def observe(self, memory: object, step: Step) -> Memory:
        if not isinstance(memory, Memory) or memory.view != self._view:
            return Memory(self._view, [self._view.prepare(step, None)] * self._view.frame_stack)
        moment = self._view.prepare(step, memory.moments[-1])
        return Memory(self._view, [*memory.moments[1:], moment], memory.noise)

    @torch.inference_mode()
    def act(self, memories: Sequence[Memory], rng: np.random.Generator | None) -> list[Decision]:
        if rng is None:
            return self._plain(self._network(self._inputs(memories))[0].tanh())
        noise = torch.from_numpy(np.array([self._next_noise(m, rng) for m in memories], np.float32))
        if not self._trained:
            return self._plain(torch.erf(noise / math.sqrt(2)))
        mean, log_std = self._network(self._inputs(memories))
        samples, log_probs = squashed_gaussian(mean, log_std, noise)
        distributions = torch.stack([mean, log_std], 1).numpy()
        behaviours = map(Behaviour, samples.numpy(), log_probs.tolist(), distributions)
        return list(map(Decision, self._view.from_unit(samples.tanh().numpy()), behaviours))

    def _plain(self, unit_actions: Tensor) -> list[Decision]:
        return list(map(Decision, self._view.from_unit(unit_actions.numpy())))

    def _next_noise(self, memory: Memory, rng: np.random.Generator) -> Array:
        """Standard normal at every step, but drifting: inertia averages white noise away."""
        noise = rng.standard_normal(self._view.action_size)
        if memory.noise is not None:
            kept = self._network.settings.noise_correlation
            noise = kept * memory.noise + math.sqrt(1 - kept**2) * noise
        memory.noise = noise
        return noise

    def _inputs(self, memories: Sequence[Memory]) -> Inputs[Tensor]:
        frames = tuple(
            np.array([[moment.frames[camera] for moment in m.moments] for m in memories])
            for camera in range(len(self._view.cameras))
        )
        state = np.array([memory.moments[-1].state for memory in memories])
        return Inputs(frames, state).map(torch.from_numpy)


def load_tensors(module: nn.Module, arrays: dict[str, Array]) -> None:
    """Copy `arrays` into `module`. A missing or extra one is an error."""
    module.load_state_dict({name: torch.from_numpy(np.array(a)) for name, a in arrays.items()})


def use_one_thread() -> None:
    """A single observation is too small to share out, and the other cores are the learner's."""
    torch.set_num_threads(1)
