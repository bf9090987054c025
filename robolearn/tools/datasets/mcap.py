"""A run as an MCAP file for Foxglove: a topic for each camera, and one for the rest of a step."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from robolearn.core import plugins
from robolearn.core.spec import Array, Spec
from robolearn.core.step import Step
from robolearn.data.episodes import Episode
from robolearn.telemetry.plots import as_image

_NUMBERS = {"type": "array", "items": {"type": "number"}}
_KINDS = {"episode": "integer", "index": "integer", "source": "string", "reward": "number"}
_KINDS |= dict.fromkeys(("terminated", "truncated", "success"), "boolean") | {"latency": "number"}


def write_mcap(path: Path, spec: Spec, episodes: Iterable[Episode]) -> None:
    """Episodes follow each other on one time line from 0, since a robot's clock tells no date."""
    writers = plugins.extra("mcap.writer", "mcap", "An MCAP file", "mcap")
    module, package = "foxglove_schemas_protobuf.CompressedImage_pb2", "foxglove-schemas-protobuf"
    picture = plugins.extra(module, "mcap", "An MCAP file", package).CompressedImage
    with path.open("wb") as file:
        writer = writers.Writer(file)
        writer.start()
        writer.add_metadata("robolearn", {"spec": json.dumps(spec.to_json())})
        files = _descriptors(picture.DESCRIPTOR.file).SerializeToString()
        schema = writer.register_schema(picture.DESCRIPTOR.full_name, "protobuf", files)
        cameras = {
            n: writer.register_channel(f"/camera/{n}", "protobuf", schema) for n in spec.cameras
        }
        schema = writer.register_schema("robolearn.Step", "jsonschema", _schema(spec))
        steps, now = writer.register_channel("/step", "json", schema), 0
        for number, episode in enumerate(episodes, 1):
            for step in episode:
                now += round(1e9 * spec.period) * (1 + step.skipped_ticks)
                writer.add_message(steps, now, _figures(spec, step, number), now)
                for name, channel in cameras.items():
                    frame = picture(
                        frame_id=name, format="jpeg", data=_jpeg(step.observation[name])
                    )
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
    seen = {name: _NUMBERS for name in spec.observations if name not in spec.cameras}
    fields: dict[str, Any] = {name: {"type": kind} for name, kind in _KINDS.items()}
    fields |= {"observation": {"type": "object", "properties": seen}, "applied": _NUMBERS}
    return json.dumps({"type": "object", "properties": fields}).encode()


def _figures(spec: Spec, step: Step, episode: int) -> bytes:
    seen = {name: v.tolist() for name, v in step.observation.items() if name not in spec.cameras}
    figures = {name: getattr(step, name) for name in _KINDS} | {"episode": episode}
    figures |= {"observation": seen, "source": step.source.name.lower() if step.index else None}
    figures["applied"] = None if step.applied is None else step.applied.tolist()
    return json.dumps(
        {name: value for name, value in figures.items() if value is not None}
    ).encode()


def _jpeg(frame: Array) -> bytes:
    file = io.BytesIO()
    as_image(frame).save(file, "JPEG", quality=92)
    return file.getvalue()
