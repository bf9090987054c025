"""What the server counts as steps go by. Nothing here touches the disk on the answering thread."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Sequence

from robolearn.core.spec import Spec
from robolearn.core.step import Source, Step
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

log = logging.getLogger(__name__)


class Progress:
    """Totals go on from `earlier`, the last report of this run's previous server."""

    def __init__(self, events: EventWriter, earlier: Status) -> None:
        self._events, self._earlier = events, earlier
        self._returns, self._latencies, self._rate = Returns(), Latencies(), Rate()
        self._episodes = RecentEpisodes(
            last_episodes(events.path, RECENT_EPISODES), earlier.get("episodes", 0)
        )
        self._end_reasons = deque[str](earlier.get("end_reasons", []), RECENT_EPISODES)
        self._first_tick: float | None = None
        self._warnings: deque[str] = deque(maxlen=8)
        self._symptoms = RobotDiagnostics(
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
        self._symptoms.add(stream, step, steps_before + 1)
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
        """The log has that step already, without its ending."""
        self._end_reasons.append(reason := end_reason(last))
        self._events.emit("cut", session=str(stream), episode=last.episode, end_reason=reason)

    def count_episode(self, stream: int, episode: Sequence[Step], steps_before: int) -> None:
        for step in episode:
            self.count(stream, step, steps_before + step.index - 1)

    def _seconds(self, now: float) -> float:
        return self._earlier.get("seconds", 0.0) + now - (self._first_tick or now)

    def report(self, spec: Spec | None) -> Status:
        """Called by the reporting thread, which also logs what `warn` was given."""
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
            "findings": self._symptoms.findings(spec),
            "largest_reward": self._symptoms.largest_reward,
            "dropped_events": self._events.dropped,
        }
