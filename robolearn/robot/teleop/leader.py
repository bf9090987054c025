"""An SO-101 leader arm. It is only ever read, and moved by hand."""

from __future__ import annotations

import logging
import math
import threading
import time

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.spec import Array
from robolearn.core.step import Step
from robolearn.robot.driver import Driver
from robolearn.robot.drivers.so101 import So101
from robolearn.robot.settings import DriverSettings
from robolearn.robot.teleop.hands import SILENCE, Hand

log = logging.getLogger(__name__)

_POLL, _RETRY = 0.015, 0.25  # seconds
_LEAP = 45.0  # degrees between two readings; no hand is that quick, so one of them is wrong


class Leader(Hand):
    """The follower copies how the leader moves from where each was, so neither has to jump."""

    def __init__(self, robot: Driver, settings: DriverSettings) -> None:
        if not isinstance(robot.machine, So101):
            raise InputError("A leader arm steers only an so101 or so100", "Use another --teleop")
        if settings.leader_port is None:
            raise InputError("The leader arm has no port", "Give --leader-port")
        own = {"port": settings.leader_port, "calibration": settings.leader_calibration}
        self._follower, self._arm = robot.machine, So101(DriverSettings(robot="so101", **own))
        self._newest: tuple[Array, float] = (self._arm.measure(), -math.inf)
        self._offset: Array | None = None
        self.is_steering = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="leader", daemon=True)
        self._thread.start()

    def action(self, step: Step, still: Array) -> Array | None:
        (lead, since), pose = self._newest, self._follower.pose
        if not self.is_steering or time.monotonic() - since > SILENCE:
            self.let_go()
            return None
        if self._offset is None or step.index == 0:
            self._offset = pose - lead
        return self._follower.action_between(pose, lead + self._offset)

    def let_go(self) -> None:
        self._offset = None

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._arm.close()

    def _poll(self) -> None:
        before, is_lost = self._newest[0], False
        while not self._closed.wait(_RETRY if is_lost else _POLL):
            try:
                lead, is_lost = self._arm.measure(), False
            except RobolearnError as error:
                if not is_lost:
                    log.warning("the leader arm is silent: %s", error)
                is_lost = True
                continue
            if abs(lead - before).max() < _LEAP:
                self._newest = lead, time.monotonic()
            before = lead
