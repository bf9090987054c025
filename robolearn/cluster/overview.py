"""The stations' reports as one, in the shape of a single policy server's."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence

from robolearn.cluster.remote import Remote
from robolearn.data.status import STALE_AFTER, Status
from robolearn.telemetry.events import Event, EventWriter, last_episodes
from robolearn.telemetry.metrics import RECENT_EPISODES, RecentEpisodes


class Overview:
    def __init__(self, parts: Sequence[Remote], events: EventWriter, earlier: Status) -> None:
        self._parts, self._events, self._earlier = parts, events, earlier
        self._stations = [each for each in parts if not each.part.is_learner]
        self._learners = [each for each in parts if each.part.is_learner]
        self._episodes = RecentEpisodes(
            last_episodes(events.path, RECENT_EPISODES), earlier.get("episodes", 0)
        )
        self._end_reasons = deque[str](earlier.get("end_reasons", []), RECENT_EPISODES)
        self._changed: dict[Remote, tuple[float | None, float]] = {}
        self._first_step: float | None = None

    def add(self, station: Remote, event: Event) -> None:
        """A station counts the steps of its own shard only, and the seconds of its own robots."""
        if event["kind"] == "episode":
            others = (each for each in self._learners if each.part.shard != station.part.shard)
            steps = event["steps"] + sum(each.status.get("stored_steps", 0) for each in others)
            event = self._episodes.add(event | {"steps": steps, "seconds": round(self._seconds, 3)})
            self._end_reasons.append(event["end_reason"])
        self._events.emit(**event)

    @property
    def _seconds(self) -> float:
        now = time.monotonic()
        return self._earlier.get("seconds", 0.0) + now - (self._first_step or now)

    def _state(self, part: Remote) -> str:
        """A node hands on its hung service's last report. Its clock need not agree with ours."""
        written, now = part.status.get("time"), time.monotonic()
        if part not in self._changed or self._changed[part][0] != written:
            self._changed[part] = written, now
        is_stale = now - self._changed[part][1] > STALE_AFTER
        return "not responding" if part.is_running and is_stale else part.state

    def robots(self) -> list[tuple[Remote, int, Status]]:
        """Each with its station, and its place in that station's list."""
        listed = []
        for station in (each for each in self._stations if not each.is_done):
            for index, robot in enumerate(station.status.get("robots", [])):
                changes = {"name": f"{station.part.name}, {robot['name']}", "pid": 0, "process": 0}
                lost = {} if self._state(station) == "running" else {"state": "silent"}
                listed.append((station, index, robot | changes | lost))
        return listed

    def report(self) -> Status:
        known = [each.status for each in self._stations if each.status]
        live = [each.status for each in self._stations if self._state(each) == "running"]
        if self._first_step is None and any(each["steps_per_second"] for each in live):
            self._first_step = time.monotonic()
        episodes = self._episodes.report() | {"end_reasons": list(self._end_reasons.copy())}
        return episodes | self._totals(known) | self._health(known, live) | self._policy(live)

    def _totals(self, known: list[Status]) -> Status:
        totals = {"seconds": self._seconds}
        for key in ("steps", "stored_steps"):
            shards = [0] * len(self._learners)
            for each in self._parts:
                count = each.status.get(key) or each.status.get("stored_steps") or 0
                shards[each.part.shard] = max(shards[each.part.shard], count)
            totals[key] = max(sum(shards), self._earlier.get(key, 0))
        for key in ("missed_deadlines", "refused_messages"):
            totals[key] = sum(each[key] for each in known)
        return totals

    def _health(self, known: list[Status], live: list[Status]) -> Status:
        latencies = [each["latency_ms"] for each in known if each["latency_ms"]]
        histograms = (each["latency_counts"] for each in known)
        reports = known or [self._earlier]
        findings = {found["kind"]: found for each in reports for found in each.get("findings", [])}
        return {
            "steps_per_second": round(sum(each["steps_per_second"] for each in live), 1),
            "latency_ms": max(latencies, key=lambda each: each["p99"], default=None),
            "latency_counts": list(map(sum, zip(*histograms, strict=True))),
            "findings": list(findings.values()),
            "waiting_for": next(filter(None, (each["waiting_for"] for each in live)), None),
            "robots": [robot for *_, robot in self.robots()],
            "parts": [
                {
                    "name": each.part.name,
                    "node": each.report.get("node"),
                    "state": self._state(each),
                }
                for each in self._parts
            ],
        }

    def _policy(self, live: list[Status]) -> Status:
        """That of the station which is furthest behind."""
        driving = [each for each in live if each["policy"]]
        oldest = max(driving, key=lambda each: (each["pinned"], each["policy_age"]), default={})
        found = {key: oldest.get(key) for key in ("policy", "policy_age")}
        return found | {
            "pinned": oldest.get("pinned", False),
            "policy_version": oldest.get("policy_version", 0),
        }
