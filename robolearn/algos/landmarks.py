"""Trains landmarks to follow the objects before a camera, with no need of a reward.

Whatever differs between two frames is foreground, and a mixture of Gaussians that are centred on
the landmarks must explain it. A likelihood punishes a pixel for its distance from all landmarks, so
even a tiny object attracts one.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from robolearn.nets.distributions import weighted_choice
from robolearn.nets.preprocessing import Picture, white_balance_gain

_SAMPLES = 32  # foreground pixels of each frame
_LEAST_DIFFERENCE, _CLEAR_DIFFERENCE = 24.0, 56.0  # of 255, between two frames at one place
_LEAST_SPREAD, _COLOUR_WEIGHT = 0.02, 20.0
_SHARPNESS = 4.0  # near the limit of k-means, two landmarks gain nothing from sharing a place
_COMPACT, _DIFFUSE = 0.1, 0.2  # the spreads of a landmark that is trusted fully, and not at all


class LandmarkMixture(nn.Module):
    """Each component has a spread, and a colour which keeps it on the same object."""

    def __init__(self, landmarks: int, channels: int) -> None:
        super().__init__()
        self.log_spread = nn.Parameter(torch.full([landmarks], math.log(0.3)))
        self.colours = nn.Parameter(torch.zeros(landmarks, channels))

    def spread(self) -> Tensor:
        return self.log_spread.exp() + _LEAST_SPREAD

    def trust(self) -> Tensor:
        """Rate each landmark from 0 to 1: has it found one compact thing?"""
        return ((_DIFFUSE - self.spread()) / (_DIFFUSE - _COMPACT)).clamp(0, 1)

    def forward(self, picture: Picture, landmarks: Tensor, pixel_size: Tensor) -> Tensor:
        """Return the negative log-likelihood. `landmarks` is (batch, landmarks, 2)."""
        (pixels, colours, has_any), spread = _foreground(picture), self.spread()
        distances = ((pixels * pixel_size)[:, :, None] - landmarks[:, None]).square().sum(3)
        mismatch = (colours[:, :, None] - self.colours).square().sum(3)
        log_density = -distances / (2 * spread**2) - 2 * spread.log() - _COLOUR_WEIGHT * mismatch
        return -((_SHARPNESS * log_density).logsumexp(2).mean(1) * has_any).mean() / _SHARPNESS


@torch.no_grad()
def _foreground(picture: Picture) -> tuple[Tensor, Tensor, Tensor]:
    """Sample pixels at which each frame differs from the one before it in the batch.

    Of two colours that differ, the rarer belongs to an object, and the other is what it covers.
    Return the samples' offsets from the centre, their changes of colour, and if there were any.
    """
    frames = picture.frames[:, 0]
    small = functional.avg_pool2d(frames.permute(0, 3, 1, 2).float(), 2, ceil_mode=True)
    height, width = small.shape[2:]
    colours = small.permute(0, 2, 3, 1).flatten(1, 2) * white_balance_gain(frames)[:, None]
    mean = colours.mean((0, 1)) if picture.mean is None else picture.mean
    rarity = ((colours - mean) @ picture.mix).square().sum(2)
    change = colours - colours.roll(1, 0)
    size = change.square().sum(2).sqrt().clamp(_LEAST_DIFFERENCE, _CLEAR_DIFFERENCE)
    weights = (size - _LEAST_DIFFERENCE) * (rarity > rarity.roll(1, 0))
    chosen = weighted_choice(weights, _SAMPLES)
    pixels = torch.stack([2 * (chosen // width) + 1 - height, 2 * (chosen % width) + 1 - width], 2)
    change = change.take_along_dim(chosen[..., None], 1)
    return pixels, functional.normalize(change, dim=2), weights.sum(1) > 0
