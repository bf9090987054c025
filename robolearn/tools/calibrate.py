"""`robolearn calibrate`: records an arm's ranges and home pose, or restores earlier ones.

Nothing is written until the end, and the calibration that is replaced is kept in a file.
"""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from robolearn.core import plugins
from robolearn.core.errors import Fault, InputError
from robolearn.core.files import write_atomically, writing
from robolearn.robot.driver import BUILT_IN
from robolearn.robot.drivers.calibration import (
    TICK,
    TURN,
    Calibration,
    Sweep,
    is_ours,
    read_calibration,
    write_calibration,
)
from robolearn.robot.drivers.servo_arm import ServoArm
from robolearn.robot.drivers.servo_bus import Register, ServoBus
from robolearn.robot.settings import DriverSettings

_REPLY_SECONDS = 0.15  # no tick is due, so a reply that is merely late need not be given up
_GO_HOME = "Move it to the pose that episodes are to start from"
_UNNAMED = Path("calibration.json")  # what is replaced is kept beside this, if no file is named


class Person(Protocol):
    def do(self, task: str, sweeps: bool = False) -> Iterator[None]:
        """Ask the person to do a task, and yield many times a second until it is done."""

    def show(self, spans: Mapping[str, float]) -> None:
        """Show how many degrees each joint has been moved through."""


class Outcome(NamedTuple):
    calibration: Calibration
    written: Path | None
    kept: list[Path]  # the files that hold what was replaced


def calibrate(settings: DriverSettings, person: Person, keep_ranges: bool) -> Outcome:
    arm = _arm(settings.robot)
    if settings.calibration is None:
        raise InputError("No file is named for the calibration", "Give --calibration FILE.json")
    path = Path(settings.calibration).expanduser()
    _check_destination(path)
    bus, old = arm.open_bus(settings, None), _readable(path)
    bus.line.min_wait = _REPLY_SECONDS
    with closing(bus.line.port):
        if not arm.has_fixed_names:
            bus.names |= {servo.id: name for name, servo in old.items() if servo.id in bus.names}
        if keep_ranges:
            calibration = _new_home(arm, bus, person, old)
        else:
            calibration = _new_ranges(arm, bus, person)
        for name in calibration.keys() & old.keys():
            mirrored = {"drive_mode": old[name].drive_mode}
            calibration[name] = calibration[name].model_copy(update=mirrored)
        arm.check(bus, calibration, "The new calibration")
        return _replace(arm, bus, calibration, path, into_servos=not keep_ranges)


def restore(settings: DriverSettings, person: Person, name: str) -> Outcome:
    """Put a file's calibration into the servos, and into the file that the settings name."""
    arm, calibration = _arm(settings.robot), read_calibration(name)
    path = Path(settings.calibration).expanduser() if settings.calibration else None
    if path and _readable(path) != calibration:
        _check_destination(path)
    bus = arm.open_bus(settings.model_copy(update={"calibration": name}), calibration)
    bus.line.min_wait = _REPLY_SECONDS
    with closing(bus.line.port):
        arm.check(bus, calibration, name)
        if any(bus.read(arm.torque_register)):  # under a new offset it would leap
            _disable_torque(arm, bus, person)
        return _replace(arm, bus, calibration, path, into_servos=True)


def _arm(robot: str) -> type[ServoArm]:
    kind = plugins.find("robot", robot.lower(), BUILT_IN) if ":" not in robot else None
    if not (isinstance(kind, type) and issubclass(kind, ServoArm)):
        remedy = "Only so101, so100 and dynamixel have one; go on with `robolearn doctor`"
        raise InputError(f"{robot} needs no calibration", remedy)
    return kind


def _check_destination(path: Path) -> None:
    if path.exists() and not is_ours(path):
        remedy = "Give --calibration a new file. With --keep-ranges, LeRobot's stays valid"
        raise InputError(f"{path} is damaged or not robolearn's, so it is left as it is", remedy)
    with writing(path):  # find out before the work, and not after
        path.parent.mkdir(parents=True, exist_ok=True)


def _readable(path: Path | None) -> Calibration:
    """Return a file's calibration, or an empty one: a faulty file must not block a new one."""
    with suppress(InputError):
        return read_calibration(path) if path else {}
    return {}


