"""Representation learning for the heatmaps encoder, with no help from the critics.

The reward maps learn to predict a reward through a read-out that is linear in the maps. It is too
weak to recognise a scene, so the only way to predict well is to light up on the object that
matters. The landmarks learn to cover whatever differs between two frames. Both learn to move
exactly as the picture does (equivariance), or they would jump from one cell of a map to the next.
"""

from __future__ import annotations

import math
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.nn import functional

from robolearn.algos.landmarks import LandmarkMixture
from robolearn.nets.heatmaps import Heatmaps
from robolearn.nets.mlp import smooth_mlp
from robolearn.nets.preprocessing import Moments, Picture
from robolearn.nets.settings import PolicySettings

_FREQUENCIES = 3  # of the cosines along each axis; with 2, "near the centre" cannot be said
_READOUT_GAIN, _SPARSITY = 2.0, 0.5
_STATE_NOISE = 0.5  # deviations; exact joint readings would identify the episode
_LIGHT_JITTER, _TINT_JITTER = 0.1, 0.03
_LANDMARK_GAIN = 3.0  # brings positions to the scale of the normalised state

_SHIFT = 2  # pixels: half a cell, so that a frame and its copy fall differently on the cells
_PEAK_SLIP, _LANDMARK_SLIP = 1.5, 0.5  # weights of the equivariance losses
_JUMP, _CLEAR_PEAK = 0.15, 2.0  # a slip past this is another object; the mass that counts half
_FIXED_CAMERA_CUTS = 0.1  # the largest share of steps on which a fixed camera begins a shot
_SEES_ITS_BODY = 0.25  # the share of trusted landmarks from which they show a robot's state


class Representation(nn.Module):
    """The heatmaps encoders of all `cameras`, with the heads and the losses that train them."""

    def __init__(self, cameras: nn.ModuleList, state_size: int, settings: PolicySettings) -> None:
        super().__init__()
        self.cameras, self._state_size, landmarks = cameras, state_size, settings.landmarks
        shapes = [camera.shape for camera in _heatmaps(cameras)]
        context = state_size or 2 * landmarks * len(shapes)
        self.readout = RewardReadout(shapes, settings.reward_maps, context)
        self.mixtures = nn.ModuleList(
            LandmarkMixture(landmarks, camera.first.in_channels) for camera in _heatmaps(cameras)
        )
        self.cuts = Moments(len(shapes))
        self._has_landmarks = bool(landmarks)
        self.register_load_state_dict_post_hook(Representation._choose_cameras)
        self._choose_cameras()

    def observe(self, cuts: Tensor) -> None:
        """Learn which cameras are fixed. `cuts` is `NewData.cut`."""
        self.cuts.add(cuts)
        self._choose_cameras()

    def _choose_cameras(self, *_: object) -> None:
        """Everything differs between a moving camera's frames, so it trains no landmarks.

        A robot without joint readings has nothing else to go by, and trains them all the same.
        """
        is_fixed = (self.cuts.mean < _FIXED_CAMERA_CUTS) | (not self._state_size)
        self._trains_landmarks: list[bool] = (is_fixed & self._has_landmarks).tolist()

    def losses(self, pictures: list[Picture], state: Tensor, reward: Tensor) -> dict[str, Tensor]:
        """`reward` is standardised, and was earned in `state`, perhaps later than the pictures.

        A frame from before the reward cannot show the robot at its goal, so the maps must find the
        goal itself. Half of the rows are used, each with a shifted copy of its newest frames.
        """
        context, reward_maps = [_twice(state[::2, : self._state_size])], []
        losses: dict[str, Tensor] = defaultdict(lambda: reward.new_zeros(()))
        # A robot without joint readings needs landmarks that tell its left from its right.
        mirror = _mirror if self._state_size or not self._has_landmarks else lambda images: images
        for index, camera in enumerate(_heatmaps(self.cameras)):
            picture = pictures[index]._replace(frames=pictures[index].frames[::2, -1:], stack=1)
            pairs, pixels = _with_shifted_copies(picture.frames)
            shift = pixels * camera.pixel_size
            maps, landmark_maps = (
                mirror(each.unflatten(2, camera.shape)).flatten(2)
                for each in camera.maps(picture._replace(frames=mirror(pairs)), _jitter(pairs))
            )
            reward_maps.append(maps)
            losses["equivariance_loss"] += _PEAK_SLIP * _peak_slip(*camera.pool.peaks(maps), shift)
            if self._trains_landmarks[index]:
                mixture = self.mixtures[index]
                assert isinstance(mixture, LandmarkMixture)
                landmarks = camera.landmark_pool.positions(landmark_maps)
                losses["landmark_loss"] += mixture(picture, landmarks[::2], camera.pixel_size)
                slip = _slip(landmarks, shift) / mixture.spread().detach()
                losses["equivariance_loss"] += _LANDMARK_SLIP * slip.mean()
                if not self._state_size:
                    trusted = landmarks.detach() * camera.landmark_pool.trust
                    context.append(_LANDMARK_GAIN * trusted.flatten(1))
        predicted = self.readout(reward_maps, torch.cat(context, 1))
        losses["reward_loss"] = functional.mse_loss(predicted, _twice(reward[::2]))
        losses["sparsity_loss"] = _SPARSITY * torch.cat(reward_maps, 2).abs().mean()
        return dict(losses)

    @torch.no_grad()
    def pull(self, cameras: nn.ModuleList, tau: float) -> None:
        """Move a policy's encoders towards these: slowly, so that cached features stay valid."""
        for camera, mixture in zip(_heatmaps(self.cameras), self.mixtures, strict=True):
            assert isinstance(mixture, LandmarkMixture)
            trust = camera.landmark_pool.trust.copy_(mixture.trust()[:, None])
            # Where landmarks show the whole state, a reward map's erratic peak is only noise.
            if self._has_landmarks and not self._state_size:
                camera.pool.trust.copy_(trust.mean() < _SEES_ITS_BODY)
        torch._foreach_lerp_(_learned(cameras), _learned(self.cameras), tau)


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


