from contextlib import ExitStack, closing

import cv2
import pytest
from rigs import Rig, Webcam

from robolearn.core.process import Shutdown
from robolearn.robot.driver import Driver
from robolearn.robot.settings import DriverSettings
from robolearn.testing.emulator import Emulator
from robolearn.testing.settings import EmulatorSettings


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def emulate(stack):
    """Start an emulator in a thread. Its `device` is the truth that a test compares with."""

    def start(name, **settings):
        shutdown = Shutdown()
        emulator = Emulator(name, EmulatorSettings.parse({"seed": 0, **settings}), shutdown)
        stack.enter_context(closing(emulator))
        stack.callback(shutdown.check)
        stack.callback(shutdown.spawn(emulator.run).join)
        stack.callback(shutdown.request)
        emulator.settings = {"robot": name, "port": str(emulator.port)}
        return emulator

    return start


@pytest.fixture
def open_robot(stack):
    def start(emulator=None, **settings):
        values = (emulator.settings if emulator else {}) | settings
        return stack.enter_context(closing(Driver.open(DriverSettings.parse(values))))

    return start


@pytest.fixture
def rig(stack):
    """Start the real control loop on a robot. It is not armed yet."""

    def start(emulator=None, policy=0.0, **settings):
        values = (emulator.settings if emulator else {}) | settings
        return stack.enter_context(closing(Rig(DriverSettings.parse(values), policy)))

    return start


@pytest.fixture
def video(tmp_path):
    """Write RGB frames into a lossless video file, and return its path."""

    def write(*frames, rate=30):
        path = tmp_path / f"video {len(list(tmp_path.glob('*.avi')))}.avi"
        size = frames[0].shape[1::-1]
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), rate, size)
        for frame in frames:
            writer.write(frame[..., ::-1].copy())
        writer.release()
        return str(path)

    return write


@pytest.fixture
def webcam(monkeypatch):
    """What OpenCV opens for any device."""
    webcam = Webcam()
    monkeypatch.setattr(cv2, "VideoCapture", webcam.open)
    return webcam
