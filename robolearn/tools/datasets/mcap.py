"""Exports a run as MCAP for Foxglove, with a topic for each camera and one for the other values."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from robolearn.core import plugins
from robolearn.core.spec import Spec
from robolearn.core.step import Step
from robolearn.data.episodes import Episode
from robolearn.telemetry.plots import as_image

_NUMBERS = {"type": "array", "items": {"type": "number"}}
_TYPES = {"episode": "integer", "index": "integer", "source": "string", "reward": "number"}
_TYPES |= dict.fromkeys(("terminated", "truncated", "success"), "boolean") | {"latency": "number"}


def write_mcap(path: Path, spec: Spec, episodes: Iterable[Episode]) -> None:
    """Put the episodes on one timeline that starts at 0, since a robot's clock holds no date."""
    writers = plugins.extra("mcap.writer", "mcap", "An MCAP file", "mcap")
    module, package = "foxglove_schemas_protobuf.CompressedImage_pb2", "foxglove-schemas-protobuf"
    image_message = plugins.extra(module, "mcap", "An MCAP file", package).CompressedImage
    with path.open("wb") as file:
        writer = writers.Writer(file)
        writer.start()
        writer.add_metadata("robolearn", {"spec": json.dumps(spec.to_json())})
        files = _descriptors(image_message.DESCRIPTOR.file).SerializeToString()
        schema = writer.register_schema(image_message.DESCRIPTOR.full_name, "protobuf", files)
        cameras = {
            n: writer.register_channel(f"/camera/{n}", "protobuf", schema) for n in spec.cameras
        }
        schema = writer.register_schema("robolearn.Step", "jsonschema", _schema(spec))
        steps, now = writer.register_channel("/step", "json", schema), 0
        for number, episode in enumerate(episodes, 1):
            for step in episode:
                now += round(1e9 * spec.period) * (1 + step.skipped_ticks)
                writer.add_message(steps, now, _step_message(spec, step, number), now)
                for name, channel in cameras.items():
                    as_image(step.observation[name]).save(jpeg := io.BytesIO(), "JPEG", quality=92)
                    frame = image_message(frame_id=name, format="jpeg", data=jpeg.getvalue())
                    frame.timestamp.FromNanoseconds(now)
                    writer.add_message(channel, now, frame.SerializeToString(), now)
        writer.finish()


def _descriptors(file: FileDescriptor) -> FileDescriptorSet:
    files = FileDescriptorSet()
    for dependency in file.dependencies:
        files.MergeFrom(_descriptors(dependency))
    file.CopyToProto(files.file.add())
    return files


def _schema(spec: Spec) -> bytes:
    state = {name: _NUMBERS for name in spec.observations if name not in spec.cameras}
    fields: dict[str, Any] = {name: {"type": kind} for name, kind in _TYPES.items()}
    fields |= {"observation": {"type": "object", "properties": state}, "applied": _NUMBERS}
    return json.dumps({"type": "object", "properties": fields}).encode()


def _step_message(spec: Spec, step: Step, episode: int) -> bytes:
    state = {name: v.tolist() for name, v in step.observation.items() if name not in spec.cameras}
    message = {name: getattr(step, name) for name in _TYPES} | {"episode": episode}
    message |= {"observation": state, "source": step.source.name.lower() if step.index else None}
    message["applied"] = None if step.applied is None else step.applied.tolist()
    present = {name: value for name, value in message.items() if value is not None}
    return json.dumps(present).encode()
