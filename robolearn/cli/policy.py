from __future__ import annotations

from robolearn.cli.flags import Parser
from robolearn.core.errors import InputError, RobolearnError
from robolearn.data.run import Run, resolve
from robolearn.wire import control

_SECONDS_TO_LOAD = 60.0


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument(
        "verb",
        choices=["load", "rollback", "follow"],
        metavar="load|rollback|follow",
        help="load pins REF; rollback pins what drove before that; follow takes the learner's.",
    )
    parser.add_argument("directory", metavar="RUN", help="The server's run directory.")
    parser.add_argument(
        "ref", nargs="?", metavar="REF", help="For load: a path, a run, RUN@STEP or RUN@best."
    )
    parsed = parser.parse_args(arguments)
    if (parsed.verb == "load") != (parsed.ref is not None):
        parser.error("load takes RUN and REF; rollback and follow take only RUN")
    run = Run(parsed.directory).require()
    path = str(resolve(parsed.ref)) if parsed.ref else ""
    if run.lock("serve").holder() is None:
        raise InputError(
            f"No policy server is running in {run}", "Start one with `robolearn train` or `serve`"
        )
    [reply] = control.ask([control.server_socket(run.id)], parsed.verb, path, _SECONDS_TO_LOAD)
    if isinstance(reply, RobolearnError):
        raise reply
    print(reply)
