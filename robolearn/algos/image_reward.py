"""Rewards from images: how closely an episode's final frame matches a target image.

The score is a negative pixel distance, or the output of a WGAN-GP discriminator that is trained
alongside the policy, as in SPIRAL (Ganin et al. 2018). It replaces the robot's own reward.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from robolearn.algos.optim import Adam, minimise
from robolearn.core.errors import InputError
from robolearn.core.spec import Image
from robolearn.data.batch import Batch, NewData, Rollout
from robolearn.data.preprocessing import Inputs, Preprocessor

if TYPE_CHECKING:
    from robolearn.algos.base import AlgorithmSettings

RewardKind = Literal["robot", "discriminator", "distance"]

_BATCH_SIZE = 32
_NORMALISING_FRAMES = 128  # this many recent final frames set the rewards' mean and scale
_PICTURED_FRAMES = 16


class RewardSource(nn.Module):
    """The reward model. It keeps a replay buffer of final frames, and scores batches when used."""

    finals: Tensor  # (size, 2, height, width, channels): each final frame, and its target
    episodes: Tensor
    credit: Tensor  # discriminator updates that are due
    gauge: Tensor  # the scores' mean and standard deviation, and the largest deviation so far

    def __init__(self, preprocessor: Preprocessor, config: AlgorithmSettings) -> None:
        super().__init__()
        self._camera, self._target = _cameras(preprocessor, config)
        self.image: Image = list(preprocessor.cameras.values())[self._camera]
        self._conditioned = config.conditioned and self._target is not None
        self.examples: Tensor | None = None  # uint8; the learner fills it, if `wants_examples`
        shape = (config.discriminator_replay, 2, *self.image.shape)
        self.register_buffer("finals", torch.zeros(shape, dtype=torch.uint8))
        self.register_buffer("episodes", torch.zeros((), dtype=torch.int64))
        self.register_buffer("credit", torch.zeros(()))
        self.register_buffer("gauge", torch.tensor([0.0, 1.0, 0.0]))
        self.discriminator: nn.Module | None = None
        if config.reward == "discriminator":
            self.discriminator = _discriminator(self.image.channels * (1 + self._conditioned))
            weights = self.discriminator.parameters()
            self.optimiser = Adam(weights, config.discriminator_rate, betas=(0.5, 0.9))

    @property
    def wants_examples(self) -> bool:
        return self._target is None

    @torch.no_grad()
    def rewards(self, batch: Batch[Tensor] | Rollout[Tensor]) -> Tensor:
        """Reward final frames only, scaled so that recent ones have mean 0 and deviation 1."""
        [rows] = batch.ending.nonzero().T
        rewards = torch.zeros_like(batch.reward)
        if len(rows) and self.episodes:
            if isinstance(batch, Batch):
                pairs = self._pairs(batch.after, rows)
            else:
                pairs = self._pairs(batch.seen, rows + 1)
            mean, deviation, _ = self.gauge
            rewards[rows] = batch.ending[rows] * (self.score(pairs) - mean) / deviation
        return rewards

    def score(self, pairs: Tensor) -> Tensor:
        frames, targets = _to_float(pairs).unbind(1)
        if self.discriminator is not None:
            return self._discriminate(frames, targets)
        if self._conditioned:
            return -(frames - targets).square().flatten(1).mean(1)
        distances = torch.cdist(frames.flatten(1), _to_float(self._examples()).flatten(1))
        return -distances.amin(1).square() / frames[0].numel()

    def observe(self, new_data: NewData[Tensor], config: AlgorithmSettings) -> dict[str, Tensor]:
        """Store the final frames among the new steps, and train the discriminator."""
        [rows] = new_data.ended.nonzero().T
        if not len(rows):
            return {}
        self.episodes += len(rows)
        kept = self._pairs(new_data.readings, rows[-len(self.finals) :])
        self.finals[self._newest(len(kept))] = kept
        metrics = {}
        if self.discriminator is not None:
            self.optimiser.rate = config.discriminator_rate
            self.credit += len(rows) * config.discriminator_updates
            while self.credit >= 1:
                self.credit -= 1
                metrics = self._update_discriminator(config.gradient_penalty)
        self._update_score_statistics()
        return metrics

    def picture(self) -> Tensor | None:
        """Return the newest final frames in a row, above as many targets, on the CPU."""
        if not self.episodes:
            return None
        frames, targets = self.finals[self._newest(_PICTURED_FRAMES)].unbind(1)
        if self.examples is not None:
            targets = self.examples[torch.arange(len(frames)) % len(self.examples)]
        return torch.stack([frames, targets]).cpu()

    def _update_discriminator(self, penalty_weight: float) -> dict[str, Tensor]:
        fake, targets = _to_float(_sample(self.finals[: int(self.episodes)])).unbind(1)
        real = targets if self._conditioned else _to_float(_sample(self._examples()))
        gap = (self._discriminate(real, targets) - self._discriminate(fake, targets)).mean()
        mixed = fake.lerp(real, torch.rand_like(fake[:, :1, :1, :1]))
        penalty = penalty_weight * gradient_penalty(lambda x: self._discriminate(x, targets), mixed)
        minimise([penalty - gap], self.optimiser)
        return {"wasserstein_distance": gap.detach(), "gradient_penalty": penalty.detach()}

    @torch.no_grad()
    def _update_score_statistics(self) -> None:
        """Track the scores' mean and scale, which drift as the discriminator learns."""
        scores = self.score(self.finals[self._newest(_NORMALISING_FRAMES)])
        deviation, mean = torch.std_mean(scores, correction=0)
        peak = torch.maximum(self.gauge[2], deviation)
        floor = (0.1 * peak).clamp(min=1e-6)  # keeps a near-perfect policy from chasing noise
        self.gauge.copy_(torch.stack([mean, torch.maximum(deviation, floor), peak]))

    def _discriminate(self, frames: Tensor, targets: Tensor) -> Tensor:
        assert self.discriminator is not None
        images = torch.cat([frames, targets], 1) if self._conditioned else frames
        return self.discriminator(images).flatten(1).sum(1)

    def _pairs(self, inputs: Inputs[Tensor], rows: Tensor) -> Tensor:
        cameras = self._camera, self._camera if self._target is None else self._target
        return torch.stack([inputs.frames[camera][rows, -1] for camera in cameras], 1)

    def _examples(self) -> Tensor:
        return self.finals[: int(self.episodes), 1] if self.examples is None else self.examples

    def _newest(self, count: int) -> Tensor:
        """Return the slots of up to that many of the newest final frames."""
        end, size = int(self.episodes), len(self.finals)
        return torch.arange(end - min(count, end, size), end, device=self.finals.device) % size


