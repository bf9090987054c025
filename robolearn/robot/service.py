"""`robolearn robot`: one robot, its control socket and its link to a policy server."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, closing

from robolearn.core.process import Shutdown, settle
from robolearn.data.run import Run
from robolearn.robot.driver import Driver
from robolearn.robot.link import ServerLink
from robolearn.robot.loop import Budget, ControlLoop
from robolearn.robot.settings import RobotSettings
from robolearn.wire import control

log = logging.getLogger(__name__)


def run_robot(settings: RobotSettings, shutdown: Shutdown) -> None:
    own_run = Run(settings.run).id if settings.run else None
    with closing(Driver.open(settings)) as robot, closing(ServerLink(robot.spec, settings)) as link:
        loop = ControlLoop(robot, link, settings, shutdown)
        budget = Budget(settings.seconds or math.inf, settings.steps or math.inf)
        with taking_commands(loop, settings.robot, lambda: own_run or link.run_id, shutdown):
            settle()
            loop.run(budget, iter(() if settings.seed is None else (settings.seed,)))
    log.info(
        "stopped after %d steps, with %d missed deadlines and %d late or foreign answers dropped",
        *(loop.steps, loop.missed_deadlines, link.dropped_answers),
    )
    shutdown.check()


def taking_commands(
    loop: ControlLoop, name: str, run_id: Callable[[], str], shutdown: Shutdown
) -> AbstractContextManager[None]:
    """Obey pause, stop, estop and arm, when meant for all robots or for this one's run."""

    def handle(verb: str, meant_for: str) -> str:
        return f"{name}: {loop.command(verb)}" if meant_for in ("", run_id()) else ""

    return control.listening(control.robot_socket(), handle, shutdown)
