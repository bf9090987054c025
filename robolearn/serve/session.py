"""What the server knows of one robot, and the preview of it that a dashboard can ask for."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from robolearn.core.interfaces import EncoderPreview, Memory
from robolearn.core.spec import Spec
from robolearn.core.step import Behaviour, Step
from robolearn.data.status import Status
from robolearn.telemetry.metrics import EpisodeStats
from robolearn.wire import codec
from robolearn.wire.v1 import robot_pb2 as pb
from robolearn.wire.v1.control_pb2 import Glimpse

_SILENT_AFTER, _LISTED_FOR = 3.0, 60.0  # seconds


@dataclass(eq=False)
class Session:
    id: int
    peer: bytes
    name: str
    pid: int  # 0 unless on this machine
    lockstep: bool
    heard: float = field(default_factory=time.monotonic)
    state: str = "connected"
    last: Step | None = None
    unseen: list[Step] = field(default_factory=list)  # by the policy
    memory: Memory | None = None
    answer: pb.Action | None = None  # to `last`
    behaviour: Behaviour | None = None
    decoding: float = 0.0  # seconds that `last` took
    steps: int = 0
    missed_deadlines: int = 0
    last_return: float | None = None

    @property
    def is_live(self) -> bool:
        return time.monotonic() - self.heard < _SILENT_AFTER

    @property
    def is_listed(self) -> bool:
        """One that vanished without a goodbye stays for a while, so that the user sees which."""
        return time.monotonic() - self.heard < _LISTED_FOR

    def count(self, step: Step, completed: EpisodeStats | None) -> None:
        self.steps += step.is_transition
        self.missed_deadlines += step.missed_deadlines
        if completed:
            self.last_return = completed.reward

    def report(self) -> Status:
        return {
            "name": self.name,
            "session": str(self.id),
            "pid": self.pid if self.is_live else 0,
            "process": self.pid,
            "state": self.state if self.is_live else "silent",
            "steps": self.steps,
            "missed_deadlines": self.missed_deadlines,
            "last_return": self.last_return,
        }


def preview(
    spec: Spec | None, step: Step | None, sights: Mapping[str, EncoderPreview] = {}
) -> bytes:
    message = Glimpse(
        spec=codec.encode_spec(spec) if spec else None,
        step=codec.encode_step(step) if step else None,
        seen={name: codec.encode_tensor(sight.frame) for name, sight in sights.items()},
        keypoints={name: codec.encode_tensor(sight.keypoints) for name, sight in sights.items()},
    )
    return message.SerializeToString()