def gradient_penalty(score: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """Penalise the score's gradient for a norm other than 1 (Gulrajani et al. 2017)."""
    points = points.detach().requires_grad_()
    [gradient] = torch.autograd.grad(score(points).sum(), points, create_graph=True)
    return (gradient.flatten(1).norm(dim=1) - 1).square().mean()


class _AveragePool(nn.AdaptiveAvgPool2d):
    """On mps, torch can pool only to a size that divides the input's, so the CPU does it."""

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.cpu() if maps.is_mps else maps).to(maps.device)


def _discriminator(channels: int) -> nn.Module:
    """Build it without batch normalisation, which would break the gradient penalty."""
    return nn.Sequential(
        nn.Conv2d(channels, 16, 4, stride=2, padding=2),
        nn.LeakyReLU(0.2),
        nn.Conv2d(16, 32, 4, stride=2, padding=2),
        nn.LeakyReLU(0.2),
        _AveragePool(8),
        nn.Flatten(),
        nn.Linear(32 * 8 * 8, 64),
        nn.LeakyReLU(0.2),
        nn.Linear(64, 1, bias=False),
    )


def _cameras(preprocessor: Preprocessor, config: AlgorithmSettings) -> tuple[int, int | None]:
    """Return the index of the camera that is scored, and of the one that shows the target."""
    names, cameras = list(preprocessor.cameras), preprocessor.cameras
    others = [name for name in names if name != config.target_camera]
    scored = config.reward_camera or next(iter(others), None)
    if scored not in others:
        raise InputError(
            f"--reward {config.reward} scores a camera, and the robot has none named '{scored}'"
            if scored
            else f"--reward {config.reward} scores a camera, and the robot has none",
            f"Give --reward-camera one of {others}" if others else "Use --reward robot",
        )
    if config.target_camera not in names:
        if config.targets is None:
            raise InputError(
                f"--reward {config.reward} has nothing to compare the camera '{scored}' with",
                "Give --targets a folder of images, or name a --target-camera of the robot",
            )
        return names.index(scored), None
    if cameras[scored] != cameras[config.target_camera]:
        raise InputError(
            f"The cameras '{scored}' and '{config.target_camera}' differ in shape",
            "Have the robot show its target at the size and in the colours of the other camera",
        )
    return names.index(scored), names.index(config.target_camera)


def _to_float(frames: Tensor) -> Tensor:
    """Map uint8 (..., height, width, channels) to 0 to 1, channels first."""
    return frames.movedim(-1, -3) / 255


def _sample(rows: Tensor) -> Tensor:
    return rows[torch.randint(len(rows), (_BATCH_SIZE,), device=rows.device)]
