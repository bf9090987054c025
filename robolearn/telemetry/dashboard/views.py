"""The bodies of the dashboard's replies: live previews, stored episodes and Prometheus metrics."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from robolearn.core.compatibility import resized
from robolearn.core.interfaces import Policy
from robolearn.core.spec import Array, Box, Spec
from robolearn.core.step import Step
from robolearn.data.run import Run
from robolearn.data.status import Status
from robolearn.telemetry.diagnostics import action_names
from robolearn.telemetry.metrics import end_reason
from robolearn.telemetry.plots import as_image
from robolearn.wire import codec, control
from robolearn.wire.v1.control_pb2 import Glimpse

_REPLY_TIMEOUT = 1.0
_MAX_SIZE, _MAX_FRAMES = (480, 480), 600
_VEIL_OPACITY = 115  # of 255

PROMETHEUS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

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


def live(run: Run, robot: int) -> dict[str, Any]:
    """Return a robot's newest step, with the network's input images and keypoints."""
    endpoint = control.preview_socket(run.id)
    preview = codec.parse(Glimpse, control.fetch(endpoint, str(robot), _REPLY_TIMEOUT))
    if not preview.HasField("spec"):
        return {}
    spec = codec.decode_spec(preview.spec)
    if not preview.HasField("step"):
        return _actions(spec)
    inputs = {
        name: {
            "picture": _data_url(np.frombuffer(frame.data, np.uint8).reshape(frame.shape), "PNG"),
            "keypoints": np.frombuffer(preview.keypoints[name].data, "<f4").reshape(-1, 3).tolist(),
        }
        for name, frame in preview.seen.items()
    }
    maps = preview.attention.items()
    attention = {name: np.frombuffer(map_.data, "<f4").reshape(map_.shape) for name, map_ in maps}
    return _actions(spec) | {
        "step": _step(spec, codec.decode_step(spec, preview.step), attention),
        "network_inputs": inputs,
        "period": spec.period,
    }


def playback(
    spec: Spec, episode: Iterable[Step], length: int, policy: Policy | None = None
) -> dict[str, Any]:
    """Return an episode's steps, with what `policy` attends to in them.

    A long episode is subsampled, keeping its last step.
    """
    stride, episode_return, steps, memory = 1 + length // _MAX_FRAMES, 0.0, [], None
    for index, step in enumerate(episode):
        episode_return += step.reward
        if (length - index) % stride:
            continue
        attention = {}
        if policy:
            memory = policy.observe(memory, resized(step, policy.spec))
            previews = policy.previews(memory).items()
            attention = {name: p.attention for name, p in previews if p.attention is not None}
        steps.append(_step(spec, step, attention) | {"return": episode_return})
    return _actions(spec) | {"period": stride * spec.period, "steps": steps}


def _actions(spec: Spec) -> dict[str, Any]:
    space = spec.action
    if isinstance(space, Box):
        ranges = list(zip(space.low, space.high, strict=True))
    else:
        ranges = [(0, count - 1) for count in space.counts]
    rows = zip(action_names(spec), ranges, strict=True)
    actions = [{"name": name, "low": low, "high": high} for name, (low, high) in rows]
    return {"actions": actions, "can_teleoperate": isinstance(space, Box)}


def _step(spec: Spec, step: Step, attention: Mapping[str, Array]) -> dict[str, Any]:
    return {
        "episode": step.episode,
        "index": step.index,
        "cameras": {name: _data_url(step.observation[name], "JPEG") for name in spec.cameras},
        "attention": {name: _overlay(weights) for name, weights in attention.items()},
        "applied": None if step.applied is None else step.applied.tolist(),
        "source": step.source.name.lower(),
        "reward": step.reward,
        "end_reason": end_reason(step) if step.is_last else None,
    }


def _overlay(attention: Array) -> str:
    """Return a veil that darkens all but the places to which the policy attends."""
    veil = np.zeros((*attention.shape, 4), np.uint8)
    veil[..., 3] = _VEIL_OPACITY * (1 - np.sqrt(attention.clip(0, 1)))
    return _data_url(veil, "PNG")


def _data_url(frame: Array, kind: str) -> str:
    image, file = as_image(frame), io.BytesIO()
    image.thumbnail(_MAX_SIZE)
    image.save(file, kind, quality=85, compress_level=1)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def exposition(status: Status) -> bytes:
    """Return a run's status as Prometheus metrics."""
    from prometheus_client import generate_latest  # here, because most runs are never scraped
    from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily

    metrics = [
        family(f"robolearn_{key}", description, float(status[key]))
        for family, known in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES))
        for key, description in known.items()
        if status[key] is not None
    ]
    latency = {key: value / 1000 for key, value in (status["latency_ms"] or {}).items()}
    processes = {role: len(pids) for role, pids in status["pids"].items()}
    findings = {finding["kind"]: 1 for finding in status["findings"]}
    for name, description, label, values in (
        ("latency_seconds", "Of the last thousand answers", "statistic", latency),
        ("processes", "That are alive on this machine", "role", processes),
        ("finding", "A sign that the run may not learn", "kind", findings),
    ):
        metrics.append(gauge := GaugeMetricFamily(f"robolearn_{name}", description, labels=[label]))
        for key, value in values.items():
            gauge.add_metric([key], value)
    return generate_latest(cast(Any, SimpleNamespace(collect=lambda: metrics)))
