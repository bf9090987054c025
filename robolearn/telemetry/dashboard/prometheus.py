"""Exposes a run's status as Prometheus metrics."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from robolearn.data.status import Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_COUNTERS = {
    "steps": "Transitions that the server has seen",
    "stored_steps": "Transitions that are safe on disk",
    "updates": "Updates of the learner",
    "episodes": "Completed episodes",
    "missed_deadlines": "Fallbacks and skipped ticks",
    "refused_messages": "Messages that a service refused",
}
_GAUGES = {
    "running": "Whether any service of the run is alive",
    "pinned": "Whether the policy is pinned",
    "policy_version": "The version of the policy that drives",
    "policy_age": "Seconds since that policy arrived",
    "mean_return": "The mean return of the last ten episodes",
    "unassisted_success": "The share of those that succeeded with no intervention",
    "steps_per_second": "Over the last few seconds",
    "updates_per_second": "Over the last few seconds",
}


@dataclass
class _StatusCollector(Collector):
    status: Status

    def collect(self) -> Iterator[Metric]:
        status = self.status
        for family, known in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for key, description in known.items():
                if status[key] is not None:
                    yield family(f"robolearn_{key}", description, float(status[key]))
        latency = {key: value / 1000 for key, value in (status["latency_ms"] or {}).items()}
        yield _labelled_gauge(
            "statistic", "latency_seconds", "Of the last thousand answers", latency
        )
        processes = {role: len(pids) for role, pids in status["pids"].items()}
        yield _labelled_gauge("role", "processes", "That are alive on this machine", processes)
        findings = {finding["kind"]: 1 for finding in status["findings"]}
        yield _labelled_gauge("kind", "finding", "A sign that the run may not learn", findings)


def _labelled_gauge(label: str, name: str, description: str, values: Status) -> Metric:
    gauge = GaugeMetricFamily(f"robolearn_{name}", description, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge


def exposition(status: Status) -> bytes:
    return generate_latest(_StatusCollector(status))
