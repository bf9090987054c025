"""`robolearn robot`: a robot or a vector of them, with a control socket and links to a server."""

from __future__ import annotations

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.process import Shutdown, handling, on_ctrl_z, settle
from robolearn.data.run import Run
from robolearn.robot.driver import Driver
from robolearn.robot.interlock import Interlock
from robolearn.robot.intervention import Takeover
from robolearn.robot.loop import Budget, ControlLoop
from robolearn.robot.policy_client import ServerLink
from robolearn.robot.settings import MOST_IN_A_PROCESS, RobotSettings
from robolearn.wire import control

if TYPE_CHECKING:
    from robolearn.robot.vector import Vector

log = logging.getLogger(__name__)

_GRACE = 0.5  # seconds beyond a period for the loop to stop by itself
_POLL = 0.05


def run_robot(settings: RobotSettings, shutdown: Shutdown) -> None:
    run = Run(settings.run) if settings.run else None  # its id changes when its folder is made
    shares = [settings.model_copy(update=share) for share in settings.shares()]
    with ExitStack() as stack:
        vector = takeover = None
        if len(shares) > 1:
            vector = stack.enter_context(closing(_open_vector(settings, len(shares))))
            robots = [Driver(robot, settings) for robot in vector.robots(settings)]
        else:
            robots = [stack.enter_context(closing(Driver.open(settings)))]
            takeover = stack.enter_context(closing(Takeover(robots[0], settings)))
        links = [stack.enter_context(closing(ServerLink(robots[0].spec, own))) for own in shares]
        loops = [
            ControlLoop(robot, link, settings, shutdown, takeover=takeover, ping=link.ping)
            for robot, link in zip(robots, links, strict=True)
        ]
        for loop, link in zip(loops, links, strict=True):
            loop.on_cut = link.cut
        if takeover:
            takeover.on_button = loops[0].command
        name = settings.name or settings.robot
        with taking_commands(loops, name, lambda: run.id if run else links[0].run_id, shutdown):
            if vector:
                copies = zip(loops, shares, robots, strict=True)
                threads = [shutdown.spawn(_run_and_leave, *each) for each in copies]
                vector.run()
                for thread in threads:
                    thread.join()
            else:
                settle()
                _run(loops[0], settings)
    log.info(
        "stopped after %d steps, with %d missed deadlines and %d late or foreign answers dropped",
        sum(loop.steps for loop in loops),
        sum(loop.missed_deadlines for loop in loops),
        sum(link.dropped_answers for link in links),
    )
    shutdown.check()


def _open_vector(settings: RobotSettings, count: int) -> Vector:
    if not settings.is_vector or count > MOST_IN_A_PROCESS:
        raise InputError(
            f"One process runs only up to {MOST_IN_A_PROCESS} copies of a Gymnasium environment, "
            "in lockstep, and with no --render, camera, task or --teleop",
            "Start a `robolearn robot` for each, or give --robots to `train`",
        )
    from robolearn.robot.vector import Vector  # Gymnasium is slow to import

    return Vector.make(settings, count)


def _run(loop: ControlLoop, settings: RobotSettings) -> None:
    budget = Budget(settings.seconds or math.inf, settings.steps or math.inf)
    loop.run(budget, iter(() if settings.seed is None else (settings.seed,)))


def _run_and_leave(loop: ControlLoop, settings: RobotSettings, robot: Driver) -> None:
    with closing(robot):
        _run(loop, settings)


@contextmanager
def taking_commands(
    loops: Sequence[ControlLoop],
    name: str,
    run_id: Callable[[], str],
    shutdown: Shutdown,
    obey: Callable[[str, str], str] | None = None,
) -> Iterator[None]:
    """Obey the user's commands, when meant for all robots or for this one's run."""
    ended = threading.Event()

    def tell_all(verb: str, detail: str = "") -> str:
        said, failures = set(), []
        for loop in loops:
            try:
                said.add(loop.command(verb, detail))
            except RobolearnError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        return ", ".join(sorted(said))

    def handle(verb: str, argument: str) -> str:
        meant_for, _, detail = argument.partition(" ")
        return f"{name}: {(obey or tell_all)(verb, detail)}" if meant_for in ("", run_id()) else ""

    def enforce_shutdown() -> None:
        """Ctrl-C must also stop a robot whose loop is stuck, in a long reset for instance."""
        while not ended.wait(0.1):
            if shutdown.requested and not ended.wait(loops[0].period + _GRACE):
                tell_all("estop")
                return

    shutdown.spawn(enforce_shutdown)
    with ExitStack() as stack:
        if loops[0].is_hardware:
            stack.enter_context(_interlocked(loops[0], shutdown))
        stack.enter_context(control.listening(control.robot_socket(), handle, shutdown))
        stack.callback(ended.set)
        yield


@contextmanager
def _interlocked(loop: ControlLoop, shutdown: Shutdown) -> Iterator[None]:
    """Stop and hold the robot whenever this process or its supervisor stands still."""
    interlock, ended = Interlock(loop.period, shutdown.heartbeat), threading.Event()
    loop.interlock = interlock

    def comes_to_rest() -> bool:
        deadline = time.monotonic() + loop.period + _GRACE
        while loop.is_moving and time.monotonic() < deadline:
            loop.check_interlock()
            time.sleep(0.005)
        return not loop.is_moving

    def bring_to_rest() -> None:
        """Nothing but estop() can interrupt the robot's own reset, or a call that hangs."""
        if interlock.is_in_robots_code or not comes_to_rest():
            try:
                loop.latch.call_estop()
            except RobolearnError as error:
                log.warning("%s", error)
            comes_to_rest()

    def watch() -> None:
        was_troubled = False
        while not ended.wait(_POLL):
            is_troubled = loop.check_interlock() is not None
            if is_troubled and not was_troubled:
                bring_to_rest()
            was_troubled = is_troubled

    @contextmanager
    def suspending() -> Iterator[None]:
        with interlock.suspending():
            loop.check_interlock()
            bring_to_rest()
            yield

    with handling(signal.SIGCONT, interlock.on_sigcont), on_ctrl_z(suspending, shutdown):
        shutdown.spawn(watch)
        try:
            yield
        finally:
            ended.set()
