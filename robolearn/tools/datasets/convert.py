"""Converts a dataset's episodes into a robot's steps."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.rewards import GoalSettings
from robolearn.core.spec import Array, Box, Discrete, Provenance, Spec, conform
from robolearn.core.step import MAX_REWARD, Source, Step
from robolearn.data.episodes import Episode
from robolearn.robot.drivers.arm import Arm
from robolearn.robot.drivers.hardware import HardwareRobot
from robolearn.tools.datasets import resample
from robolearn.tools.datasets.fields import FieldMapper, ImportSettings, takes_positions
from robolearn.tools.datasets.joints import PositionConverter, convert_to_degrees
from robolearn.tools.datasets.resample import FrameTransform, crop_window
from robolearn.tools.datasets.table import (
    ACTION,
    HUMAN_ACTION,
    INTERVENED,
    REWARD,
    SKIPPED,
    SOURCE,
    SUCCESS,
    UNKNOWN,
    Dataset,
    Ending,
    Rows,
    read_endings,
    split,
)

log = logging.getLogger(__name__)

_JOINTS = "joints"
_SAME_RATE = 0.01
_MAX_TRACKING_ERROR = 10.0  # degrees between a joint and its target, allowing for lag and sag
_ACTIONS = (ACTION, HUMAN_ACTION)
_OUTCOMES = {True: "succeeded", False: "failed (not imitated)", None: "not marked"}


class Converter:
    """The constructor checks the whole dataset, so a mismatch is refused before any writing."""

    def __init__(
        self, dataset: Dataset, spec: Spec, hardware: HardwareRobot | None, settings: ImportSettings
    ) -> None:
        self._dataset, self._settings = dataset, settings
        self._stride = _rows_per_step(dataset, spec, hardware, settings)
        self._positions: PositionConverter | None = None
        spaces = {**spec.observations, ACTION: spec.action}
        if settings.from_positions:
            if not isinstance(hardware, Arm):
                remedy = "Give its --config or --robot; an emulated one will do"
                raise InputError("--from-positions needs one of the built-in arms", remedy)
            self._positions = PositionConverter(hardware, self._stride)
            spaces = {**spec.cameras, _JOINTS: self._positions.space}
        fields = FieldMapper(dataset, settings, list(dict.fromkeys([*spaces, *dataset.roles])))
        usual = {name: dataset.observed(name) for name in spaces} | {ACTION: dataset.roles[ACTION]}
        self._fields = {name: fields.find(name, each, usual[name]) for name, each in spaces.items()}
        for one, other in combinations(map(self._fields.__getitem__, spec.cameras), 2):
            if one.column == other.column:
                cause = f"The cameras '{one.name}' and '{other.name}' would both be '{one.column}'"
                raise InputError(cause, "Give each a field of its own with --field")
        found = {role: fields.column(role, names) for role, names in dataset.roles.items()}
        self._roles = {role: column for role, column in found.items() if column}
        self._check_roles()
        self._transforms = {name: FrameTransform(size) for name, size in spec.cameras.items()}
        if not dataset.metadata and "cameras" not in settings.accept_changes:
            for name in spec.cameras.keys() & spec.provenance.cameras.keys():
                shape = dataset.columns[self._fields[name].column].shape
                box = crop_window(name, spec.provenance.cameras[name], shape, settings)
                self._transforms[name] = FrameTransform(spec.cameras[name], box)
        self.spec = replace(spec, provenance=self._provenance(spec.provenance))
        self._merge = self._choose_merge()

        episodes = list(self._read(with_cameras=False))
        if not episodes:
            raise InputError("The dataset has no episode of a whole step", "Check the path")
        self._check_finite(episodes)
        self._fields |= convert_to_degrees(self._fields, episodes, dataset, hardware, settings)
        # LeRobot's evaluation counts a success in any row.
        any_row = dataset.is_lerobot and SOURCE not in self._roles
        self._endings = read_endings(episodes, settings.assume_success, any_row)
        reasons = dataset.metadata.end_reasons if dataset.metadata else ()
        if len(reasons) == len(episodes) and not settings.assume_success:
            pairs = zip(self._endings, reasons, strict=True)
            self._endings = [replace(each, reason=stored or each.reason) for each, stored in pairs]
        self._check_values(episodes)

    def episodes(self) -> Iterator[Episode]:
        counts = Counter[str]()
        pairs = zip(self._read(with_cameras=True), self._endings, strict=True)
        for number, (rows, ending) in enumerate(pairs, 1):
            if len(times := self._ticks(rows, ending)) > 1:
                counts.update([_OUTCOMES[ending.success]])
                yield self._steps(number, rows, times, ending)
            else:
                counts.update(["too short for a step (left out)"])
        log.info("episodes: %s", ", ".join(f"{count:,} {how}" for how, count in counts.items()))

    def _check_roles(self) -> None:
        usual = self._dataset.roles
        if ACTION not in self._roles:
            cause = f"The dataset has no field '{usual[ACTION][0]}'"
            raise InputError(cause, f"Give --field {ACTION}=FIELD")
        if not (self._roles.keys() & {REWARD, SUCCESS} or self._settings.assume_success):
            raise InputError(
                f"The dataset has no reward: there is no field '{usual[REWARD][0]}'",
                "Give --field reward=FIELD, or --assume-success if every episode ends in one",
            )
        shapes = {role: self._dataset.columns[each].shape for role, each in self._roles.items()}
        for role, shape in shapes.items():
            if math.prod(shape) != (size := math.prod(shapes[ACTION]) if role in _ACTIONS else 1):
                cause = f"The field '{self._roles[role]}' has the shape {shape}, not {size} values"
                raise InputError(cause, f"Choose another with --field {role}=FIELD")

    def _provenance(self, robots: Provenance) -> Provenance:
        """Return the steps' provenance. Only our exports record their reward and camera crops."""
        dataset = self._dataset
        if dataset.metadata is None:
            is_rewarded_here = robots.reward and REWARD not in self._roles
            return Provenance(
                robots.joints, {}, _sparse_success_reward(robots) if is_rewarded_here else {}
            )
        exported = dataset.metadata.spec.provenance
        origins = {name: dataset.origin(each.column) for name, each in self._fields.items()}
        is_converted = bool(self._settings.scale or self._settings.offset)
        is_same_reward = self._roles.get(REWARD) == dataset.roles[REWARD][0]
        joints = robots.joints if is_converted else exported.joints or robots.joints
        crops = exported.cameras
        cameras = {name: crops[old] for name, old in origins.items() if old in crops}
        reward = exported.reward if is_same_reward else {}
        return Provenance(joints, cameras, reward, exported.accepted)

    def _choose_merge(self) -> resample.Merge:
        if self._positions or not isinstance(self.spec.action, Box):
            return "last"
        action, metadata = self._fields[ACTION], self._dataset.metadata
        exported = metadata.spec if metadata and action.units else self.spec
        if takes_positions(exported) != takes_positions(self.spec):
            raise InputError(
                f"Of the field '{action.column}' and the robot's action, only one is a position",
                "Give the --control that it was recorded with, or --from-positions",
            )
        if self._stride == 1:
            return "last"
        known: resample.Merge | None = "mean" if action.units.endswith("/s") else None
        known = "last" if action.holds_positions or takes_positions(self.spec) else known
        if merge := self._settings.resample_actions or known:
            return merge
        raise InputError(
            f"The dataset does not tell what kind of action '{action.column}' is",
            "Give --resample-actions last for positions, mean for speeds or sum for moves",
        )

    def _read(self, with_cameras: bool) -> Iterator[Rows]:
        """Yield each episode's columns by name. Columns with a role also appear under that role."""
        wanted: dict[str, FrameTransform | None] = dict.fromkeys(self._roles.values())
        for name, field in self._fields.items():
            if with_cameras or name not in self._transforms:
                wanted[field.column] = self._transforms.get(name)
        for columns in self._dataset.episodes(wanted):
            rows = {
                role: columns[column] if role in _ACTIONS else columns[column][:, 0]
                for role, column in self._roles.items()
            }
            rows[SOURCE], rows[ACTION] = _applied(rows)
            if len(rows[ACTION]):
                yield from split(rows | {self._roles[ACTION]: rows[ACTION]}, columns)

    def _check_finite(self, episodes: Sequence[Rows]) -> None:
        for rows in episodes:
            for field in self._fields.values():
                if field.column in rows and not np.isfinite(field.raw_values(rows)).all():
                    cause = f"The field '{field.column}' holds NaN or infinity"
                    raise InputError(cause, "Repair the dataset")
            if REWARD in rows and not (abs(rows[REWARD]) <= MAX_REWARD).all():
                cause = f"The field '{self._roles[REWARD]}' holds NaN, or a reward beyond ±1e9"
                raise InputError(cause, "Choose another with --field reward=FIELD")

    def _check_values(self, episodes: Sequence[Rows]) -> None:
        for name, field in self._fields.items():
            if name != ACTION and field.column in episodes[0]:
                field.check_range(np.concatenate([field.values(rows) for rows in episodes]))
        timed = [
            (rows, times)
            for rows, ending in zip(episodes, self._endings, strict=True)
            if len(times := self._ticks(rows, ending)) > 1
        ]
        if not timed:
            raise InputError("The dataset has no episode of a whole step", "Check the path")
        if self._positions:
            self._positions.check([self._fields[_JOINTS].values(rows) for rows in episodes])
            return
        action = self._fields[ACTION]
        action.check_range(actions := np.concatenate([self._actions(*each) for each in timed]))
        if is_goal := action.holds_positions or takes_positions(self.spec):
            self._check_tracking(episodes)
        # Elsewhere, the recorded robot or environment had the same limits and kept to them.
        if action.has_known_units or not (is_goal or self.spec.simulated):
            action.check_limits(actions)

    def _check_tracking(self, episodes: Sequence[Rows]) -> None:
        """Refuse targets that the joints do not track, as when a leader arm has another zero."""
        action, joints = self._fields[ACTION], self._fields.get(_JOINTS)
        if joints is None or joints.space != action.space or action.units != "deg":
            return
        gaps = [action.values(rows) - joints.values(rows)[: len(rows[ACTION])] for rows in episodes]
        assert isinstance(action.space, Box)
        usual = np.median(np.concatenate(gaps), 0)
        for name, gap in zip(action.space.names, usual, strict=False):
            if abs(gap) > _MAX_TRACKING_ERROR and "grip" not in name:
                raise InputError(
                    f"The field '{action.column}' keeps {name} {gap:.3g} deg from where it was",
                    f"Give --from-positions, or take that away with --offset {ACTION}=[...]",
                )

    def _ticks(self, rows: Rows, ending: Ending) -> Array:
        """Return the times of the robot's steps, in rows.

        A last action with no observation after it is left out, unless it ended the task. When
        resampling it is always left out, because interpolation needs an observation at each end.
        """
        count = len(rows[ACTION])
        if self._positions:
            return resample.ticks(self._positions.durations(self._fields[_JOINTS].values(rows)))
        seen = [len(rows[each.column]) for each in self._fields.values() if each.column in rows]
        is_whole = max(seen) > count or (ending.terminated and self._stride == 1)
        return resample.ticks(np.full(count if is_whole else count - 1, 1 / self._stride))

    def _actions(self, rows: Rows, times: Array) -> Array:
        action = self._fields[ACTION]
        return resample.actions(action.values(rows), times, action.space, self._merge)

    def _steps(self, number: int, rows: Rows, times: Array, ending: Ending) -> Episode:
        spec, used = self.spec, int(times[-1])
        found = {
            name: resample.observations(field.values(rows), times, field.space)
            for name, field in self._fields.items()
            if name != ACTION
        }
        if self._positions:
            found |= self._positions.steps(found[_JOINTS])
        else:
            found[ACTION] = self._actions(rows, times)
        for name, space in {**spec.observations, ACTION: spec.action}.items():
            if isinstance(space, Discrete):
                found[name] = found[name].round().astype(np.int64)
        if isinstance(spec.action, Box):
            found[ACTION] = np.clip(found[ACTION], spec.action.low, spec.action.high)
        rewards = _rewards(rows, times, ending)
        sources = resample.middles(rows[SOURCE], times)
        successes = resample.middles(rows.get(SUCCESS, np.full(used, UNKNOWN)), times)
        skipped = resample.totals(rows.get(SKIPPED, np.zeros(used))[:used], times)

        seen = ({name: found[name][i] for name in spec.observations} for i in range(len(times)))
        steps = [Step(number, 0, spec.conform(next(seen)))]
        for row, observation in enumerate(seen):
            applied = conform(f"An action of episode {number}", spec.action, found[ACTION][row])
            steps.append(
                Step(
                    *(number, row + 1, spec.conform(observation), applied),
                    source=Source(sources[row]),
                    reward=float(rewards[row]),
                    skipped_ticks=int(skipped[row]),
                    success=bool(successes[row]) if successes[row] >= 0 else None,
                )
            )
        steps[-1] = replace(
            steps[-1],
            terminated=ending.terminated,
            truncated=not ending.terminated,
            partial=ending.partial,
            success=ending.success,
            end_reason=ending.reason,
        )
        return steps


