"""`robolearn record`: the control loop with a person in place of a policy, and a run to keep it."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.process import Shutdown, settle
from robolearn.core.settings import Count, Seed
from robolearn.core.spec import Array, Observation, Spec
from robolearn.core.step import Source, Step
from robolearn.dashboard.settings import DashboardSettings
from robolearn.data.episodes import Episode, EpisodeWriter
from robolearn.data.run import ROLES, Run
from robolearn.data.status import Status, last_report, reporting
from robolearn.robot.driver import Driver
from robolearn.robot.loop import Budget, ControlLoop
from robolearn.robot.service import taking_commands
from robolearn.robot.settings import DriverSettings
from robolearn.robot.teleop.takeover import Takeover
from robolearn.serve.glimpse import glimpse
from robolearn.serve.progress import Progress
from robolearn.telemetry.events import EventWriter
from robolearn.wire import control

log = logging.getLogger(__name__)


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
        robot = stack.enter_context(closing(Driver.open(settings)))
        takeover = stack.enter_context(closing(Takeover(robot, settings, recording=True)))
        stack.enter_context(run.claim("serve"))
        events = stack.enter_context(closing(EventWriter(run.events)))
        recorder = Recorder(run, robot.spec, settings, events, shutdown)
        loop = ControlLoop(robot, recorder, settings, shutdown, takeover=takeover)
        recorder.attach(loop)
        takeover.on_button = recorder.command
        stack.enter_context(reporting(run, "serve", recorder.report, shutdown))
        stack.callback(recorder.close)
        stack.enter_context(
            taking_commands([loop], settings.robot, lambda: run.id, shutdown, recorder.command)
        )
        watched = control.glimpse_socket(run.id)
        stack.enter_context(control.listening(watched, recorder.glimpse, shutdown))
        stack.enter_context(beside)
        settle()
        loop.run(Budget(), iter(() if settings.seed is None else (settings.seed,)))
    shutdown.check()


class Recorder:
    """A link that answers "hold still", and stores each episode as it ends, off the tick."""

    connected = True
    _still: Callable[[Observation], Array]

    def __init__(
        self,
        run: Run,
        spec: Spec,
        settings: RecordSettings,
        events: EventWriter,
        shutdown: Shutdown,
    ) -> None:
        self._spec, self._settings, self._shutdown = spec, settings, shutdown
        self._writer = EpisodeWriter(run, spec)
        self._progress = Progress(events, last_report(run, "serve"))
        self._disk, self._storing = ThreadPoolExecutor(1), list[Future[None]]()
        self._episode: Episode = []
        self._newest: Step | None = None
        self._state, self._is_redone, self._kept = "connected", False, 0

    def attach(self, loop: ControlLoop) -> None:
        self._obey, self._still = loop.command, loop.guard.still

    def command(self, verb: str, detail: str = "") -> str:
        if verb != "redo":
            return self._obey(verb, detail)
        self._is_redone = True
        try:
            self._obey("failure")
        except RobolearnError:
            self._is_redone = False
            raise
        return "this episode will be done again"

    def connect(self, timeout: float) -> None:
        self.connected = True

    def send(self, step: Step) -> None:
        if not step.is_transition:
            self._keep()  # what a fault cut off
        self._newest, self._state = step, "running"
        self._episode.append(step)
        if step.is_last:
            self._keep()

    def receive(self, timeout: float) -> Array:
        return self._still(self._episode[-1].observation)

    def idle(self, reason: str) -> None:
        self._state = reason

    def close(self) -> None:
        self._keep()
        self._disk.shutdown()
        self._writer.close()
        for storing in self._storing:
            storing.result()

    def _keep(self) -> None:
        episode, self._episode = _from_first_touch(self._episode), []
        is_redone, self._is_redone = self._is_redone, False
        if is_redone or len(episode) < 2:
            return
        self._kept += episode[-1].is_last and not episode[-1].partial
        self._storing.append(self._disk.submit(self._store, episode, self._kept))
        if self._kept >= self._settings.episodes:
            self._shutdown.request()

    def _store(self, episode: Episode, kept: int) -> None:
        before, last = self._writer.steps, episode[-1]
        try:
            self._writer.write(episode)
        except RobolearnError:
            self._shutdown.request()
            raise
        self._progress.count_episode(self._writer.session, episode, before)
        outcome = "cut short" if last.partial or not last.is_last else _OUTCOMES[last.success]
        log.info("kept %d of %d: %d steps, %s", kept, self._settings.episodes, last.index, outcome)

    def report(self) -> Status:
        steps = self._writer.steps
        report = self._progress.report(self._spec) | {"steps": steps, "stored_steps": steps}
        robot = {"name": self._settings.robot, "pid": os.getpid(), "state": self._state}
        robot |= {key: report[key] for key in ("steps", "missed_deadlines")} | {"last_return": None}
        return report | {"robots": [robot], "recording": True}

    def glimpse(self, *_: str) -> bytes:
        return glimpse(self._spec, self._newest)


_OUTCOMES = {True: "a success", False: "no success", None: "unmarked"}


def _from_first_touch(episode: Episode) -> Episode:
    """Leave out the wait before the person began. With no touch, only a marked one is kept."""
    touches = [index for index, step in enumerate(episode) if step.source is Source.HUMAN]
    if not touches:
        return episode if episode and episode[-1].terminated else []
    first, *rest = episode[touches[0] - 1 :]
    opening = Step(first.episode, 0, first.observation, capture_time=first.capture_time)
    return [opening, *(replace(step, index=index) for index, step in enumerate(rest, 1))]
