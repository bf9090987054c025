"""The real control loop in a thread, in real time, with a script in place of the policy server."""

import threading
import time

import numpy as np
from support import wait_for

from robolearn.core.process import Shutdown
from robolearn.robot.driver import Driver
from robolearn.robot.intervention import Takeover
from robolearn.robot.loop import Budget, ControlLoop


class Rig:
    """`policy` is an action, or a function of the step. One number stands for all of an action."""

    connected = True

    def __init__(self, settings, policy):
        self.robot, self.policy, self.steps = Driver.open(settings), policy, []
        self._shutdown, self._idle = Shutdown(), threading.Event()
        self._takeover = Takeover(self.robot, settings)
        self.loop = ControlLoop(self.robot, self, settings, self._shutdown, takeover=self._takeover)
        self._thread = self._shutdown.spawn(self.loop.run, Budget(), iter([0]))

    def send(self, step):
        self.steps.append(step)

    def receive(self, timeout):
        action = self.policy(self.steps[-1]) if callable(self.policy) else self.policy
        return np.broadcast_to(action, self.robot.spec.action.shape)

    def idle(self, reason):
        self._idle.set()

    def until(self, condition):
        return wait_for(lambda: self._shutdown.check() or condition(), 30)

    def arm(self, steps=3):
        self.loop.command("arm")
        self.run(steps)
        return self

    def run(self, steps):
        goal = self.loop.steps + steps
        self.until(lambda: self.loop.steps >= goal or self.loop.latch.held_by)
        assert self.loop.steps >= goal, self.loop.latch.held_by

    def held(self):
        """Wait until the loop has stopped the robot, and return why."""
        self.until(lambda: self.loop.latch.held_by)
        self._idle.clear()
        self.until(self._idle.is_set)
        return self.loop.latch.held_by

    @property
    def endings(self):
        return [step for step in self.steps if step.is_last]

    def close(self):
        self._shutdown.request()
        self._thread.join()
        self._takeover.close()
        self.robot.close()
        self._shutdown.check()


def swing(size, steps=5):
    """A policy that goes to and fro."""
    return lambda step: size * (-1) ** (step.index // steps)


def lapse(emulator, seconds):
    """Return once that long has passed for the device."""
    passed, advance = [], emulator.device.advance
    emulator.device.advance = lambda more: (passed.append(more), advance(more))[1]
    wait_for(lambda: sum(passed) >= seconds)
    emulator.device.advance = advance


class Webcam:
    """Stands in for cv2.VideoCapture. Each frame's pixels are its number, and it claims 30 Hz."""

    def __init__(self):
        self.rate, self.state, self.opened, self.number, self._due = 30, "live", 0, 0, 0.0

    def open(self, *_):
        self.opened += 1
        return self

    def read(self):
        self._due = max(self._due + 1 / self.rate, time.monotonic())
        time.sleep(max(0, self._due - time.monotonic()))
        self.number += self.state == "live"
        frame = np.full((48, 64, 3), self.number % 256, np.uint8)
        return (False, None) if self.state == "lost" else (True, frame)

    def get(self, key):
        return 30.0

    def set(self, key, value):
        return False

    def release(self):
        pass
