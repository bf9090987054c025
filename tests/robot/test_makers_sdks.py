"""The makers' own code against the emulators, so that driver and emulator share no mistake."""

import dynamixel_sdk
import pytest
import scservo_sdk
from harness import lapse
from support import wait_for

from robolearn.robot.drivers import so101


@pytest.fixture
def connect(stack):
    def start(sdk, emulator):
        port = sdk.PortHandler(str(emulator.port))
        assert port.openPort() and port.setBaudRate(1_000_000)
        port.isPacketTimeout = lambda: False  # it would give up on a busy test machine
        stack.callback(port.closePort)
        return port

    return start


def value(result):
    found, failure, error = result
    assert (failure, error) == (0, 0)
    return found


def test_feetech_reads_and_moves_the_so101(emulate, connect):
    emulator = emulate("so101")
    sdk, motors = scservo_sdk.sms_sts(connect(scservo_sdk, emulator)), emulator.device.motors
    assert [value(sdk.ping(id_)) for id_ in range(1, 7)] == [777] * 6
    assert value(sdk.ReadPos(2)) == round(2047 - 30 * 4096 / 360)
    assert sdk.scs_tohost(value(sdk.read2ByteTxRx(1, scservo_sdk.SMS_STS_OFS_L)), 11) == -147

    assert sdk.WritePosEx(1, 1535, 1000, 0) == (0, 0)
    assert sdk.write1ByteTxRx(1, scservo_sdk.SMS_STS_TORQUE_ENABLE, 1) == (0, 0)
    wait_for(lambda: value(sdk.ReadSpeed(1)) == -1000)
    wait_for(lambda: value(sdk.ReadPos(1)) == 1535)
    assert motors[0].position == pytest.approx(-45, abs=0.1)

    group = scservo_sdk.GroupSyncRead(sdk, scservo_sdk.SMS_STS_PRESENT_POSITION_L, 2)
    for id_ in (1, 3):
        assert sdk.SyncWritePosEx(id_, 2200, 0, 0) and group.addParam(id_)
    assert sdk.groupSyncWrite.txPacket() == 0
    sdk.write1ByteTxRx(3, scservo_sdk.SMS_STS_TORQUE_ENABLE, 1)
    wait_for(lambda: group.txRxPacket() == 0 and group.getData(1, 56, 2) == 2200)
    assert group.getData(3, 56, 2) == 2200

    emulator.switch(overloaded=[4])
    assert "Overload" in sdk.getRxPacketError(sdk.ReadPos(4)[2])


def test_the_feetech_registers_are_where_the_sdk_has_them():
    names = {"MODEL": "MODEL_L", "OFFSET": "OFS_L", "MODE": "MODE", "TORQUE": "TORQUE_ENABLE"}
    names |= {"MIN_POSITION": "MIN_ANGLE_LIMIT_L", "MAX_POSITION": "MAX_ANGLE_LIMIT_L"}
    names |= {"GOAL": "GOAL_POSITION_L", "LOCK": "LOCK", "LOAD": "PRESENT_LOAD_L"}
    for ours, theirs in names.items():
        assert getattr(so101, ours).address == getattr(scservo_sdk, f"SMS_STS_{theirs}")


def test_robotis_reads_and_moves_the_dynamixels(emulate, connect):
    """The addresses are the manual's: the SDK has none."""
    emulator, sdk = emulate("dynamixel"), dynamixel_sdk.PacketHandler(2.0)
    port, motors = connect(dynamixel_sdk, emulator), emulator.device.motors
    assert value(sdk.ping(port, 1)) == 1020
    assert value(sdk.read1ByteTxRx(port, 1, 146)) == 30

    goals = dynamixel_sdk.GroupSyncWrite(port, sdk, 116, 4)
    positions = dynamixel_sdk.GroupSyncRead(port, sdk, 132, 4)
    for id_, goal in ((1, 2560), (2, 1536)):
        assert sdk.write1ByteTxRx(port, id_, 64, 1) == (0, 0)
        assert goals.addParam(id_, list(goal.to_bytes(4, "little"))) and positions.addParam(id_)
    assert goals.txPacket() == 0
    wait_for(lambda: positions.txRxPacket() == 0 and positions.getData(2, 132, 4) == 1536)
    assert [motor.position for motor in motors] == pytest.approx([45, -45], abs=0.1)

    assert sdk.write1ByteTxRx(port, 1, 11, 1) == (0, 7)  # not with the torque on
    for address, setting in ((64, 0), (11, 1), (64, 1)):
        assert sdk.write1ByteTxRx(port, 1, address, setting) == (0, 0)
    assert sdk.write4ByteTxRx(port, 1, 104, -50 % 2**32) == (0, 0)
    wait_for(lambda: value(sdk.read4ByteTxRx(port, 1, 128)) == -50 % 2**32)
    assert motors[0].speed == pytest.approx(-50 * 0.229 * 6)

    assert sdk.write1ByteTxRx(port, 1, 98, 5) == (0, 0)
    lapse(emulator, 0.2)
    assert (motors[0].speed, value(sdk.read1ByteTxRx(port, 1, 98))) == (0, 255)
    assert sdk.write4ByteTxRx(port, 1, 104, 10) == (0, 4)

    emulator.switch(overloaded=[2])
    assert sdk.read1ByteTxRx(port, 2, 70) == (0x20, 0, 0x80)
