"""`robolearn check`: conformance checks for a user's Robot class, and for a client."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar, cast

import numpy as np

from robolearn.core.clock import Ticker
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.interfaces import Reading
from robolearn.core.spec import Array, Box, Observation
from robolearn.core.step import Source, Step
from robolearn.robot.driver import Driver
from robolearn.robot.guard import Guard
from robolearn.robot.settings import DriverSettings
from robolearn.telemetry.diagnostics import Finding, expect, failure
from robolearn.wire import codec
from robolearn.wire.sockets import Router
from robolearn.wire.v1 import robot_pb2 as pb

_SIMULATED_STEPS, _REAL_STEPS = 2000, 50
_HARDWARE_EFFORT = 0.2  # of the way from holding still to a random action

T = TypeVar("T")

_CLIENT_STEPS, _WRONG_ANSWERS = 40, 3
_TIMEOUT = 3.0  # seconds, beyond three periods
_RESET_TIMEOUT = 60.0
_ANSWER_SPREAD = 0.05  # of an action's range, either side of its middle
_SEE = "See the comments in robot.proto"


def check_robot(settings: DriverSettings, may_move: bool) -> Iterator[Finding]:
    """Check that a Robot class does what the control loop relies on."""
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
        yield Finding("ok", "The spec and the limits are valid")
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
            action = still + _HARDWARE_EFFORT * (action - still)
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


class ClientCheck:
    """A policy server that misbehaves, to see whether a client follows robot.proto."""

    def __init__(self, router: Router, may_move: bool) -> None:
        self._router, self._may_move = router, may_move
        self._peer, self._session, self._period = b"", 0, 0.0
        self._step: Step | None = None  # the newest
        self._rng = np.random.default_rng(0)

    def findings(self, seconds: float) -> Iterator[Finding]:
        """Wait up to `seconds` for a client, and yield the result of each check."""
        try:
            yield from self._handshake(seconds)
            if self._spec.simulated or self._may_move:
                self._send(welcome=pb.Welcome(run_id="check"))
                yield from self._steady_steps()
                yield from self._wrong_answers()
                yield self._restart()
            else:
                yield Finding("note", "The rest would move it", "Clear its way, and add --move")
        except RobolearnError as error:
            yield failure(error)
        self._refuse(pb.Refusal.CODE_INCOMPATIBLE, "The check is over", "See its findings")

    def _handshake(self, seconds: float) -> Iterator[Finding]:
        hello = self._next("hello", seconds, "No client said Hello").hello
        codec.check_version(hello.protocol_version)
        self._spec, self._is_lockstep = codec.decode_spec(hello.spec), hello.lockstep
        self._period = self._spec.period
        yield Finding("ok", "Its Hello and its spec are valid")
        for _ in range(2):
            self._send(wait=pb.Wait(reason="the check to begin"))
            self._next("hello", _TIMEOUT, "After a Wait, it did not say Hello again")
        yield Finding("ok", "It waits for a Welcome")

    def _steady_steps(self) -> Iterator[Finding]:
        step, gaps, followed = self._unanswered_step(), [], 0
        for _ in range(_CLIENT_STEPS):
            began, action = time.monotonic(), self._answer(step)
            outcome = self._next_step()
            if outcome.follows(step):
                gaps.append(time.monotonic() - began)
                followed += outcome.source is Source.POLICY and _is_near(outcome.applied, action)
            step = self._unanswered_step() if outcome.is_last else outcome
        yield Finding("ok", "Its steps fit the spec and are numbered in order")
        yield expect(
            followed,
            "It applies the answers, and says so",
            "Its `applied` was never the action that it was sent, from SOURCE_POLICY",
            "Wait for each answer until the deadline, and report it in the next step",
        )
        if gaps and not self._is_lockstep:
            pace = f"Steps come every {np.median(gaps):.4f} s, and its period is {self._period:g} s"
            is_even = abs(np.median(gaps) / self._period - 1) < 0.15
            yield expect(is_even, pace, pace, "Tick on absolute deadlines, one period apart")

    def _wrong_answers(self) -> Iterator[Finding]:
        cases: dict[str, dict[str, int] | None] = {
            "no answer": None,
            "an answer to another step": {"index": 1000},
            "an answer to another episode": {"episode": 1000},
            "an answer to another session": {"session": 2},
        }
        for what, shift in cases.items():
            is_right = all(self._survives(shift) for _ in range(_WRONG_ANSWERS))
            expected = "send the step again" if self._is_lockstep else "fall back, and report that"
            remedy = "Use only an answer with its own session, episode and index. Never wait long"
            yield expect(
                is_right, f"It copes with {what}", f"Given {what}, it does not {expected}", remedy
            )

    def _survives(self, shift: dict[str, int] | None) -> bool:
        step = self._unanswered_step()
        if shift is not None:
            self._answer(step, **shift)
        outcome = self._next_step(may_repeat=self._is_lockstep)
        is_right = outcome is step if self._is_lockstep else outcome.source is Source.FALLBACK
        for _ in range(2):  # or its watchdog might stop it, and rightly
            self._answer(self._unanswered_step())
            self._next_step()
        return is_right

    def _restart(self) -> Finding:
        self._unanswered_step()
        self._refuse(pb.Refusal.CODE_UNKNOWN_SESSION, "The server has restarted", "Say Hello")
        silence = "Told that its session is unknown, it did not say Hello"
        self._next("hello", _TIMEOUT + 3 * self._period, silence, ignoring="step")
        self._send(welcome=pb.Welcome(run_id="check"))
        self._step = None
        self._next_step()
        return Finding("ok", "It opens a session again when the server has restarted")

    def _unanswered_step(self) -> Step:
        while self._step is None or self._step.is_last:
            self._next_step()
        return self._step

    def _next_step(self, may_repeat: bool = False) -> Step:
        last = self._step
        is_resetting = last is None or last.is_last
        seconds = _RESET_TIMEOUT if is_resetting else _TIMEOUT + 3 * self._period
        silence = "No step came" if is_resetting else "It stopped stepping when an answer was due"
        step = codec.decode_step(self._spec, self._next("step", seconds, silence, "hello").step)
        if last and self._is_lockstep and (step.episode, step.index) == (last.episode, last.index):
            return last if may_repeat else self._next_step()
        starts = step.index == 0 and (last is None or step.episode > last.episode)
        if not (starts or step.follows(last)):
            before = f"step {last.index} of episode {last.episode}" if last else "a Welcome"
            cause = f"Step {step.index} of episode {step.episode} came after {before}"
            raise InputError(cause, "Count steps from 0 in each episode, and episodes upwards")
        self._step = step
        return step

    def _answer(self, step: Step, session: int = 0, episode: int = 0, index: int = 0) -> Array:
        """Send a gentle action. The three numbers are offsets that address it wrongly."""
        if isinstance(space := self._spec.action, Box):
            share = 0.5 + self._rng.uniform(-_ANSWER_SPREAD, _ANSWER_SPREAD, space.shape)
            action = (space.low + share * np.subtract(space.high, space.low)).astype(space.dtype)
        else:
            action = self._rng.integers(space.counts)
        tensor = codec.encode_tensor(action)
        answer = pb.Action(episode=step.episode + episode, index=step.index + index, action=tensor)
        self._send(session, action=answer)
        return action

    def _next(self, kind: str, seconds: float, silence: str, ignoring: str = "") -> pb.ToServer:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and (
            received := self._router.receive(left)
        ):
            message = codec.parse(pb.ToServer, received.open())
            if message.session == 0 or self._session not in (0, message.session):
                remedy = "Pick one random number that is not 0, and put it in every message"
                raise InputError(f"A message has the session {message.session}", remedy)
            self._peer, self._session = received.peer, message.session
            if (found := message.WhichOneof("body")) == kind:
                return message
            if found == "goodbye":
                raise RobolearnError("It left before the check was over", "Let it run for longer")
            if found not in (ignoring, "idle"):
                raise InputError(f"It sent a {found} where a {kind} was due", _SEE)
        raise RobolearnError(f"{silence} within {seconds:.0f} s", _SEE)

    def _send(self, shift: int = 0, **body: Any) -> None:
        self._router.send(self._peer, pb.ToRobot(session=self._session ^ shift, **body))

    def _refuse(self, code: pb.Refusal.Code, cause: str, remedy: str) -> None:
        self._send(refusal=pb.Refusal(code=code, cause=cause, remedy=remedy))


def _is_near(applied: Array | None, action: Array) -> bool:
    """Return whether some value was applied as sent. A client's limits may change the others."""
    return applied is not None and bool(np.isclose(applied, action, 1e-3).any())
