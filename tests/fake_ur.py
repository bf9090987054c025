"""A UR5 behind ur-rtde's two interfaces. Each call must fit the real library's signature.

What the calls do follows rtde_control_interface.cpp and rtde_control.script of ur-rtde 1.6.5.
"""

import re
import threading
import time
from types import SimpleNamespace

import numpy as np
import rtde_control
import rtde_receive

from robolearn.robot.drivers.kinematics import UR5

STOPPED, PLAYING, PAUSED = 1, 2, 4
CYCLE = 0.008  # seconds, on a CB3

_STOPPING = 15.0  # rad/s², when the controller stops the arm by itself
_KINDS = {"Sequence": list, "list": list, "List": list, "Float": float, "float": float, "str": str}


def check_call(real, name, arguments):
    """The library is compiled, so its signatures are the first lines of its docstrings."""
    listed = re.search(r"\(self: [\w.]+(?:, )?(.*)\) ->", getattr(real, name).__doc__)[1]
    parameters = re.split(r", (?=\w+: )", listed) if listed else []
    assert sum(" = " not in each for each in parameters) <= len(arguments) <= len(parameters)
    for argument, parameter in zip(arguments, parameters, strict=False):
        kind = _KINDS[re.search("|".join(_KINDS), parameter.partition(":")[2])[0]]
        assert isinstance(argument, kind), f"{name}: {argument!r} for {parameter}"


class Checked:
    def __init__(self, real, arm, *arguments):
        check_call(real, "__init__", arguments)
        self._real, self._arm = real, arm

    def __getattr__(self, name):
        def call(*arguments):
            check_call(self._real, name, arguments)
            self._arm.advance()
            self._arm.calls.append(name)
            return getattr(self._arm, name)(*arguments)

        return call


class Arm:
    """The controller, with the library's script on it. Where neither says, it does the worse thing.

    So the watchdog sleeps during a pause, and no script is taken during a safety stop.
    """

    def __init__(self, pose):
        self.pose, self.speeds, self.calls = np.array(pose), np.zeros(6), []
        self.connected, self.protective, self.safeguard = True, False, False
        self.heat, self.tool = [30.0] * 6, 0.0
        self.state, self.time_out, self.starvations = STOPPED, None, 0
        self.start_delay, self._starts_at = 0.05, np.inf
        self._target, self._acceleration = np.zeros(6), _STOPPING
        self._written = None  # a speed in the registers, which the script has yet to read
        self._now = self._fed = time.monotonic()
        self._lock = threading.RLock()

    def modules(self):
        def control(*arguments):
            self.reconnect()
            return Checked(rtde_control.RTDEControlInterface, self, *arguments)

        def receive(*arguments):
            return Checked(rtde_receive.RTDEReceiveInterface, self, *arguments)

        return {
            "rtde_control": SimpleNamespace(RTDEControlInterface=control),
            "rtde_receive": SimpleNamespace(RTDEReceiveInterface=receive),
        }

    @property
    def running(self):
        return self.advance().state == PLAYING

    def advance(self):
        with self._lock:
            while self._now + CYCLE <= time.monotonic():
                self._now += CYCLE
                self._cycle()
        return self

    def _cycle(self):
        if self._now >= self._starts_at:
            self.state, self._starts_at = PLAYING, np.inf
        if self.state == PLAYING and (self.protective or self.safeguard):
            self.state = PAUSED
        if self.state == PLAYING and self._now - self._fed > (self.time_out or np.inf):
            self.starvations += 1
            self.end_program()
        if self.state == PLAYING and self._written:
            (self._target, self._acceleration), self._written = self._written, None
        is_playing = self.state == PLAYING
        change = self._target * is_playing - self.speeds
        most = CYCLE * (self._acceleration if is_playing else _STOPPING)
        self.speeds = self.speeds + change / max(1, abs(change).max() / most)
        self.pose = self.pose + self.speeds * CYCLE

    def pause(self):
        self.advance().state = PAUSED

    def resume(self):
        """The script's speed thread goes on with the speed that it had."""
        with self._lock:
            self.advance().protective = self.safeguard = False
            if self.state == PAUSED:
                self.state, self._fed = PLAYING, self._now

    def end_program(self):
        with self._lock:
            self.state, self.time_out = STOPPED, None
            self._target, self._written = np.zeros(6), None

    def _send(self, speed=None):
        """Any command feeds the watchdog and overwrites the last. It counts only while playing."""
        with self._lock:
            is_playing = self.running
            self._fed, self._written = self._now, speed if is_playing else None
            return is_playing

    def _block(self, condition):
        while not condition():
            time.sleep(CYCLE / 4)
            self.advance()

    def speedJ(self, speeds, acceleration, seconds):
        assert self.time_out or not self.running, "it moves without a watchdog"
        return self._send((np.array(speeds), acceleration))

    def speedStop(self, acceleration):
        """It sends nothing more until the script reports that the arm is at rest."""
        if self._send((np.zeros(6), acceleration)):
            self._block(lambda: not self.speeds.any())
            time.sleep(3 * CYCLE)
        return self._send()

    def setWatchdog(self, frequency):
        if is_sent := self._send():
            self.time_out = 1 / frequency
        return is_sent

    def kickWatchdog(self):
        return self._send()

    def reuploadScript(self):
        """It returns as soon as the script is sent."""
        if not (self.protective or self.safeguard):
            self.end_program()
            self._starts_at = self._now + self.start_delay
        return True

    def stopScript(self):
        if self._send():
            self.end_program()

    def reconnect(self):
        """The library also calls this by itself, whenever the control connection breaks."""
        if not self.connected:
            raise RuntimeError("Could not connect")
        self.advance().reuploadScript()
        self._block(lambda: self.running)

    def disconnect(self):
        """The library sleeps for half a second here."""
        self.starvations += self.running and self.time_out is not None

    def isConnected(self):
        return self.connected

    def isProgramRunning(self):
        return self.running

    def getRuntimeState(self):
        return self.state

    def isProtectiveStopped(self):
        return self.protective

    def isEmergencyStopped(self):
        return False

    def getSafetyStatusBits(self):
        return self.protective << 2 | self.safeguard << 4 or 1

    def getTimestamp(self):
        return self._now

    def getJointTemperatures(self):
        return self.heat

    def getActualQ(self):
        return self.pose.tolist()

    def getActualQd(self):
        return self.speeds.tolist()

    def getActualTCPPose(self):
        return [*(UR5.tip(self.pose) + self.tool), 0, 0, 0]
