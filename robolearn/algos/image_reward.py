"""Rewards for what an episode's last frame looks like, in place of the robot's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from robolearn.algos.optim import Adam, minimise
from robolearn.core.errors import InputError
from robolearn.core.settings import LIVE, Rate, Settings, Weight
from robolearn.core.spec import Image
from robolearn.data.batch import Batch, NewData, Rollout
from robolearn.data.preprocessing import Inputs, Preprocessor

Source = Literal["robot", "discriminator", "distance"]

_BATCH = 32
_GAUGED = 128  # of the newest last frames set the rewards' mean and scale
_SHOWN = 16


class RewardSettings(Settings):
    reward: Source = "robot"
    """Learn from the robot's reward, or from how like a target each episode's last frame is."""
    reward_camera: str | None = None
    """The camera whose last frame is judged. The default is the first that is not the target."""
    target_camera: str = "target"
    """The camera that shows each episode's target, if the robot has one."""
    targets: str | None = None
    """A folder of target images."""
    conditioned: bool = True
    """Judge a frame against its own episode's target, and not against targets in general."""
    discriminator_rate: Rate = 1e-3
    """The discriminator's learning rate."""
    discriminator_updates: Annotated[float, Field(ge=0, le=100), LIVE] = 0.03
    """Updates of the discriminator for each episode."""
    discriminator_replay: Annotated[int, Field(ge=1, le=2**16)] = 512
    """How many of the newest last frames it learns from."""
    gradient_penalty: Weight = 20.0
    """The weight that holds the slope of its score to 1."""


class RewardSource(nn.Module):
    """Keeps a replay of last frames, and scores such frames with its newest judgement."""

    finals: Tensor  # (size, 2, height, width, channels): the frame, and that episode's target
    episodes: Tensor
    credit: Tensor
    gauge: Tensor  # the scores' mean, their deviation, and the largest that has been

    def __init__(self, preprocessor: Preprocessor, config: RewardSettings) -> None:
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
        """Pay for last frames only, scaled so that recent ones have mean 0 and deviation 1."""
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
        frames, targets = _planes(pairs).unbind(1)
        if self.discriminator is not None:
            return self._judged(frames, targets)
        if self._conditioned:
            return -(frames - targets).square().flatten(1).mean(1)
        distances = torch.cdist(frames.flatten(1), _planes(self._examples()).flatten(1))
        return -distances.amin(1).square() / frames[0].numel()

    def observe(self, fresh: NewData[Tensor], config: RewardSettings) -> dict[str, Tensor]:
        [rows] = fresh.ended.nonzero().T
        if not len(rows):
            return {}
        self.episodes += len(rows)
        kept = self._pairs(fresh.readings, rows[-len(self.finals) :])
        self.finals[self._newest(len(kept))] = kept
        metrics = {}
        if self.discriminator is not None:
            self.optimiser.rate = config.discriminator_rate
            self.credit += len(rows) * config.discriminator_updates
            while self.credit >= 1:
                self.credit -= 1
                metrics = self._train(config.gradient_penalty)
        self._gauge()
        return metrics

    def picture(self) -> Tensor | None:
        """Return the newest last frames in a row, above as many targets."""
        if not self.episodes:
            return None
        frames, targets = self.finals[self._newest(_SHOWN)].unbind(1)
        if self.examples is not None:
            targets = self.examples[torch.arange(len(frames)) % len(self.examples)]
        return torch.stack([frames, targets])

    def _train(self, penalty_weight: float) -> dict[str, Tensor]:
        fake, targets = _planes(_some(self.finals[: int(self.episodes)])).unbind(1)
        real = targets if self._conditioned else _planes(_some(self._examples()))
        gap = (self._judged(real, targets) - self._judged(fake, targets)).mean()
        between = fake.lerp(real, torch.rand_like(fake[:, :1, :1, :1]))
        penalty = penalty_weight * slope_penalty(lambda x: self._judged(x, targets), between)
        minimise([penalty - gap], self.optimiser)
        return {"wasserstein_distance": gap.detach(), "gradient_penalty": penalty.detach()}

    @torch.no_grad()
    def _gauge(self) -> None:
        """A discriminator's scores have no natural zero, and wander as it learns."""
        deviation, mean = torch.std_mean(
            self.score(self.finals[self._newest(_GAUGED)]), correction=0
        )
        peak = torch.maximum(self.gauge[2], deviation)
        floor = (0.1 * peak).clamp(min=1e-6)  # or a policy that is nearly perfect would chase noise
        self.gauge.copy_(torch.stack([mean, torch.maximum(deviation, floor), peak]))

    def _judged(self, frames: Tensor, targets: Tensor) -> Tensor:
        assert self.discriminator is not None
        seen = torch.cat([frames, targets], 1) if self._conditioned else frames
        return self.discriminator(seen).flatten(1).sum(1)

    def _pairs(self, inputs: Inputs[Tensor], rows: Tensor) -> Tensor:
        cameras = self._camera, self._camera if self._target is None else self._target
        return torch.stack([inputs.frames[camera][rows, -1] for camera in cameras], 1)

    def _examples(self) -> Tensor:
        return self.finals[: int(self.episodes), 1] if self.examples is None else self.examples

    def _newest(self, count: int) -> Tensor:
        """Return the slots of up to that many of the newest last frames."""
        end, size = int(self.episodes), len(self.finals)
        return torch.arange(end - min(count, end, size), end, device=self.finals.device) % size


