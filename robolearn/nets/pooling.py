"""Spatial pooling, which reduces feature maps to a few positions, and the scaling of those."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from robolearn.nets.preprocessing import CLIP

# At these masses, a fading blob or peak is drawn halfway to the frame's centre.
_BLOB_FLOOR, _FAINT_PEAK = 0.005, 0.01
_LEAST_ENERGY = 0.05  # keeps the gradient of a blank map's strength finite


class SpatialPool(nn.Module):
    """Reduces feature maps of (batch, channels, places) to `size` features for each channel."""

    size: int
    places: Tensor  # three rows, with a column for each place: its y, its x, and 1

    def __init__(self, height: int, width: int, frames: int = 1) -> None:
        """`frames` is the number of rows in a batch for each observation."""
        super().__init__()
        self.shape, self.frames = (height, width), frames
        ys, xs = (torch.linspace(-1, 1, side, dtype=torch.float64) for side in (height, width))
        places = functional.pad(torch.cartesian_prod(ys, xs), (0, 1), value=1.0)
        self.register_buffer("places", places.T.float().contiguous(), persistent=False)
        self._area = height * width

    def weights(self, maps: Tensor) -> Tensor:
        return maps.relu()

    def keypoints(self, maps: Tensor, features: Tensor) -> Tensor:
        """Return each channel's y, x and strength as (batch, 3, channels), for the dashboard."""
        weights = self.weights(maps).transpose(1, 2)
        moments, mass = (self.places @ weights).split([2, 1], 1)
        return torch.cat([moments / mass.clamp(min=1e-9), weights.amax(1, keepdim=True)], 1)

    def attention(self, maps: Tensor) -> Tensor:
        """Return how much each place counts, from 0 to 1, as (batch, height, width)."""
        weights = self.weights(maps).amax(1)
        return (weights / (weights.amax(1, keepdim=True) + _FAINT_PEAK)).view(-1, *self.shape)


class Blobs(SpatialPool):
    """Each channel's centre of mass, and its size."""

    size = 3

    def forward(self, maps: Tensor) -> Tensor:
        places = (self.places / self._area).expand(maps.shape[0], 3, self._area)
        moments, mass = places.bmm(maps.transpose(1, 2).relu()).split([2, 1], 1)
        mass = mass + _BLOB_FLOOR
        return torch.cat([moments / mass, mass.sqrt()], 1)

    def keypoints(self, maps: Tensor, features: Tensor) -> Tensor:
        return features - features.new_tensor([[0], [0], [math.sqrt(_BLOB_FLOOR)]])


class RewardPool(SpatialPool):
    """Where each signed map peaks, and how strongly it responds.

    The fourth power lets the peak outweigh faint clutter, and still places it between two cells.
    """

    size = 3
    trust: Tensor  # from 0 to 1; with none, it gives zeros

    def __init__(self, height: int, width: int, frames: int) -> None:
        super().__init__(height, width, frames)
        self.register_buffer("trust", torch.ones(()))

    def weights(self, maps: Tensor) -> Tensor:
        return maps.square().square() * self.trust

    def peaks(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Return each map's y and x, and its mass."""
        moments, mass = (maps.square().square() @ self.places.t()).split([2, 1], 2)
        return moments / (mass + _FAINT_PEAK), mass

    def forward(self, maps: Tensor) -> Tensor:
        strength = (maps.square().sum(2, keepdim=True) + _LEAST_ENERGY).sqrt().log1p() / 2
        return torch.cat([self.peaks(maps)[0], strength], 2) * self.trust


class SpatialSoftmax(SpatialPool):
    """The expected position of each channel's peak (Levine et al. 2016)."""

    size = 2

    def weights(self, maps: Tensor) -> Tensor:
        return maps.contiguous().softmax(2)

    def forward(self, maps: Tensor) -> Tensor:
        return self.weights(maps) @ self.places[:2].t()


class LandmarkPool(SpatialPool):
    """The centre of all trusted landmarks, and each one's offset from it.

    A pose shows in small differences between landmarks, which their common motion would hide.
    """

    trust: Tensor  # of each landmark, from 0 to 1; one with none gives zeros

    def __init__(self, height: int, width: int, frames: int, landmarks: int) -> None:
        super().__init__(height, width, frames)
        self.register_buffer("trust", torch.ones(landmarks, 1))

    def weights(self, maps: Tensor) -> Tensor:
        return maps.contiguous().softmax(2) * self.trust

    def positions(self, maps: Tensor) -> Tensor:
        return maps.contiguous().softmax(2) @ self.places[:2].t()

    def forward(self, maps: Tensor) -> Tensor:
        positions = self.positions(maps)
        centre = (positions * self.trust).sum(1, keepdim=True) / self.trust.sum().clamp(min=1)
        return torch.cat([centre, (positions - centre) * self.trust], 1)


class WholeMaps(SpatialPool):
    def __init__(self, height: int, width: int) -> None:
        super().__init__(height, width)
        self.size = self._area

    def forward(self, maps: Tensor) -> Tensor:
        return maps.transpose(1, 2).relu()


class Standardise(nn.Module):
    """Scales each feature by running statistics, which only the learning pass updates.

    Unlike batch normalisation, learning and acting then compute the same function.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    floor: Tensor
    shares: Tensor | None

    def __init__(
        self,
        size: int,
        floor: Tensor | float,
        scale: float,
        momentum: float,
        shares: Tensor | None = None,
    ) -> None:
        """`floor` is added to the variances, and `scale` is the deviation of the results.

        With `shares`, each feature is scaled by the mix of variances that its column gives.
        """
        super().__init__()
        self.register_buffer("shares", shares, persistent=False)
        self._scale, self._momentum = scale, momentum
        self.register_buffer("floor", torch.as_tensor(floor), persistent=False)
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def forward(self, values: Tensor, learning: bool) -> Tensor:
        if learning:
            variance, mean = torch.var_mean(values.detach(), 0)
            share = self.count.add_(1).reciprocal().clamp_(min=self._momentum)
            self.mean.lerp_(mean, share)
            self.variance.lerp_(variance, share)
        variance = self.variance if self.shares is None else self.variance @ self.shares
        scale = self._scale * (variance + self.floor).rsqrt()
        return ((values - self.mean) * scale).clamp(-CLIP, CLIP)
