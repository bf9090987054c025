"""Harnesses that run the real control loop, with a scripted policy in place of the server."""

import threading
import time

import numpy as np
import robots
from support import wait_for

from robolearn.core.process import Shutdown
from robolearn.robot.driver import Driver
from robolearn.robot.loop import Budget, ControlLoop
from robolearn.robot.settings import DriverSettings
from robolearn.robot.teleoperators import Teleoperation


class LoopHarness:
    """Runs the loop in a thread, in real time.

    `policy` is an action, or a function of the step. One number stands for a whole action.
    """

    connected = True

    def __init__(self, settings, policy):
        self.robot, self.policy, self.steps = Driver.open(settings), policy, []
        self._shutdown, self._idle = Shutdown(), threading.Event()
        self._teleop = Teleoperation(self.robot, settings)
        self.loop = ControlLoop(self.robot, self, settings, self._shutdown, teleop=self._teleop)
        self._thread = self._shutdown.spawn(self.loop.run, Budget(), iter([0]))

    def connect(self, timeout):
        self.connected = True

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
        self._teleop.close()
        self.robot.close()
        self._shutdown.check()


class FakeClock:
    def __init__(self, overshoot=0.0):
        self.now, self.overshoot = 0.0, overshoot

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + self.overshoot


class FakeClockHarness:
    """Runs the loop on a fake clock. The policy answers 0.5 after `delay(step)`, never for None."""

    def __init__(self, robot=None, delay=lambda step: 0.001, **settings):
        self.clock, self.robot, self.delay = FakeClock(), robot or robots.Counter(), delay
        self.connected, self.sent, self.applied, self.idled = True, [], [], []
        self.on_idle, self.shutdown = lambda: None, Shutdown()
        apply = self.robot.apply
        self.robot.apply = lambda a: (self.applied.append((self.clock.now, a[0])), apply(a))[1]
        settings = DriverSettings(robot="test", **settings)
        driver = Driver(self.robot, settings)
        teleop = Teleoperation(driver, settings)
        self.loop = ControlLoop(driver, self, settings, self.shutdown, self.clock, teleop)

    def run(self, **budget):
        self.loop.run(Budget(**budget), iter([]))
        return [step for step in self.sent if step.is_transition]

    def connect(self, timeout):
        self.connected = True

    def send(self, step):
        self.sent.append(step)

    def receive(self, timeout):
        delay = self.delay(self.sent[-1])
        self.clock.sleep(timeout if delay is None else delay)
        return None if delay is None else np.float32([0.5])

    def idle(self, reason):
        self.idled.append(reason)
        self.on_idle()


def during(harness, method, act, when=lambda: True):
    """Call `act` once, on entering the robot's method while `when()` is true."""
    original, acts = getattr(harness.robot, method), [act]

    def call(*arguments):
        if acts and when():
            acts.pop()()
        return original(*arguments)

    setattr(harness.robot, method, call)


def swing(size, steps=5):
    """Return a policy that changes direction every `steps` steps."""
    return lambda step: size * (-1) ** (step.index // steps)


def lapse(emulator, seconds):
    """Wait until that many seconds have passed for the emulated device."""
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