def slope_penalty(score: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """Return how far the raw score's gradient is from a length of 1 (Gulrajani et al. 2017)."""
    points = points.detach().requires_grad_()
    [slope] = torch.autograd.grad(score(points).sum(), points, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


def _discriminator(channels: int) -> nn.Module:
    """It has no batch normalisation, which would tie each frame's slope to the others."""
    return nn.Sequential(
        nn.Conv2d(channels, 16, 4, stride=2, padding=2),
        nn.LeakyReLU(0.2),
        nn.Conv2d(16, 32, 4, stride=2, padding=2),
        nn.LeakyReLU(0.2),
        nn.AdaptiveAvgPool2d(8),
        nn.Flatten(),
        nn.Linear(32 * 8 * 8, 64),
        nn.LeakyReLU(0.2),
        nn.Linear(64, 1, bias=False),
    )


def _cameras(preprocessor: Preprocessor, config: RewardSettings) -> tuple[int, int | None]:
    """Return which of the view's cameras is judged, and which shows the target."""
    names, cameras = list(preprocessor.cameras), preprocessor.cameras
    others = [name for name in names if name != config.target_camera]
    judged = config.reward_camera or next(iter(others), None)
    if judged not in others:
        raise InputError(
            f"--reward {config.reward} judges a camera, and the robot has none named '{judged}'"
            if judged
            else f"--reward {config.reward} judges a camera, and the robot has none",
            f"Give --reward-camera one of {others}" if others else "Use --reward robot",
        )
    if config.target_camera not in names:
        if config.targets is None:
            raise InputError(
                f"--reward {config.reward} has nothing to compare the camera '{judged}' with",
                "Give --targets a folder of images, or name a --target-camera of the robot",
            )
        return names.index(judged), None
    if cameras[judged] != cameras[config.target_camera]:
        raise InputError(
            f"The cameras '{judged}' and '{config.target_camera}' differ in shape",
            "Have the robot show its target at the size and in the colours of what is judged",
        )
    return names.index(judged), names.index(config.target_camera)


def _planes(frames: Tensor) -> Tensor:
    """Map uint8 (..., height, width, channels) to 0 to 1, channels first."""
    return frames.movedim(-1, -3) / 255


def _some(rows: Tensor) -> Tensor:
    return rows[torch.randint(len(rows), (_BATCH,), device=rows.device)]
