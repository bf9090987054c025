"""Helpers for tests and benchmarks that run the real services."""

import os
import signal
import socket
import subprocess
import sys
import termios
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from robolearn.core.step import Step
from robolearn.data import experience
from robolearn.data.run import ROLES, Run
from robolearn.data.status import read_status

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT / "tests/golden"


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.02)
    return result


def free_endpoint():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def status(path):
    return read_status(Run(path), exact=False)


def stored_steps(path):
    return [record.step for _, record in experience.read(Run(path).experience)]


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:  # noqa: PTH123
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def make_step(spec, episode=1, index=0, fill=0, **fields):
    observation = {name: np.full(s.shape, fill, s.dtype) for name, s in spec.observations.items()}
    applied = np.zeros(spec.action.shape, spec.action.dtype) if index else None
    return Step(episode, index, observation, **{"applied": applied, **fields})


def make_checkpoint(spec, seed=0, version=1, **tuning):
    """A checkpoint as a learner would write it, without running one."""
    import torch

    from robolearn.algos.sac_rad import SacRad, SacRadConfig
    from robolearn.data.checkpoint import Checkpoint, Manifest
    from robolearn.nets.inference import Packager, package

    torch.manual_seed(seed)
    config = SacRadConfig(**{"width": 16, "channels": 4, **tuning})
    agent = SacRad(spec, config, torch.device("cpu"))
    described = agent.policy.describe()
    manifest = Manifest(spec, "sac-rad", config.model_dump(), described, 0, 1, version)
    bare = Checkpoint(manifest, {name: t.numpy().copy() for name, t in agent.state_dict().items()})
    is_plain = not (config.pretrained or config.user_networks)  # and so exported once for all tests
    return package(bare, "it") if is_plain else Packager(agent.policy)(bare)


def run_outside(*command, folder, code=0):
    """Run a program that cannot import from this checkout, and return all that it printed."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout + result.stderr


class Process(subprocess.Popen):
    def __init__(self, command, folder, log, **options):
        self.log = log
        with log.open("wb") as output:
            super().__init__(command, cwd=folder, stdout=output, stderr=output, **options)

    @property
    def output(self):
        return self.log.read_text()

    def says(self, text):
        wait_for(lambda: text in self.output or self.poll() is not None)
        return text in self.output

    def finish(self, code=0, seconds=300):
        assert self.wait(seconds) == code, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def interrupt(self):
        self.send_signal(signal.SIGINT)
        return self.finish()


class Terminal(subprocess.Popen):
    """A `robolearn` command with a terminal of its own, and someone at the keyboard."""

    def __init__(self, *arguments):
        self._ours, theirs = os.openpty()
        os.set_blocking(self._ours, False)
        termios.tcsetwinsize(theirs, (50, 200))
        command = ["setsid", "--ctty", sys.executable, "-m", "robolearn", *map(str, arguments)]
        super().__init__(command, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        self.shown = b""

    def until(self, condition):
        def look():
            with suppress(OSError):
                self.shown += os.read(self._ours, 2**16)
            return condition()

        try:
            wait_for(look)
        except AssertionError as error:
            raise AssertionError(self.shown[-3000:].decode(errors="replace")) from error

    def answer(self, text, keys):
        self.until(lambda: text.encode() in self.shown)
        os.write(self._ours, keys.encode())

    def __exit__(self, *_):
        self.kill()
        self.wait()
        os.close(self._ours)


class Processes:
    """Starts `robolearn` commands in a folder, and leaves none behind."""

    def __init__(self, folder):
        self._folder, self._started = folder, []

    def start(self, *arguments, prefix=(), folder=None, python=sys.executable, **options):
        command = [*prefix, python, "-m", "robolearn", *map(str, arguments)]
        return self._launch(command, folder, **options)

    def python(self, script):
        return self._launch([sys.executable, "-c", script])

    def _launch(self, command, folder=None, **options):
        log = self._folder / f"output-{len(self._started)}.txt"
        self._started.append(Process(command, folder or self._folder, log, **options))
        return self._started[-1]

    def run(self, *arguments, code=0, **options):
        return self.start(*arguments, **options).finish(code)

    def kill_all(self):
        for process in self._started:
            process.kill()
            process.wait()
        for live in self._folder.glob("**/live"):
            for role in ROLES:
                if pid := Run(live.parent).lock(role).holder():
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
