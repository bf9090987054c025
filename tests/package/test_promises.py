"""A program that was written against a release keeps working."""

import pytest
from google.protobuf import text_format
from support import ROOT
from surface import promised, surface

from robolearn.wire.v1 import control_pb2, learner_pb2, robot_pb2

WIRE = (ROOT / "tests/golden" / "wire-1.txt").read_text().split("\n\n")
MESSAGES = {**vars(robot_pb2), **vars(learner_pb2), **vars(control_pb2)}


def test_no_name_flag_or_field_is_taken_back_or_added_unawares():
    now = surface()
    assert not promised() - now, "released programs may depend on these"
    assert not now - promised(), "these would be promised for ever; if so, run `make surface`"


@pytest.mark.parametrize("entry", WIRE, ids=lambda entry: entry.split()[0])
def test_each_message_keeps_its_bytes(entry):
    kind, text, digits = entry.strip().splitlines()
    message = text_format.Parse(text, MESSAGES[kind]())
    assert MESSAGES[kind].FromString(bytes.fromhex(digits)) == message
    assert message.SerializeToString(deterministic=True).hex() == digits
