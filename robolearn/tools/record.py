"""`robolearn record`: record demonstrations, with a teleoperator in place of the policy.

A take lasts from one reset to the next. A pause splits it into segments, and each segment is stored
as one episode.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal, cast

from robolearn.cluster.local import Child
from robolearn.core.clock import Every
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.interfaces import Reading
from robolearn.core.process import Shutdown, settle
from robolearn.core.settings import Count, Seed
from robolearn.core.spec import Array, Spec
from robolearn.core.step import Source, Step
from robolearn.data.episodes import Episode, EpisodeWriter, outcome, set_dropped
from robolearn.data.run import ROLES, Run
from robolearn.data.status import Status, dashboard_link, last_report, reporting
from robolearn.robot.driver import Driver
from robolearn.robot.loop import Budget, ControlLoop
from robolearn.robot.service import taking_commands
from robolearn.robot.settings import DriverSettings
from robolearn.robot.teleoperators import Teleoperation
from robolearn.serve.progress import Progress, preview
from robolearn.telemetry.dashboard.server import DashboardSettings
from robolearn.telemetry.events import EventWriter
from robolearn.wire import control
from robolearn.wire.v1.control_pb2 import Outcome

log = logging.getLogger(__name__)

Mark = Literal["success", "failure", "redo"]

_STORE_INTERVAL = 1.0  # seconds
_REPLIES = {
    "success": "marked as a success",
    "failure": "marked as a failure",
    "redo": "this episode will be done again",
}


class Takes:
    """Collects the steps of each take, and writes them to the experience log in the background.

    A segment stays open while the robot is paused, so that the user can still mark it. The log only
    appends, so a segment's newest step stays in memory until the segment is closed.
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
        self._segments: list[int] = []  # the episodes of this take
        self._steps: Episode = []  # of the open segment
        self._stored, self._has_input, self._kept = 0, False, 0
        self.mark: Mark | None = None

    @property
    def stored_steps(self) -> int:
        return self._writer.steps

    def can_mark(self, mark: Mark) -> bool:
        """Return whether there are steps that the mark would apply to."""
        return bool(self._segments) if mark == "redo" else len(self._steps) > 1

    def add(self, step: Step) -> None:
        if not step.is_transition:
            self._close_segment()
            self._segments.append(step.episode)
        elif step.source is Source.HUMAN and not self._has_input:
            before, self._has_input = self._steps[-1], True  # drop the idle steps so far
            opening = Step(step.episode, 0, before.observation, capture_time=before.capture_time)
            self._steps = [opening]
        self._steps.append(replace(step, index=len(self._steps)))
        if _ends_take(step):
            self.end_take()
        elif self._has_input and self._storing.done() and self._interval.due():
            self._store(self._steps[self._stored : -1])

    def note_cut(self, reason: str) -> None:
        """Record why the most recent step has no successor."""
        if self._steps and not self._steps[-1].is_last:
            self._steps[-1] = _cut(self._steps[-1], reason)

    def hold(self) -> None:
        """Store the pending steps of a robot that was stopped during a take."""
        if self._has_input and (rest := self._steps[self._stored : -1]):
            self._store(rest)

    def end_take(self) -> None:
        self._close_segment()
        self._segments = []

    def flush(self) -> None:
        """Wait for the disk. Call it between takes, so that steps cannot pile up in memory."""
        self._storing.result()

    def close(self) -> None:
        self.end_take()
        self._disk.shutdown()
        self._writer.close()
        if self._failure:
            raise self._failure

    def _close_segment(self) -> None:
        if self.mark == "redo":
            episodes = [(self._writer.session, segment) for segment in self._segments]
            self._submit(partial(set_dropped, self._run, episodes, True))
        if len(self._steps) > 1:
            steps = [*self._steps[:-1], self._last_step()]
            if self._has_input or steps[-1].terminated:  # without input, keep it only if marked
                self._kept += _ends_take(steps[-1])
                self._store(steps[self._stored :], closed=steps)
        if self.mark:
            self._segments = []
        self._steps, self._stored, self._has_input, self.mark = [], 0, False, None
        if self._kept >= self._wanted:
            self._shutdown.request()

    def _last_step(self) -> Step:
        last = self._steps[-1]
        if self.mark == "redo":
            return _cut(last, "redone")
        if self.mark is None or last.terminated:  # a running take is marked by the task
            return last if _ends_take(last) else _cut(last, last.end_reason or "cut short")
        success = self.mark == "success"
        return replace(
            last,
            reward=last.reward + success * self._success_reward,
            terminated=True,
            truncated=False,
            partial=len(self._segments) > 1,
            success=success,
            end_reason=self.mark,
        )

    def _store(self, steps: Episode, closed: Episode | None = None) -> None:
        self._stored += len(steps)
        self._submit(partial(self._write, steps, closed, self._kept))

    def _write(self, steps: Episode, closed: Episode | None, kept: int) -> None:
        self._writer.write(steps)
        if closed:
            last = closed[-1]
            before = self._writer.steps - last.index
            self._progress.count_episode(self._writer.session, closed, before)
            how = last.end_reason if outcome(last) == "cut" else outcome(last)
            log.info("kept %d of %d: %d steps, %s", kept, self._wanted, last.index, how)

    def _submit(self, work: Callable[[], None]) -> None:
        def shut_down_on_error() -> None:
            try:
                work()
            except Exception as error:
                self._failure = self._failure or error
                self._shutdown.request()

        self._storing = self._disk.submit(shut_down_on_error)


