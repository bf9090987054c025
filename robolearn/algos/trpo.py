"""Trust Region Policy Optimisation (Schulman et al. 2015)."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from pydantic import field_validator
from torch import Tensor

from robolearn.algos.base import Algorithm, BatchSize, Metrics
from robolearn.algos.on_policy import (
    Critic,
    Lesson,
    OnPolicySettings,
    appraise,
    fit_values,
    rescale_keypoints,
)
from robolearn.algos.optim import conjugate_gradient, initialise
from robolearn.core.settings import Count, Natural, Rate, Weight
from robolearn.core.spec import Spec
from robolearn.data.batch import Rollout, Rollouts

Product = Callable[[Tensor], Tensor]


class TrpoConfig(OnPolicySettings):
    max_lag: Natural = 1
    target_kl: Rate = 0.01
    """How far each update should move the policy, as a KL divergence."""
    damping: Weight = 0.1
    """What is added to the diagonal of the Fisher matrix."""
    solver_steps: Count = 10
    """Iterations of conjugate gradient."""
    backtracks: Count = 10
    """How many lengths of step to try, each half of the last."""
    value_epochs: Count = 10
    """Passes of the value function over each rollout."""
    batch_size: BatchSize = 128
    """Transitions in each gradient step."""

    @field_validator("actor_rate")
    @classmethod
    def _left_alone(cls, rate: float) -> float:
        if rate != cls.model_fields["actor_rate"].default:
            raise ValueError("TRPO has no use for it: target_kl sets the length of its steps")
        return rate


class Trpo(Algorithm):
    Config = TrpoConfig
    config: TrpoConfig

    def __init__(self, spec: Spec, config: TrpoConfig, device: torch.device) -> None:
        super().__init__(spec, config, device)
        initialise(self)
        self.critic = Critic(self.policy)
        self.to(device)
        self.critic_optimiser = config.optimiser(self.critic, config.critic_rate)

    @property
    def needs(self) -> Rollouts:
        config = self.config
        return Rollouts(config.rollout_steps, config.warmup_steps, max_lag=config.max_lag)

    def learn(self, batch: Rollout[Tensor], plan: None) -> Metrics:
        config = self.config
        self.critic_optimiser.rate = config.critic_pace
        lesson, metrics = appraise(self, self.critic, batch, config.trace_decay)
        if not config.freeze_actor:
            metrics |= self._improve_policy(lesson)
        metrics |= fit_values(
            self.critic, self.critic_optimiser, lesson, config.value_epochs, config.batch_size
        )
        rescale_keypoints(self, self.critic, batch.seen)
        return metrics

    def _improve_policy(self, lesson: Lesson) -> Metrics:
        config, weights = self.config, list(self.policy.parameters())
        gain, kl = self._measure(lesson)
        slope = _gradient(kl, weights, create_graph=True)
        step = natural_step(
            _gradient(gain, weights), lambda vector: _gradient(slope @ vector, weights), config
        )

        def is_better() -> bool:
            nonlocal kl
            new_gain, kl = self._measure(lesson)
            return bool(new_gain > gain and kl <= config.target_kl)

        share = line_search(weights, step, is_better, config.backtracks)
        return {"kl": kl if share else kl.new_zeros(()), "step_share": kl.new_tensor(share)}

    def _measure(self, lesson: Lesson) -> tuple[Tensor, Tensor]:
        now = self.policy(lesson.seen)
        gain = lesson.surrogate(now) + self.config.entropy_weight * now.entropy().mean()
        return gain, lesson.start.kl(now).mean()


def natural_step(gradient: Tensor, fisher_times: Product, config: TrpoConfig) -> Tensor:
    """Return the step that gains most at a KL divergence of the target, to second order."""
    direction = conjugate_gradient(
        lambda vector: fisher_times(vector) + config.damping * vector, gradient, config.solver_steps
    )
    curvature = (direction @ fisher_times(direction)).clamp(min=1e-12)
    return (2 * config.target_kl / curvature).sqrt() * direction


@torch.no_grad()
def line_search(
    weights: Sequence[Tensor], step: Tensor, is_better: Callable[[], bool], tries: int
) -> float:
    """Take the longest share of `step` that is better, and return it. At 0, nothing has changed."""
    starts = [weight.clone() for weight in weights]
    parts = step.split([weight.numel() for weight in weights])
    for share in (0.5**halvings for halvings in range(tries)):
        for weight, start, part in zip(weights, starts, parts, strict=True):
            weight.copy_(start + share * part.view_as(weight))
        if is_better():
            return share
    torch._foreach_copy_(list(weights), starts)
    return 0.0


def _gradient(value: Tensor, weights: Sequence[Tensor], create_graph: bool = False) -> Tensor:
    parts = torch.autograd.grad(value, weights, retain_graph=True, create_graph=create_graph)
    return torch.cat([part.flatten() for part in parts])
