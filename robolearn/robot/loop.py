"""The control loop: read, ask, guard, apply, at a fixed rate and never waiting past a deadline."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Protocol, cast

from robolearn.core.clock import Clock, Ticker
from robolearn.core.errors import Fault, InputError, RobolearnError
from robolearn.core.interfaces import Reading
from robolearn.core.process import Shutdown
from robolearn.core.spec import Array, Observation
from robolearn.core.step import Source, Step
from robolearn.robot.driver import Driver
from robolearn.robot.guard import Guard
from robolearn.robot.interlock import EMERGENCY, Interlock, Latch
from robolearn.robot.intervention import Takeover
from robolearn.robot.settings import DriverSettings
from robolearn.telemetry.metrics import end_reason

log = logging.getLogger(__name__)

_PATIENCE = 0.05  # seconds between looks at the latch and the budget, when nothing sets the pace
_PAUSE_AFTER_FAULT = 0.25  # seconds, so that a simulator with a lasting fault does not spin
_SECONDS_TO_ARM = 0.75  # for the server to answer; any later start is at a moment nobody chose
_SERVER_IS_SILENT = "the policy server does not answer"


class Link(Protocol):
    """Where actions come from: a policy server, or a policy in this process."""

    connected: bool

    def connect(self, timeout: float) -> None:
        """Try for that long to become connected."""

    def send(self, step: Step) -> None: ...

    def receive(self, timeout: float) -> Array | None:
        """Return the answer to the step sent last, if it comes in time."""

    def idle(self, reason: str) -> None:
        """Called often while the robot is held."""


@dataclass(frozen=True)
class Budget:
    seconds: float = math.inf
    steps: float = math.inf
    episodes: float = math.inf


class ControlLoop:
    def __init__(
        self,
        robot: Driver,
        link: Link,
        settings: DriverSettings,
        shutdown: Shutdown,
        clock: Clock = time,
        takeover: Takeover | None = None,
        ping: Callable[[float, float], bool] | None = None,
    ) -> None:
        """`ping` is `ServerLink.ping`, if the policy is in another process."""
        self._takeover, self._ping = takeover, ping
        self._robot, self._link, self._shutdown, self._clock = robot, link, shutdown, clock
        self.period = period = robot.spec.period
        self.is_hardware = not robot.spec.simulated
        self._ticker = (
            Ticker(period, settings.deadline, clock) if settings.pace == "realtime" else None
        )
        self._watchdog = max(settings.watchdog, 3 * period)
        self.guard = Guard(robot.spec, robot.limits)
        self.latch = Latch(robot.spec.simulated, robot.estop)
        self.interlock: Interlock | None = None
        self.is_moving = self._is_arming = False
        self.steps = self.missed_deadlines = 0
        self.returns: list[float] = []  # of the episodes that the robot itself ended
        self.end_reasons: list[str] = []  # of the same
        # Called with why an episode ended, if its last step had already been sent by then.
        self.on_cut: Callable[[str], object] = str
        self._episode, self._return = 0, 0.0
        self._first_tick = math.inf
        self._unanswered = 0.0  # seconds of ticks; a new episode does not start the count again
        self._fault: str | None = None
        self._remedy, self._scene_is_set = "", False
        robot.mind(self._is_halted)

    @property
    def state(self) -> str:
        return self.latch.held_by or (
            "running" if self._link.connected else "waiting for the policy server"
        )

    def command(self, verb: str, detail: str = "") -> str:
        """Take a user's command, from any thread."""
        if verb == "state":
            return self.state
        if verb == "arm" and self.is_hardware:
            return self._arm()
        if verb in ("success", "failure"):
            return self._robot.mark(verb == "success")
        if verb == "redo":
            raise InputError("Only a recording can redo an episode", "Mark it as a failure")
        if verb in ("steer", "takeover"):
            if self._takeover is None:
                raise InputError("Evaluations and vectors cannot be steered", "Pause or stop it")
            return self._takeover.command(verb, detail)
        return self.latch.command(verb)

    def _arm(self) -> str:
        if not self._link.connected:
            raise RobolearnError(
                "The robot has no policy server, and would start moving whenever one came",
                "Arm it when it says that it is waiting for that",
            )
        if trouble := self.check_interlock():
            raise RobolearnError(
                f"The robot was not armed, because {trouble}",
                "If you pressed Ctrl-Z, type `fg` there. Then arm it again",
            )
        if self.latch.held_by is not None:
            self._is_arming = True
            self.latch.command("arm")
        deadline = time.monotonic() + _SECONDS_TO_ARM + 3 * _PATIENCE
        while self._ping and self._is_arming and not self.is_moving and time.monotonic() < deadline:
            if self.latch.held_by and self._is_arming:
                cause = f"The robot was not armed: {self.latch.last_cause}"
                raise RobolearnError(cause, "Arm it when it says that it is waiting for that")
            time.sleep(0.002)
        return "armed"

    def check_interlock(self) -> str | None:
        """Hold hardware if nobody could stop it, and return why. Call it from any thread."""
        if trouble := self.interlock and self.interlock.check():
            self.latch.trip_if_armed(trouble)
        return trouble or None

    def run(self, budget: Budget, seeds: Iterator[int]) -> None:
        """Run episodes until the budget is spent. However this ends, the robot is stopped."""
        self._budget = budget
        try:
            while self._await_go():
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

    def _await_go(self) -> bool:
        """Wait, at rest, until there is someone to ask and the robot may move."""
        told = None
        while not self._finished:
            self._holds = self.latch.holds
            if not self._link.connected:
                self._unanswered = 0.0
                self.latch.trip_if_armed("the policy server was away")
                self._link.connect(_PATIENCE)
                if reason := self.latch.held_by:
                    self._link.idle(reason)
            elif reason := self.latch.held_by:
                self._link.idle(reason)
                if reason != told:
                    log.info("%s; waiting for `robolearn arm`", told := reason)
                self._clock.sleep(_PATIENCE)
            elif self._server_answers():
                self._is_arming = False
                return True
        return False

    def _server_answers(self) -> bool:
        """Ask afresh, since it may have died while no step was waiting for an answer."""
        since = self._clock.monotonic()
        patience = _SECONDS_TO_ARM if self._is_arming else self._watchdog
        while not self._interrupted:
            if self._ping is None or self._ping(since, _PATIENCE):
                return True
            if self._clock.monotonic() - since > patience:
                self._link.connected = False
        if not self._link.connected:
            self._fault = _SERVER_IS_SILENT
            self._report_fault()
        return False

    @property
    def _held(self) -> bool:
        self.check_interlock()
        return self.latch.holds != self._holds

    def _is_halted(self) -> bool:
        return self._held or self._shutdown.requested

    @property
    def _interrupted(self) -> bool:
        return self._held or not self._link.connected or self._finished

    def _run_episode(self, seeds: Iterator[int]) -> None:
        needs_reset = self.latch.take_reset()
        whole, self._scene_is_set = needs_reset or self._scene_is_set, False
        step: Step | None = None
        self.is_moving = True
        try:
            reading = self._begin(needs_reset, seeds)
            if reading is None or (needs_reset and (self._held or self._robot.waits_for_user)):
                self._hold_before_episode(needs_reset, whole)
                return
            step = self._first_step(reading, whole)
            while step and not step.is_last and not self._interrupted:
                step = self._tick(step)
        except Fault as fault:
            step = None
            self._note(fault)
        except RobolearnError as error:
            self.on_cut(error.cause)
            raise
        self._end_episode(step, whole)

    def _begin(self, needs_reset: bool, seeds: Iterator[int]) -> Reading | None:
        """Return the first reading, or None if a hold came first. Engaging can take seconds."""
        if not self._held:
            with self._in_robots_code():
                self._robot.engage()
        if self._is_halted():
            return None
        if not needs_reset:
            return self._robot.read()
        with nullcontext() if self._robot.machine else self._in_robots_code():
            return self._robot.reset(next(seeds, None))

    def _in_robots_code(self) -> AbstractContextManager[None]:
        return self.interlock.in_robots_code() if self.interlock else nullcontext()

    def _hold_before_episode(self, needed_reset: bool, whole: bool) -> None:
        """A reset that a command came into may be unfinished, so it is done again."""
        was_interrupted = self._is_halted()
        self._stop()
        self._scene_is_set = whole
        if not was_interrupted:
            self.latch.pause("waiting for the scene to be set")
        elif needed_reset:
            self.latch.require_reset()
        self._report_fault()

    def _first_step(self, reading: Reading, whole: bool) -> Step | None:
        self.guard.rest()
        self._episode += 1
        self._return = 0.0 if whole else self._return
        now = self._clock.monotonic()
        self._first_tick = min(self._first_tick, now)
        if self._ticker:
            self._ticker.restart()
        if not self._is_fresh(reading):
            return None
        return Step(self._episode, 0, cast(Observation, reading.observation), capture_time=now)

    def _end_episode(self, step: Step | None, whole: bool) -> None:
        self._stop()  # before anything that could be slow: a message, a log line, a reset
        if not self._link.connected:
            self._fault = self._fault or _SERVER_IS_SILENT
        if step and step.is_last:
            self._link.send(replace(step, partial=not whole, end_reason=end_reason(step)))
            self.returns.append(self._return)
            self.end_reasons.append(end_reason(step))
            self.latch.require_reset()
        elif step and step.is_transition:
            cut = replace(step, truncated=True, partial=True, end_reason=self._cut_by)
            self._link.send(replace(cut, success=None))  # nobody knows how it would have ended
        elif step:  # not even its first step has been sent
            self._scene_is_set = whole
        else:
            self.on_cut(self._cut_by)
        self._report_fault()

    @property
    def _cut_by(self) -> str:
        if self._held and (not self._fault or self.latch.held_by == EMERGENCY):
            return self.latch.last_cause
        return self._fault or ("shutdown" if self._shutdown.requested else "end of the run")

    def _stop(self) -> None:
        try:
            self._robot.stop()
        except Fault as fault:
            self._note(fault)
        self.is_moving = False

    def _note(self, fault: Fault) -> None:
        """Keep the first: a cable that is out also fails the stop that follows."""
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
        """Send `step`, act, and return the next. Return None if the episode cannot go on."""
        asked = self._clock.monotonic()
        self._link.send(step)
        command = self._await_answer()
        answered = self._clock.monotonic()
        if command is None and not self._ticker:
            return None
        action, source = self._choose(command, step)
        is_unanswered = command is None or source is Source.FALLBACK
        estops = self.latch.estops
        if self._held:  # as late as can be, since a --teleop function takes its time
            return None
        applied = self._robot.apply(action)
        if self.latch.estops != estops:  # nobody can tell whether the action reached the motors
            return None
        if self._robot.machine and self._is_halted() and (applied != action).any():
            return None  # a built-in driver sees a hold by itself, and then applies nothing
        if self.check_interlock():
            self._robot.stop()
        if is_unanswered and self._unanswered + answered - asked > self._watchdog:
            self._link.connected = False

        skipped = self._ticker.wait() if self._ticker else 0
        self._unanswered += self._clock.monotonic() - asked
        if not is_unanswered:
            self._unanswered = 0.0
        self.missed_deadlines += skipped + (source is Source.FALLBACK)
        reading = self._robot.read()
        if not self._is_fresh(reading):
            return None
        if reading.intervened:  # or the guard would limit from an action that never ran
            self.guard.rest()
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
            applied_time=answered,
            latency=answered - asked,
            success=reading.success,
        )

    def _choose(self, command: Array | None, step: Step) -> tuple[Array, Source]:
        """A person's action goes before the policy's, and through the same guard."""
        seen = step.observation
        steered = self._takeover.action(step, self.guard.still(seen)) if self._takeover else None
        action, source = self.guard.filter(command if steered is None else steered, seen)
        return action, Source.HUMAN if steered is not None and source is Source.POLICY else source

    def _await_answer(self) -> Array | None:
        if self._ticker:
            command = self._link.receive(self._ticker.deadline - self._clock.monotonic())
            return command if self._clock.monotonic() <= self._ticker.deadline else None
        while (command := self._link.receive(_PATIENCE)) is None and not self._interrupted:
            pass
        return command

    def _is_fresh(self, reading: Reading) -> bool:
        if reading.age > self._robot.limits.max_sensor_age:
            self._fault = f"its sensor readings are {reading.age:.2f} s old"
        return self._fault is None
