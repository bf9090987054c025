"""Picks the command, and turns expected failures into a cause, a remedy and an exit code."""

from __future__ import annotations

import json
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence

import robolearn
from robolearn.core.errors import (
    ERROR_PREFIX,
    REMEDY_PREFIX,
    InputError,
    RobolearnError,
    SettingsError,
)
from robolearn.core.plugins import suggestion
from robolearn.core.redaction import RedactingStream, redact

_SERVICE_VARIABLE = "ROBOLEARN_SERVICE"
_ARGUMENTS_VARIABLE = "ROBOLEARN_ARGUMENTS"

COMMANDS = {
    "demo": ("train:demo_command", "Watch a simulated arm learn from its camera"),
    "init": ("setup:init_command", "Find the robot and its cameras, and write a config"),
    "calibrate": (
        "setup:calibrate_command",
        "Record an arm's ranges and home pose, with its torque off",
    ),
    "doctor": (
        "setup:doctor_command",
        "Measure bus, cameras and policy, and recommend a control rate",
    ),
    "record": ("data:record_command", "Store demonstrations, as you steer the robot"),
    "reward": ("data:reward_command", "Fit a success classifier to marked episodes"),
    "train": ("train:train_command", "Train a robot: runs robot, serve and learn together"),
    "eval": ("evaluate:evaluate_command", "Measure a checkpoint on a robot"),
    "status": ("monitor:status_command", "Show how a run is doing, live or finished"),
    "watch": ("monitor:watch_command", "Serve the dashboard of a run, live or finished"),
    "export": ("policy:export_command", "Write a policy as one ONNX file, with its preprocessing"),
    "data": ("data:data_command", "List, drop, check, import and export a run's experience"),
    "policy": (
        "policy:policy_command",
        "Change the policy of a running server, or keep policies by name",
    ),
    "set": ("control:set_command", "Change the rates, freezes or update cap of a running learner"),
    "plot": ("monitor:plot_command", "Draw the curves of runs together"),
    "arm": ("control:safety_command", "Let robots move"),
    "pause": (
        "control:safety_command",
        "Hold robots still; when armed they go on from where they are",
    ),
    "stop": ("control:safety_command", "Stop robots; when armed they start with a reset"),
    "estop": ("control:safety_command", "Stop robots at once, even in the middle of a reset"),
    "mark": ("control:safety_command", "End the episode as a success or a failure"),
    "emulate": ("setup:emulate_command", "Be a robot on a pseudo-terminal, to rehearse on"),
    "check": ("setup:check_command", "Test a Robot class or a client of your own"),
    "robot": ("services:robot_command", "Run a robot's control loop"),
    "serve": ("services:serve_command", "Run a policy server"),
    "learn": ("services:learn_command", "Run a learner"),
    "up": ("cluster:up_command", "Run a topology file: this machine's part, or all of it on Ray"),
    "sweep": (
        "cluster:sweep_command",
        "Train with several seeds and settings on Ray, and plot them together",
    ),
    "keys": ("services:keys_command", "Make keys for services on several machines"),
    "bench": ("bench:bench_command", "Measure this machine: update, latency, skill"),
}


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        argv, sys.stderr = _private_arguments(), RedactingStream(sys.stderr)
    command, *arguments = argv or ["--help"]
    if command in ("-h", "--help"):
        print(f"usage: robolearn COMMAND ...\n\n{robolearn.__doc__.splitlines()[0]}\n")
        print(*(f"  {name:11}{about}" for name, (_, about) in COMMANDS.items()), sep="\n")
        print("\n`robolearn COMMAND --help` lists a command's settings.")
        return 0
    if command == "--version":
        print("robolearn", robolearn.__version__)
        return 0
    try:
        _run(command, arguments)
    except RobolearnError as error:
        print(ERROR_PREFIX + " ".join(error.cause.splitlines()), file=sys.stderr)
        print(REMEDY_PREFIX + error.remedy, file=sys.stderr)
        return _exit_code(error)
    except KeyboardInterrupt:
        return 1
    except BrokenPipeError:  # whoever read our output has left
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _exit_code(error: RobolearnError) -> int:
    """A service manager must tell wrong settings from a port or an address that is only late."""
    if isinstance(error, SettingsError) and os.environ.get(_SERVICE_VARIABLE):
        return os.EX_CONFIG
    return error.exit_code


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
    entry, about = COMMANDS[command]
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{command}: %(message)s"))
    logger = logging.getLogger("robolearn")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        from robolearn.cli.flags import Parser

        parser = Parser(command, about)
        pkgutil.resolve_name(f"robolearn.cli.{entry}")(parser, arguments)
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
