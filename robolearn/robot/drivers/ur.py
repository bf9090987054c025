"""A Universal Robots arm, told joint speeds through ur-rtde, with the controller's watchdog on."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from robolearn.core import plugins
from robolearn.core.errors import Fault, InputError, RobolearnError, describe
from robolearn.core.spec import Array
from robolearn.robot.buses.line import PATIENCE
from robolearn.robot.drivers.arm import Arm
from robolearn.robot.drivers.joints import Joint, Joints
from robolearn.robot.drivers.kinematics import UR5
from robolearn.robot.drivers.machine import MAX_TEMPERATURE
from robolearn.robot.settings import DriverSettings

NAMES = ("base", "shoulder", "elbow", "wrist_1", "wrist_2", "wrist_3")

_USUAL_SPEED, _TOP_SPEED = 0.3, 1.0  # rad/s
_BRAKING = 10.0  # rad/s²
_CYCLE = 0.008  # seconds of a CB3 controller's, for which speedJ keeps the script busy
_MODEL_ERROR = 0.01  # metres


class Ur(Arm):
    """Radians. Until it is armed it only listens, and puts no program on the controller."""

    takes = ("host", "joints", "home", "workspace", "max_temperature")
    usual_control, acceleration = "velocity", 1.4

    def __init__(self, settings: DriverSettings) -> None:
        super().__init__(settings)
        if settings.host is None:
            raise InputError("No UR controller is named", "Give its address as --host")
        if settings.min_position is None or settings.max_position is None:
            remedy = "Give --min-position and --max-position, as launch/ur5-reach.toml does"
            raise InputError("An arm this strong may not roam its whole range", remedy)
        receiving, self._controlling = (
            plugins.extra(f"rtde_{part}", "ur", "A UR arm", "ur-rtde")
            for part in ("receive", "control")
        )
        self._control: Any = None
        self._timeout = max(3 * self.period, 0.1)
        self._is_moving, self._closed = False, threading.Event()
        self._stamp, self._stamped_at = math.nan, 0.0
        with self._talking():
            self._receive = receiving.RTDEReceiveInterface(settings.host)
        try:
            self._set_up()
        except RobolearnError:
            self.close()
            raise
        threading.Thread(target=self._keep_at_rest, daemon=True).start()

    def _set_up(self) -> None:
        with self._talking():
            self._measured = np.array(self._receive.getActualQ())
            tip = self._receive.getActualTCPPose()[:3]
        if len(self._measured) != len(NAMES):
            raise InputError(f"The arm has {len(self._measured)} joints", "Use a UR with six")
        chain = UR5 if self.settings.workspace or self.settings.tip_goal else None
        if chain and (apart := np.linalg.norm(chain.tip(self._measured) - tip)) > _MODEL_ERROR:
            raise InputError(
                f"The controller has the tip {apart:.3f} m from where a UR5's flange would be",
                "Set the tool's centre to zero. On another model, do without a workspace",
            )
        joints = [Joint(name, -math.tau, math.tau, _USUAL_SPEED, _TOP_SPEED) for name in NAMES]
        self._describe(Joints(joints, self._measured, self.settings, "rad", chain))

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = f"The UR controller at {self.settings.host} fails ({describe(error)})"
            raise Fault(cause, "Check its cable, and that it is in remote control") from error

    def _engage(self) -> None:
        with self._talking():
            if not self._receive.isConnected():
                self._receive.reconnect()
            self._check_stops()
            if self._control is None:
                self._control = self._controlling.RTDEControlInterface(self.settings.host)
            elif not self._control.isConnected():
                self._control.reconnect()
            elif self._control.isProgramRunning():
                return
            else:
                self._control.reuploadScript()
            if not self._control.setWatchdog(1 / self._timeout):  # it ends with each program
                self._control.stopScript()
                raise RuntimeError("it refuses the watchdog")

    def _keep_at_rest(self) -> None:
        """Feed the watchdog only at rest, so that it still catches a loop that hangs."""
        while not self._closed.wait(self._timeout / 4):
            with self._lock, suppress(RuntimeError):
                if self._control and not self._is_moving and self._control.isProgramRunning():
                    self._control.kickWatchdog()

    def _check_stops(self) -> None:
        if self._receive.isEmergencyStopped():
            raise Fault("The arm's emergency stop is pressed", "Release it, and restart the arm")
        if self._receive.isProtectiveStopped():
            remedy = "Clear its way, and enable it on the pendant, which names the joint"
            raise Fault("The arm has made a protective stop", remedy)

    def _sense(self) -> tuple[Array, Array]:
        receive, now = self._receive, time.monotonic()
        with self._talking():
            if (stamp := receive.getTimestamp()) != self._stamp:
                self._stamp, self._stamped_at = stamp, now
            if not receive.isConnected() or now - self._stamped_at > PATIENCE:
                raise RuntimeError("it has gone silent")
            self._check_stops()
            for name, heat in zip(NAMES, receive.getJointTemperatures(), strict=True):
                if heat >= (self.settings.max_temperature or MAX_TEMPERATURE):
                    raise Fault(f"The joint {name} is overheated, at {heat:.0f} °C", "Let it cool")
            self._measured = np.array(receive.getActualQ())
            return self._measured, np.array(receive.getActualQd())

    @property
    def pose(self) -> Array:
        return self._measured

    def _drive(self, speeds: Array) -> None:
        self._is_moving = bool(speeds.any())
        with self._talking():
            if not self._control.speedJ(speeds.tolist(), self.acceleration, _CYCLE):
                raise RuntimeError("its program has stopped, perhaps by the watchdog")

    def _stop(self) -> None:
        with self._talking():
            if self._control and self._control.isProgramRunning():
                self._control.speedStop(_BRAKING)
        self._is_moving = False

    def close(self) -> None:
        self._closed.set()
        with self._lock, suppress(RuntimeError):
            control, self._control = self._control, None
            self._receive.disconnect()
            if control:
                control.stopScript()
                control.disconnect()
