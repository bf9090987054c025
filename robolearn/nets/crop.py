"""Random crops for training, and the centre crop for acting."""

from __future__ import annotations

import torch
from torch import Tensor


def crop(frames: Tensor, margin: tuple[int, int], random: bool) -> Tensor:
    """Turn uint8 (batch, stack, H, W, channels) into (batch, h, w, stack * channels).

    Each stack gets one offset of its own, from 0 to twice the margin, so the centre is the mean.
    """
    batch, stack, height, width, channels = frames.shape
    height, width = height - 2 * margin[0], width - 2 * margin[1]
    if random:
        top, left = (torch.randint(2 * m + 1, (batch,), device=frames.device) for m in margin)
        frames = _windows(frames, top, left, height, width)
    else:
        frames = frames[:, :, margin[0] : margin[0] + height, margin[1] : margin[1] + width]
    if stack == 1:
        return frames[:, 0]
    # Plane by plane: five times faster than one permuted copy, whose inner loop is one pixel long.
    pixels = frames.new_empty((batch, height, width, stack * channels))
    for plane in range(stack * channels):
        pixels[..., plane] = frames[:, plane // channels, :, :, plane % channels]
    return pixels


def _windows(frames: Tensor, top: Tensor, left: Tensor, height: int, width: int) -> Tensor:
    """Gather whole rows of pixels, which is several times faster than indexing single bytes."""
    batch, stack, full_height, full_width, channels = frames.shape
    every_row = frames.reshape(-1).unfold(0, width * channels, channels)  # one from each pixel on
    frame = torch.arange(batch * stack, device=frames.device).view(batch, stack, 1)
    row = frame * full_height + top.view(-1, 1, 1) + torch.arange(height, device=frames.device)
    first_pixel = row * full_width + left.view(-1, 1, 1)
    return every_row.index_select(0, first_pixel.flatten()).view(
        batch, stack, height, width, channels
    )
