"""Steps as the page shows them: the newest one of a robot, or a stored episode's."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable
from typing import Any

import numpy as np

from robolearn.core.spec import Array, Box, Spec
from robolearn.core.step import Step
from robolearn.data.run import Run
from robolearn.telemetry.diagnostics import action_names
from robolearn.telemetry.metrics import end_reason
from robolearn.telemetry.plots import as_image
from robolearn.wire import codec, control
from robolearn.wire.v1.control_pb2 import Glimpse

_SECONDS_TO_ANSWER = 1.0
_LARGEST, _MOST_FRAMES = (480, 480), 600


def live(run: Run, robot: int) -> dict[str, Any]:
    endpoint = control.preview_socket(run.id)
    glimpse = codec.parse(Glimpse, control.fetch(endpoint, str(robot), _SECONDS_TO_ANSWER))
    if not glimpse.HasField("spec"):
        return {}
    spec = codec.decode_spec(glimpse.spec)
    if not glimpse.HasField("step"):
        return _actions(spec)
    seen = {
        name: {
            "picture": _picture(np.frombuffer(frame.data, np.uint8).reshape(frame.shape), "PNG"),
            "keypoints": np.frombuffer(glimpse.keypoints[name].data, "<f4").reshape(-1, 3).tolist(),
        }
        for name, frame in glimpse.seen.items()
    }
    return _actions(spec) | {
        "step": _step(spec, codec.decode_step(spec, glimpse.step)),
        "seen": seen,
        "period": spec.period,
    }


def playback(spec: Spec, episode: Iterable[Step], length: int) -> dict[str, Any]:
    """A long episode has frames left out, but never its last."""
    stride, earned, steps = 1 + length // _MOST_FRAMES, 0.0, []
    for place, step in enumerate(episode):
        earned += step.reward
        if (length - place) % stride == 0:
            steps.append(_step(spec, step) | {"earned": earned})
    return _actions(spec) | {"period": stride * spec.period, "steps": steps}


def _actions(spec: Spec) -> dict[str, Any]:
    space = spec.action
    if isinstance(space, Box):
        ranges = list(zip(space.low, space.high, strict=True))
    else:
        ranges = [(0, count - 1) for count in space.counts]
    rows = zip(action_names(spec), ranges, strict=True)
    actions = [{"name": name, "low": low, "high": high} for name, (low, high) in rows]
    return {"actions": actions, "can_steer": isinstance(space, Box)}


def _step(spec: Spec, step: Step) -> dict[str, Any]:
    return {
        "episode": step.episode,
        "index": step.index,
        "cameras": {name: _picture(step.observation[name], "JPEG") for name in spec.cameras},
        "applied": None if step.applied is None else step.applied.tolist(),
        "source": step.source.name.lower(),
        "reward": step.reward,
        "end_reason": end_reason(step) if step.is_last else None,
    }


def _picture(frame: Array, kind: str) -> str:
    image, file = as_image(frame), io.BytesIO()
    image.thumbnail(_LARGEST)
    image.save(file, kind, quality=85, compress_level=1)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
