"""Commands from another terminal, on local sockets that never wait for inference or learning."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.process import Shutdown, allow_all_descriptors
from robolearn.wire import codec
from robolearn.wire.endpoint import Endpoint, runtime_folder
from robolearn.wire.sockets import Dealer, Router, socket_lock
from robolearn.wire.v1.control_pb2 import Command, Outcome

STOPS = ("pause", "stop", "estop")

_MANY = 32  # sockets, each of which takes a dozen descriptors
_SECONDS_TO_ANSWER = 2.0
_SECONDS_TO_FIND = 0.5  # that a silent robot, which may be the run's, can delay a stop of the rest

Handler = Callable[[str, str], str | bytes]
Reply = str | RobolearnError


class _NoAnswer(RobolearnError):
    def __init__(self, timeout: float) -> None:
        cause = f"The service did not answer within {timeout:g} s"
        super().__init__(cause, "See whether its process is hung")


def server_socket(run_id: str) -> Endpoint:
    return Endpoint.local(runtime_folder() / f"serve-{run_id}.control")


def preview_socket(run_id: str) -> Endpoint:
    return Endpoint.local(runtime_folder() / f"glimpse-{run_id}.control")


def learner_socket(run_id: str) -> Endpoint:
    return Endpoint.local(runtime_folder() / f"learn-{run_id}.control")


def robot_socket(pid: int | None = None) -> Endpoint:
    return Endpoint.local(runtime_folder() / f"robot-{pid or os.getpid()}.control")


def is_live(endpoint: Endpoint) -> bool:
    return endpoint.path is not None and socket_lock(endpoint.path).holder() is not None


def robot_sockets() -> list[Endpoint]:
    """Return the sockets of all this user's live robots on this machine."""
    live = []
    for path in sorted(runtime_folder().glob("robot-*.control")):
        if is_live(Endpoint.local(path)):
            live.append(Endpoint.local(path))
        else:  # left by a robot that was killed
            path.unlink(missing_ok=True)
            socket_lock(path).path.unlink(missing_ok=True)
    return live


@contextmanager
def listening(endpoint: Endpoint, handle: Handler, shutdown: Shutdown) -> Iterator[None]:
    """Answer commands in a thread with `handle(verb, argument)`, which says what it did."""
    done = Shutdown()

    def answer(router: Router) -> None:
        while not done.requested:
            if letter := router.receive(0.1):
                try:
                    command = codec.parse(Command, letter.open())
                    said = handle(command.verb, command.argument)
                    outcome = Outcome(text=said) if isinstance(said, str) else Outcome(data=said)
                except RobolearnError as error:
                    outcome = Outcome(
                        exit_code=error.exit_code, text=error.cause, remedy=error.remedy
                    )
                router.send(letter.peer, outcome)

    with closing(Router(endpoint)) as router:
        thread = shutdown.spawn(answer, router)
        try:
            yield
        finally:
            done.request()
            thread.join()


def tell_robots(verb: str, run_id: str, detail: str = "") -> list[str]:
    """Command that run's robots, or with no `run_id` all of this user's. Return what they said.

    A stop that finds no robot of the run goes to all the others. Failures are raised only after
    every robot has been told.
    """
    robots, began = robot_sockets(), time.monotonic()
    others: dict[Endpoint, Reply] = {}
    for replies in _poll(robots, verb, f"{run_id} {detail}", _SECONDS_TO_ANSWER):
        answers = [reply for reply in replies if not isinstance(reply, _NoAnswer)]
        is_due = len(answers) == len(robots) or time.monotonic() - began > _SECONDS_TO_FIND
        if verb in STOPS and run_id and is_due and not any(answers):
            pairs = zip(robots, replies, strict=True)
            untold = [robot for robot, reply in pairs if not reply and robot not in others]
            others |= zip(untold, ask(untold, verb, "", _SECONDS_TO_ANSWER), strict=True)
    replies = [*replies, *others.values()]
    said = [reply for reply in replies if reply and isinstance(reply, str)]
    if any(others.values()):
        said.insert(0, f"no robot of that run answered, so all of yours were told to {verb}")
    if failures := [reply for reply in replies if isinstance(reply, RobolearnError)]:
        cause = ". ".join(dict.fromkeys(failure.cause for failure in failures))
        remedy = "If a robot is moving, cut its power" if verb in STOPS else failures[0].remedy
        raise RobolearnError(f"{cause} ({'; '.join(said)})" if said else cause, remedy)
    if not said:
        raise InputError(
            f"No robot{' of this run' * bool(run_id)} is running on this machine as this user",
            "Give the command on the robot's own machine, as the user who started it",
        )
    return said


def ask(endpoints: Sequence[Endpoint], verb: str, argument: str, timeout: float) -> list[Reply]:
    """Send one command to all `endpoints` at once, so that a hung service delays no other."""
    *_, replies = _poll(endpoints, verb, argument, timeout)
    return replies


def _poll(
    endpoints: Sequence[Endpoint], verb: str, argument: str, timeout: float
) -> Iterator[list[Reply]]:
    """Yield the replies so far, at least once, until all have come or the time is up."""
    command = Command(verb=verb, argument=argument)
    if len(endpoints) > _MANY:
        allow_all_descriptors()
    silent = _NoAnswer(timeout)
    replies: list[Reply] = [silent] * len(endpoints)
    deadline = time.monotonic() + timeout
    with ExitStack() as stack:
        dealers = [stack.enter_context(closing(Dealer(endpoint))) for endpoint in endpoints]
        unsent = dealers
        while True:
            unsent = [dealer for dealer in unsent if not dealer.send(command)]
            for index, dealer in enumerate(dealers):
                if (data := dealer.receive(0)) is not None:
                    replies[index] = _reply(codec.parse(Outcome, data))
            yield replies
            if silent not in replies or time.monotonic() >= deadline:
                return
            time.sleep(0.001)


def ask_one(endpoint: Endpoint, verb: str, argument: str, timeout: float) -> str:
    [reply] = ask([endpoint], verb, argument, timeout)
    if isinstance(reply, RobolearnError):
        raise reply
    return reply


def fetch(endpoint: Endpoint, argument: str, timeout: float) -> bytes:
    """Return a glimpse, or nothing if nobody gives one in time."""
    deadline = time.monotonic() + timeout
    if not is_live(endpoint):
        return b""
    with closing(Dealer(endpoint)) as dealer:
        while not dealer.send(Command(verb="glimpse", argument=argument)):
            if time.monotonic() > deadline:
                return b""
            time.sleep(0.001)
        return codec.parse(Outcome, dealer.receive(deadline - time.monotonic()) or b"").data


def _reply(outcome: Outcome) -> Reply:
    if outcome.exit_code == 0:
        return outcome.text
    kind = InputError if outcome.exit_code == InputError.exit_code else RobolearnError
    return kind(outcome.text, outcome.remedy)
