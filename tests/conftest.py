import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from support import Processes

from robolearn.data.store import STORE_VARIABLE
from robolearn.wire.endpoint import RUNTIME_VARIABLE

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and its threads spin
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job hands down SIG_IGN
settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def private_sockets(monkeypatch):
    """A test must never reach a real robot, or a stored policy, of the person running it."""
    folder = tempfile.mkdtemp(prefix="rl-", dir="/tmp")
    monkeypatch.setenv(RUNTIME_VARIABLE, folder)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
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
def cli(capsys, monkeypatch):
    """Run a command in this process, and return its exit code, output and error output."""
    from robolearn.cli.main import main
    from robolearn.core.process import Shutdown

    monkeypatch.setattr(Shutdown, "on_signals", lambda self: self)

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run
