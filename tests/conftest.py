import gc
import os
import shutil
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import cv2
import pytest
from harness import LoopHarness, Webcam
from hypothesis import settings
from support import Processes

from robolearn.core.process import Shutdown
from robolearn.data.policy_store import STORE_VARIABLE
from robolearn.robot.driver import Driver
from robolearn.robot.settings import DriverSettings
from robolearn.testing.emulator import Emulator, EmulatorSettings
from robolearn.wire.endpoint import RUNTIME_VARIABLE

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and its threads spin
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job hands down SIG_IGN
settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")
# Without cached bytecode, each of the hundreds of child processes compiles robolearn anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the imported libraries out of garbage collections, which would stall real-time tests."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def private_sockets(monkeypatch, request):
    """A test must never reach a real robot, or a stored policy, of the person running it."""
    folder = tempfile.mkdtemp(prefix="rl-", dir="/tmp")
    monkeypatch.setenv(RUNTIME_VARIABLE, folder)
    for importable in (Path(__file__).parent, request.path.parent):  # for the processes it starts
        monkeypatch.setenv("PYTHONPATH", str(importable), prepend=os.pathsep)
    monkeypatch.setenv(STORE_VARIABLE, f"{folder}/policies")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    yield Path(folder)
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def processes(tmp_path):
    started = Processes(tmp_path)
    yield started
    started.kill_all()


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Return the names of the robot's methods that have been called so far, in order."""
    (call_log := tmp_path / "call_log").touch()
    monkeypatch.setenv("ROBOT_CALL_LOG", str(call_log))
    return lambda: [line.split()[0] for line in call_log.read_text().splitlines() if line]


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a command in this process, and return its exit code, output and error output."""
    from robolearn.cli.main import main

    monkeypatch.setattr(Shutdown, "on_signals", lambda self: self)

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def train_here(cli, tmp_path, monkeypatch):
    """Run `robolearn train` to its end in tmp_path, and return all that it printed.

    The services are real processes. Their supervisor is this one, because a new one would spend
    seconds on importing torch, only to check the algorithm's flags.
    """
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        shutdown = Shutdown()
        monkeypatch.setattr(Shutdown, "on_signals", lambda self: shutdown)
        (time_limit := threading.Timer(180, shutdown.request)).start()
        try:
            found, output, errors = cli("train", *arguments)
            assert not time_limit.finished.is_set(), f"it took too long: {output}"
        finally:
            time_limit.cancel()
        assert found == code and "Traceback" not in output + errors, output + errors
        return output + errors

    return run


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
def harness(stack):
    """Start the real control loop on a robot. It is not armed yet."""

    def start(emulator=None, policy=0.0, **settings):
        values = (emulator.settings if emulator else {}) | settings
        return stack.enter_context(closing(LoopHarness(DriverSettings.parse(values), policy)))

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
