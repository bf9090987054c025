"""`robolearn policy`: what a running server drives with. store.py has the other verbs."""

from __future__ import annotations

from functools import partial

from robolearn.cli import store
from robolearn.cli.flags import Parser
from robolearn.core.errors import InputError
from robolearn.data.ref import REF_HELP, resolve
from robolearn.data.run import Run
from robolearn.wire import control

_SECONDS_TO_LOAD = 60.0
_VERBS = {
    "load": "Have a running server drive with REF, and pin it",
    "pin": "Keep the policy that is driving now",
    "rollback": "Pin what drove before the last change",
    "follow": "Go back to the learner's newest",
}


def main(parser: Parser, arguments: list[str]) -> None:
    own = {verb: (partial(_tell_server, verb), about) for verb, about in _VERBS.items()}
    parser.run_verb(arguments, {**own, **store.VERBS})


def _tell_server(verb: str, parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The server's run directory.")
    if verb == "load":
        parser.add_argument("ref", metavar="REF", help=REF_HELP)
    parsed = parser.parse_args(arguments)
    run = Run(parsed.directory).require()
    path = str(resolve(parsed.ref)) if verb == "load" else ""
    if run.lock("serve").holder() is None:
        raise InputError(
            f"No policy server is running in {run}", "Start one with `robolearn train` or `serve`"
        )
    print(control.ask_one(control.server_socket(run.id), verb, path, _SECONDS_TO_LOAD))
