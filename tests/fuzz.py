"""Malformed and out-of-order messages, for a server that the test itself has started."""

import numpy as np
from support import make_step

from robolearn.wire import codec
from robolearn.wire.v1 import robot_pb2 as pb

SESSIONS = (0, 9001, 9002, 9003)
ODD_NUMBERS = (0, 1, 2, 3, 7, 255, 2**31 - 1)
ODD_FLOATS = (0.0, -1.0, 1e-320, 3e38, 1e300, float("inf"), float("nan"))


def hostile_messages(spec, count, seed):
    """Yield lists of frames: noise, damaged bytes, well-formed nonsense, and steps out of order."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        message = pb.ToServer(session=SESSIONS[rng.integers(len(SESSIONS))])
        if rng.random() < 0.2:
            message.hello.CopyFrom(pb.Hello(protocol_version=1, spec=codec.encode_spec(spec)))
        else:
            step = make_step(spec, int(rng.integers(50)), int(rng.integers(50)))
            message.step.CopyFrom(codec.encode_step(step))
        kind = rng.integers(6)
        if kind == 0:
            _spoil_a_field(message, rng)
        data = bytearray(message.SerializeToString())
        if kind == 1:
            data = rng.bytes(rng.integers(100))
        elif kind == 2:
            data = data[: rng.integers(len(data))]
        elif kind == 3:
            data[rng.integers(len(data))] = rng.integers(256)
        yield [b"", data] if kind == 4 and rng.random() < 0.2 else [data]
        if message.HasField("step") and rng.random() < 0.02:
            yield [pb.ToServer(session=message.session, goodbye={}).SerializeToString()]


def _spoil_a_field(message, rng):
    fields = message.ListFields() or [(None, None)]
    field, value = fields[rng.integers(len(fields))]
    if field is None or field.name == "session":
        return
    if hasattr(value, "values"):
        _spoil_a_field(list(value.values())[rng.integers(len(value))], rng)
    elif hasattr(value, "ListFields"):
        _spoil_a_field(value, rng)
    elif hasattr(value, "append"):
        value.append(ODD_NUMBERS[rng.integers(len(ODD_NUMBERS))])
    elif isinstance(value, float):
        setattr(message, field.name, ODD_FLOATS[rng.integers(len(ODD_FLOATS))])
    elif isinstance(value, bytes):
        setattr(message, field.name, b"\xff" * (len(value) + rng.integers(2)))
    elif type(value) is int:
        setattr(message, field.name, ODD_NUMBERS[rng.integers(len(ODD_NUMBERS))])
