"""`robolearn robot`: one robot, its control socket and its link to a policy server."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from robolearn.core.process import Shutdown, settle
from robolearn.data.run import Run
from robolearn.robot.driver import Driver
from robolearn.robot.link import ServerLink
from robolearn.robot.loop import Budget, ControlLoop
from robolearn.robot.settings import RobotSettings
from robolearn.robot.teleop.takeover import Takeover
from robolearn.wire import control

log = logging.getLogger(__name__)

_GRACE = 0.5  # seconds beyond a period for the loop to stop by itself


def run_robot(settings: RobotSettings, shutdown: Shutdown) -> None:
    own_run = Run(settings.run).id if settings.run else None
    with (
        closing(Driver.open(settings)) as robot,
        closing(Takeover(robot, settings)) as takeover,
        closing(ServerLink(robot.spec, settings)) as link,
    ):
        loop = ControlLoop(robot, link, settings, shutdown, takeover=takeover)
        takeover.on_button = loop.command
        budget = Budget(settings.seconds or math.inf, settings.steps or math.inf)
        with taking_commands(loop, settings.robot, lambda: own_run or link.run_id, shutdown):
            settle()
            loop.run(budget, iter(() if settings.seed is None else (settings.seed,)))
    log.info(
        "stopped after %d steps, with %d missed deadlines and %d late or foreign answers dropped",
        *(loop.steps, loop.missed_deadlines, link.dropped_answers),
    )
    shutdown.check()


@contextmanager
def taking_commands(
    loop: ControlLoop,
    name: str,
    run_id: Callable[[], str],
    shutdown: Shutdown,
    obey: Callable[[str, str], str] | None = None,
) -> Iterator[None]:
    """Obey the user's commands, when meant for all robots or for this one's run."""
    ended, command = threading.Event(), obey or loop.command

    def handle(verb: str, argument: str) -> str:
        meant_for, _, detail = argument.partition(" ")
        return f"{name}: {command(verb, detail)}" if meant_for in ("", run_id()) else ""

    def enforce_shutdown() -> None:
        """Ctrl-C must also stop a robot whose loop is stuck, in a long reset for instance."""
        while not ended.wait(0.1):
            if shutdown.requested and not ended.wait(loop.period + _GRACE):
                loop.command("estop")
                return

    shutdown.spawn(enforce_shutdown)
    with control.listening(control.robot_socket(), handle, shutdown):
        try:
            yield
        finally:
            ended.set()
