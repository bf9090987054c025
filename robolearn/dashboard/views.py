"""Steps as the page shows them: the newest one of a robot, or a stored episode's."""

from __future__ import annotations

import base64
import io
from typing import Any

import numpy as np

from robolearn.core.spec import Array, Box, Spec
from robolearn.core.step import Step
from robolearn.data.episodes import Episode
from robolearn.data.run import Run
from robolearn.telemetry.pictures import as_image
from robolearn.telemetry.symptoms import action_names
from robolearn.wire import codec, control
from robolearn.wire.v1.control_pb2 import Glimpse

_SECONDS_TO_ANSWER = 1.0
_LARGEST, _MOST_FRAMES = (480, 480), 600


def live(run: Run, robot: int) -> dict[str, Any]:
    endpoint = control.glimpse_socket(run.id)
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
    }


def playback(spec: Spec, episode: Episode) -> dict[str, Any]:
    """A long episode has frames left out."""
    stride = 1 + len(episode) // _MOST_FRAMES
    earned = np.cumsum([step.reward for step in episode]).tolist()
    shown = reversed(range(len(episode) - 1, -1, -stride))
    steps = [_step(spec, episode[index]) | {"earned": earned[index]} for index in shown]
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
    }


def _picture(frame: Array, kind: str) -> str:
    image, file = as_image(frame), io.BytesIO()
    image.thumbnail(_LARGEST)
    image.save(file, kind, quality=85, compress_level=1)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