def _disable_torque(arm: type[ServoArm], bus: ServoBus, person: Person) -> None:
    for _ in person.do("Hold the arm, which is about to go limp"):
        pass
    bus.write_all(arm.torque_register, 0)


def _new_home(arm: type[ServoArm], bus: ServoBus, person: Person, old: Calibration) -> Calibration:
    stored = arm.stored_calibration(bus)
    ranges = old if _describes(arm, old, stored) else stored
    ranges = {name: ranges[name].model_copy(update={"home": None}) for name in stored}
    arm.check(bus, ranges)
    _disable_torque(arm, bus, person)
    for _ in person.do(_GO_HOME):
        pass
    homes = arm.remap(bus, ranges, bus.median(arm.position_register))
    pairs = zip(ranges.items(), homes, strict=True)
    return {name: servo.model_copy(update={"home": home}) for (name, servo), home in pairs}


def _new_ranges(arm: type[ServoArm], bus: ServoBus, person: Person) -> Calibration:
    _disable_torque(arm, bus, person)
    tracker = _Tracker(bus, arm.position_register)
    _sweep(arm, tracker, person)
    for _ in person.do(_GO_HOME):
        tracker.follow()
    return arm.calibrated(bus, tracker.sweeps())


def _sweep(arm: type[ServoArm], tracker: _Tracker, person: Person) -> None:
    """Ask again for the joints that fall short, for as long as that makes them fewer."""
    short: list[str] = []
    task = "Move every joint slowly to both of its ends"
    while True:
        for _ in person.do(task, sweeps=True):
            person.show(tracker.spans())
        asked, spans = short, tracker.spans()
        short = [name for name, span in spans.items() if span < arm.travel(name).least]
        if not short:
            return
        if short == asked:
            sweep = tracker.sweeps()[short[0]]
            objection = arm.travel(short[0]).problem(short[0], sweep.high - sweep.low)
            remedy = "Nothing was changed. See what is in its way, and calibrate again"
            raise InputError(f"The new calibration {objection}", remedy)
        task = f"Move {', '.join(short)} further, to both of its ends"


def _describes(arm: type[ServoArm], calibration: Calibration, stored: Calibration) -> bool:
    return calibration.keys() == stored.keys() and not arm.disagreement(stored, calibration)


def _replace(
    arm: type[ServoArm], bus: ServoBus, new: Calibration, path: Path | None, into_servos: bool
) -> Outcome:
    """Write the files and then the servos, so that an interrupted write can be restored."""
    old, stored, kept = _readable(path), arm.stored_calibration(bus), []
    written = path if old != new else None
    if written and written.exists():
        kept.append(_backup_name(written))
        write_atomically(kept[-1], written.read_bytes())
    is_blank = all(servo.has_factory_range and not servo.homing_offset for servo in stored.values())
    if not (is_blank or _describes(arm, old, stored) or _describes(arm, new, stored)):
        kept.append(_backup_name(path or _UNNAMED))
        write_calibration(kept[-1], stored)
    if written:
        write_calibration(written, new)
    try:
        if into_servos:
            arm.store(bus, new)
    except Fault as error:
        again = f"--restore {shlex.quote(str(path))}" if path else "the same flags"
        remedy = f"{error.remedy}. Then finish by running `robolearn calibrate` with {again}"
        raise Fault(error.cause, remedy) from error
    return Outcome(new, written, kept)


def _backup_name(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


class _Tracker:
    """Follows the joints' extremes, unwrapping the count where a servo starts again from zero."""

    def __init__(self, bus: ServoBus, position: Register) -> None:
        self._bus, self._position = bus, position
        self._ticks = self._low = self._high = np.array(bus.median(position))

    def follow(self) -> None:
        moves = self._bus.median(self._position) - self._ticks
        self._ticks = self._ticks + (moves + TURN // 2) % TURN - TURN // 2
        self._low = np.minimum(self._low, self._ticks)
        self._high = np.maximum(self._high, self._ticks)

    def sweeps(self) -> dict[str, Sweep]:
        self.follow()
        rows = np.column_stack([self._low, self._high, self._ticks]).tolist()
        return {name: Sweep(*row) for name, row in zip(self._bus.names.values(), rows, strict=True)}

    def spans(self) -> dict[str, float]:
        return {name: (each.high - each.low) * TICK for name, each in self.sweeps().items()}
