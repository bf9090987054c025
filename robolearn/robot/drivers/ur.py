"""A Universal Robots arm, under joint velocity control through ur-rtde, with its watchdog on."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from robolearn.core import plugins
from robolearn.core.errors import Fault, InputError, describe
from robolearn.core.spec import Array
from robolearn.robot.drivers.arm import Arm
from robolearn.robot.drivers.hardware import MAX_TEMPERATURE, closing_on_error
from robolearn.robot.drivers.kinematics import UR5, Joint, Joints
from robolearn.robot.drivers.serial_port import TIMEOUT
from robolearn.robot.settings import DriverSettings

NAMES = ("base", "shoulder", "elbow", "wrist_1", "wrist_2", "wrist_3")

_DEFAULT_SPEED, _TOP_SPEED = 0.3, 1.0  # rad/s
_BRAKING = 10.0  # rad/s²
_CYCLE = 0.008  # seconds of a CB3 controller's, for which speedJ keeps the script busy
_MODEL_ERROR = 0.01  # metres
_AT_REST = 0.01  # rad/s
_START_SECONDS = 5.0  # for a program to start, as long as ur-rtde itself waits
_IDLE_SECONDS = 0.02  # between commands at rest: over two cycles, so that the program sees each
_STOPPED, _PAUSED = 1, (3, 4, 5)  # runtime states; the last are pausing, paused and resuming
_SAFEGUARD = 1 << 4  # of the safety status bits


class Ur(Arm):
    """Positions are in radians. Until it is armed, it puts no program on the controller."""

    takes = ("host", "joints", "home", "workspace", "max_temperature")
    default_control, acceleration = "velocity", 1.4

    def __init__(self, settings: DriverSettings) -> None:
        super().__init__(settings)
        if settings.host is None:
            raise InputError("No UR controller is named", "Give its address as --host")
        if settings.min_position is None or settings.max_position is None:
            remedy = "Give --min-position and --max-position, as launch/ur5-reach.toml does"
            raise InputError("A UR arm is too strong to run without position limits", remedy)
        receiving, self._controlling = (
            plugins.extra(f"rtde_{part}", "ur", "A UR arm", "ur-rtde")
            for part in ("receive", "control")
        )
        self._control: Any = None
        self._timeout = max(3 * self.period, 0.1)
        self._fed_at, self._closed = -math.inf, threading.Event()
        self._is_driven = self._needs_braking = self._is_replaced = False
        self._stamp, self._stamped_at = math.nan, 0.0
        with self._errors_as_faults():
            self._receive = receiving.RTDEReceiveInterface(settings.host)
        with closing_on_error(self.close):
            self._set_up()
        threading.Thread(target=self._keep_at_rest, daemon=True).start()

    def _set_up(self) -> None:
        with self._errors_as_faults():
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
        joints = [Joint(name, -math.tau, math.tau, _DEFAULT_SPEED, _TOP_SPEED) for name in NAMES]
        self._describe(Joints(joints, self._measured, self.settings, "rad", chain))

    @contextmanager
    def _errors_as_faults(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = f"The UR controller at {self.settings.host} fails ({describe(error)})"
            raise Fault(cause, "Check its cable, and that it is in remote control") from error

    def _engage(self) -> None:
        with self._errors_as_faults():
            if not self._receive.isConnected():
                self._receive.reconnect()
            self._check_stops()
            self._is_driven = False
            if not self._has_watchdog():
                self._start_program()
            self._await(self._brake_or_kick, "the arm does not come to rest")

    def _start_program(self) -> None:
        if self._control is None:
            self._control = self._controlling.RTDEControlInterface(self.settings.host)
        elif not self._control.isConnected():
            self._control.reconnect()
        else:
            self._control.reuploadScript()  # unlike those two, it returns before the program runs
        self._await(self._control.isProgramRunning, "its program does not start")
        self._needs_braking, self._is_replaced = True, False  # it may be the old one, resumed
        if not self._control.setWatchdog(1 / self._timeout):
            raise RuntimeError("it refuses the watchdog")
        self._fed_at = time.monotonic()

    def _await(self, condition: Callable[[], bool], problem: str) -> None:
        end = time.monotonic() + _START_SECONDS
        while not condition():
            if time.monotonic() > end:
                raise RuntimeError(problem)
            time.sleep(_IDLE_SECONDS)

    def _has_watchdog(self) -> bool:
        """Return whether the program that was given the watchdog has been running ever since.

        That some program runs is not enough: ur-rtde starts a new one, which has no watchdog,
        whenever it reconnects by itself.
        """
        is_fed = time.monotonic() - self._fed_at <= self._timeout
        if not (is_fed and self._control.isConnected() and self._control.isProgramRunning()):
            self._fed_at = -math.inf
        return self._fed_at > -math.inf

    def _send(self, command: Callable[..., bool], *arguments: object) -> bool:
        """Send a command, which feeds the watchdog. ur-rtde may reconnect in the middle of one."""
        if is_sent := self._has_watchdog() and command(*arguments) and self._has_watchdog():
            self._fed_at = time.monotonic()
        return is_sent

    def _keep_at_rest(self) -> None:
        """Feed the watchdog only at rest, so that it still catches a loop that hangs."""
        while not self._closed.wait(_IDLE_SECONDS):
            with self._lock, suppress(RuntimeError):
                if self._control and not self._is_driven:
                    self._brake_or_kick()

    def _brake_or_kick(self) -> bool:
        """Brake until the arm is seen at rest, and return whether it is.

        A kick before that could replace a stop in the register before the program has read it.
        """
        is_at_rest = np.abs(self._receive.getActualQd()).max() < _AT_REST
        if self._needs_braking or (self._has_watchdog() and not is_at_rest):
            self._needs_braking = not (self._brake() and is_at_rest)
        else:
            self._send(self._control.kickWatchdog)
        return not self._needs_braking

    def _brake(self) -> bool:
        """Brake, and return whether no program is left that could go on moving the arm.

        It does not use speedStop, which feeds the watchdog nothing until the arm stands.
        """
        control = self._control
        if self._send(control.speedJ, [0.0] * len(NAMES), _BRAKING, _CYCLE):
            return True
        if not (control.isConnected() and self._receive.isConnected()):
            return False  # the watchdog stops it, and a command would start another program
        if control.isProgramRunning():
            control.stopScript()
        elif self._is_paused() and not (self._is_replaced or self._safety_stop()):
            self._is_replaced = control.reuploadScript()  # a paused one takes no command
        return self._receive.getRuntimeState() == _STOPPED

    def _is_paused(self) -> bool:
        return self._receive.getRuntimeState() in _PAUSED

    def _safety_stop(self) -> Fault | None:
        if self._receive.isEmergencyStopped():
            return Fault("The arm's emergency stop is pressed", "Release it, and restart the arm")
        if self._receive.isProtectiveStopped():
            remedy = "Clear its way, and enable it on the pendant, which names the joint"
            return Fault("The arm has made a protective stop", remedy)
        if self._receive.getSafetyStatusBits() & _SAFEGUARD:
            return Fault("A safeguard has stopped the arm", "Leave its reach, and close its guard")
        return None

    def _check_stops(self) -> None:
        if fault := self._safety_stop():
            raise fault

    def _lost_program(self) -> Fault:
        if self._is_paused():
            return Fault("The arm's program is paused", "Put the arm in remote control")
        cause = "The arm's program has stopped, perhaps by its watchdog"
        return Fault(cause, "See the pendant's log. If this computer stalls, raise --period")

    def _sense(self) -> tuple[Array, Array]:
        receive, now = self._receive, time.monotonic()
        with self._errors_as_faults():
            if (stamp := receive.getTimestamp()) != self._stamp:
                self._stamp, self._stamped_at = stamp, now
            if not receive.isConnected() or now - self._stamped_at > TIMEOUT:
                raise RuntimeError("it has gone silent")
            self._check_stops()
            if self._engaged and not self._has_watchdog():
                raise self._lost_program()
            for name, heat in zip(NAMES, receive.getJointTemperatures(), strict=True):
                if heat >= (self.settings.max_temperature or MAX_TEMPERATURE):
                    raise Fault(f"The joint {name} is overheated, at {heat:.0f} °C", "Let it cool")
            self._measured = np.array(receive.getActualQ())
            return self._measured, np.array(receive.getActualQd())

    @property
    def pose(self) -> Array:
        return self._measured

    def _drive(self, speeds: Array) -> None:
        self._is_driven, self._needs_braking = bool(speeds.any()), True
        with self._errors_as_faults():
            if not self._send(self._control.speedJ, speeds.tolist(), self.acceleration, _CYCLE):
                raise self._safety_stop() or self._lost_program()

    def _stop(self) -> None:
        self._is_driven = False
        with self._errors_as_faults():
            if self._needs_braking:
                self._brake()

    def close(self) -> None:
        """End the program first, because disconnecting takes longer than the watchdog waits."""
        self._closed.set()
        with self._lock:
            with suppress(RuntimeError):
                if self._control and self._control.isConnected():
                    self._control.stopScript()
            for interface in filter(None, (self._control, self._receive)):
                with suppress(RuntimeError):
                    interface.disconnect()
            self._control, self._needs_braking, self._fed_at = None, False, -math.inf
