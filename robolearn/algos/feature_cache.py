"""A cache of encoded transitions, so that the actor and the critics can update without images."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robolearn.nets.distributions import weighted_choice


class Encoded(NamedTuple):
    """A `Batch` with features in place of its observations, and with its rewards scaled."""

    features: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_features: Tensor
    shown: Tensor
    is_shown: Tensor


class FeatureCache(nn.Module):
    """A ring of the last few batches. It turns over in seconds, before the encoder has moved far.

    It is not saved, and empties when weights are loaded, since their features would differ.
    """

    rows: Tensor
    weights: Tensor
    position: Tensor  # a tensor, so that a CUDA graph advances it

    def __init__(self, size: int, features: int, actions: int) -> None:
        super().__init__()
        self._widths = [features, actions, 1, 1, features, actions, 1]
        self.register_buffer("rows", torch.zeros(size, sum(self._widths)), persistent=False)
        self.register_buffer("weights", torch.zeros(size), persistent=False)
        self.register_buffer("position", torch.zeros((), dtype=torch.long), persistent=False)
        self.register_load_state_dict_post_hook(_empty)

    def add(self, batch: Encoded, weight: Tensor) -> None:
        """A row is later sampled in proportion to its `weight`."""
        slots = (self.position + torch.arange(len(weight), device=weight.device)) % len(self.rows)
        self.rows.index_copy_(0, slots, torch.column_stack(batch))
        self.weights.index_copy_(0, slots, weight)
        self.position += len(weight)

    def sample(self, count: int) -> Encoded:
        rows = self.rows.index_select(0, weighted_choice(self.weights, count))
        features, action, reward, discount, after, shown, is_shown = rows.split(self._widths, 1)
        return Encoded(features, action, reward[:, 0], discount[:, 0], after, shown, is_shown[:, 0])


def _empty(cache: FeatureCache, _: Any) -> None:
    for buffer in cache.buffers():
        buffer.zero_()
