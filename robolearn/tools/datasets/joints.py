"""Converts a recorded arm's joint positions: into degrees, and into a robot's own actions.

LeRobot datasets do not state their units. LeRobot records degrees from the middle of each
calibrated range, or -100 to 100 across it. Before June 2025 it recorded degrees from a pose that
was set by hand. A gripper always goes from 0 to 100. A servo reads whole ticks, so real readings
lie on a grid whose spacing reveals the units.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.spec import Array, Box
from robolearn.robot.drivers.arm import Arm
from robolearn.robot.drivers.calibration import TURN, Calibration, read_calibration
from robolearn.robot.drivers.dynamixel import Dynamixel
from robolearn.robot.drivers.hardware import HardwareRobot
from robolearn.robot.drivers.kinematics import SO101
from robolearn.robot.drivers.so101 import NAMES, So101
from robolearn.tools.datasets.fields import Field, ImportSettings
from robolearn.tools.datasets.table import ACTION, Dataset, Rows

log = logging.getLogger(__name__)

_TICK = 360 / (TURN - 1)  # degrees, as LeRobot counts them
_OFF_GRID = 1e-3  # ticks that float32 may have moved a reading
_MIN_VALUES = 8  # this many distinct values do not lie on a grid by chance
_SHORTEST_RANGE = 1500  # ticks; no joint of these arms has less
_SAME_RANGE = 0.02
_GRIPPER = "gripper"
# The scale and offset that LeRobot's guide to backward compatibility gives for an SO arm.
_FROM_LEGACY = {"shoulder_lift": (-1.0, 90.0), "elbow_flex": (1.0, -90.0)}
_UNDER_TABLE = -0.05  # m

_GIVE_CALIBRATION = "--dataset-calibration FILE of the recorded arm, which may be this robot"

_JointValues = Mapping[str, Array]  # the distinct values of each joint but the gripper
_MAX_FAST_SHARE = 0.25  # of rows that may exceed the arm's speed limit; they are slowed down
_HELD_TOLERANCE = 5.0  # degrees that a joint may sag or shake while it counts as held
_RANGE_TOLERANCE = 10.0  # degrees; a recorded arm rests on its stops, outside the allowed range


def convert_to_degrees(
    fields: Mapping[str, Field],
    episodes: Sequence[Rows],
    dataset: Dataset,
    hardware: HardwareRobot | None,
    settings: ImportSettings,
) -> dict[str, Field]:
    """Return the fields that need a scale and an offset. Raise if their units are unclear."""
    angular = [each for each in fields.values() if each.units in ("deg", "deg/s")]
    angular = [each for each in angular if each.scale is None]
    is_given = settings.units or settings.dataset_calibration
    if not angular or not dataset.is_lerobot or dataset.metadata:
        if is_given:
            cause = "--units and --dataset-calibration are for a LeRobot arm's joints in degrees"
            raise InputError(f"{cause}, and no field is one", "Leave them out, or use --scale")
        return {}
    joints = min(angular, key=lambda each: (each.name == ACTION, each.units != "deg"))
    parts = [joints.raw_values(rows) for rows in episodes]
    values = np.concatenate(parts)
    if not is_given:
        joints.check_radians(values)
    column, names = dataset.columns[joints.column], _names(joints, dataset)
    readings = _by_joint(names, values)

    is_dynamixel = isinstance(hardware, Dynamixel)
    if column.is_legacy or settings.units == "legacy":
        maps = _from_legacy(joints.column, names, values, is_dynamixel, settings)
    else:
        _check_one_kind(joints.column, [_by_joint(names, part) for part in parts], readings)
        units, calibration = _units(joints.column, readings, settings)
        if is_dynamixel:
            maps = _to_dynamixel(names, units, calibration)
        elif units == "normalised":
            scales = _scales(joints.column, readings, calibration)
            if isinstance(hardware, So101):
                _check_travel(scales)
            maps = {name: (scale, 0.0) for name, scale in scales.items()}
            log.info("converted '%s' from -100..100 to degrees", joints.column)
        else:
            return {each.name: _mapped(each, [], {}) for each in angular if is_given}
    return {each.name: _mapped(each, _names(each, dataset), maps) for each in angular}


def _names(field: Field, dataset: Dataset) -> list[str]:
    assert isinstance(field.space, Box) and field.indices is not None
    theirs = dataset.columns[field.column].names
    unnamed = field.space.names or [f"value {index + 1}" for index in field.indices]
    return [theirs[index] for index in field.indices] if theirs else list(unnamed)


def _by_joint(names: Sequence[str], values: Array) -> _JointValues:
    pairs = zip(names, values.T, strict=True)
    return {name: np.unique(each) for name, each in pairs if not name.endswith(_GRIPPER)}


def _mapped(field: Field, names: Sequence[str], maps: Mapping[str, tuple[float, float]]) -> Field:
    if unknown := [name for name in names if name not in maps and not name.endswith(_GRIPPER)]:
        cause = f"The field '{field.column}' has {unknown[0]}, whose units are not known"
        raise InputError(cause, f"Convert it with --scale {field.name}=X")
    scale, offset = np.array([maps.get(name, (1, 0)) for name in names] or [(1, 0)], float).T
    return replace(field, scale=scale, offset=field.offset + offset * field.holds_positions)


def _units(
    column: str, readings: _JointValues, settings: ImportSettings
) -> tuple[str, Calibration | None]:
    """Return the units, and the calibration of the recorded arm if that is known."""
    path, inferred = settings.dataset_calibration, _infer_units(readings)
    calibration = read_calibration(path) if path else None
    if inferred and settings.units and inferred != settings.units:
        cause = f"The values of '{column}' show that it is not in --units {settings.units}"
        raise InputError(cause, f"Give --units {inferred}")
    if calibration is None and inferred == "normalised" and settings.calibration:
        own = read_calibration(settings.calibration)
        if all(name in own and _on_grid(each, _span(own, name)) for name, each in readings.items()):
            calibration = own
    if units := settings.units or ("degrees" if inferred == "degrees" or not readings else None):
        return units, calibration
    if calibration:
        return "normalised", calibration
    if inferred:
        raise InputError(
            f"The field '{column}' goes from -100 to 100 over each joint's range, not in degrees",
            f"Give {_GIVE_CALIBRATION}, or --units normalised to find the ranges from the values",
        )
    raise InputError(
        f"The field '{column}' may be in degrees, or go from -100 to 100 over each joint's range, "
        "which was LeRobot's default before 0.4.4",
        f"For degrees, give --units degrees. For -100 to 100, give {_GIVE_CALIBRATION}",
    )


def _infer_units(readings: _JointValues) -> str | None:
    if any(abs(each).max() > 100.001 for each in readings.values()):
        return "degrees"
    varied = [each for each in readings.values() if len(each) >= _MIN_VALUES and (each % 1).any()]
    if varied and all(_is_whole(2 * each / _TICK).all() for each in varied):
        return "degrees"  # from the middle of a range, which may lie between two ticks
    return "normalised" if any(map(_infer_span, varied)) else None


def _check_one_kind(column: str, episodes: Sequence[_JointValues], whole: _JointValues) -> None:
    inferred = [_infer_units(each) for each in episodes]
    if "normalised" in inferred and "degrees" in (*inferred, _infer_units(whole)):
        raise InputError(
            f"In episode {inferred.index('normalised') + 1} the field '{column}' goes from -100 to "
            "100, and in others it is in degrees",
            "Import the datasets that this one was merged from, one by one",
        )


def _is_whole(ticks: Array) -> Array:
    return abs(ticks - ticks.round()) < _OFF_GRID


def _on_grid(values: Array, spans: Array | int) -> Array:
    return np.asarray(_is_whole(np.multiply.outer(spans, (values + 100) / 200)).all(-1))


def _infer_span(values: Array) -> int | None:
    """Return the size in ticks of the joint range that was normalised to -100..100."""
    if len(values) < _MIN_VALUES:
        return None
    spans = np.arange(1, TURN)
    spans = spans[_on_grid(values[:_MIN_VALUES], spans)]
    span = next((each for each in spans.tolist() if _on_grid(values, each)), 0)
    return span if span >= _SHORTEST_RANGE and span % 100 else None  # rounded decimals fit these


def _span(calibration: Calibration, name: str) -> int:
    if name not in calibration:
        cause = f"The calibration has no joint '{name}', only {', '.join(calibration)}"
        raise InputError(cause, f"Give {_GIVE_CALIBRATION}")
    return calibration[name].range_max - calibration[name].range_min


def _scales(
    column: str, readings: _JointValues, calibration: Calibration | None
) -> dict[str, float]:
    scales = {}
    for name, values in readings.items():
        span, sign = _infer_span(values), 1
        if calibration:
            given = _span(calibration, name)
            if span and not _on_grid(values, given) and abs(given / span - 1) > _SAME_RANGE:
                raise InputError(
                    f"The values of {name} come from a range of {span} ticks, and the calibration "
                    f"has {given}, so it is not the recorded arm's",
                    "Give that arm's, or --units normalised to find the ranges from the values",
                )
            span, sign = given, -1 if calibration[name].drive_mode else 1
        if span is None:
            cause = f"The values of '{column}' do not show how many degrees {name} has in its range"
            raise InputError(cause, f"Give {_GIVE_CALIBRATION}")
        scales[name] = sign * span * _TICK / 200
    return scales


def _check_travel(scales: Mapping[str, float]) -> None:
    """Refuse a range that the joint cannot have, because its zero would be in the wrong place."""
    for name in scales.keys() & NAMES:
        if objection := So101.travel(name).problem(name, round(abs(scales[name]) * 200 / _TICK)):
            cause = f"The recorded arm's calibration {objection}"
            raise InputError(cause, "Record again, or convert it with --scale and --offset")


def _to_dynamixel(
    names: Sequence[str], units: str, calibration: Calibration | None
) -> dict[str, tuple[float, float]]:
    """Return each joint's scale and offset. The servo applies the drive mode's sign itself."""
    if calibration is None:
        raise InputError(
            "LeRobot counts a Dynamixel's joints and gripper from their calibrated ranges, and "
            "robolearn counts degrees from the middle of a turn",
            f"Give {_GIVE_CALIBRATION}",
        )
    maps = {}
    for name in names:
        span, low = _span(calibration, name), calibration[name].range_min
        ticks, zero = (span / 200 if units == "normalised" else 1 / _TICK), low + span / 2
        if name.endswith(_GRIPPER):
            ticks, zero = span / 100, low
        maps[name] = ticks * 360 / TURN, (zero - TURN / 2) * 360 / TURN
    return maps


def _from_legacy(
    column: str, names: Sequence[str], values: Array, is_dynamixel: bool, settings: ImportSettings
) -> dict[str, tuple[float, float]]:
    cause = (
        f"The field '{column}' was recorded under LeRobot's old calibration format, from before "
        "June 2025, whose zero is the arm stretched out"
    )
    by_hand = "Convert it with --scale and --offset"
    if is_dynamixel or not set(names) <= set(NAMES):
        raise InputError(cause, by_hand)
    if settings.units != "legacy":
        remedy = "For an SO-100 or SO-101, give --units legacy, which applies LeRobot's own shifts"
        raise InputError(cause, remedy)
    maps = {name: _FROM_LEGACY.get(name, (1.0, 0.0)) for name in names}
    if tuple(names) == NAMES:
        scale, offset = np.array(list(maps.values())).T
        poses = np.radians(values[:: 1 + len(values) // 1000] * scale + offset)
        if (share := np.mean([SO101.tip(pose)[2] < _UNDER_TABLE for pose in poses])) > 0.05:
            cause = f"With --units legacy, the tip would be under the table in {share:.0%} of steps"
            raise InputError(f"{cause}, so that arm had other zeros", by_hand)
    return maps


class PositionConverter:
    """Derives an arm's observations and actions from its joint positions (`--from-positions`).

    The recorded actions are a leader arm's positions. The leader starts elsewhere, runs ahead, and
    keeps going where the follower is blocked, so each action is taken to be the move that the
    follower made. `stride` is the number of dataset rows in a step.
    """

    def __init__(self, arm: Arm, stride: float) -> None:
        self._arm, self._joints, self._stride = arm, arm.joints, stride
        joints = arm.joints
        self.space = Box(joints.low.tolist(), joints.high.tolist(), joints.units, joints.names)
        self._takes_positions = (arm.settings.control or arm.default_control) == "position"

    def check(self, episodes: Sequence[Array]) -> None:
        """Refuse motion that this arm's actions cannot account for."""
        self._check_held(episodes)
        self._check_speeds(episodes)
        if self._takes_positions:
            poses = np.concatenate(episodes)
            beyond = abs(poses - self._in_range(poses)).max(0)
            if beyond.max() > _RANGE_TOLERANCE * self._joints.degree:
                raise InputError(
                    f"The recording takes {self._joints.names[beyond.argmax()]} "
                    f"{beyond.max():.3g} {self._joints.units} beyond this arm's range",
                    "Widen --min-position and --max-position, or check the units",
                )

    def durations(self, poses: Array) -> Array:
        """Return how many steps each move between rows takes: more, if it is too fast."""
        joints, period = self._joints, self._arm.period
        needed = (abs(np.diff(poses, axis=0)) / (joints.max_speed * period))[:, joints.moving]
        if self._arm.settings.move_tip:
            action = self._arm.spec.action
            assert isinstance(action, Box)
            tips = np.array([joints.tip(pose) for pose in poses])
            needed = np.hstack([needed, abs(np.diff(tips, axis=0)) / action.high[:3]])
        return np.maximum(needed.max(1), 1 / self._stride)

    def steps(self, poses: Array) -> Rows:
        """Return the arm's observations at these poses, one for each tick, and its actions."""
        arm = self._arm
        poses = self._in_range(poses) if self._takes_positions else poses
        speeds = np.diff(poses, axis=0, prepend=poses[:1]) / arm.period
        readings = list(map(arm.observation, poses, speeds))
        actions = np.array(list(map(arm.action_between, poses[:-1], poses[1:])))
        seen = {name: np.array([each[name] for each in readings]) for name in readings[0]}
        return seen | {ACTION: actions}

    def _in_range(self, poses: Array) -> Array:
        """Clip poses to the arm's range, because they become position commands."""
        joints, inside = self._joints, poses.copy()
        inside[:, joints.moving] = np.clip(poses, joints.low, joints.high)[:, joints.moving]
        return inside

    def _check_held(self, episodes: Sequence[Array]) -> None:
        joints = self._joints
        held = np.setdiff1d(np.arange(len(joints.names)), joints.moving)
        travel = np.array([np.ptp(poses, axis=0) for poses in episodes])
        moved = held[travel.max(0)[held] > _HELD_TOLERANCE * joints.degree]
        if len(moved):
            name, each = joints.names[moved[0]], travel[:, moved[0]]
            wanted = " ".join(joints.names[index] for index in sorted([*joints.moving, *moved]))
            raise InputError(
                f"In episode {each.argmax() + 1}, {name} moves by {each.max():.3g} {joints.units}, "
                "and no action of this arm moves it",
                f"Import and train with --joints {wanted}",
            )
        usual = np.median(np.concatenate(episodes), 0)
        for index in held[abs(usual - joints.home)[held] > _HELD_TOLERANCE * joints.degree]:
            found = joints.names[index], usual[index], joints.home[index]
            log.warning("%s was held at %.3g, and this arm's --home has it at %.3g", *found)

    def _check_speeds(self, episodes: Sequence[Array]) -> None:
        joints = self._joints
        moves = np.concatenate([np.diff(poses, axis=0) for poses in episodes])
        speeds = abs(moves)[:, joints.moving] * self._stride / self._arm.period
        share = (speeds > 1.1 * joints.max_speed[joints.moving]).any(1).mean()
        if share > _MAX_FAST_SHARE:
            enough = np.ceil(np.quantile(speeds.max(1), 0.9))
            cause = f"In {share:.0%} of steps the recorded arm moves faster than this arm may"
            raise InputError(cause, f"Raise --max-speed, to about {enough:g}")
        steps = sum(self.durations(poses).sum() for poses in episodes)
        if (longer := steps * self._stride / len(moves) - 1) > 0.005:
            log.info("moves beyond this arm's speed are slowed, which adds %.0f%%", 100 * longer)
