"""Control commands, such as `estop` or `policy load`, sent to running services.

Every request is a `Command` and every reply is an `Outcome`. They travel over local sockets of
their own, so they never wait for inference or learning.

The sockets' names and the messages' bytes must never change: after an upgrade, `estop` still has
to stop a robot that the earlier version started.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.platform import allow_descriptors
from robolearn.core.process import Shutdown
from robolearn.wire import codec
from robolearn.wire.endpoint import Endpoint, runtime_folder
from robolearn.wire.sockets import Dealer, Router, socket_lock
from robolearn.wire.v1.control_pb2 import Command, Outcome

STOPS = ("pause", "stop", "estop")
PREVIEW = "glimpse"  # the protocol's verb for a preview

_DESCRIPTORS_PER_SOCKET = 32  # each takes a dozen, and the rest of the process needs some too
_SECONDS_TO_ANSWER = 2.0
_SECONDS_TO_FIND = 0.5  # that a silent robot, which may be the run's, can delay a stop of the rest

Handler = Callable[[str, str], str | Outcome]
_SECONDS_TO_READ = 0.3


def _socket(name: str) -> Endpoint:
    return Endpoint.local(runtime_folder() / f"{name}.control")


def server_socket(run_id: str) -> Endpoint:
    return _socket(f"serve-{run_id}")


def preview_socket(run_id: str) -> Endpoint:
    return _socket(f"{PREVIEW}-{run_id}")


def learner_socket(run_id: str) -> Endpoint:
    return _socket(f"learn-{run_id}")


def robot_socket(pid: int | None = None) -> Endpoint:
    return _socket(f"robot-{pid or os.getpid()}")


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


def from_error(error: RobolearnError) -> Outcome:
    return Outcome(exit_code=error.exit_code, text=error.cause, remedy=error.remedy)


def to_error(outcome: Outcome) -> RobolearnError:
    kind = InputError if outcome.exit_code == InputError.exit_code else RobolearnError
    return kind(outcome.text, outcome.remedy)


def combine(outcomes: Sequence[Outcome]) -> Outcome:
    """Merge several services' replies. If any failed, name every failure and what the rest did."""
    done = _texts(outcomes)
    failed = [outcome for outcome in outcomes if outcome.exit_code]
    if not failed:
        return Outcome(text="\n".join(done))
    cause = ". ".join(dict.fromkeys(outcome.text for outcome in failed))
    text = f"{cause} ({'; '.join(done)})" if done else cause
    return Outcome(exit_code=failed[0].exit_code, text=text, remedy=failed[0].remedy)


def _texts(outcomes: Sequence[Outcome]) -> list[str]:
    return [outcome.text for outcome in outcomes if outcome.text and not outcome.exit_code]


@contextmanager
def listening(endpoint: Endpoint, handle: Handler, shutdown: Shutdown) -> Iterator[None]:
    """Answer commands in a thread with `handle(verb, argument)`.

    The handler returns the outcome, or only its text. A `RobolearnError` becomes a failed outcome.
    """
    done = Shutdown()

    def answer(router: Router) -> None:
        read_by = 0.0
        while not done.requested:
            if envelope := router.receive(0.1):
                try:
                    command = codec.parse(Command, envelope.open())
                    result = handle(command.verb, command.argument)
                    outcome = Outcome(text=result) if isinstance(result, str) else result
                except RobolearnError as error:
                    outcome = from_error(error)
                router.send(envelope.peer, outcome)
                read_by = time.monotonic() + _SECONDS_TO_READ
        # ZeroMQ drops a reply that is still unread when its sender disconnects.
        time.sleep(max(0.0, read_by - time.monotonic()))

    with closing(Router(endpoint)) as router:
        thread = shutdown.spawn(answer, router)
        try:
            yield
        finally:
            done.request()
            router.wake()
            thread.join()


def ask(endpoints: Sequence[Endpoint], verb: str, argument: str, timeout: float) -> list[Outcome]:
    """Send one command to all `endpoints` at once, so that a hung service delays no other."""
    *_, replies = _poll(endpoints, verb, argument, timeout)
    return [reply or _timed_out(timeout) for reply in replies]


def ask_one(endpoint: Endpoint, verb: str, argument: str, timeout: float) -> str:
    """Return what one service says that it did, or raise its failure."""
    [outcome] = ask([endpoint], verb, argument, timeout)
    if outcome.exit_code:
        raise to_error(outcome)
    return outcome.text


def fetch(endpoint: Endpoint, argument: str, timeout: float) -> bytes:
    """Return a serialised preview, which is empty if no service gives one in time."""
    return ask([endpoint], PREVIEW, argument, timeout)[0].data if is_live(endpoint) else b""


def tell_robots(verb: str, run_id: str, detail: str = "") -> list[str]:
    """Command that run's robots, or with no `run_id` all of this user's. Return what they said.

    A stop that finds no robot of the run goes to all the others. Failures are raised only after
    every robot has been told.
    """
    robots, began = robot_sockets(), time.monotonic()
    others: dict[Endpoint, Outcome] = {}
    for replies in _poll(robots, verb, f"{run_id} {detail}", _SECONDS_TO_ANSWER):
        # A robot of another run replies with an empty outcome.
        answers = {robot: reply for robot, reply in zip(robots, replies, strict=True) if reply}
        is_found = any(reply.text for reply in answers.values())
        is_due = len(answers) == len(robots) or time.monotonic() - began > _SECONDS_TO_FIND
        if verb in STOPS and run_id and is_due and not is_found:
            untold = [robot for robot in answers if robot not in others]
            others |= zip(untold, ask(untold, verb, "", _SECONDS_TO_ANSWER), strict=True)
    outcomes = [*(reply or _timed_out(_SECONDS_TO_ANSWER) for reply in replies), *others.values()]
    if any(outcome.text for outcome in others.values()):
        notice = f"no robot of that run answered, so all of yours were told to {verb}"
        outcomes.insert(0, Outcome(text=notice))
    result = combine(outcomes)
    if result.exit_code:
        remedy = "If a robot is moving, cut its power" if verb in STOPS else result.remedy
        raise RobolearnError(result.text, remedy)
    if not result.text:
        raise InputError(
            f"No robot{' of this run' * bool(run_id)} is running on this machine as this user",
            "Give the command on the robot's own machine, as the user who started it",
        )
    return _texts(outcomes)


def _poll(
    endpoints: Sequence[Endpoint], verb: str, argument: str, timeout: float
) -> Iterator[list[Outcome | None]]:
    """Yield the replies so far, at least once, until all have come or the time is up."""
    command = Command(verb=verb, argument=argument)
    allow_descriptors(_DESCRIPTORS_PER_SOCKET * len(endpoints))
    replies: list[Outcome | None] = [None] * len(endpoints)
    deadline = time.monotonic() + timeout
    with ExitStack() as stack:
        dealers = [stack.enter_context(closing(Dealer(endpoint))) for endpoint in endpoints]
        unsent = dealers
        while True:
            unsent = [dealer for dealer in unsent if not dealer.send(command)]
            for index, dealer in enumerate(dealers):
                if (data := dealer.receive(0)) is not None:
                    replies[index] = codec.parse(Outcome, data)
            yield replies
            if None not in replies or time.monotonic() >= deadline:
                return
            time.sleep(0.001)


def _timed_out(timeout: float) -> Outcome:
    cause = f"The service did not answer within {timeout:g} s"
    return from_error(RobolearnError(cause, "See whether its process is hung"))
