"""The default image encoder: two convolutions draw heat maps, and each map gives a position.

It is small on purpose. A robot sees only a few dozen scenes while it learns, and a deeper encoder
memorises them instead of finding the object. `robolearn.algos.representation` trains it.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from robolearn.core.spec import Image
from robolearn.nets.pooling import LandmarkPool, RewardPool, Standardise
from robolearn.nets.preprocessing import Picture, white_balance_gain
from robolearn.nets.settings import PolicySettings

# Features that vary less than this, in half-widths of the frame, are noise and stay small.
_LEAST_DEVIATION, _LEAST_CHANGE = 0.05, 0.01
_STRIDE = 4  # pixels in a cell of a map, along each axis


class Heatmaps(nn.Module):
    """Encodes each frame of a stack by itself, and gives the newest with the changes before it.

    Reward maps light up on whatever predicts the reward, and each gives a position and a strength.
    Landmark maps follow whatever moves in the scene, and each gives a position.
    """

    pixel_size: Tensor  # in the units of a position, along y and x

    def __init__(self, image: Image, settings: PolicySettings) -> None:
        super().__init__()
        (height, width), channels = settings.cropped(image), settings.channels
        self._frame_shape, self._stack = (height, width, image.channels), settings.frame_stack
        self._maps = [settings.reward_maps, settings.landmarks]
        padding = 1 if min(height, width) > 1 else 2
        self.first = nn.Conv2d(image.channels, channels, 4, 2, padding)
        self.second = nn.Conv2d(channels, 2 * channels, 3, 2, 1)
        self.last = nn.Conv2d(2 * channels, sum(self._maps), 1)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.shape = (height + 2 * padding) // _STRIDE, (width + 2 * padding) // _STRIDE
        self.pool = RewardPool(*self.shape, self._stack)
        self.landmark_pool = LandmarkPool(*self.shape, self._stack, settings.landmarks)

        sizes = [2 / _STRIDE / max(1, side - 1) for side in self.shape]
        self.register_buffer("pixel_size", torch.tensor(sizes), persistent=False)

        peaks = 3 * settings.reward_maps
        pose = 2 * (settings.landmarks + 1) if settings.landmarks else 0
        per_frame = peaks + pose
        self.size = settings.frame_stack * per_frame
        floor = torch.full([self.size], _LEAST_CHANGE)
        floor[:per_frame] = _LEAST_DEVIATION
        # Landmarks share one scale, or the jitter of one that hardly moves would be magnified.
        blocks = [torch.eye(peaks), torch.ones(pose, pose) / max(1, pose)] * self._stack
        shares = torch.block_diag(*blocks) if pose else None
        self.standardise = Standardise(self.size, floor.square(), 1, 0.02, shares)

    def maps(self, picture: Picture, gain: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the reward maps and the landmark maps of each frame, as (frames, maps, places).

        `gain` multiplies the colours after white balancing, for augmentation.
        """
        frames = picture.frames.flatten(0, 1)
        height, width, colours = self._frame_shape
        gain = gain * white_balance_gain(frames)
        # Whole rows at once keep the inner loop long, and whitening is folded into the weights.
        rows = frames.flatten(2).float() * gain.repeat(1, width)[:, None]
        if picture.mean is not None:
            rows = rows - picture.mean.repeat(width)
        pixels = rows.view(-1, height, width, colours).permute(0, 3, 1, 2)
        weight = (self.first.weight.permute(0, 2, 3, 1) @ picture.mix).permute(0, 3, 1, 2)
        hidden = self.first._conv_forward(pixels, weight, self.first.bias).relu_()
        reward, landmark = self.last(self.second(hidden).relu_()).flatten(2).split(self._maps, 1)
        return reward - reward.mean(2, keepdim=True), landmark

    def forward(self, picture: Picture, learning: bool) -> Tensor:
        reward_maps, landmark_maps = self.maps(picture)
        found = self.pool(reward_maps).flatten(1)
        if self._maps[1]:
            found = torch.cat([found, self.landmark_pool(landmark_maps).flatten(1)], 1)
        frames = found.view(-1, self._stack, self.size // self._stack)
        features = torch.cat([frames[:, -1:], frames[:, 1:] - frames[:, :-1]], 1)
        return self.standardise(features.flatten(1), learning)
