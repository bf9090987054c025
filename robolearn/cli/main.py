"""Run the chosen command, and turn an expected failure into a message and an exit code."""

from __future__ import annotations

import json
import logging
import os
import sys
from collections.abc import Sequence

import robolearn
from robolearn.cli.commands import COMMANDS, OVERVIEW, verbs_of
from robolearn.core.errors import (
    ERROR_PREFIX,
    REMEDY_PREFIX,
    InputError,
    RobolearnError,
    SettingsError,
)
from robolearn.core.plugins import import_quickly, suggestion
from robolearn.core.redaction import RedactingStream, redact

_SERVICE_VARIABLE = "ROBOLEARN_SERVICE"
_ARGUMENTS_VARIABLE = "ROBOLEARN_ARGUMENTS"


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        argv, sys.stderr = _private_arguments(), RedactingStream(sys.stderr)
    command, *arguments = argv or ["--help"]
    if command in ("-h", "--help"):
        print(OVERVIEW)
        return 0
    if command == "--version":
        print("robolearn", robolearn.__version__)
        return 0
    try:
        _run(command, arguments)
    except RobolearnError as error:
        print(ERROR_PREFIX + " ".join(error.cause.splitlines()), file=sys.stderr)
        print(REMEDY_PREFIX + error.remedy, file=sys.stderr)
        if isinstance(error, SettingsError) and os.environ.get(_SERVICE_VARIABLE):
            return os.EX_CONFIG  # this tells a service manager that a restart will not help
        return error.exit_code
    except KeyboardInterrupt:
        return 1
    except BrokenPipeError:  # whoever read our output has left
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _private_arguments() -> list[str]:
    """Return the arguments. With a password among them, start again so that `ps` shows none."""
    if handed_on := os.environ.pop(_ARGUMENTS_VARIABLE, None):
        return list(json.loads(handed_on))
    if (shown := list(map(redact, sys.orig_argv))) != sys.orig_argv:
        hidden = {_ARGUMENTS_VARIABLE: json.dumps(sys.argv[1:])}
        os.execve(sys.executable, [sys.executable, *shown[1:]], os.environ | hidden)
    return sys.argv[1:]


def _run(command: str, arguments: list[str]) -> None:
    if command not in COMMANDS:
        raise InputError(
            f"There is no command '{command}'{suggestion(command, COMMANDS)}",
            "See `robolearn --help`",
        )
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{command}: %(message)s"))
    logger = logging.getLogger("robolearn")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        _dispatch(command, arguments)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "torch":
            raise
        raise InputError(
            f"`robolearn {command}` needs torch, which is not installed",
            "Run `pip install torch`; serving, evaluating and running a robot do without",
        ) from error
    except PermissionError as error:
        if error.filename is None:
            raise
        raise InputError(
            f"You may not open {error.filename}",
            "Check its permissions; a run is private to the user who started it",
        ) from error
    finally:
        logger.removeHandler(handler)


def _dispatch(command: str, arguments: list[str]) -> None:
    """Import only the chosen command's module, so that each command starts quickly."""
    from robolearn.cli.flags import Parser

    if arguments and arguments[0] in verbs_of(command):
        command, arguments = f"{command} {arguments[0]}", arguments[1:]
    parser = Parser(command)
    if function := COMMANDS[command].function:
        import_quickly(f"robolearn.cli.{function}")(parser, arguments)
    elif arguments:  # they ask for help, or start with an unknown verb
        parser.add_argument("verb", choices=verbs_of(command), metavar="VERB")
        parser.parse_args(arguments[:1])
    else:
        parser.error(f"One of {'|'.join(verbs_of(command))} must follow")
