"""pause, stop, estop and arm. They go straight to the robots, past server and learner."""

from __future__ import annotations

from robolearn.cli.flags import Parser
from robolearn.core.errors import InputError, RobolearnError
from robolearn.data.run import Run
from robolearn.wire import control

_SECONDS_TO_ANSWER = 2.0


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument(
        "directory",
        nargs="?",
        metavar="RUN",
        help="Only this run's robots. The default is all of yours on this machine.",
    )
    directory = parser.parse_args(arguments).directory
    verb, robots = parser.command, control.robot_sockets()
    if verb == "arm" and directory is None and len(robots) > 1:
        raise InputError(f"{len(robots)} robots are running here", "Name the run whose to arm")
    replies = control.ask(robots, verb, Run(directory).id if directory else "", _SECONDS_TO_ANSWER)
    done = [reply for reply in replies if isinstance(reply, str) and reply]
    for reply in done:
        print(reply)
    for failure in replies:
        if isinstance(failure, RobolearnError):
            remedy = failure.remedy if verb == "arm" else "If a robot is moving, cut its power"
            raise RobolearnError(failure.cause, remedy)
    if not done:
        raise InputError(
            f"No robot{f' of {directory}' if directory else ''} is running here as this user",
            "Run this on the robot's machine; without RUN it reaches all your robots there",
        )
