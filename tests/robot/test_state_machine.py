"""Commands, kills, freezes and restarts in a seeded order, against the real processes.

The test keeps its own account of whether the robot is armed, and holds the robot's log against it.
Try other orders with STATE_MACHINE_SEEDS="1 2 3".
"""

import itertools
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support import is_alive, status, wait_for

from robolearn.data.run import Run
from robolearn.wire import control

SEEDS = os.environ.get("STATE_MACHINE_SEEDS", "0").split()
FLAGS = ("--robot", "robots:Hardware", "--algo", "a3c", "--width", 8, "--dashboard", "off")
TO_NOTICE = 1.7  # seconds: one of silence, and the rest for a busy machine
FREEZE = 0.6  # seconds, which is longer than the stalls that the interlock tolerates
TO_SHOW = 0.3  # seconds in which a robot that was going to move would


class Session:
    def __init__(self, processes, folder, rng):
        self.processes, self.run, self.rng = processes, folder / "run", rng
        self.call_log, self.history = folder / "call_log", []
        self.is_armed, self.moves_allowed = False, 0

    def moves(self):
        calls = [line.partition(" ")[0] for line in self.call_log.read_text().splitlines()]
        return calls.count("apply") + calls.count("reset")

    def check(self):
        if not self.is_armed:
            assert self.moves() <= self.moves_allowed, f"it moved unarmed after {self.history}"

    def disarm(self):
        """One move may be past its check already."""
        if self.is_armed:
            self.is_armed, self.moves_allowed = False, self.moves() + 1

    def await_hold(self):
        """Wait for an armed robot to stop by itself, but no longer than it is allowed."""
        deadline = time.monotonic() + TO_NOTICE
        wait_for(lambda: time.monotonic() > deadline or "stopped" in self.state())

    def state(self):
        return str(control.ask(control.robot_sockets(), "state", Run(self.run).id, 2))

    def tell(self, verb):
        replies = control.ask(control.robot_sockets(), verb, Run(self.run).id, 2)
        return any(reply.text and not reply.exit_code for reply in replies)

    def start(self):
        resume = ["--resume"] * self.run.exists()
        self.train = self.processes.start("train", self.run, *FLAGS, *resume, process_group=0)
        assert self.train.says("waiting for `robolearn arm`"), self.train.output

    def pid(self, role):
        return self.train.pid if role == "train" else wait_for(lambda: self.pids()[role])[0]

    def pids(self):
        return status(self.run)["pids"]

    def arm(self):
        self.check()
        self.is_armed, before = True, self.moves()
        wait_for(lambda: self.tell("arm") and self.moves() > before + 2)
        time.sleep(self.rng.uniform(0, 0.5))  # to anywhere in an episode

    def hold(self, verb):
        assert self.tell(verb)
        self.disarm()

    def freeze(self, role, number):
        pid = self.pid(role)
        os.kill(pid, number)
        try:
            if role == "learn":
                return
            if role == "robot" or number == signal.SIGTSTP:
                time.sleep(FREEZE)
            elif self.is_armed:
                self.await_hold()
            else:
                time.sleep(TO_NOTICE)  # A robot that is held already shows no change.
            self.disarm()
            with ThreadPoolExecutor() as thread:
                arming = thread.submit(self.tell, "arm")  # which must not count, even late
                time.sleep(TO_SHOW)
                if role != "robot":
                    arming.result()
                os.kill(pid, signal.SIGCONT)
        finally:
            time.sleep(TO_SHOW)
            os.kill(pid, signal.SIGCONT)

    def kill(self, role):
        pid, everyone = self.pid(role), [self.train.pid, *itertools.chain(*self.pids().values())]
        os.kill(pid, signal.SIGKILL)
        if role == "serve" and self.is_armed:
            self.await_hold()
            self.disarm()
        elif role == "serve":
            wait_for(lambda: not is_alive(pid))
            self.is_armed = self.tell("arm") and bool(self.pids()["serve"])  # if it is back already
        elif role != "learn":
            wait_for(lambda: not any(map(is_alive, everyone)))
            self.disarm()
            self.start()

    def close(self):
        for pid in itertools.chain(*self.pids().values()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def script(rng):
    """Return events, each with whether it finds the robot armed."""
    freezes = [("freeze", role, signal.SIGSTOP) for role in ("serve", "train", "robot")]
    freezes += [("freeze", role, signal.SIGTSTP) for role in ("train", "robot")]
    events = list(itertools.product([True, False], [*freezes, ("kill", "serve")]))
    rest = [("freeze", "learn", signal.SIGSTOP), *(("hold", verb) for verb in control.STOPS)]
    rest += [("kill", role) for role in ("learn", "train", "robot")]
    events += [(rng.random() < 0.7, event) for event in rest]
    return rng.sample(events, len(events))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_hardware_never_moves_while_unarmed(processes, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    session = Session(processes, tmp_path, rng)
    session.call_log.touch()
    monkeypatch.setenv("ROBOT_CALL_LOG", str(session.call_log))
    try:
        session.start()
        for wants_armed, (event, *details) in script(rng):
            if wants_armed:
                session.arm()
            elif session.is_armed:
                session.hold(rng.choice(control.STOPS))
            session.history.append(("armed" if wants_armed else "unarmed", event, *details))
            getattr(session, event)(*details)
            time.sleep(TO_SHOW)
            session.check()
        session.arm()
    finally:
        session.close()
