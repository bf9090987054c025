"""Changing weights: fused Adam steps, conjugate gradient and target averaging."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class AllReduce:
    """The learners that make an update together. This is the pool of one that is alone."""

    def mean(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Average over the learners, by the sizes of their batches."""
        return tensors

    def std_mean(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Of a value for each row of all learners' batches."""
        return torch.std_mean(values)

    def least(self, count: int) -> int:
        return count


class Adam(nn.Module):
    """Adam with its state in buffers, so that it is saved with the networks, as plain tensors.

    It is given gradients instead of reading `.grad`, so several learners can average theirs first.

    clip: the longest that all gradients together may be; 0 is no limit.
    l2: the penalty on matrices and kernels. Vectors, such as a log deviation, are exempt.
    """

    rate: float | Tensor
    pool = AllReduce()

    def __init__(
        self,
        weights: Iterable[Tensor],
        rate: float,
        betas: tuple[float, float] = (0.9, 0.999),
        clip: float = 0.0,
        l2: float = 0.0,
    ) -> None:
        super().__init__()
        self.weights, self._betas, self._clip, self._l2 = list(weights), betas, clip, l2
        self.rate, self.decay = rate, 0.0
        for index, weight in enumerate(self.weights):
            self.register_buffer(f"mean_{index}", torch.zeros_like(weight))
            self.register_buffer(f"square_{index}", torch.zeros_like(weight))
            self.register_buffer(f"step_{index}", weight.new_zeros(()))

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor]) -> None:
        if self._clip:
            length = torch.nn.utils.get_total_norm(gradients, foreach=True)
            gradients = torch._foreach_mul(list(gradients), (self._clip / length).clamp(max=1))
        if self._l2:
            pairs = zip(gradients, self.weights, strict=True)
            gradients = [g.add(w, alpha=self._l2) if w.ndim > 1 else g for g, w in pairs]
        # The fused kernel walks memory, so a gradient must be laid out as its weight is.
        alike = [
            gradient if gradient.stride() == w.stride() else torch.empty_like(w).copy_(gradient)
            for w, gradient in zip(self.weights, gradients, strict=True)
        ]
        state: list[Any] = list(self._buffers.values())
        adam(
            *(self.weights, alike, state[::3], state[1::3], [], state[2::3]),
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
    """One backward pass, for these optimisers' weights and no others, and one step of each."""
    own = torch.autograd.grad(losses, [w for each in optimisers for w in each.weights])
    gradients = iter(optimisers[0].pool.mean(own))
    for optimiser in optimisers:
        if optimiser.weights:
            optimiser.step([next(gradients) for _ in optimiser.weights])


def conjugate_gradient(times: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    """Approach the x for which `times(x)` is `target`, given a positive definite product."""
    solution, residual, direction = torch.zeros_like(target), target, target
    error = first_error = residual @ residual
    for _ in range(steps):
        if error <= 1e-10 * first_error:
            break
        product = times(direction)
        stride = error / (direction @ product)
        solution, residual = solution + stride * direction, residual - stride * product
        error, last_error = residual @ residual, error
        direction = residual + error / last_error * direction
    return solution


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """Move `target`'s weights and running statistics a share `tau` of the way to `online`'s."""
    tensors = [*target.parameters(), *target.buffers()]
    if tensors:
        torch._foreach_lerp_(tensors, [*online.parameters(), *online.buffers()], tau)


def initialise(network: nn.Module) -> None:
    """Give every part its starting weights. Constructors leave that out, so loading is quick."""
    for module in network.modules():
        if callable(method := getattr(module, "initialise", None)):
            method()
