"""The makers' own examples, byte for byte, and parsers under abuse."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robolearn.robot.drivers import create2, dynamixel, serial_robot, so101
from robolearn.robot.drivers.dynamixel import DynamixelBus, DynamixelFramer
from robolearn.robot.drivers.serial_port import Packet
from robolearn.robot.drivers.servo_bus import Register
from robolearn.robot.drivers.so101 import FeetechBus, FeetechFramer
from robolearn.testing.devices.create2 import Create2
from robolearn.testing.devices.dynamixel import Dynamixel
from robolearn.testing.devices.servos import TICK
from robolearn.testing.devices.so101 import So101
from robolearn.testing.emulator import EmulatorSettings

H = bytes.fromhex
FEETECH_MOVE = 2048 | 1000 << 32  # a goal, no time and a speed, as one register of six bytes


def write(bus, id_, register, value):
    address = register.address.to_bytes(bus.width, "little")
    return bus.encode(Packet(id_, 3, address + bus.pack(register, value)))


@pytest.mark.parametrize(
    ("made", "printed"),
    [
        (FeetechBus.encode(Packet(1, 1)), "FF FF 01 02 01 FB"),
        (FeetechBus.encode(Packet(1, 2, bytes(so101.POSITION[:2]))), "FF FF 01 04 02 38 02 BE"),
        (
            write(FeetechBus, 1, Register(so101.GOAL.address, 6), FEETECH_MOVE),
            "FF FF 01 09 03 2A 00 08 00 00 E8 03 D5",
        ),
        (
            FeetechBus.sync_write(Register(42, 6), dict.fromkeys([1, 2, 3, 4], FEETECH_MOVE)),
            "FF FF FE 20 83 2A 06 01 00 08 00 00 E8 03 02 00 08 00 00 E8 03"
            " 03 00 08 00 00 E8 03 04 00 08 00 00 E8 03 58",
        ),
        (FeetechBus.sync_read(so101.STATE, bytes([1, 2])), "FF FF FE 06 82 38 08 01 02 36"),
        (
            FeetechBus.sync_read(so101.POSITION, bytes(range(1, 7))),
            "FF FF FE 0A 82 38 02 01 02 03 04 05 06 26",
        ),
        (write(FeetechBus, 1, so101.TORQUE, 0), "FF FF 01 04 03 28 00 CF"),
        (write(FeetechBus, 1, so101.OFFSET, -100), "FF FF 01 05 03 1F 64 08 6B"),
        (DynamixelBus.encode(Packet(1, 1)), "FF FF FD 00 01 03 00 01 19 4E"),
        (
            DynamixelBus.encode(Packet(1, 2, H("84 00 04 00"))),
            "FF FF FD 00 01 07 00 02 84 00 04 00 1D 15",
        ),
        (
            write(DynamixelBus, 1, dynamixel.GOAL_POSITION, 512),
            "FF FF FD 00 01 09 00 03 74 00 00 02 00 00 CA 89",
        ),
        (
            DynamixelBus.sync_read(dynamixel.POSITION, bytes([1, 2])),
            "FF FF FD 00 FE 09 00 82 84 00 04 00 01 02 CE FA",
        ),
        (
            DynamixelBus.sync_write(dynamixel.GOAL_POSITION, {1: 150, 2: 170}),
            "FF FF FD 00 FE 11 00 83 74 00 04 00 01 96 00 00 00 02 AA 00 00 00 82 87",
        ),
        (write(DynamixelBus, 1, dynamixel.WATCHDOG, 5), "FF FF FD 00 01 06 00 03 62 00 05 68 E4"),
        (
            write(DynamixelBus, 1, dynamixel.GOAL_POSITION, -131073),
            "FF FF FD 00 01 0A 00 03 74 00 FF FF FD FD FF 23 E5",
        ),
        (create2.encode_wheels(left=-200, right=200), bytes([145, 0, 200, 255, 56]).hex()),
        (create2.encode_stream([29, 13]), bytes([148, 2, 29, 13]).hex()),
        (serial_robot.encode(Packet(7, serial_robot.READ)), "52 4C 00 07 03 68 65"),
    ],
)
def test_requests(made, printed):
    assert made == H(printed)


@pytest.mark.parametrize(
    ("bus", "printed", "id_", "error", "data"),
    [
        (FeetechBus, "FF FF 01 02 00 FC", 1, 0, ""),
        (FeetechBus, "FF FF 01 04 00 18 05 DD", 1, 0, "18 05"),
        (FeetechBus, "FF FF 01 0A 00 00 08 00 00 00 00 79 1E 55", 1, 0, "00 08 00 00 00 00 79 1E"),
        (FeetechBus, "FF FF 02 0A 00 FF 07 00 00 00 00 77 23 53", 2, 0, "FF 07 00 00 00 00 77 23"),
        (FeetechBus, "FF FF 01 04 20 FF 07 D4", 1, 0x20, "FF 07"),
        (DynamixelBus, "FF FF FD 00 01 07 00 55 00 06 04 26 65 5D", 1, 0, "06 04 26"),
        (DynamixelBus, "FF FF FD 00 01 08 00 55 00 A6 00 00 00 8C C0", 1, 0, "A6 00 00 00"),
        (DynamixelBus, "FF FF FD 00 01 04 00 55 00 A1 0C", 1, 0, ""),
        (DynamixelBus, "FF FF FD 00 02 08 00 55 00 1F 08 00 00 BA BE", 2, 0, "1F 08 00 00"),
        (DynamixelBus, "FF FF FD 00 01 09 00 55 00 FF FF FD FD FF DA 9E", 1, 0, "FF FF FD FF"),
    ],
)
def test_replies(bus, printed, id_, error, data):
    [packet] = bus.framer().feed(H(printed))
    assert (packet.id, *bus.reply(packet)) == (id_, error, H(data))
    assert bus.encode(packet) == H(printed)


@pytest.mark.parametrize(
    ("bus", "register", "data", "value"),
    [
        (FeetechBus, so101.POSITION, "18 05", 1304),
        (FeetechBus, so101.GOAL, "05 80", -5),
        (FeetechBus, so101.OFFSET, "64 08", -100),
        (FeetechBus, so101.LOAD, "2C 05", -300),
        (DynamixelBus, dynamixel.POSITION, "1F 08 00 00", 2079),
        (DynamixelBus, dynamixel.POSITION, "FF FF FD FF", -131073),
        (DynamixelBus, dynamixel.WATCHDOG, "FF", -1),
    ],
)
def test_signs(bus, register, data, value):
    assert (bus.unpack(register, H(data)), bus.pack(register, value)) == (value, H(data))


def test_the_dynamixel_crc():
    assert dynamixel.crc16(b"123456789") == 0xFEE8


def test_a_creates_frame_sums_to_zero_with_its_header():
    [frame] = create2.StreamFramer().feed(bytes([19, 5, 29, 2, 25, 13, 0, 163]))
    assert create2.decode_sensors(frame.data) == {29: 537, 13: 0}
    assert not create2.StreamFramer().feed(bytes([19, 5, 29, 2, 25, 13, 0, 182]), ended=True)


def test_the_emulators_answer_as_the_manuals_print():
    arm, servos = So101(EmulatorSettings()), Dynamixel(EmulatorSettings())
    arm.motors[0].position, servos.motors[0].position = (1304 - 2047) * TICK, (166 - 2048) * TICK
    for device, request, reply in [
        (arm, "FF FF 01 02 01 FB", "FF FF 01 02 00 FC"),
        (arm, "FF FF 01 04 02 38 02 BE", "FF FF 01 04 00 18 05 DD"),
        (
            servos,
            "FF FF FD 00 01 07 00 02 84 00 04 00 1D 15",
            "FF FF FD 00 01 08 00 55 00 A6 00 00 00 8C C0",
        ),
        (
            servos,
            "FF FF FD 00 01 09 00 03 74 00 00 02 00 00 CA 89",
            "FF FF FD 00 01 04 00 55 00 A1 0C",
        ),
    ]:
        assert device.receive(H(request)) == [H(reply)]


def test_the_emulated_create_obeys_the_manuals_commands():
    create = Create2(EmulatorSettings())
    create.receive(bytes([128, 145, 0, 200, 255, 56]))
    assert create.goals == [0, 0]  # not in passive mode
    create.receive(bytes([131, 145, 0, 200, 255, 56]))
    assert create.goals == [-200, 200]
    create.receive(bytes([137, 255, 56, 1, 244, 148, 2, 29, 13]))
    assert create.goals == [-153, -247]  # -200 mm/s on a radius of 500 mm, with wheels 235 mm apart
    assert create.advance(0.015) == [bytes([19, 5, 29, 0, 0, 13, 0, 190])]


def _stream_frame(packet):
    frame = bytes([19, len(packet.data)]) + packet.data
    return frame + bytes([-sum(frame) % 256])


BYTE = st.sampled_from(b"\xff\xff\xfd\x00\x13RL") | st.integers(0, 255)  # often a header's
DATA = st.lists(BYTE, min_size=2, max_size=24).map(bytes)
SERVO_PACKETS = st.builds(Packet, st.integers(0, 254), st.integers(0, 255), DATA)
PROTOCOLS = pytest.mark.parametrize(
    ("framer", "encode", "packets"),
    [
        (FeetechFramer, FeetechBus.encode, SERVO_PACKETS),
        (DynamixelFramer, DynamixelBus.encode, SERVO_PACKETS),
        (serial_robot.SerialRobotFramer, serial_robot.encode, SERVO_PACKETS),
        (create2.StreamFramer, _stream_frame, st.builds(Packet, st.just(0), st.just(19), DATA)),
    ],
    ids=["feetech", "dynamixel", "serial", "create2"],
)


def parsed(framer, stream, draw):
    cuts = sorted(draw(st.lists(st.integers(0, len(stream)), max_size=12)))
    parser, ends = framer(), zip([0, *cuts], [*cuts, len(stream)], strict=True)
    return [p for a, b in ends for p in parser.feed(stream[a:b])] + parser.feed(b"", ended=True)


@PROTOCOLS
@given(data=st.data())
def test_packets_survive_any_splitting(framer, encode, packets, data):
    sent = data.draw(st.lists(packets, max_size=6))
    assert parsed(framer, b"".join(map(encode, sent)), data.draw) == sent


@PROTOCOLS
@given(data=st.data())
def test_damage_and_junk_cost_no_other_packet(framer, encode, packets, data):
    """Unless they pass a checksum themselves, as one in 256 does where that has eight bits."""
    before, victim, after = (data.draw(packets) for _ in range(3))
    damaged = bytearray(encode(victim))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    middle = data.draw(st.sampled_from([damaged, encode(victim)[:-1], data.draw(DATA)]))
    stream = encode(before) + middle + encode(after)
    found = parsed(framer, stream, data.draw)
    assert found[0] == before
    assert all(encode(packet) in stream for packet in found)
    assert found[-1] == after or (len(found) > 1 and found[1] != after)


@pytest.mark.parametrize("kind", [So101, Dynamixel, Create2])
@given(packets=st.lists(st.tuples(st.sampled_from([1, 2, 254]), BYTE, DATA), max_size=8))
def test_no_request_crashes_an_emulator(kind, packets):
    device = kind(EmulatorSettings())
    for id_, code, data in packets:
        for each in (code, 2, 3, 0x82, 0x83):
            packet = Packet(id_, each, data)
            device.receive(FeetechBus.encode(packet) + DynamixelBus.encode(packet) + b"\x80" + data)
            assert isinstance(device.advance(0.05), list)