def _heatmaps(cameras: nn.ModuleList) -> list[Heatmaps]:
    return [camera for camera in cameras if isinstance(camera, Heatmaps)]


def _learned(cameras: nn.ModuleList) -> list[Tensor]:
    pools = (pool for camera in _heatmaps(cameras) for pool in (camera.pool, camera.landmark_pool))
    return [*cameras.parameters(), *(pool.trust for pool in pools)]


def _twice(rows: Tensor) -> Tensor:
    return torch.stack([rows, rows], 1).flatten(0, 1)


def _with_shifted_copies(frames: Tensor) -> tuple[Tensor, Tensor]:
    """Follow each stack of one frame with a shifted copy. Return the shifts too, as y and x."""
    count, _, height, width, _ = frames.shape
    shift = torch.randint(-_SHIFT, _SHIFT + 1, (count, 2), device=frames.device)
    rows, columns = (
        (torch.arange(side, device=frames.device) - shift[:, axis, None]).clamp(0, side - 1)
        for axis, side in enumerate((height, width))
    )
    starts = torch.arange(count, device=frames.device)[:, None] * height
    pixels = (starts + rows)[:, :, None] * width + columns[:, None]
    shifted = frames.flatten(end_dim=3).index_select(0, pixels.flatten()).view(frames.shape)
    return torch.stack([frames, shifted], 1).flatten(0, 1), shift


def _slip(positions: Tensor, shift: Tensor) -> Tensor:
    """Return how far each position in a copy lies from where the shift should have moved it."""
    error = positions[1::2] - positions[::2] - shift[:, None]
    return (error.square().sum(2) + 1e-5).sqrt()


def _peak_slip(peaks: Tensor, mass: Tensor, shift: Tensor) -> Tensor:
    """Count only clear peaks that stay on one object, so that a map can still change its mind."""
    clear = (mass / (mass + _CLEAR_PEAK)).detach()[..., 0]
    return (_slip(peaks, shift).clamp(max=_JUMP) * clear[::2] * clear[1::2]).mean()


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
