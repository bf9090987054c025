"""The commands that reach a running process: `arm`, `pause`, `stop`, `estop`, `mark`, `set`."""

from __future__ import annotations

from robolearn.cli.flags import Parser
from robolearn.cluster.train import tune
from robolearn.core.errors import InputError
from robolearn.core.settings import plain_key, read_assignments
from robolearn.data.run import Run
from robolearn.wire import control

_MARKS = ("success", "failure")


def safety_command(parser: Parser, arguments: list[str]) -> None:
    if parser.command == "mark":
        parser.add_argument(
            "verb", type=str.lower, choices=_MARKS, metavar="|".join(_MARKS), help="The outcome."
        )
    parser.set_defaults(verb=parser.command)
    parser.add_argument(
        "directory",
        nargs="?",
        metavar="RUN",
        help="Only this run's robots. The default is all of yours on this machine.",
    )
    try:
        parsed = parser.parse_args(arguments)
        run_id = Run(parsed.directory).id if parsed.directory else ""
    except (InputError, OSError, RuntimeError) as error:  # the last for an unknown ~user
        if parser.command not in control.STOPS:
            raise
        print(f"the run is unclear, so all of yours are told to {parser.command}: {error}")
        print(*control.tell_robots(parser.command, ""), sep="\n")
        return
    count = len(control.robot_sockets())
    if parsed.verb not in control.STOPS and not run_id and count > 1:
        remedy = f"Name the run whose to {parser.command}"
        raise InputError(f"{count} robots are running here", remedy)
    print(*control.tell_robots(parsed.verb, run_id), sep="\n")


def set_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The learner's run directory.")
    parser.add_argument(
        "changes",
        nargs="+",
        metavar="KEY=VALUE",
        help="Such as actor_rate=1e-4, freeze_critic=true or updates_per_step=0.5.",
    )
    parsed = parser.parse_args(arguments)
    changes = {plain_key(key): value for key, value in read_assignments(parsed.changes).items()}
    print(tune(Run(parsed.directory), changes))
