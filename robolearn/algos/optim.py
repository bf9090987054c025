"""Everything that changes weights: initialisation, Adam steps, and target-network updates."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

Network = TypeVar("Network", bound=nn.Module)


class AllReduce:
    """Reductions over all learners of a data-parallel run. This default is for a single learner."""

    def mean(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Average each tensor over the learners, weighted by their batch sizes."""
        return tensors

    def std_mean(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the standard deviation and mean of `values`, which has one for each batch row."""
        return torch.std_mean(values)

    def minimum(self, count: int) -> int:
        return count


class Adam(nn.Module):
    """Fused Adam with its state in buffers, so that it is saved with the networks.

    `step` takes gradients instead of reading `.grad`, so several learners can average theirs first.

    weights: the parameters to train. Any with `requires_grad=False` stay frozen.
    rate: the learning rate, which can be assigned at any time.
    clip: the largest norm of all gradients together; 0 turns gradient clipping off.
    l2: the L2 penalty on matrices and kernels. Vectors, such as biases, are exempt.
    """

    rate: float | Tensor
    decay = 0.0  # decoupled weight decay, as in AdamW
    all_reduce = AllReduce()

    def __init__(
        self,
        weights: Iterable[Tensor],
        rate: float,
        betas: tuple[float, float] = (0.9, 0.999),
        clip: float = 0.0,
        l2: float = 0.0,
    ) -> None:
        super().__init__()
        self.weights = [weight for weight in weights if weight.requires_grad]
        self.rate, self._betas, self._clip, self._l2 = rate, betas, clip, l2
        for index, weight in enumerate(self.weights):
            self.register_buffer(f"mean_{index}", torch.zeros_like(weight))
            self.register_buffer(f"square_{index}", torch.zeros_like(weight))
            self.register_buffer(f"step_{index}", weight.new_zeros(()))

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor]) -> None:
        if self._clip:
            norm = torch.nn.utils.get_total_norm(gradients)
            gradients = torch._foreach_mul(list(gradients), (self._clip / norm).clamp(max=1))
        if self._l2:
            pairs = zip(gradients, self.weights, strict=True)
            gradients = [g.add(w, alpha=self._l2) if w.ndim > 1 else g for g, w in pairs]
        # The fused kernel ignores strides, so a gradient needs the memory layout of its weight.
        aligned = [
            gradient if gradient.stride() == w.stride() else torch.empty_like(w).copy_(gradient)
            for w, gradient in zip(self.weights, gradients, strict=True)
        ]
        state: list[Any] = list(self._buffers.values())
        adam(
            *(self.weights, aligned, state[::3], state[1::3], [], state[2::3]),
            fused=True,
            lr=self.rate,
            beta1=self._betas[0],
            beta2=self._betas[1],
            eps=1e-8,
            weight_decay=self.decay,
            decoupled_weight_decay=True,
            amsgrad=False,
            maximize=False,
        )


def minimise(losses: Sequence[Tensor], *optimisers: Adam) -> None:
    """Backpropagate the losses once, to these optimisers' weights only, and step each optimiser.

    A weight that no loss depends on, such as an encoder's unused head, gets a gradient of zero.
    """
    weights = [weight for optimiser in optimisers for weight in optimiser.weights]
    local = torch.autograd.grad(losses, weights, materialize_grads=True)
    gradients = iter(optimisers[0].all_reduce.mean(local))
    for optimiser in optimisers:
        if optimiser.weights:
            optimiser.step([next(gradients) for _ in optimiser.weights])


def target_network(online: Network) -> Network:
    """Return a copy of `online` for `soft_update`, with dropout and batch statistics turned off."""
    return copy.deepcopy(online).eval()


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """Move a target network a share `tau` of the way to the online one (Polyak averaging).

    Running statistics move with the weights. Integer buffers cannot be averaged, and are copied.
    """
    states = (network.state_dict(keep_vars=True).values() for network in (target, online))
    sources = dict(zip(*states, strict=True))  # by tensor, so that tied weights move only once
    floats = {tensor: source for tensor, source in sources.items() if tensor.is_floating_point()}
    if floats:
        torch._foreach_lerp_(list(floats), list(floats.values()), tau)
    for tensor in sources.keys() - floats.keys():
        tensor.copy_(sources[tensor])


def initialise(network: nn.Module) -> None:
    """Give robolearn's own layers in `network` their initial weights.

    Their constructors leave that out so that loading is quick. Any other module keeps the weights
    that it was made with, even if it has an `initialise` method of its own.
    """
    for module in network.modules():
        method = getattr(type(module), "initialise", None)
        if callable(method) and method.__module__.startswith("robolearn."):
            method(module)
