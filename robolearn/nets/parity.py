"""Checks that the server would act as the network that is trained, before any robot moves."""

from __future__ import annotations

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from robolearn.core.errors import InputError
from robolearn.core.spec import Array, Box, Discrete, Space
from robolearn.core.step import Decision, Step
from robolearn.data.checkpoint import POLICY_PREFIX, Checkpoint, Manifest
from robolearn.data.preprocessing import Inputs
from robolearn.nets.actors import SequentialActor
from robolearn.nets.distributions import Choices, Gaussian
from robolearn.nets.network import PolicyNetwork, set_precision
from robolearn.nets.policy import NumpyPolicy

_PROBES, _JITTER, _TOLERANCE = 8, 0.05, 0.005


@torch.no_grad()
def check_parity(network: PolicyNetwork, manifest: Manifest) -> None:
    """The weights are jittered first, since a new layer often starts out with no effect."""
    rng, network = np.random.default_rng(0), copy.deepcopy(network).cpu().eval()
    set_precision(network, torch.float32)
    for weight in network.parameters():
        weight.add_(_JITTER * torch.tensor(rng.standard_normal(weight.shape, np.float32)))
    tensors = {name: t.numpy() for name, t in network.state_dict(prefix=POLICY_PREFIX).items()}
    checkpoint = Checkpoint(replace(manifest, updates=1), tensors)  # and so past its warm-up
    policy = NumpyPolicy.from_checkpoint(checkpoint, f"The policy of {manifest.algorithm}")

    spaces = manifest.spec.observations.items()
    steps = [Step(0, 0, {name: _draw(s, rng) for name, s in spaces}) for _ in range(_PROBES)]
    memories = [policy.observe(None, step) for step in steps]
    inputs, drawn = policy.inputs(memories).map(torch.from_numpy), policy.act(memories, rng)
    if all(each.behaviour for each in drawn):
        served = np.array([each.behaviour.distribution for each in drawn if each.behaviour])
    else:
        served = np.array(
            [policy.preprocessor.to_unit(each.action) for each in policy.act(memories, None)]
        )
    trained = _outputs(network, inputs, drawn).numpy()
    is_same = trained.shape == served.shape
    if is_same and not drawn[0].behaviour:  # an action with no range hides the network's output
        trained = policy.preprocessor.to_unit(policy.preprocessor.from_unit(trained))
    if not (is_same and np.allclose(served, trained, rtol=_TOLERANCE, atol=_TOLERANCE)):
        raise InputError(
            f"The server would not act as {manifest.algorithm} trains: for one observation it "
            f"computes {served[0, :4].round(3)}, and the network {trained[0, :4].round(3)}",
            "Leave the layers and the forward pass of `self.policy` as the base class makes them",
        )


def _outputs(network: PolicyNetwork, inputs: Inputs[Tensor], drawn: list[Decision]) -> Tensor:
    """Return a distribution as `Behaviour` lays it out, or a deterministic actor's actions."""
    if isinstance(actor := network.actor, SequentialActor):
        moved = torch.zeros(len(drawn), dtype=torch.bool)
        memory = torch.zeros(len(drawn), actor.memory_size)
        choices = torch.from_numpy(np.array([each.action for each in drawn]))
        output = actor(actor.context(network.features(inputs), moved, memory), choices)
    else:
        output = network(inputs)
    if isinstance(output, Gaussian | Choices):
        return torch.cat(tuple(output.heads if isinstance(output, Choices) else output), 1)
    return output if isinstance(output, Tensor) else torch.zeros(len(drawn), 0)


def _draw(space: Space, rng: np.random.Generator) -> Array:
    if isinstance(space, Box):
        return rng.standard_normal(space.shape, np.float32)
    highs = space.counts if isinstance(space, Discrete) else 256
    return rng.integers(0, highs, space.shape, space.dtype)
