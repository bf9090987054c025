"""`robolearn robot`: runs the control loops, and takes the user's commands on a socket."""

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
from robolearn.robot.loop import Budget, ControlLoop
from robolearn.robot.policy_client import RemoteClient
from robolearn.robot.settings import MOST_IN_A_PROCESS, RobotSettings
from robolearn.robot.teleoperators import Teleoperation
from robolearn.wire import control

if TYPE_CHECKING:
    from robolearn.robot.vector import Vector

log = logging.getLogger(__name__)

_GRACE = 0.5  # seconds beyond a period for the loop to stop by itself
_POLL = 0.05


def run_robot(settings: RobotSettings, shutdown: Shutdown) -> None:
    run = Run(settings.run) if settings.run else None  # Its id changes when its folder is made.
    shares = [settings.model_copy(update=share) for share in settings.shares()]
    with ExitStack() as stack:
        vector = teleop = None
        if len(shares) > 1:
            vector = stack.enter_context(closing(_open_vector(settings, len(shares))))
            robots = [Driver(robot, settings) for robot in vector.robots(settings)]
        else:
            robots = [stack.enter_context(closing(Driver.open(settings)))]
            teleop = stack.enter_context(closing(Teleoperation(robots[0], settings)))
        clients = [
            stack.enter_context(closing(RemoteClient(robots[0].spec, each))) for each in shares
        ]
        loops = [
            ControlLoop(robot, client, settings, shutdown, teleop=teleop, ping=client.ping)
            for robot, client in zip(robots, clients, strict=True)
        ]
        for loop, client in zip(loops, clients, strict=True):
            loop.on_cut = client.cut
        if teleop:
            teleop.on_button = loops[0].command
        name = settings.name or settings.robot
        with taking_commands(loops, name, lambda: run.id if run else clients[0].run_id, shutdown):
            if vector:
                copies = zip(loops, shares, robots, strict=True)
                threads = [shutdown.spawn(_run_and_close, *each) for each in copies]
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
        sum(client.dropped_answers for client in clients),
    )
    shutdown.check()


def _open_vector(settings: RobotSettings, count: int) -> Vector:
    if not settings.is_vector or count > MOST_IN_A_PROCESS:
        raise InputError(
            f"One process runs only up to {MOST_IN_A_PROCESS} copies of a Gymnasium environment, "
            "in lockstep, and with no --render, camera, task or --teleop",
            "Start a `robolearn robot` for each, or give --robots to `train`",
        )
    from robolearn.robot.vector import Vector  # Gymnasium is slow to import.

    return Vector.make(settings, count)


def _run(loop: ControlLoop, settings: RobotSettings) -> None:
    budget = Budget(settings.seconds or math.inf, settings.steps or math.inf)
    loop.run(budget, iter(() if settings.seed is None else (settings.seed,)))


def _run_and_close(loop: ControlLoop, settings: RobotSettings, robot: Driver) -> None:
    with closing(robot):
        _run(loop, settings)


@contextmanager
def taking_commands(
    loops: Sequence[ControlLoop],
    name: str,
    run_id: Callable[[], str],
    shutdown: Shutdown,
    handler: Callable[[str, str], str] | None = None,
) -> Iterator[None]:
    """Handle the user's commands that are meant for all robots, or for this one's run."""
    ended = threading.Event()

    def broadcast(verb: str, detail: str = "") -> str:
        replies, failures = set(), []
        for loop in loops:
            try:
                replies.add(loop.command(verb, detail))
            except RobolearnError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        return ", ".join(sorted(replies))

    def handle(verb: str, argument: str) -> str:
        target, _, detail = argument.partition(" ")
        return f"{name}: {(handler or broadcast)(verb, detail)}" if target in ("", run_id()) else ""

    def enforce_shutdown() -> None:
        """Ctrl-C must also stop a robot whose loop is stuck, in a long reset for instance."""
        while not ended.wait(0.1):
            if shutdown.requested and not ended.wait(loops[0].period + _GRACE):
                broadcast("estop")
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
    """Stop and hold the robot whenever this process or its supervisor is frozen."""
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
        if interlock.is_in_robot_code or not comes_to_rest():
            try:
                loop.latch.call_estop()
            except RobolearnError as error:
                log.warning("%s", error)
            comes_to_rest()

    def watch() -> None:
        was_tripped = False
        while not ended.wait(_POLL):
            is_tripped = loop.check_interlock() is not None
            if is_tripped and not was_tripped:
                bring_to_rest()
            was_tripped = is_tripped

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
