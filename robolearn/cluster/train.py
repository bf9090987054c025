"""`robolearn train` runs all three services on this machine; `robolearn set` tunes its learner."""

from __future__ import annotations

import json
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from robolearn.cluster.local import LocalBackend, Plan
from robolearn.cluster.supervisor import Supervisor
from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown
from robolearn.core.settings import Natural, Seed
from robolearn.data.run import ROLES, Run
from robolearn.data.status import last_report, read_status
from robolearn.learn.settings import LearningSettings
from robolearn.robot.settings import DriverSettings, FleetSettings
from robolearn.serve.settings import ServingSettings
from robolearn.telemetry.dashboard.server import DashboardSettings, dashboard
from robolearn.telemetry.events import TensorBoard, require_tensorboard
from robolearn.telemetry.terminal import Display
from robolearn.wire import control
from robolearn.wire.endpoint import Endpoint, runtime_folder

_THIS_TIME_ONLY = ("seconds", "steps", "resume", "dashboard", "accept_changes")
_SECONDS_TO_TUNE = 60.0  # the learner may be starting, with a replay buffer to read back


class TrainSettings(DashboardSettings, ServingSettings, LearningSettings, FleetSettings):
    seed: Seed | None = None
    """Seeds robots, exploration and learning. A lockstep run of one robot repeats exactly."""
    eval_episodes: Natural = 0
    """Score each checkpoint over this many episodes without noise, on a copy of the simulator."""
    tensorboard: bool = False
    """Also write the curves into RUN/tensorboard."""
    resume: bool = False
    """Go on with the run in RUN, with its settings except those given now."""


def train(
    run: Run,
    values: Mapping[str, Any],
    display: Display,
    shutdown: Shutdown,
    until: Callable[[], bool] = lambda: False,
) -> None:
    """Train until the run ends. `values` holds the user's settings, the algorithm's included."""
    settings = TrainSettings.parse_own(values)
    run.check_free(*ROLES)
    run.check_secrets(values)
    if settings.tensorboard:
        require_tensorboard()
    if run.has_data and not settings.resume:
        raise InputError(
            f"{run} already holds a run", "Go on with it with --resume, or choose a new directory"
        )
    is_new, resumed = not run.path.exists(), run.has_data
    if settings.seed is None:
        values = {**values, "seed": secrets.randbits(31)}
    lasting = {key: value for key, value in values.items() if key not in _THIS_TIME_ONLY}
    with ExitStack() as stack:
        stack.enter_context(run.claim("train"))
        stack.enter_context(run.ending_if_deleted(shutdown))
        steps_before = read_status(run)["stored_steps"]
        unsaved, board, began = True, None, time.time()

        def remember_settings() -> None:
            """Save the settings. A resumed run keeps its old ones until the new ones work."""
            nonlocal unsaved
            if unsaved and (not resumed or display.stored_steps > steps_before):
                run.save_settings(lasting | _tuned_since(run, began))
                unsaved = False

        def should_stop() -> bool:
            remember_settings()
            if board:
                board.catch_up()
            return until()

        remember_settings()
        if settings.tensorboard:
            board = TensorBoard(run.events, run.images, run.tensorboard)
            stack.callback(board.close)
        try:
            if link := stack.enter_context(dashboard(run, settings)):
                display.say(f"dashboard at {link}")
            backend = LocalBackend(run, _plan(run, settings, values, steps_before))
            Supervisor(run, backend, display, shutdown).run(should_stop)
        except InputError:
            if is_new and not run.has_experience:
                stack.close()
                shutil.rmtree(run.path)
            raise
        remember_settings()


def tune(run: Run, changes: Mapping[str, Any]) -> str:
    """Change settings of the run's learner on this machine, and say what was changed."""
    if all(run.require().lock(role).holder() is None for role in ("learn", "train")):
        raise InputError(
            f"No learner is running in {run}",
            "Give the settings as flags when you go on with `robolearn train RUN --resume`",
        )
    socket = control.learner_socket(run.id)
    return control.ask_one(socket, "set", json.dumps(changes, default=float), _SECONDS_TO_TUNE)


def _tuned_since(run: Run, began: float) -> dict[str, Any]:
    report = last_report(run, "learn")
    return report.get("tuned", {}) if report.get("time", 0) > began else {}


def _plan(run: Run, settings: TrainSettings, values: Mapping[str, Any], steps_before: int) -> Plan:
    server, learner = (
        str(Endpoint.local(runtime_folder() / f"{role}-{run.id}")) for role in ("serve", "learn")
    )
    seed = values["seed"] + steps_before  # a resumed run does not replay its first episodes
    tuning = TrainSettings.others(values)
    if settings.targets:  # both the robot and the reward source may want them
        tuning["targets"] = settings.targets
    evaluator = {"follow": True, "pace": "lockstep", "episodes": settings.eval_episodes}
    networks = {key: values[key] for key in ("encoder", "actor") if key in values}
    serving = ServingSettings.pick(values) | networks
    return Plan(
        [FleetSettings.pick(values) | {"server": server, "seed": seed}],
        serving | {"listen": server, "learner": learner, "seed": seed},
        LearningSettings.pick(values) | tuning | {"listen": learner, "seed": values["seed"]},
        DriverSettings.pick(values) | networks | evaluator if settings.eval_episodes else None,
    )
