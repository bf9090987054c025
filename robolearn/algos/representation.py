"""Representation learning for the heatmaps encoder, with two losses and no help from the critics.

The reward maps learn to predict the reward through a read-out that is linear in the maps. It is too
weak to recognise a scene, so the only way to predict well is to light up on the object that
matters. The landmarks learn to cover whatever differs between two frames.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from robolearn.nets.distributions import weighted_choice
from robolearn.nets.heatmaps import Heatmaps
from robolearn.nets.mlp import smooth_mlp
from robolearn.nets.preprocessing import Picture, white_balance_gain
from robolearn.nets.settings import PolicySettings

_FREQUENCIES = 3  # of the cosines along each axis; with 2, "near the centre" cannot be said
_READOUT_GAIN, _SPARSITY = 2.0, 0.5
_STATE_NOISE = 0.5  # deviations; exact joint readings would identify the episode
_LIGHT_JITTER, _TINT_JITTER = 0.1, 0.03
_LANDMARK_GAIN = 3.0  # brings positions to the scale of the normalised state

_SAMPLES = 32  # foreground pixels of each frame
_LEAST_DIFFERENCE = 24.0  # of 255, between two frames at one place
_LEAST_SPREAD, _COLOUR_WEIGHT = 0.02, 20.0


class Representation(nn.Module):
    """The heatmaps encoders of all `cameras`, with the heads and the losses that train them."""

    def __init__(self, cameras: nn.ModuleList, state_size: int, settings: PolicySettings) -> None:
        super().__init__()
        self.cameras, self._state_size, landmarks = cameras, state_size, settings.landmarks
        shapes = [camera.shape for camera in self._heatmaps]
        context = state_size + 2 * landmarks * len(shapes)
        self.readout = RewardReadout(shapes, settings.reward_maps, context)
        self.mixtures = nn.ModuleList(
            LandmarkMixture(landmarks, camera.first.in_channels)
            for camera in self._heatmaps
            if landmarks
        )

    @property
    def _heatmaps(self) -> list[Heatmaps]:
        return [camera for camera in self.cameras if isinstance(camera, Heatmaps)]

    def losses(self, pictures: list[Picture], state: Tensor, reward: Tensor) -> dict[str, Tensor]:
        """`reward` is standardised, and belongs to the newest frame of each stack."""
        reward_maps, landmark_losses, context = [], [], [state[:, : self._state_size]]
        for index, (camera, stack) in enumerate(zip(self._heatmaps, pictures, strict=True)):
            picture = stack._replace(frames=stack.frames[:, -1:], stack=1)
            gain = _jitter(picture.frames)
            if self.mixtures:  # these need not be symmetric, so their frames are not mirrored
                maps, landmark_maps = camera.maps(picture, gain)
                landmarks = camera.landmark_pool(landmark_maps)
                landmark_losses.append(self.mixtures[index](picture, landmarks))
                context.append(_LANDMARK_GAIN * landmarks.detach().flatten(1))
            else:
                mirrored = picture._replace(frames=_mirror(picture.frames))
                maps = camera.maps(mirrored, gain)[0].unflatten(2, camera.shape)
                maps = _mirror(maps).flatten(2)
            reward_maps.append(maps)
        predicted = self.readout(reward_maps, torch.cat(context, 1))
        losses = {
            "reward_loss": functional.mse_loss(predicted, reward),
            "sparsity_loss": _SPARSITY * torch.cat(reward_maps, 2).abs().mean(),
        }
        if landmark_losses:
            losses["landmark_loss"] = torch.stack(landmark_losses).sum()
        return losses


class RewardReadout(nn.Module):
    """Predicts the reward as a weighted sum of the maps, with weights that depend on the state.

    The weights vary smoothly over the frame, as a sum of its lowest cosine patterns. So it can say
    "the object is central" for a wrist camera, and "it is where the gripper is" for a fixed one.
    """

    def __init__(self, shapes: list[tuple[int, int]], maps: int, context: int) -> None:
        super().__init__()
        for index, shape in enumerate(shapes):
            self.register_buffer(f"cosines_{index}", _cosines(*shape), persistent=False)
        terms = len(shapes) * maps * _FREQUENCIES**2
        self.linear = nn.Linear(terms, 1)
        self.weights = smooth_mlp(context + 1, 1 + terms, 32)

    def forward(self, cameras: list[Tensor], context: Tensor) -> Tensor:
        pairs = zip(cameras, self.buffers(), strict=True)
        terms = torch.cat([(maps @ cosines).flatten(1) for maps, cosines in pairs], 1)
        noisy = context + _STATE_NOISE * torch.randn_like(context)
        outputs = self.weights(functional.pad(noisy, (0, 1)))  # a layer needs at least one input
        return outputs[:, 0] + self.linear(terms)[:, 0] + (outputs[:, 1:] * terms).sum(1)


class LandmarkMixture(nn.Module):
    """Explains a frame's foreground as a mixture of Gaussians, with one centred on each landmark.

    A likelihood punishes a pixel for its distance from all landmarks, so even a tiny object
    attracts one. Each component also has a colour, which keeps it on the same object.
    """

    def __init__(self, landmarks: int, channels: int) -> None:
        super().__init__()
        self.log_spread = nn.Parameter(torch.full([landmarks], math.log(0.3)))
        self.colours = nn.Parameter(torch.zeros(landmarks, channels))

    def forward(self, picture: Picture, landmarks: Tensor) -> Tensor:
        """Return the negative log-likelihood. `landmarks` is (batch, landmarks, 2)."""
        places, colours, has_any = _foreground(picture)
        spread = self.log_spread.exp() + _LEAST_SPREAD
        distances = (places[:, :, None] - landmarks[:, None]).square().sum(3)
        mismatch = (colours[:, :, None] - self.colours).square().sum(3)
        log_density = -distances / (2 * spread**2) - 2 * spread.log() - _COLOUR_WEIGHT * mismatch
        return -(log_density.logsumexp(2).mean(1) * has_any).mean()


@torch.no_grad()
def _foreground(picture: Picture) -> tuple[Tensor, Tensor, Tensor]:
    """Sample pixels at which each frame differs from the one before it in the batch.

    Of two colours that differ, the rarer belongs to an object, and the other is what it covers.
    Return the samples' places, their changes of colour, and whether the frame had any to sample.
    """
    frames = picture.frames[:, 0]
    small = functional.avg_pool2d(frames.permute(0, 3, 1, 2).float(), 2, ceil_mode=True)
    height, width = small.shape[2:]
    colours = small.permute(0, 2, 3, 1).flatten(1, 2) * white_balance_gain(frames)[:, None]
    mean = colours.mean((0, 1)) if picture.mean is None else picture.mean
    rarity = ((colours - mean) @ picture.mix).square().sum(2)
    change = colours - colours.roll(1, 0)
    weights = (change.square().sum(2).sqrt() - _LEAST_DIFFERENCE).relu()
    weights = weights * (rarity > rarity.roll(1, 0))
    chosen = weighted_choice(weights, _SAMPLES)
    places = torch.stack([(chosen // width + 0.5) / height, (chosen % width + 0.5) / width], 2)
    change = change.take_along_dim(chosen[..., None], 1)
    return 2 * places - 1, functional.normalize(change, dim=2), weights.sum(1) > 0


def _cosines(height: int, width: int) -> Tensor:
    """Return the lowest patterns of the discrete cosine transform, as (places, patterns)."""
    ys, xs = (
        torch.outer((torch.arange(side) + 0.5) / side, math.pi * torch.arange(_FREQUENCIES)).cos()
        for side in (height, width)
    )
    return torch.kron(ys, xs) * _READOUT_GAIN / math.sqrt(height * width)


def _jitter(frames: Tensor) -> Tensor:
    """Draw a factor for each frame's colours, as if the light had changed."""
    noise = torch.randn(len(frames), 1 + frames.shape[-1], device=frames.device)
    return 1 + _LIGHT_JITTER * noise[:, :1] + _TINT_JITTER * noise[:, 1:]


def _mirror(images: Tensor) -> Tensor:
    """Flip each quarter of a batch in another way, on the axes 2 and 3. It is its own inverse."""
    quarters = zip(images.tensor_split(4), ([], [2], [3], [2, 3]), strict=True)
    return torch.cat([quarter.flip(axes) for quarter, axes in quarters])
