"""What the learner expects of an algorithm. An algorithm sees no socket, file or clock."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from robolearn.core.settings import Settings
from robolearn.core.spec import Spec
from robolearn.data.replay import Batch, Fresh, Needs
from robolearn.nets.network import PolicyNetwork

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
    def observe(self, fresh: Fresh[Tensor]) -> None:
        """See each new step once, for running statistics."""

    @abstractmethod
    def plan(self) -> Hashable:
        """Return all that the next update depends on besides tensors, such as whose turn it is."""

    @abstractmethod
    def learn(self, batch: Batch[Tensor], plan: Any) -> Metrics:
        """Train on one batch, changing tensors in place and reading no tensor's value.

        On a GPU this is recorded once for each plan, and from then on replayed without Python.
        """

    def update(self, batch: Batch[Tensor]) -> Metrics:
        metrics = self.learn(batch, self.plan())
        self.updates += 1
        return metrics