def _rows_per_step(
    dataset: Dataset, spec: Spec, hardware: HardwareRobot | None, settings: ImportSettings
) -> float:
    theirs, ours = settings.fps or dataset.rate, 1 / spec.period
    if theirs is None and hardware:  # an environment's dataset has that environment's rate
        cause = f"The dataset does not state its rate, and the robot takes {ours:g} steps a second"
        raise InputError(cause, "Give the dataset's with --fps")
    if theirs is None or math.isclose(theirs, ours, rel_tol=_SAME_RATE):
        return 1.0
    cause = f"The dataset's fps is {theirs:g}, and the robot takes {ours:g} steps a second"
    slower = f"run the robot with --period {1 / theirs:.4g}"
    if theirs < ours:
        raise InputError(cause, f"--resample cannot make up readings, so {slower}")
    if not settings.resample:
        raise InputError(cause, f"Give --resample, or {slower}")
    return theirs / ours


def _applied(rows: Rows) -> tuple[Array, Array]:
    """Return the source of each applied action, and the action itself."""
    actions, is_human = rows[ACTION], np.ones(len(rows[ACTION]), bool)
    if HUMAN_ACTION in rows:  # it is filled with zeros or NaN outside interventions
        is_human = np.count_nonzero(np.nan_to_num(rows[HUMAN_ACTION]), axis=1) > 0
    if INTERVENED in rows:
        is_human = rows[INTERVENED] > 0
    if HUMAN_ACTION in rows:
        actions = np.where(is_human[:, None], rows[HUMAN_ACTION], actions)
    sources = np.where(is_human, Source.HUMAN, Source.POLICY)
    if SOURCE in rows:
        sources = np.where(np.isin(rows[SOURCE], list(Source)), rows[SOURCE], sources)
    return sources.astype(int), actions


def _rewards(rows: Rows, times: Array, ending: Ending) -> Array:
    """Return each step's reward. A terminal reward is kept even if the last action is left out."""
    if REWARD not in rows:
        return np.append(np.zeros(len(times) - 2), bool(ending.success))
    kept, dropped = np.split(rows[REWARD], [int(times[-1])])
    rewards, final = resample.rewards(kept, times), dropped.sum()
    stands_out = abs(final - np.clip(final, kept.min(), kept.max())) > np.ptp(kept)
    is_rare = resample.is_sparse(kept) and not kept[-1]
    rewards[-1] += final * (ending.terminated or stands_out or is_rare)
    return rewards


def _sparse_success_reward(robots: Provenance) -> dict[str, str]:
    """Define a reward of 1 for a success, to which the learner adds the robot's goal rewards."""
    others = GoalSettings.others(robots.reward)
    others.pop("reward_function", None)
    return others | {"key_reward": "true", "success_reward": "1.0"}
