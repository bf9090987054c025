"""Converts between protobuf messages and the package's own types, checking all that comes in.

Parsing a message proves little: an empty or truncated one parses, and so does NaN.
"""

from __future__ import annotations

import io
import math
from dataclasses import replace
from typing import TypeVar

import numpy as np
import PIL.Image
from google.protobuf.message import DecodeError, Message
from PIL.JpegImagePlugin import JpegImageFile

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.spec import (
    Array,
    Box,
    Crop,
    Discrete,
    Image,
    JointFrame,
    Provenance,
    Space,
    Spec,
    conform,
)
from robolearn.core.step import MAX_REWARD, Behaviour, Features, Source, Step
from robolearn.wire.v1 import learner_pb2
from robolearn.wire.v1 import robot_pb2 as pb

PROTOCOL_VERSION = 1

_DTYPES = {
    np.dtype("u1"): pb.Tensor.DTYPE_UINT8,
    np.dtype("<f4"): pb.Tensor.DTYPE_FLOAT32,
    np.dtype("<i8"): pb.Tensor.DTYPE_INT64,
}
_SOURCES = {0: Source.POLICY} | {source.value: source for source in Source}
_RAW, _JPEG = pb.Tensor.ENCODING_RAW, pb.Tensor.ENCODING_JPEG
_SEE_PROTOCOL = "Send what robot.proto describes"

M = TypeVar("M", bound=Message)


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError) as error:
        cause = f"A message of {len(data)} bytes is not a {kind.__name__}"
        raise InputError(cause, _SEE_PROTOCOL) from error


def check_version(version: int) -> None:
    if version != PROTOCOL_VERSION:
        raise InputError(
            f"protocol_version is {version}, not {PROTOCOL_VERSION}",
            "Set it to 1, or upgrade the older side",
        )


def encode_refusal(code: pb.Refusal.Code, error: RobolearnError) -> pb.Refusal:
    return pb.Refusal(code=code, cause=error.cause[:1000], remedy=error.remedy)


def encode_tensor(array: Array, tensor: pb.Tensor | None = None) -> pb.Tensor:
    tensor = pb.Tensor() if tensor is None else tensor
    tensor.dtype, tensor.data = _DTYPES[array.dtype], array.tobytes()
    tensor.shape.extend(array.shape)
    return tensor


def decode_tensor(label: str, space: Space, tensor: pb.Tensor) -> Array:
    """Return `tensor` as a member of `space`. Its size is checked before anything is allocated."""
    if (shape := tuple(tensor.shape[:8])) != space.shape:
        raise InputError(f"{label} has the shape {shape}, not {space.shape}", _SEE_PROTOCOL)
    if tensor.dtype != _DTYPES[space.dtype]:
        raise InputError(f"{label} does not have the dtype {space.dtype}", _SEE_PROTOCOL)
    data = tensor.data
    if tensor.encoding == _JPEG and isinstance(space, Image):
        return _decode_jpeg(label, space, data)
    size = math.prod(shape) * space.dtype.itemsize
    if tensor.encoding != _RAW or len(data) != size:
        raise InputError(f"{label} does not hold {size} raw bytes", _SEE_PROTOCOL)
    array = np.frombuffer(data, space.dtype).reshape(shape)
    if isinstance(space, Box) and math.isfinite(sum(array.tolist())):  # the usual case, quickly
        return array.copy()
    return array if isinstance(space, Image) else conform(label, space, array)


def compress_images(step: pb.Step, quality: int) -> None:
    """Replace the raw images of a valid step with JPEG."""
    for tensor in step.observation.values():
        if tensor.dtype == pb.Tensor.DTYPE_UINT8 and tensor.encoding == _RAW:
            height, width, channels = tensor.shape
            image = PIL.Image.frombytes(
                "RGB" if channels == 3 else "L", (width, height), tensor.data
            )
            file = io.BytesIO()
            image.save(file, "JPEG", quality=quality, subsampling=0)  # small targets keep colour
            tensor.encoding, tensor.data = _JPEG, file.getvalue()


def _decode_jpeg(label: str, space: Image, data: bytes) -> Array:
    try:
        image = JpegImageFile(io.BytesIO(data))
        if (image.height, image.width, len(image.getbands())) != space.shape:
            raise InputError(f"{label} is a JPEG of another shape", _SEE_PROTOCOL)
        return np.asarray(image).reshape(space.shape)
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{label} is not a readable JPEG", _SEE_PROTOCOL) from error


def encode_spec(spec: Spec) -> pb.Spec:
    return pb.Spec(
        observations={name: _encode_space(space) for name, space in spec.observations.items()},
        action=_encode_space(spec.action),
        period=spec.period,
        simulated=spec.simulated,
        provenance=_encode_provenance(spec.provenance),
    )


def decode_spec(spec: pb.Spec) -> Spec:
    observations = {
        name: _decode_space(f"observations.{name}", space)
        for name, space in spec.observations.items()
    }
    action = _decode_space("action", spec.action)
    if isinstance(action, Image):
        raise InputError("The spec's action is an image", "Declare a box or a discrete space")
    provenance = _decode_provenance(spec.provenance)
    return Spec(observations, action, spec.period, spec.simulated, provenance)


def _encode_provenance(provenance: Provenance) -> pb.Provenance | None:
    if provenance == Provenance():
        return None
    return pb.Provenance(
        joints={n: pb.Provenance.JointFrame(**j._asdict()) for n, j in provenance.joints.items()},
        cameras={n: pb.Provenance.Crop(**c._asdict()) for n, c in provenance.cameras.items()},
        reward=provenance.reward,
        accepted=provenance.accepted,
    )


