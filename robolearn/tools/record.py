"""`robolearn record`: the control loop with a person in place of a policy, stored as a run.

A take lasts from one reset to the next. A pause cuts it into pieces, each an episode of the log.
"""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Literal, cast

from robolearn.core.clock import Every
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.interfaces import Reading
from robolearn.core.process import Shutdown, settle
from robolearn.core.settings import Count, Seed
from robolearn.core.spec import Array, Spec
from robolearn.core.step import Source, Step
from robolearn.data.episodes import Episode, EpisodeWriter, outcome, set_dropped
from robolearn.data.run import ROLES, Run
from robolearn.data.status import Status, last_report, reporting
from robolearn.robot.driver import Driver
from robolearn.robot.loop import Budget, ControlLoop
from robolearn.robot.service import taking_commands
from robolearn.robot.settings import DriverSettings
from robolearn.robot.teleoperators import Teleoperation
from robolearn.serve.progress import Progress
from robolearn.serve.session import preview
from robolearn.telemetry.dashboard.access import DashboardSettings
from robolearn.telemetry.events import EventWriter
from robolearn.wire import control

log = logging.getLogger(__name__)

Verdict = Literal["success", "failure", "redo"]

_STORE_INTERVAL = 1.0  # seconds


class Takes:
    """A piece that was cut stays open while the robot is held, so that a verdict can still end it.

    The log only appends, so a piece's newest step waits in memory until the piece is closed.
    """

    def __init__(
        self,
        run: Run,
        spec: Spec,
        progress: Progress,
        shutdown: Shutdown,
        wanted: int,
        success_reward: float,
    ) -> None:
        self._run, self._progress, self._shutdown = run, progress, shutdown
        self._wanted, self._success_reward = wanted, success_reward
        self._writer = EpisodeWriter(run, spec)
        self._disk, self._interval = ThreadPoolExecutor(1), Every(_STORE_INTERVAL)
        self._storing: Future[None] = self._disk.submit(lambda: None)
        self._failure: Exception | None = None
        self._pieces: list[int] = []  # the episodes of this take
        self._steps: Episode = []  # of the open piece
        self._stored, self._is_touched, self._kept = 0, False, 0
        self.verdict: Verdict | None = None

    @property
    def stored_steps(self) -> int:
        return self._writer.steps

    def can_take(self, verdict: Verdict) -> bool:
        """Whether there is something that the verdict would be about."""
        return bool(self._pieces) if verdict == "redo" else len(self._steps) > 1

    def add(self, step: Step) -> None:
        if not step.is_transition:
            self._close_piece()
            self._pieces.append(step.episode)
        elif step.source is Source.HUMAN and not self._is_touched:
            before, self._is_touched = self._steps[-1], True  # the wait until now is left out
            opening = Step(step.episode, 0, before.observation, capture_time=before.capture_time)
            self._steps = [opening]
        self._steps.append(replace(step, index=len(self._steps)))
        if _ends_take(step):
            self.end_take()
        elif self._is_touched and self._storing.done() and self._interval.due():
            self._store(self._steps[self._stored : -1])

    def note_cut(self, reason: str) -> None:
        """Say why no step follows the one that was added last."""
        if self._steps and not self._steps[-1].is_last:
            self._steps[-1] = _cut(self._steps[-1], reason)

    def hold(self) -> None:
        """Store what a robot that has been stopped in mid-take did last."""
        if self._is_touched and (rest := self._steps[self._stored : -1]):
            self._store(rest)

    def end_take(self) -> None:
        self._close_piece()
        self._pieces = []

    def await_disk(self) -> None:
        """Call between takes, so that they cannot pile up in memory."""
        self._storing.result()

    def close(self) -> None:
        self.end_take()
        self._disk.shutdown()
        self._writer.close()
        if self._failure:
            raise self._failure

    def _close_piece(self) -> None:
        if self.verdict == "redo":
            self._storing = self._disk.submit(self._drop, self._pieces)
        if len(self._steps) > 1:
            steps = [*self._steps[:-1], self._last_step()]
            if self._is_touched or steps[-1].terminated:  # untouched, only a marked one is kept
                self._kept += _ends_take(steps[-1])
                self._store(steps[self._stored :], closed=steps)
        if self.verdict:
            self._pieces = []
        self._steps, self._stored, self._is_touched, self.verdict = [], 0, False, None
        if self._kept >= self._wanted:
            self._shutdown.request()

    def _last_step(self) -> Step:
        last = self._steps[-1]
        if self.verdict == "redo":
            return _cut(last, "redone")
        if self.verdict is None or last.terminated:  # a running take has had its mark already
            return last if _ends_take(last) else _cut(last, last.end_reason or "cut short")
        success = self.verdict == "success"
        return replace(
            last,
            reward=last.reward + success * self._success_reward,
            terminated=True,
            truncated=False,
            partial=len(self._pieces) > 1,
            success=success,
            end_reason=self.verdict,
        )

    def _store(self, steps: Episode, closed: Episode | None = None) -> None:
        self._stored += len(steps)
        self._storing = self._disk.submit(self._write, steps, closed, self._kept)

    def _write(self, steps: Episode, closed: Episode | None, kept: int) -> None:
        with self._ending_on_failure():
            self._writer.write(steps)
            if closed:
                last = closed[-1]
                before = self._writer.steps - last.index
                self._progress.count_episode(self._writer.session, closed, before)
                how = last.end_reason if outcome(last) == "cut" else outcome(last)
                log.info("kept %d of %d: %d steps, %s", kept, self._wanted, last.index, how)

    def _drop(self, pieces: list[int]) -> None:
        with self._ending_on_failure():
            set_dropped(self._run, [(self._writer.session, piece) for piece in pieces], True)

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error
            self._shutdown.request()