def _ends_take(step: Step) -> bool:
    """Tell whether the take is over. After a pause every last step is partial, even at a limit."""
    return step.terminated or (
        step.truncated and (not step.partial or step.end_reason == "time limit")
    )


def _cut(step: Step, reason: str) -> Step:
    """Make `step` the last of a cut segment. A success flag in mid-take is not an outcome."""
    return replace(
        step, terminated=False, truncated=True, partial=True, success=None, end_reason=reason
    )


class RecordSettings(DashboardSettings, DriverSettings):
    episodes: Count = 20
    """How many episodes to add. Those that you redo do not count."""
    seed: Seed | None = None
    """The seed of the first reset."""
    key_reward: bool = True


def record(
    run: Run, settings: RecordSettings, shutdown: Shutdown, context: AbstractContextManager[object]
) -> None:
    """Record into `run`. `context` is entered once the run exists, before the robot may move."""
    run.check_free(*ROLES)
    if run.checkpoints():
        raise InputError(f"{run} holds a training run", "Record into a directory of its own")
    with ExitStack() as stack:
        robot = stack.enter_context(closing(cast(_RecordedRobot, _RecordedRobot.open(settings))))
        teleop = stack.enter_context(closing(Teleoperation(robot, settings, recording=True)))
        stack.enter_context(run.claim("serve"))
        events = stack.enter_context(closing(EventWriter(run.events)))
        recorder = Recorder(run, robot.spec, settings, events, shutdown)
        loop = ControlLoop(robot, recorder, settings, shutdown, teleop=teleop)
        recorder.attach(loop)
        teleop.on_button, robot.on_reset = recorder.command, recorder.begin_take
        stack.enter_context(reporting(run, "serve", recorder.report, shutdown))
        stack.callback(recorder.close)
        stack.enter_context(
            taking_commands([loop], settings.robot, lambda: run.id, shutdown, recorder.command)
        )
        endpoint = control.preview_socket(run.id)
        stack.enter_context(control.listening(endpoint, recorder.preview, shutdown))
        stack.enter_context(context)
        settle()
        loop.run(Budget(), iter(() if settings.seed is None else (settings.seed,)))
    shutdown.check()


@contextmanager
def dashboard_process(run: Run, settings: DashboardSettings) -> Iterator[None]:
    """Serve the dashboard from another process, so that it cannot delay the control loop."""
    if settings.dashboard == "off":
        yield
        return
    chosen = {"dashboard": settings.dashboard, "quiet": True}
    with closing(Child(["watch", str(run)], chosen, run.logs / "watch.log")) as child:
        while not (link := dashboard_link(run)) and child.exit_code is None:
            time.sleep(0.02)
        child.check()
        log.info("dashboard at %s", link)
        yield


class _RecordedRobot(Driver):
    """Reports its resets, since steps do not show whether an episode continues a paused take."""

    on_reset: Callable[[], None]

    def reset(self, seed: int | None) -> Reading:
        self.on_reset()
        return super().reset(seed)


class Recorder:
    """Stands in for the policy client: it answers "hold still" and passes steps and marks on."""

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
        self._lock = threading.Lock()  # keeps a mark from landing on the next take

    def attach(self, loop: ControlLoop) -> None:
        self._loop, loop.on_cut = loop, self._takes.note_cut

    def command(self, verb: str, detail: str = "") -> str:
        if verb not in _REPLIES:
            return self._loop.command(verb, detail)
        mark = cast(Mark, verb)
        is_allowed = self._settings.key_reward or mark == "redo"
        with self._lock:
            try:
                self._loop.command("failure" if mark == "redo" else mark)
            except RobolearnError:  # the task takes marks only while the robot is running
                if not (self._loop.latch.held_by and is_allowed and self._takes.can_mark(mark)):
                    raise
            self._takes.mark = mark
            self._prevent_resume()
        return _REPLIES[verb]

    def _prevent_resume(self) -> None:
        """Turn a pause into a stop, or `arm` would continue a take that has ended."""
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
            if self._takes.mark:
                self._prevent_resume()
                self._takes.end_take()
            self._takes.hold()

    def begin_take(self) -> None:
        self._takes.flush()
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

    def preview(self, *_: str) -> Outcome:
        return preview(self._spec, self._newest)
