"""Turns a dataset's episodes into a robot's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import combinations, pairwise

import numpy as np

from robolearn.core.errors import InputError
from robolearn.core.spec import Array, Box, Discrete, Image, Spec, conform
from robolearn.core.step import MAX_REWARD, Source, Step
from robolearn.data.episodes import Episode
from robolearn.datasets.fields import Fields
from robolearn.datasets.settings import MappingSettings
from robolearn.datasets.table import ACTION, REWARD, SOURCE, SUCCESS, TERMINATED, Dataset
from robolearn.robot.drivers.arm import Arm

_JOINTS = "joints"
_SAME_RATE = 0.01
_TOO_QUICK = 0.25  # the share of moves that may be beyond the arm's speed, and are cut to it


class Converter:
    """Whatever does not fit is refused while this is made, before anything is written."""

    def __init__(self, dataset: Dataset, spec: Spec, arm: Arm | None, settings: MappingSettings):
        self._dataset, self._spec, self._settings = dataset, spec, settings
        self._arm = arm if settings.from_positions else None
        spaces = {**spec.observations, ACTION: spec.action}
        if settings.from_positions:
            if arm is None:
                remedy = "Give its --config or --robot; an emulated one will do"
                raise InputError("--from-positions needs one of the built-in arms", remedy)
            joints = arm.joints
            whole = Box(joints.low.tolist(), joints.high.tolist(), joints.units, joints.names)
            spaces = {**spec.cameras, _JOINTS: whole, ACTION: whole}
        outcomes = (REWARD, TERMINATED, SOURCE, SUCCESS)
        fields = Fields(dataset, settings, [*spaces, *outcomes])
        self._fields = {
            name: fields.find(name, space, self._usual(name)) for name, space in spaces.items()
        }
        for one, other in combinations(map(self._fields.__getitem__, spec.cameras), 2):
            if one.column == other.column:
                cause = f"The cameras '{one.name}' and '{other.name}' would both be '{one.column}'"
                raise InputError(cause, "Give each a field of its own with --field")
        found = {role: fields.column(role, [dataset.roles[role]]) for role in outcomes}
        self._outcomes = {role: column for role, column in found.items() if column}
        if REWARD not in self._outcomes and not settings.assume_success:
            raise InputError(
                f"The dataset has no reward: there is no field '{dataset.roles[REWARD]}'",
                "Give --field reward=FIELD, or --assume-success if every episode ends in one",
            )
        self._stride = self._rows_a_step()
        self._check_values()

    def _usual(self, name: str) -> list[str]:
        return [self._dataset.roles[name]] if name == ACTION else [*self._dataset.observed(name)]

    def _rows_a_step(self) -> float:
        theirs, ours = self._dataset.rate, 1 / self._spec.period
        if theirs is None or math.isclose(theirs, ours, rel_tol=_SAME_RATE):
            return 1.0
        cause = f"The dataset's fps is {theirs:g}, and the robot takes {ours:g} steps a second"
        slower = f"run the robot with --period {1 / theirs:.4g}"
        if theirs < ours:
            raise InputError(cause, f"--resample cannot make up readings, so {slower}")
        if not (self._settings.resample and (self._arm or self._settings.resample_actions)):
            how = "" if self._arm else " --resample-actions last, mean or sum"
            raise InputError(cause, f"Give --resample{how}, or {slower}")
        return theirs / ours

    def _check_values(self) -> None:
        episodes = [self._resampled(each) for each in self._read(with_cameras=False)]
        episodes = [each for each in episodes if len(each[ACTION])]
        if not episodes:
            raise InputError("The dataset has no episode of a whole step", "Check the path")
        for name, field in self._fields.items():
            if name in episodes[0]:
                field.check_units(np.concatenate([episode[name] for episode in episodes]))
        if not all((abs(each[REWARD]) <= MAX_REWARD).all() for each in episodes):
            cause = f"The field '{self._outcomes[REWARD]}' holds NaN, or a reward beyond ±1e9"
            raise InputError(cause, "Choose another with --field reward=FIELD")
        if arm := self._arm:
            moves = np.concatenate([np.diff(each[ACTION], axis=0) for each in episodes])
            is_quick = (abs(moves) > 1.1 * arm.joints.max_speed * arm.period)[:, arm.joints.moving]
            if len(moves) and (share := is_quick.any(1).mean()) > _TOO_QUICK:
                cause = f"In {share:.0%} of steps the field '{self._fields[ACTION].column}' moves"
                raise InputError(f"{cause} faster than this arm may", "Raise --max-speed")

    def _read(self, with_cameras: bool) -> Iterator[dict[str, Array]]:
        fields = [
            f for f in self._fields.values() if with_cameras or not isinstance(f.space, Image)
        ]
        wanted: dict[str, Image | None] = dict.fromkeys(self._outcomes.values())
        wanted |= {f.column: f.space if isinstance(f.space, Image) else None for f in fields}
        for episode in self._dataset.episodes(wanted):
            found = {role: episode[column][:, 0] for role, column in self._outcomes.items()}
            yield found | {field.name: field.values(episode) for field in fields}

    def _resampled(self, rows: Mapping[str, Array]) -> dict[str, Array]:
        """Return a row for each step, and in observations one more for the first reading."""
        count = len(rows[ACTION])
        seen = [name for name in self._fields if name != ACTION and name in rows]
        is_assumed = self._settings.assume_success
        terminated = bool(count and (is_assumed or rows.get(TERMINATED, [False])[-1]))
        # With no reading after the last action, that action is of use only if it ended the task.
        has_last = self._dataset.has_last_reading
        usable = count if terminated or has_last else max(0, count - 1)
        # Counted back from the end, so that the step which earns the reward is a whole one.
        ticks = np.arange(usable, -0.5, -self._stride).round().astype(int)[::-1]
        spans, last = list(pairwise(ticks)), ticks[1:] - 1
        merge = self._settings.resample_actions or "last"
        merged = [_MERGES[merge](rows[ACTION][start:end]) for start, end in spans]
        rewards = rows.get(REWARD, np.zeros(count))
        found = {name: rows[name][np.minimum(ticks, len(rows[name]) - 1)] for name in seen}
        found[ACTION] = np.reshape(merged, (len(spans), rows[ACTION].shape[1]))
        found[REWARD] = np.array([rewards[start:end].sum() for start, end in spans])
        found[SOURCE] = rows.get(SOURCE, np.full(count, Source.HUMAN))[last]
        found[SUCCESS] = rows.get(SUCCESS, np.full(count, -1))[last]
        found[TERMINATED] = terminated & (last == usable - 1)
        if is_assumed and spans:
            found[REWARD][-1], found[SUCCESS][-1] = found[REWARD][-1] + (REWARD not in rows), 1
        return found

    def episodes(self) -> Iterator[Episode]:
        for number, rows in enumerate(map(self._resampled, self._read(with_cameras=True)), 1):
            if len(rows[ACTION]):
                yield self._steps(number, rows | self._from_positions(rows))

    def _from_positions(self, rows: Mapping[str, Array]) -> dict[str, Array]:
        if (arm := self._arm) is None:
            return {}
        poses, goals = rows[_JOINTS], rows[ACTION]
        speeds = np.diff(poses, axis=0, prepend=poses[:1]) / arm.period
        seen = list(map(arm.observation, poses, speeds))
        actions = list(map(arm.action_between, [poses[0], *goals[:-1]], goals))
        return {name: np.array([each[name] for each in seen]) for name in seen[0]} | {
            ACTION: np.array(actions)
        }

    def _steps(self, number: int, rows: Mapping[str, Array]) -> Episode:
        spec, count = self._spec, len(rows[ACTION])
        spaces = {**spec.observations, ACTION: spec.action}
        typed = {
            name: rows[name].round().astype(np.int64) if isinstance(space, Discrete) else rows[name]
            for name, space in spaces.items()
        }
        if isinstance(spec.action, Box):
            typed[ACTION] = np.clip(typed[ACTION], spec.action.low, spec.action.high)
        seen = [spec.conform({n: typed[n][i] for n in spec.observations}) for i in range(count + 1)]
        steps = [Step(number, 0, seen[0])]
        for row in range(count):
            applied = conform(f"An action of episode {number}", spec.action, typed[ACTION][row])
            source, success = rows[SOURCE][row], rows[SUCCESS][row]
            terminated = bool(rows[TERMINATED][row])
            steps.append(
                Step(
                    *(number, row + 1, seen[row + 1], applied),
                    source=Source(source) if source in list(Source) else Source.HUMAN,
                    reward=float(rows[REWARD][row]),
                    terminated=terminated,
                    truncated=row == count - 1 and not terminated,
                    success=None if success < 0 else bool(success),
                )
            )
        return steps


_MERGES = {
    "last": lambda rows: rows[-1],
    "mean": lambda rows: rows.mean(0),
    "sum": lambda rows: rows.sum(0),
}
