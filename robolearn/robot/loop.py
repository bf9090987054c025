"""The control loop, which runs at a fixed rate and never waits past a deadline.

Each tick sends an observation to the policy, passes the action through the guard, applies it, and
reads the next observation. A hold (a pause, a stop, or a fault of hardware) lasts until `arm`.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import cast

from robolearn.core.clock import Clock, Ticker
from robolearn.core.errors import Fault, InputError, RobolearnError
from robolearn.core.interfaces import Reading
from robolearn.core.process import Shutdown
from robolearn.core.spec import Array, Observation
from robolearn.core.step import Source, Step
from robolearn.robot.driver import Driver
from robolearn.robot.guard import Guard
from robolearn.robot.interlock import EMERGENCY, Interlock, Latch
from robolearn.robot.policy_client import PolicyClient
from robolearn.robot.settings import DriverSettings
from robolearn.robot.teleoperators import Teleoperation
from robolearn.telemetry.metrics import end_reason

log = logging.getLogger(__name__)

_POLL = 0.05  # seconds between checks of the latch and the budget, while there are no ticks
_PAUSE_AFTER_FAULT = 0.25  # seconds, so that a simulator with a lasting fault does not spin
_SECONDS_TO_ARM = 0.75  # for the server to answer; a later start would surprise the user
_SERVER_IS_SILENT = "the policy server does not answer"


@dataclass(frozen=True)
class Budget:
    seconds: float = math.inf
    steps: float = math.inf
    episodes: float = math.inf


class ControlLoop:
    def __init__(
        self,
        robot: Driver,
        client: PolicyClient,
        settings: DriverSettings,
        shutdown: Shutdown,
        clock: Clock = time,
        teleop: Teleoperation | None = None,
        ping: Callable[[float, float], bool] | None = None,
    ) -> None:
        """`ping` is `RemoteClient.ping`, if the policy is in another process."""
        self._teleop, self._ping = teleop, ping
        self._robot, self._client, self._shutdown, self._clock = robot, client, shutdown, clock
        self.period = period = robot.spec.period
        self.is_hardware = not robot.spec.simulated
        is_realtime = settings.pace == "realtime"
        self._ticker = Ticker(period, settings.deadline, clock) if is_realtime else None
        self._watchdog = max(settings.watchdog, 3 * period)
        self.guard = Guard(robot.spec, robot.limits)
        self.latch = Latch(robot.spec.simulated, robot.estop)
        self.interlock: Interlock | None = None
        self.is_moving = self._is_arming = False
        self.steps = self.missed_deadlines = 0
        self.returns: list[float] = []  # of the episodes that the robot itself ended
        self.end_reasons: list[str] = []  # of the same episodes
        # This gets the reason when an episode is cut short after its last step was sent.
        self.on_cut: Callable[[str], object] = str
        self._episode, self._return = 0, 0.0
        self._first_tick = math.inf
        self._unanswered = 0.0  # seconds without an answer, counted across episodes
        self._fault: str | None = None
        self._remedy, self._is_reset = "", False
        robot.halt_when(self._is_halted)

    @property
    def state(self) -> str:
        return self.latch.held_by or (
            "running" if self._client.connected else "waiting for the policy server"
        )

    def command(self, verb: str, detail: str = "") -> str:
        """Handle a user's command. Any thread may call this."""
        if verb == "state":
            return self.state
        if verb == "arm" and self.is_hardware:
            return self._arm()
        if verb in ("success", "failure"):
            return self._robot.label(verb == "success")
        if verb == "redo":
            raise InputError("Only a recording can redo an episode", "Mark it as a failure")
        if verb in ("steer", "takeover"):
            if self._teleop is None:
                cause = "Evaluations and vector environments cannot be steered"
                raise InputError(cause, "Pause or stop it")
            return self._teleop.command(verb, detail)
        return self.latch.command(verb)

    def _arm(self) -> str:
        if not self._client.connected:
            raise RobolearnError(
                "The robot has no policy server, and would start moving whenever one came",
                "Arm it when it says that it is waiting for that",
            )
        if cause := self.check_interlock():
            raise RobolearnError(
                f"The robot was not armed, because {cause}",
                "If you pressed Ctrl-Z, type `fg` there. Then arm it again",
            )
        if self.latch.held_by is not None:
            self._is_arming = True
            self.latch.command("arm")
        deadline = time.monotonic() + _SECONDS_TO_ARM + 3 * _POLL
        while self._ping and self._is_arming and not self.is_moving and time.monotonic() < deadline:
            if self.latch.held_by and self._is_arming:
                cause = f"The robot was not armed: {self.latch.last_cause}"
                raise RobolearnError(cause, "Arm it when it says that it is waiting for that")
            time.sleep(0.002)
        return "armed"

    def check_interlock(self) -> str | None:
        """Hold hardware if nobody could stop it, and return why. Any thread may call this."""
        if cause := self.interlock and self.interlock.check():
            self.latch.trip_if_armed(cause)
        return cause or None

    def run(self, budget: Budget, seeds: Iterator[int]) -> None:
        """Run episodes until the budget is spent. However this ends, the robot is stopped."""
        self._budget = budget
        try:
            while self._await_start():
                self._run_episode(seeds)
        finally:
            self._stop()
            self._report_fault()

    @property
    def _finished(self) -> bool:
        return (
            self._shutdown.requested
            or self.steps >= self._budget.steps
            or len(self.returns) >= self._budget.episodes
            or self._clock.monotonic() - self._first_tick >= self._budget.seconds
        )

    def _await_start(self) -> bool:
        """Wait until a policy is connected and the robot may move. Return False if finished."""
        logged = None
        while not self._finished:
            self._holds = self.latch.holds
            if not self._client.connected:
                self._unanswered = 0.0
                self.latch.trip_if_armed("the policy server was away")
                self._client.connect(_POLL)
                if reason := self.latch.held_by:
                    self._client.idle(reason)
            elif reason := self.latch.held_by:
                self._client.idle(reason)
                if reason != logged:
                    log.info("%s; waiting for `robolearn arm`", logged := reason)
                self._clock.sleep(_POLL)
            elif self._server_answers():
                self._is_arming = False
                return True
        return False

    def _server_answers(self) -> bool:
        """Ping the server, which may have died while no step was waiting for an answer."""
        since = self._clock.monotonic()
        timeout = _SECONDS_TO_ARM if self._is_arming else self._watchdog
        while not self._interrupted:
            if self._ping is None or self._ping(since, _POLL):
                return True
            if self._clock.monotonic() - since > timeout:
                self._client.connected = False
        if not self._client.connected:
            self._fault = _SERVER_IS_SILENT
            self._report_fault()
        return False

    @property
    def _held(self) -> bool:
        """Whether there has been a hold since this episode began, even if it is lifted now."""
        self.check_interlock()
        return self.latch.holds != self._holds

    def _is_halted(self) -> bool:
        return self._held or self._shutdown.requested

    @property
    def _interrupted(self) -> bool:
        return self._held or not self._client.connected or self._finished

    def _run_episode(self, seeds: Iterator[int]) -> None:
        needs_reset = self.latch.take_reset()
        # An episode that goes on after a pause, with no reset, is stored as partial.
        from_reset, self._is_reset = needs_reset or self._is_reset, False
        step: Step | None = None
        self.is_moving = True
        try:
            reading = self._begin(needs_reset, seeds)
            if reading is None or (needs_reset and (self._held or self._robot.waits_for_user)):
                self._hold_before_episode(needs_reset, from_reset)
                return
            step = self._first_step(reading, from_reset)
            while step and not step.is_last and not self._interrupted:
                step = self._tick(step)
        except Fault as fault:
            step = None
            self._record_fault(fault)
        except RobolearnError as error:
            self.on_cut(error.cause)
            raise
        self._end_episode(step, from_reset)

    def _begin(self, needs_reset: bool, seeds: Iterator[int]) -> Reading | None:
        """Return the first reading, or None if a hold came first. Engaging can take seconds."""
        if not self._held:
            with self._in_robot_code():
                self._robot.engage()
        if self._is_halted():
            return None
        if not needs_reset:
            return self._robot.read()
        with nullcontext() if self._robot.hardware else self._in_robot_code():
            return self._robot.reset(next(seeds, None))

    def _in_robot_code(self) -> AbstractContextManager[None]:
        return self.interlock.in_robot_code() if self.interlock else nullcontext()

    def _hold_before_episode(self, needed_reset: bool, from_reset: bool) -> None:
        """Stop before the first step. An interrupted reset may be unfinished, so it is redone."""
        was_interrupted = self._is_halted()
        self._stop()
        self._is_reset = from_reset
        if not was_interrupted:
            self.latch.pause("waiting for the scene to be set")
        elif needed_reset:
            self.latch.require_reset()
        self._report_fault()

    def _first_step(self, reading: Reading, from_reset: bool) -> Step | None:
        self.guard.reset()
        self._episode += 1
        self._return = 0.0 if from_reset else self._return
        now = self._clock.monotonic()
        self._first_tick = min(self._first_tick, now)
        if self._ticker:
            self._ticker.restart()
        if not self._is_fresh(reading):
            return None
        return Step(self._episode, 0, cast(Observation, reading.observation), capture_time=now)

    def _end_episode(self, step: Step | None, from_reset: bool) -> None:
        self._stop()  # This comes before anything that could be slow, such as a message.
        if not self._client.connected:
            self._fault = self._fault or _SERVER_IS_SILENT
        if step and step.is_last:
            self._client.send(replace(step, partial=not from_reset, end_reason=end_reason(step)))
            self.returns.append(self._return)
            self.end_reasons.append(end_reason(step))
            self.latch.require_reset()
        elif step and step.is_transition:
            cut = replace(step, truncated=True, partial=True, end_reason=self._cut_reason)
            self._client.send(replace(cut, success=None))  # Its outcome is unknown.
        elif step:  # Not even the first step was sent.
            self._is_reset = from_reset
        else:
            self.on_cut(self._cut_reason)
        self._report_fault()

    @property
    def _cut_reason(self) -> str:
        if self._held and (not self._fault or self.latch.held_by == EMERGENCY):
            return self.latch.last_cause
        return self._fault or ("shutdown" if self._shutdown.requested else "end of the run")

    def _stop(self) -> None:
        try:
            self._robot.stop()
        except Fault as fault:
            self._record_fault(fault)
        self.is_moving = False

    def _record_fault(self, fault: Fault) -> None:
        """Keep only the first fault, because a loose cable also fails the stop that follows."""
        if self._fault is None:
            self._fault, self._remedy = fault.cause[:1].lower() + fault.cause[1:], fault.remedy

    def _report_fault(self) -> None:
        if self._fault:
            self.latch.trip(self._fault)
            log.warning("stopped, because %s", ". ".join(filter(None, (self._fault, self._remedy))))
            self._fault, self._remedy = None, ""
            if not self.is_hardware:
                self._clock.sleep(_PAUSE_AFTER_FAULT)

    def _tick(self, step: Step) -> Step | None:
        """Send `step`, act, and return the next step, or None if the episode cannot go on."""
        sent_at = self._clock.monotonic()
        self._client.send(step)
        command = self._await_answer()
        answered_at = self._clock.monotonic()
        if command is None and not self._ticker:
            return None
        action, source = self._select_action(command, step)
        is_unanswered = command is None or source is Source.FALLBACK
        estops = self.latch.estops
        if self._held:  # This is checked last, because a --teleop function can be slow.
            return None
        applied = self._robot.apply(action)
        if self.latch.estops != estops:  # The action may not have reached the motors.
            return None
        if self._robot.hardware and self._is_halted() and (applied != action).any():
            return None  # A built-in driver saw the hold itself, and applied nothing.
        if self.check_interlock():
            self._robot.stop()
        if is_unanswered and self._unanswered + answered_at - sent_at > self._watchdog:
            self._client.connected = False

        skipped = self._ticker.wait() if self._ticker else 0
        self._unanswered += self._clock.monotonic() - sent_at
        if not is_unanswered:
            self._unanswered = 0.0
        self.missed_deadlines += skipped + (source is Source.FALLBACK)
        reading = self._robot.read()
        if not self._is_fresh(reading):
            return None
        if reading.intervened:  # The guard must not limit from an action that never ran.
            self.guard.reset()
        self.steps += 1
        self._return += reading.reward
        return Step(
            step.episode,
            step.index + 1,
            cast(Observation, reading.observation),
            applied,
            Source.HUMAN if reading.intervened else source,
            reading.reward,
            reading.terminated,
            reading.truncated,
            skipped,
            capture_time=self._clock.monotonic() - reading.age,
            applied_time=answered_at,
            latency=answered_at - sent_at,
            success=reading.success,
        )

    def _select_action(self, command: Array | None, step: Step) -> tuple[Array, Source]:
        """Return the guarded action and its source. An intervention overrides the policy."""
        observation, human = step.observation, None
        if self._teleop:
            human = self._teleop.action(step, self.guard.still(observation))
        action, source = self.guard.filter(command if human is None else human, observation)
        return action, Source.HUMAN if human is not None and source is Source.POLICY else source

    def _await_answer(self) -> Array | None:
        if self._ticker:
            command = self._client.receive(self._ticker.deadline - self._clock.monotonic())
            return command if self._clock.monotonic() <= self._ticker.deadline else None
        while (command := self._client.receive(_POLL)) is None and not self._interrupted:
            pass
        return command

    def _is_fresh(self, reading: Reading) -> bool:
        if reading.age > self._robot.limits.max_sensor_age:
            self._fault = f"its sensor readings are {reading.age:.2f} s old"
        return self._fault is None
