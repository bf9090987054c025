"""`robolearn check --robot`: checks that a Robot class does what the control loop relies on."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar, cast

import numpy as np

from robolearn.core.clock import Ticker
from robolearn.core.errors import RobolearnError
from robolearn.core.interfaces import Reading
from robolearn.core.spec import Array, Box, Observation
from robolearn.robot.driver import Driver
from robolearn.robot.guard import Guard
from robolearn.robot.settings import DriverSettings
from robolearn.testing.findings import Finding, expect, failure

_SIMULATED_STEPS, _REAL_STEPS = 2000, 50
_GENTLE = 0.2  # of the way from holding still to a random action

T = TypeVar("T")


def check_robot(settings: DriverSettings, may_move: bool) -> Iterator[Finding]:
    with closing(Driver.open(settings)) as robot:
        try:
            yield from _RobotCheck(robot).findings(may_move)
        except RobolearnError as error:
            yield failure(error)


class _RobotCheck:
    def __init__(self, robot: Driver) -> None:
        self._robot, self._spec, self._guard = robot, robot.spec, Guard(robot.spec, robot.limits)
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._applied: list[Array] = []

    def findings(self, may_move: bool) -> Iterator[Finding]:
        robot, is_simulated = self._robot, self._spec.simulated
        yield Finding("ok", "The spec and the limits are sound")
        if not (is_simulated or robot.hardware or robot.limits.min_position is not None):
            yield Finding("note", "Its joints have no range", "Declare one in `limits`")
        robot.stop()
        robot.stop()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(robot.estop).result()
        yield Finding("ok", "stop() and estop() can be called at any time")
        if not (is_simulated or may_move):
            yield Finding("note", "The rest would move it", "Clear its way, and add --move")
            return
        readings = self._episode(_SIMULATED_STEPS if is_simulated else _REAL_STEPS)
        yield Finding("ok", f"{len(readings)} readings fit the spec")
        yield from self._actions_and_times()
        yield from self._observations_and_rewards(readings)
        if is_simulated:
            yield expect(
                all(map(_are_alike, readings, self._episode(20))),
                "A seed repeats its episode",
                "The same seed and actions give other observations",
                "Draw all randomness from a generator that reset(seed) seeds",
            )

    def _episode(self, most_steps: int) -> list[Reading]:
        robot, rng = self._robot, np.random.default_rng(0)
        try:
            robot.engage()
            readings = [robot.reset(0)]
            self._guard.reset()
            ticker = Ticker(self._spec.period, 1.0)
            while len(readings) <= most_steps and not _is_last(readings[-1]):
                action = self._action(rng, cast(Observation, readings[-1].observation))
                self._applied.append(self._timed("apply", robot.apply, action))
                if not self._spec.simulated:
                    ticker.wait()
                readings.append(self._timed("read", robot.read))
        finally:
            robot.stop()
        return readings

    def _action(self, rng: np.random.Generator, seen: Observation) -> Array:
        space = self._spec.action
        if not isinstance(space, Box):
            return self._guard.filter(rng.integers(space.counts), seen)[0]
        action = rng.uniform(space.low, space.high)
        if not self._spec.simulated:
            self._guard.reset()
            still = self._guard.filter(None, seen)[0]
            action = still + _GENTLE * (action - still)
        return self._guard.filter(action, seen)[0]

    def _timed(self, name: str, call: Callable[..., T], *arguments: object) -> T:
        began = time.monotonic()
        result = call(*arguments)
        self._seconds[name].append(time.monotonic() - began)
        return result

    def _actions_and_times(self) -> Iterator[Finding]:
        if not self._applied:
            yield Finding("wrong", "reset() gives a reading that ends the episode", "Start afresh")
            return
        if isinstance(space := self._spec.action, Box):
            yield expect(
                _inside(self._applied, space),
                "apply() returns actions within the range",
                "apply() returns actions outside the action's range",
                "Return what was sent in the units of the spec, not in the motors' own",
            )
        read, apply = (1000 * np.median(self._seconds[name]) for name in ("read", "apply"))
        times = f"read() takes {read:.1f} ms and apply() {apply:.1f} ms"
        is_quick = read + apply < 500 * self._spec.period
        remedy = "Do not sleep or wait for a sensor in them, or raise --period"
        yield expect(is_quick, times, f"{times}, which is over half a period", remedy)

    def _observations_and_rewards(self, readings: list[Reading]) -> Iterator[Finding]:
        if max(each.age for each in readings) > self._robot.limits.max_sensor_age:
            remedy = "`age` is the seconds since the capture, not the time of it"
            yield Finding("wrong", "Readings are older than max_sensor_age", remedy)
        for name, space in self._spec.observations.items():
            values = np.array([each.observation[name] for each in readings])
            if (values == values[0]).all():
                yield Finding("note", f"'{name}' never changed", "A goal need not; a sensor should")
            elif isinstance(space, Box) and not _inside(values, space):
                yield Finding("note", f"'{name}' leaves its bounds", "Check its units")
        if len({each.reward for each in readings[1:]}) == 1:
            yield Finding("note", "The reward never changed", "A sparse one takes long to find")
        if self._spec.simulated and not _is_last(readings[-1]):
            remedy = "Set `truncated` at a time limit, or give --episode-steps"
            yield Finding("note", f"The episode did not end in {_SIMULATED_STEPS} steps", remedy)


def _is_last(reading: Reading) -> bool:
    return reading.terminated or reading.truncated


def _are_alike(one: Reading, other: Reading) -> bool:
    return all(np.array_equal(value, other.observation[k]) for k, value in one.observation.items())


def _inside(values: Array | list[Array], space: Box) -> bool:
    return bool(np.allclose(np.clip(values, space.low, space.high), values, 1e-4, 1e-6))
