"""pause, stop, estop, arm and mark. They go straight to the robots, past server and learner."""

from __future__ import annotations

from robolearn.cli.flags import Parser
from robolearn.core.errors import InputError, RobolearnError
from robolearn.data.run import Run
from robolearn.wire import control

_SECONDS_TO_ANSWER = 2.0
_MARKS = ("success", "failure")


def main(parser: Parser, arguments: list[str]) -> None:
    if parser.command == "mark":
        parser.add_argument("verb", type=str.lower, choices=_MARKS, metavar="|".join(_MARKS))
    parser.set_defaults(verb=parser.command)
    parser.add_argument(
        "directory",
        nargs="?",
        metavar="RUN",
        help="Only this run's robots. The default is all of yours on this machine.",
    )
    parsed, robots = parser.parse_args(arguments), control.robot_sockets()
    verb, directory, is_stop = parsed.verb, parsed.directory, parser.command not in ("arm", "mark")
    if not is_stop and directory is None and len(robots) > 1:
        remedy = f"Name the run whose to {parser.command}"
        raise InputError(f"{len(robots)} robots are running here", remedy)
    replies = control.ask(robots, verb, Run(directory).id if directory else "", _SECONDS_TO_ANSWER)
    done = [reply for reply in replies if isinstance(reply, str) and reply]
    for reply in done:
        print(reply)
    for failure in replies:
        if isinstance(failure, RobolearnError):
            remedy = "If a robot is moving, cut its power" if is_stop else failure.remedy
            raise RobolearnError(failure.cause, remedy)
    if not done:
        raise InputError(
            f"No robot{f' of {directory}' if directory else ''} is running here as this user",
            "Run this on the robot's machine; without RUN it reaches all your robots there",
        )
