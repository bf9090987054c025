"""Trust Region Policy Optimisation (Schulman et al. 2015)."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from pydantic import field_validator
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from robolearn.algos.base import BatchSize, Metrics
from robolearn.algos.on_policy import OnPolicySettings, RolloutAlgorithm, RolloutSamples
from robolearn.core.settings import Count, Natural, Rate, Weight
from robolearn.data.batch import Rollout

MatrixProduct = Callable[[Tensor], Tensor]


class TrpoConfig(OnPolicySettings):
    max_lag: Natural = 1
    target_kl: Rate = 0.01
    """The size of the trust region: the largest KL divergence by which an update may move."""
    damping: Weight = 0.1
    """The damping that is added to the diagonal of the Fisher matrix."""
    solver_steps: Count = 10
    """The number of conjugate-gradient iterations."""
    backtracks: Count = 10
    """How many step sizes the line search tries, each half of the one before."""
    value_epochs: Count = 10
    """The number of passes that the value function makes over each rollout."""
    batch_size: BatchSize = 128
    """The minibatch size: transitions in each gradient step of the value function."""

    @field_validator("actor_rate")
    @classmethod
    def _refuse_a_learning_rate(cls, rate: float) -> float:
        if rate != cls.model_fields["actor_rate"].default:
            raise ValueError("TRPO has no use for it: target_kl sets the length of its steps")
        return rate


class Trpo(RolloutAlgorithm):
    Config = TrpoConfig
    config: TrpoConfig
    has_actor_optimiser = False

    def train_on_rollout(self, rollout: Rollout[Tensor]) -> Metrics:
        config = self.config
        samples, metrics = self.compute_advantages(rollout, config.trace_decay)
        if not config.freeze_actor:
            with sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
                metrics |= self._update_actor(samples)
        return metrics | self.update_critic(samples, config.value_epochs, config.batch_size)

    def _update_actor(self, samples: RolloutSamples) -> Metrics:
        config = self.config
        weights = [weight for weight in self.policy.parameters() if weight.requires_grad]
        objective, kl = self._objective_and_kl(samples)
        kl_gradient = _flat_gradient(kl, weights, create_graph=True)

        def fisher_product(vector: Tensor) -> Tensor:
            return _flat_gradient(kl_gradient @ vector, weights)

        def is_accepted() -> bool:
            nonlocal kl
            new_objective, kl = self._objective_and_kl(samples)
            return bool(new_objective > objective and kl <= config.target_kl)

        step = natural_gradient_step(_flat_gradient(objective, weights), fisher_product, config)
        share = line_search(weights, step, is_accepted, config.backtracks)
        return {"kl": kl if share else kl.new_zeros(()), "step_share": kl.new_tensor(share)}

    def _objective_and_kl(self, samples: RolloutSamples) -> tuple[Tensor, Tensor]:
        policy = self.policy(samples.observation)
        objective = samples.surrogate(policy, self.config.entropy_weight)
        return objective, samples.old_policy.kl(policy).mean()


def natural_gradient_step(
    gradient: Tensor, fisher_product: MatrixProduct, config: TrpoConfig
) -> Tensor:
    """Return the natural gradient, scaled so that its KL divergence is about `target_kl`."""
    direction = conjugate_gradient(
        lambda v: fisher_product(v) + config.damping * v, gradient, config.solver_steps
    )
    curvature = (direction @ fisher_product(direction)).clamp(min=1e-12)
    return (2 * config.target_kl / curvature).sqrt() * direction


def conjugate_gradient(product: MatrixProduct, target: Tensor, steps: int) -> Tensor:
    """Solve `product(x) = target` approximately. The matrix must be positive definite."""
    solution, residual, direction = torch.zeros_like(target), target, target
    error = first_error = residual @ residual
    for _ in range(steps):
        if error <= 1e-10 * first_error:
            break
        image = product(direction)
        step_size = error / (direction @ image)
        solution, residual = solution + step_size * direction, residual - step_size * image
        error, last_error = residual @ residual, error
        direction = residual + error / last_error * direction
    return solution


@torch.no_grad()
def line_search(
    weights: Sequence[Tensor], step: Tensor, is_accepted: Callable[[], bool], tries: int
) -> float:
    """Halve `step` until it is accepted, and return the share of it that was taken.

    If none is accepted, the weights are restored and the share is 0.
    """
    starts = [weight.clone() for weight in weights]
    parts = step.split([weight.numel() for weight in weights])
    for share in (0.5**halvings for halvings in range(tries)):
        for weight, start, part in zip(weights, starts, parts, strict=True):
            weight.copy_(start + share * part.view_as(weight))
        if is_accepted():
            return share
    torch._foreach_copy_(list(weights), starts)
    return 0.0


def _flat_gradient(value: Tensor, weights: Sequence[Tensor], create_graph: bool = False) -> Tensor:
    parts = torch.autograd.grad(
        value, weights, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )
    return torch.cat([part.flatten() for part in parts])
