"""Changing weights: fused Adam steps and target averaging, each one call for all tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class Adam(nn.Module):
    """Adam with its state in buffers, so that it is saved with the networks, as plain tensors.

    It is given gradients instead of reading `.grad`. Between `gradients` and `step` is where
    several learners can average theirs.
    """

    def __init__(self, weights: Iterable[Tensor], rate: float, beta1: float = 0.9) -> None:
        super().__init__()
        self.weights, self._beta1 = list(weights), beta1
        self.rate, self.decay = rate, 0.0
        self._means = self._state("mean", [torch.zeros_like(w) for w in self.weights])
        self._squares = self._state("square", [torch.zeros_like(w) for w in self.weights])
        self._steps = self._state("step", [w.new_zeros(()) for w in self.weights])

    def _state(self, name: str, tensors: list[Tensor]) -> list[Tensor]:
        for index, tensor in enumerate(tensors):
            self.register_buffer(f"{name}_{index}", tensor)
        return tensors

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor]) -> None:
        # The fused kernel walks memory, so a gradient must be laid out as its weight is.
        alike = [
            gradient if gradient.stride() == w.stride() else torch.empty_like(w).copy_(gradient)
            for w, gradient in zip(self.weights, gradients, strict=True)
        ]
        adam(
            *(self.weights, alike, self._means, self._squares, [], self._steps),
            fused=True,
            lr=self.rate,
            beta1=self._beta1,
            beta2=0.999,
            eps=1e-8,
            weight_decay=self.decay,
            decoupled_weight_decay=True,
            amsgrad=False,
            maximize=False,
        )


def minimise(losses: Sequence[Tensor], *optimisers: Adam) -> None:
    """One backward pass, for these optimisers' weights and no others, and one step of each."""
    gradients = iter(torch.autograd.grad(losses, [w for each in optimisers for w in each.weights]))
    for optimiser in optimisers:
        if optimiser.weights:
            optimiser.step([next(gradients) for _ in optimiser.weights])


@torch.no_grad()
def track(target: nn.Module, online: nn.Module, tau: float) -> None:
    """Move `target`'s weights and running statistics a share `tau` of the way to `online`'s."""
    tensors = [*target.parameters(), *target.buffers()]
    if tensors:
        torch._foreach_lerp_(tensors, [*online.parameters(), *online.buffers()], tau)


def initialise(network: nn.Module) -> None:
    """Give every part its starting weights. Constructors leave that out, so loading is quick."""
    for module in network.modules():
        if callable(method := getattr(module, "initialise", None)):
            method()
