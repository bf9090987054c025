"""What the learner expects of an algorithm. An algorithm sees no socket, file or clock."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from robolearn.core.settings import Settings
from robolearn.core.spec import Spec
from robolearn.data.replay import Batch, Needs
from robolearn.data.view import Inputs
from robolearn.nets.policy import PolicyNetwork

Metrics = dict[str, Tensor]


class Algorithm(nn.Module, ABC):
    """Built as `Algorithm(spec, config, device)`. Its `state_dict` is all it needs to go on."""

    Config: ClassVar[type[Settings]]
    needs: Needs
    policy: PolicyNetwork
    updates: int = 0

    @staticmethod
    @abstractmethod
    def recipe(spec: Spec, device: torch.device) -> dict[str, Any]:
        """Return the settings that suit this robot and device better than Config's defaults.

        Raise InputError if the algorithm cannot train this robot at all.
        """

    @abstractmethod
    def observe(self, fresh: Inputs[Tensor]) -> None:
        """See each new reading once, for running statistics."""

    @abstractmethod
    def update(self, batch: Batch[Tensor]) -> Metrics:
        """Train on one batch and count it in `updates`, without waiting for the device."""
