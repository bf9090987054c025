import numpy as np
import pytest
from support import make_step

from robolearn import Box, Discrete, Image, Spec
from robolearn.core.errors import InputError
from robolearn.core.step import Source, Step
from robolearn.wire import codec
from robolearn.wire.v1 import robot_pb2 as pb

SPEC = Spec(
    {
        "eye": Image(8, 16),
        "q": Box([-np.inf], [2], "rad"),
        "tool": Discrete([3, 2], ["kind", "on"]),
    },
    Box([-1], [1]),
    0.04,
    simulated=True,
)


def test_a_spec_survives_the_wire():
    assert (
        codec.decode_spec(codec.parse(pb.Spec, codec.encode_spec(SPEC).SerializeToString())) == SPEC
    )


def test_a_step_has_the_bytes_that_the_proto_file_promises():
    """Worked out by hand from robot.proto. A change here breaks every client in the field."""
    expected = bytes.fromhex(
        "09 0807060504030201"  # session
        "1a 32"  # step
        "08 03 10 01"  # episode, index
        "1a 10 0a 01 71 12 0b 08 02 12 01 01 22 04 0000803f"  # observation q = [1.0]
        "22 0b 08 02 12 01 01 22 04 000000bf"  # applied = [-0.5]
        "28 02"  # source: fallback
        "31 0000000000000040"  # reward 2.0
        "40 01 48 04"  # truncated, four skipped ticks
    )
    one, half = np.float32([1]), np.float32([-0.5])
    step = Step(3, 1, {"q": one}, half, Source.FALLBACK, 2.0, truncated=True, skipped_ticks=4)
    message = pb.ToServer(session=0x0102030405060708, step=codec.encode_step(step))
    assert message.SerializeToString() == expected
    spec = Spec({"q": Box([0], [1])}, Box([-1], [1]), 1.0)
    assert codec.decode_step(spec, codec.parse(pb.ToServer, expected).step) == step


def test_a_flipped_view_travels_the_right_way_up():
    image = np.arange(8 * 16 * 3).astype(np.uint8).reshape(8, 16, 3)[::-1]
    tensor = codec.encode_tensor(image)
    assert (codec.decode_tensor("eye", SPEC.observations["eye"], tensor) == image).all()


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_is_smaller_and_close(channels):
    spec = Spec({"eye": Image(90, 160, channels)}, SPEC.action, 0.04)
    step = make_step(spec, fill=200)
    step.observation["eye"][40:50, 70:80, 0] = 20
    message = codec.encode_step(step)
    raw = message.ByteSize()
    codec.compress_images(message, 90)
    decoded = codec.decode_step(spec, message).observation["eye"]
    assert message.ByteSize() < raw / 5
    assert np.abs(decoded.astype(int) - step.observation["eye"]).mean() < 1


def other_jpeg(step):
    other = codec.encode_step(make_step(Spec({"eye": Image(9, 9)}, SPEC.action, 1)))
    codec.compress_images(other, 80)
    step.observation["eye"].encoding = pb.Tensor.ENCODING_JPEG
    step.observation["eye"].data = other.observation["eye"].data


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda step: step.observation.pop("q"), "observation holds"),
        (lambda step: setattr(step, "reward", np.nan), "reward is nan"),
        (lambda step: setattr(step, "reward", 1e300), "reward"),
        (lambda step: setattr(step, "latency", np.inf), "times"),
        (lambda step: setattr(step, "source", 9), "source is 9"),
        (lambda step: step.ClearField("applied"), "applied action has the shape"),
        (lambda step: setattr(step.applied, "data", np.float32([np.inf]).tobytes()), "infinity"),
        (lambda step: setattr(step.observation["eye"], "data", b"short"), "384 raw bytes"),
        (lambda step: setattr(step.observation["q"], "dtype", 1), "dtype float32"),
        (lambda step: setattr(step.observation["eye"], "encoding", 1), "not a readable JPEG"),
        (other_jpeg, "JPEG of another shape"),
    ],
)
def test_what_parses_is_still_checked(damage, message):
    step = codec.encode_step(make_step(SPEC, index=1))
    damage(step)
    with pytest.raises(InputError, match=message):
        codec.decode_step(SPEC, step)
