"""What the server tracks as steps arrive: each robot's session, and the totals of the run.

Nothing here touches the disk on the thread that answers robots.
"""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from robolearn.core.interfaces import EncoderPreview, Memory, Policy
from robolearn.core.spec import Spec
from robolearn.core.step import Behaviour, Source, Step
from robolearn.data.status import Status
from robolearn.telemetry.diagnostics import RobotDiagnostics
from robolearn.telemetry.events import EventWriter, last_episodes
from robolearn.telemetry.metrics import (
    RECENT_EPISODES,
    EpisodeStats,
    Latencies,
    Rate,
    RecentEpisodes,
    Returns,
    end_reason,
)
from robolearn.wire import codec
from robolearn.wire.v1 import robot_pb2 as pb
from robolearn.wire.v1.control_pb2 import Glimpse, Outcome

log = logging.getLogger(__name__)

_SILENT_AFTER, _LISTED_FOR = 3.0, 60.0  # seconds


@dataclass(eq=False)
class Session:
    """The server's state for one connected robot."""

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
        """A robot that vanished without a goodbye stays listed, so that the user sees which."""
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
    spec: Spec | None, step: Step | None, cameras: Mapping[str, EncoderPreview] = {}
) -> Outcome:
    """Reply to a dashboard that asks for a robot's newest step and the encoder's view of it."""
    message = Glimpse(
        spec=codec.encode_spec(spec) if spec else None,
        step=codec.encode_step(step) if step else None,
        seen={name: codec.encode_tensor(each.frame) for name, each in cameras.items()},
        keypoints={name: codec.encode_tensor(each.keypoints) for name, each in cameras.items()},
        attention={
            name: codec.encode_tensor(each.attention)
            for name, each in cameras.items()
            if each.attention is not None
        },
    )
    return Outcome(data=message.SerializeToString())


class Progress:
    """The run's totals, which continue from `earlier`, the previous server's last report."""

    def __init__(self, events: EventWriter, earlier: Status) -> None:
        self._events, self._earlier = events, earlier
        self._returns, self._latencies, self._rate = Returns(), Latencies(), Rate()
        self._episodes = RecentEpisodes(
            last_episodes(events.path, RECENT_EPISODES), earlier.get("episodes", 0)
        )
        self._end_reasons = deque[str](earlier.get("end_reasons", []), RECENT_EPISODES)
        self._first_tick: float | None = None
        self._warnings: deque[str] = deque(maxlen=8)
        self._diagnostics = RobotDiagnostics(
            earlier.get("findings", []), earlier.get("largest_reward", 0.0)
        )
        self.warn = self._warnings.append
        self.earlier_steps: int = earlier.get("steps", 0)
        self.missed: int = earlier.get("missed_deadlines", 0)
        self.refused: int = earlier.get("refused_messages", 0)
        self.transitions = 0

    def count(self, stream: int, step: Step, steps_before: int) -> EpisodeStats | None:
        """Return the episode if `step` completes one."""
        now = time.monotonic()
        self._first_tick = self._first_tick or now
        if step.is_transition:
            self.transitions += 1
            self.missed += step.missed_deadlines
            if step.latency > 0 and step.source is Source.POLICY:
                self._latencies.add(step.latency)
            if step.is_last:
                self._end_reasons.append(end_reason(step))
        self._diagnostics.add(stream, step, steps_before + 1)
        if episode := self._returns.add(stream, step):
            event = {
                "seconds": round(self._seconds(now), 3),
                "steps": steps_before + 1,
                "length": step.index,
                "return": episode.reward,
                "success": step.success,
                "assisted_steps": episode.assisted_steps,
                "end_reason": end_reason(step),
                "session": str(stream),
                "episode": step.episode,
            }
            self._events.emit("episode", **self._episodes.add(event))
        return episode

    def note_cut(self, stream: int, last: Step) -> None:
        """Record that an episode was cut after `last`, which was logged without an ending."""
        self._end_reasons.append(reason := end_reason(last))
        self._events.emit("cut", session=str(stream), episode=last.episode, end_reason=reason)

    def count_episode(self, stream: int, episode: Sequence[Step], steps_before: int) -> None:
        for step in episode:
            self.count(stream, step, steps_before + step.index - 1)

    def _seconds(self, now: float) -> float:
        return self._earlier.get("seconds", 0.0) + now - (self._first_tick or now)

    def report(self, spec: Spec | None, policy: Policy | None = None) -> Status:
        """Return the totals, and log the queued warnings. Call it from the reporting thread."""
        while self._warnings:
            log.warning("%s", self._warnings.popleft())
        return self._episodes.report() | {
            "seconds": self._seconds(time.monotonic()),
            "end_reasons": list(self._end_reasons.copy()),
            "missed_deadlines": self.missed,
            "refused_messages": self.refused,
            "steps_per_second": self._rate.measure(self.transitions),
            "latency_ms": self._latencies.milliseconds(),
            "latency_counts": self._latencies.histogram(),
            "findings": self._diagnostics.findings(spec, policy),
            "largest_reward": self._diagnostics.largest_reward,
            "dropped_events": self._events.dropped,
        }