def _decode_provenance(message: pb.Provenance) -> Provenance:
    joints = {name: JointFrame(each.zero, each.scale) for name, each in message.joints.items()}
    crops = {name: Crop(c.left, c.top, c.width, c.height) for name, c in message.cameras.items()}
    if not math.isfinite(sum(map(sum, [*joints.values(), *crops.values()]))):
        raise InputError("The spec's provenance holds NaN or infinity", _SEE_PROTOCOL)
    return Provenance(joints, crops, dict(message.reward), list(message.accepted))


def _encode_space(space: Space) -> pb.Space:
    match space:
        case Image(height, width, channels):
            return pb.Space(image=pb.Image(height=height, width=width, channels=channels))
        case Box(low, high, units, names):
            return pb.Space(box=pb.Box(low=low, high=high, units=units, names=names))
        case Discrete(counts, names):
            return pb.Space(discrete=pb.Discrete(counts=counts, names=names))


def _decode_space(label: str, space: pb.Space) -> Space:
    match space.WhichOneof("kind"):
        case "image":
            return Image(space.image.height, space.image.width, space.image.channels)
        case "box":
            box = space.box
            return Box(list(box.low), list(box.high), box.units, list(box.names))
        case "discrete":
            return Discrete(list(space.discrete.counts), list(space.discrete.names))
    raise InputError(f"The spec's {label} is missing or of an unknown kind", _SEE_PROTOCOL)


def encode_step(step: Step, message: pb.Step | None = None) -> pb.Step:
    """Fill in `message`, if given. Passing one message to another's constructor would copy it."""
    message = pb.Step() if message is None else message
    message.episode, message.index = step.episode, step.index
    for name, value in step.observation.items():
        encode_tensor(value, message.observation[name])
    if step.applied is not None:
        encode_tensor(step.applied, message.applied)
    message.source = step.source  # type: ignore[assignment]  # the numbers are the same
    message.reward, message.partial = step.reward, step.partial
    message.terminated, message.truncated = step.terminated, step.truncated
    message.capture_time, message.applied_time = step.capture_time, step.applied_time
    message.latency, message.skipped_ticks = step.latency, step.skipped_ticks
    message.end_reason = step.end_reason
    if step.success is not None:
        message.success = step.success
    return message


def decode_step(spec: Spec, step: pb.Step, behaviour: Behaviour | None = None) -> Step:
    tensors = step.observation
    if set(tensors) != spec.observations.keys():
        raise InputError(
            f"The step's observation holds {sorted(tensors)[:16]}, not {list(spec.observations)}",
            _SEE_PROTOCOL,
        )
    if not abs(step.reward) <= MAX_REWARD:
        raise InputError(f"The step's reward is {step.reward}", "Send one within ±1e9")
    if not math.isfinite(step.capture_time + step.applied_time + step.latency):
        raise InputError("The step's times are not finite", "Send seconds, or leave them out")
    if (source := _SOURCES.get(step.source)) is None:
        raise InputError(f"The step's source is {step.source}", _SEE_PROTOCOL)
    applied = None
    if step.index:
        applied = decode_tensor("The applied action", spec.action, step.applied)
    return Step(
        episode=step.episode,
        index=step.index,
        observation={
            name: decode_tensor(f"Observation '{name}'", space, tensors[name])
            for name, space in spec.observations.items()
        },
        applied=applied,
        source=source,
        reward=step.reward,
        terminated=step.terminated,
        truncated=step.truncated,
        skipped_ticks=step.skipped_ticks,
        capture_time=step.capture_time,
        applied_time=step.applied_time,
        latency=step.latency,
        partial=step.partial,
        behaviour=behaviour,
        success=step.success if step.HasField("success") else None,
        end_reason=step.end_reason[:200],
    )


def encode_behaviour(behaviour: Behaviour) -> learner_pb2.Behaviour:
    return learner_pb2.Behaviour(
        sample=encode_tensor(behaviour.sample),
        log_prob=behaviour.log_prob,
        distribution=encode_tensor(behaviour.distribution),
        memory=encode_tensor(behaviour.memory) if behaviour.memory.size else None,
        updates=behaviour.updates,
    )


def encode_features(features: Features) -> learner_pb2.Features:
    return learner_pb2.Features(encoder=features.encoder, values=encode_tensor(features.values))


def decode_record(spec: Spec, record: learner_pb2.Record) -> Step:
    """Decode a stored step. An invalid behaviour or invalid features are left out of it."""
    step = decode_step(spec, record.step, _decode_behaviour(spec.action, record.behaviour))
    if not record.HasField("features"):
        return step
    data = record.features.values.data
    values = np.frombuffer(data, "<f4", len(data) // 4)
    is_finite = np.isfinite(values).all()
    return replace(step, features=Features(record.features.encoder, values)) if is_finite else step


def _decode_behaviour(space: Box | Discrete, drawn: learner_pb2.Behaviour) -> Behaviour | None:
    if not drawn.HasField("sample"):
        return None
    try:
        sample = decode_tensor("The sample", space, drawn.sample)
        distribution = np.frombuffer(drawn.distribution.data, "<f4")
        memory = np.frombuffer(drawn.memory.data, "<f4")
    except (InputError, ValueError):
        return None
    if not math.isfinite(drawn.log_prob + sum(distribution.tolist()) + sum(memory.tolist())):
        return None
    return Behaviour(sample, drawn.log_prob, distribution, memory, min(drawn.updates, 2**62))
