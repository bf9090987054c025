"""Recording an arm's ranges and home while someone moves it. Until the end, nothing is changed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Protocol

import numpy as np

from robolearn.core import plugins
from robolearn.core.errors import InputError
from robolearn.core.files import writing
from robolearn.robot.buses.servo_bus import Register, ServoBus
from robolearn.robot.driver import BUILT_IN
from robolearn.robot.drivers.calibration import Sweep, is_ours, write_calibration
from robolearn.robot.drivers.servo_arm import MARGIN, TURN, ServoArm
from robolearn.robot.settings import DriverSettings

_LEAST_RANGE = 4 * MARGIN  # degrees


class Person(Protocol):
    def do(self, task: str, sweeps: bool = False) -> Iterator[None]:
        """Ask for that, and yield many times a second until it is done."""

    def show(self, spans: Mapping[str, float]) -> None:
        """Tell how many degrees each joint has been moved through."""


def calibrate(settings: DriverSettings, person: Person, keep_ranges: bool) -> Path:
    kind = (
        plugins.find("robot", settings.robot.lower(), BUILT_IN)
        if ":" not in settings.robot
        else None
    )
    if not (isinstance(kind, type) and issubclass(kind, ServoArm)):
        remedy = "Only so101, so100 and dynamixel have one; go on with `robolearn doctor`"
        raise InputError(f"{settings.robot} needs no calibration", remedy)
    path = _destination(settings.calibration)
    if keep_ranges:  # refuse now if there are none
        kind(settings.model_copy(update={"calibration": None})).close()
    bus = kind.open_bus(settings, None)
    with closing(bus.line.port):
        for _ in person.do("Hold the arm, which is about to go limp"):
            pass
        bus.write_all(kind.torque_register, 0)
        tracker = _Tracker(bus, kind.position_register)
        if not keep_ranges:
            _sweep(tracker, person)
        for _ in person.do("Move it to the pose that episodes are to start from"):
            tracker.follow()
        if keep_ranges:
            homes = zip(kind.stored_calibration(bus).items(), tracker.read(), strict=True)
            calibration = {k: servo.model_copy(update={"home": h}) for (k, servo), h in homes}
        else:
            calibration = kind.calibrated(bus, tracker.sweeps())
    write_calibration(path, calibration)
    return path


def _destination(name: str | None) -> Path:
    if name is None:
        raise InputError("No file is named for the calibration", "Give --calibration FILE.json")
    path = Path(name).expanduser()
    if path.exists() and not is_ours(path):
        remedy = "Give --calibration a new file. With --keep-ranges, LeRobot's stays valid"
        raise InputError(f"{path} is not robolearn's, so it is left as it is", remedy)
    with writing(path):  # find out before the work, and not after
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


class _Tracker:
    """Counts ticks on past a whole turn, where a servo starts again from zero."""

    def __init__(self, bus: ServoBus, position: Register) -> None:
        self._bus, self._position = bus, position
        self._ticks = self._low = self._high = np.array(self.read())

    def read(self) -> list[int]:
        """The middle of three, so that no bad packet that passes its checksum widens a range."""
        readings = [self._bus.sample(self._position) for _ in range(3)]
        return np.sort(readings, 0)[1].tolist()

    def follow(self) -> None:
        self._ticks = self._ticks + (self.read() - self._ticks + TURN // 2) % TURN - TURN // 2
        self._low, self._high = (
            np.minimum(self._low, self._ticks),
            np.maximum(self._high, self._ticks),
        )

    def sweeps(self) -> dict[str, Sweep]:
        self.follow()
        rows = np.column_stack([self._low, self._high, self._ticks]).tolist()
        return {name: Sweep(*row) for name, row in zip(self._bus.names.values(), rows, strict=True)}


def _sweep(tracker: _Tracker, person: Person) -> None:
    def spans() -> dict[str, float]:
        return {name: (s.high - s.low) * 360 / TURN for name, s in tracker.sweeps().items()}

    unmoved = ["every joint"]
    while unmoved:
        for _ in person.do(f"Move {', '.join(unmoved)} slowly to both of its ends", sweeps=True):
            person.show(spans())
        unmoved = [name for name, span in spans().items() if span < _LEAST_RANGE]
