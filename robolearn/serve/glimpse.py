"""What a dashboard is shown of a robot. Nothing is done for it unless it asks."""

from __future__ import annotations

from collections.abc import Mapping

from robolearn.core.policy import Sight
from robolearn.core.spec import Spec
from robolearn.core.step import Step
from robolearn.wire import codec
from robolearn.wire.v1.control_pb2 import Glimpse


def glimpse(spec: Spec | None, step: Step | None, sights: Mapping[str, Sight] = {}) -> bytes:
    message = Glimpse(
        spec=codec.encode_spec(spec) if spec else None,
        step=codec.encode_step(step) if step else None,
        seen={name: codec.encode_tensor(sight.frame) for name, sight in sights.items()},
        keypoints={name: codec.encode_tensor(sight.keypoints) for name, sight in sights.items()},
    )
    return message.SerializeToString()
