"""The reference firmware, compiled for this machine, with the real driver."""

import os
import random
import shutil
import subprocess
import tty
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import wait_for

from robolearn.core.errors import Fault
from robolearn.robot.drivers import serial_robot
from robolearn.robot.drivers.serial_port import Packet

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

HERE = Path(__file__).parent
MOTORS, ANGLES, TROUBLE = [5, 6, 9, 10], [14, 15], 2


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("firmware") / "board"
    folders = (f"-I{HERE / 'arduino'}", f"-I{HERE.parents[1] / 'services/firmware'}")
    strict = ("-std=gnu++11", "-Wall", "-Wextra", "-Werror", "-fsanitize=bounds-strict")
    command = ["g++", *strict, "-fsanitize-undefined-trap-on-error", *folders, "-o", path]
    subprocess.run([*command, HERE / "arduino/board.cpp"], check=True)
    return path


@pytest.fixture
def board(program, tmp_path, stack):
    pins = np.memmap(tmp_path / "pins", np.float64, "w+", shape=16)
    pins[ANGLES] = 600, 450
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    process = stack.enter_context(subprocess.Popen([program, tmp_path / "pins"], stdin=ours))
    for callback in (process.kill, lambda: os.close(ours), lambda: os.close(theirs)):
        stack.callback(callback)
    return SimpleNamespace(pins=pins, settings={"robot": "serial", "port": os.ttyname(theirs)})


def test_it_homes_and_is_driven(board, harness):
    running = harness(board, (0.5, -2.0))
    assert running.held() and not board.pins[MOTORS].any()
    running.arm(5)
    assert running.steps[0].observation["sensors"] == pytest.approx([0, 0], abs=0.05)
    assert board.pins[MOTORS].tolist() == [127, 0, 0, 255]
    assert running.steps[-1].applied.tolist() == [0.5, -1]
    assert running.steps[-1].observation["sensors"][1] < -0.1


def test_its_time_out_is_not_fed_by_reading(board, open_robot):
    robot = open_robot(board)
    robot.engage()
    robot.apply(np.ones(2, np.float32))
    assert board.pins[MOTORS].any()
    wait_for(lambda: robot.read() and not board.pins[MOTORS].any(), 2)


def test_trouble_stops_it_and_is_told(board, harness):
    running = harness(board, 0.1, reset="none").arm()
    board.pins[TROUBLE] = 0
    assert running.held() == "stopped: the robot says: the motors are overloaded"
    assert not board.pins[MOTORS].any()
    board.pins[TROUBLE] = 1
    running.arm()


def test_it_obeys_nothing_unarmed_or_senseless(board, open_robot):
    machine = open_robot(board).hardware
    with pytest.raises(Fault, match="not armed"):
        machine._apply(np.ones(2))
    for action, message in (([1, np.nan], "not a number"), ([1], "does not know")):
        machine.engage()
        with pytest.raises(Fault, match=message):
            machine._apply(np.array(action))
    assert not board.pins[MOTORS].any()


def test_no_damaged_packet_moves_it(board, open_robot):
    robot, rng = open_robot(board), random.Random(0)
    robot.engage()
    go = serial_robot.encode(Packet(1, serial_robot.APPLY, np.ones(2, "<f4").tobytes()))
    for bit in range(8 * len(go)):
        damaged = (int.from_bytes(go) ^ 1 << bit).to_bytes(len(go))
        robot.hardware.line.port.send(damaged + bytes(rng.choices(b"RL\x08\0", k=rng.randrange(9))))
        assert robot.read().observation["sensors"] == pytest.approx([0.173, -0.12], abs=0.001)
    assert board.pins[ANGLES].tolist() == [600, 450]