def _ends_take(step: Step) -> bool:
    """After a pause the last step is partial however it comes, so only its reason tells."""
    return step.terminated or (
        step.truncated and (not step.partial or step.end_reason == "time limit")
    )


def _cut(step: Step, reason: str) -> Step:
    """What the robot told of success in mid-take is no outcome."""
    return replace(
        step, terminated=False, truncated=True, partial=True, success=None, end_reason=reason
    )


_ANSWERS = {
    "success": "marked as a success",
    "failure": "marked as a failure",
    "redo": "this episode will be done again",
}


class RecordSettings(DashboardSettings, DriverSettings):
    episodes: Count = 20
    """How many episodes to add. Those that you redo do not count."""
    seed: Seed | None = None
    """The seed of the first reset."""
    key_reward: bool = True


def record(
    run: Run, settings: RecordSettings, shutdown: Shutdown, beside: AbstractContextManager[object]
) -> None:
    """`beside` is entered once the run exists, before the robot may move."""
    run.check_free(*ROLES)
    if run.checkpoints():
        raise InputError(f"{run} holds a training run", "Record into a directory of its own")
    with ExitStack() as stack:
        robot = stack.enter_context(closing(cast(_RecordedRobot, _RecordedRobot.open(settings))))
        takeover = stack.enter_context(closing(Teleoperation(robot, settings, recording=True)))
        stack.enter_context(run.claim("serve"))
        events = stack.enter_context(closing(EventWriter(run.events)))
        recorder = Recorder(run, robot.spec, settings, events, shutdown)
        loop = ControlLoop(robot, recorder, settings, shutdown, teleop=takeover)
        recorder.attach(loop)
        takeover.on_button, robot.on_reset = recorder.command, recorder.begin_take
        stack.enter_context(reporting(run, "serve", recorder.report, shutdown))
        stack.callback(recorder.close)
        stack.enter_context(
            taking_commands([loop], settings.robot, lambda: run.id, shutdown, recorder.command)
        )
        watched = control.preview_socket(run.id)
        stack.enter_context(control.listening(watched, recorder.preview, shutdown))
        stack.enter_context(beside)
        settle()
        loop.run(Budget(), iter(() if settings.seed is None else (settings.seed,)))
    shutdown.check()


class _RecordedRobot(Driver):
    """Tells of its resets, since steps do not show whether an episode carries on a paused take."""

    on_reset: Callable[[], None]

    def reset(self, seed: int | None) -> Reading:
        self.on_reset()
        return super().reset(seed)


class Recorder:
    """A link that answers "hold still", and hands the steps and the person's verdicts to Takes."""

    connected = True
    _loop: ControlLoop
    _newest: Step | None = None

    def __init__(
        self,
        run: Run,
        spec: Spec,
        settings: RecordSettings,
        events: EventWriter,
        shutdown: Shutdown,
    ) -> None:
        self._spec, self._settings, self._state = spec, settings, "connected"
        self._progress = Progress(events, last_report(run, "serve"))
        wanted, reward = settings.episodes, settings.success_reward
        self._takes = Takes(run, spec, self._progress, shutdown, wanted, reward)
        self._lock = threading.Lock()  # or a verdict could slip into the take after its own

    def attach(self, loop: ControlLoop) -> None:
        self._loop, loop.on_cut = loop, self._takes.note_cut

    def command(self, verb: str, detail: str = "") -> str:
        if verb not in _ANSWERS:
            return self._loop.command(verb, detail)
        verdict = cast(Verdict, verb)
        is_allowed = self._settings.key_reward or verdict == "redo"
        with self._lock:
            try:
                self._loop.command("failure" if verdict == "redo" else verdict)
            except RobolearnError:  # the task takes marks only while the robot is at work
                if not (self._loop.latch.held_by and is_allowed and self._takes.can_take(verdict)):
                    raise
            self._takes.verdict = verdict
            self._start_afresh()
        return _ANSWERS[verb]

    def _start_afresh(self) -> None:
        """After a pause, `arm` would carry on with a take that is over."""
        if self._loop.latch.held_by == "paused":
            self._loop.command("stop")

    def connect(self, timeout: float) -> None:
        self.connected = True

    def send(self, step: Step) -> None:
        self._newest, self._state = step, "running"
        with self._lock:
            self._takes.add(step)

    def receive(self, timeout: float) -> Array:
        assert self._newest is not None
        return self._loop.guard.still(self._newest.observation)

    def idle(self, reason: str) -> None:
        self._state = reason
        with self._lock:
            if self._takes.verdict:
                self._start_afresh()
                self._takes.end_take()
            self._takes.hold()

    def begin_take(self) -> None:
        self._takes.await_disk()
        with self._lock:
            self._takes.end_take()

    def close(self) -> None:
        self._takes.close()

    def report(self) -> Status:
        steps = self._takes.stored_steps
        report = self._progress.report(self._spec) | {"steps": steps, "stored_steps": steps}
        robot = {"name": self._settings.robot, "pid": os.getpid(), "state": self._state}
        robot |= {key: report[key] for key in ("steps", "missed_deadlines")} | {"last_return": None}
        return report | {"robots": [robot], "recording": True}

    def preview(self, *_: str) -> bytes:
        return preview(self._spec, self._newest)
