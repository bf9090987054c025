"""A UR5 behind ur-rtde's two interfaces. Each call must fit the real library's signature."""

import re
import time
from types import SimpleNamespace

import numpy as np
import rtde_control
import rtde_receive

from robolearn.robot.drivers.kinematics import UR5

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
    def __init__(self, pose):
        self.pose, self.speeds, self.calls = np.array(pose), np.zeros(6), []
        self.connected, self.running, self.protective = True, False, False
        self.heat, self.tool, self.time_out = [30.0] * 6, 0.0, None
        self._now = self._fed = time.monotonic()

    def modules(self):
        def control(*arguments):
            self.reuploadScript()
            return Checked(rtde_control.RTDEControlInterface, self, *arguments)

        def receive(*arguments):
            return Checked(rtde_receive.RTDEReceiveInterface, self, *arguments)

        return {
            "rtde_control": SimpleNamespace(RTDEControlInterface=control),
            "rtde_receive": SimpleNamespace(RTDEReceiveInterface=receive),
        }

    def advance(self):
        now = time.monotonic()
        self.pose = self.pose + self.speeds * (now - self._now)
        self._now = now
        if self.protective or now - self._fed > (self.time_out or np.inf):
            self.stopScript()

    def speedJ(self, speeds, acceleration, seconds):
        assert self.time_out or not self.running, "it moves without a watchdog"
        self.speeds = np.array(speeds) * self.running
        return self.kickWatchdog()

    def speedStop(self, acceleration):
        self.speeds = np.zeros(6)
        return self.kickWatchdog()

    def setWatchdog(self, frequency):
        self.time_out = 1 / frequency
        return self.kickWatchdog()

    def kickWatchdog(self):
        self._fed = self._now
        return self.running

    def reuploadScript(self):
        self.running = True

    def stopScript(self):
        self.running, self.time_out, self.speeds = False, None, np.zeros(6)

    def reconnect(self):
        raise RuntimeError("Could not connect")

    def disconnect(self):
        pass

    def isConnected(self):
        return self.connected

    def isProgramRunning(self):
        return self.running

    def isProtectiveStopped(self):
        return self.protective

    def isEmergencyStopped(self):
        return False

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
