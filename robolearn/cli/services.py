"""The commands that run one service, `robot`, `serve` and `learn`, and `keys` to secure them.

The three start at the same moment, so each imports only its own service.
"""

from __future__ import annotations

import logging
import re
from pathlib import Path

from robolearn.cli.control import hotkeys
from robolearn.cli.flags import Parser, Values
from robolearn.core.errors import InputError
from robolearn.core.plugins import import_quickly
from robolearn.core.process import Shutdown
from robolearn.data.run import Run, run_named_by
from robolearn.data.status import read_status
from robolearn.learn.settings import LearnSettings
from robolearn.robot.settings import RobotSettings
from robolearn.serve.settings import ServeSettings
from robolearn.wire.auth import Keys

log = logging.getLogger(__name__)

_REUSED_BY_SERVE = ("watch", "policy_lag", "outbox_gb")
_CHOOSING_THE_POLICY = ("checkpoint", "learner", "relay", "weights_from", "keep_pin")


def robot_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_settings(RobotSettings)
    settings = RobotSettings.parse(values := parser.values(parser.parse_args(arguments)))
    if settings.run and "server" not in values:
        server = read_status(Run(settings.run).require(), exact=False)["server"]
        settings = RobotSettings.parse(values | {"server": server or settings.server})
    run_robot = import_quickly("robolearn.robot.service:run_robot")
    with hotkeys():
        run_robot(settings, Shutdown().on_signals())


def serve_command(parser: Parser, arguments: list[str]) -> None:
    about = "A trained run or RUN@best, to serve its policy, or a directory for the server's files."
    parser.add_argument("directory", metavar="RUN", help=about)
    parser.add_settings(ServeSettings)
    parsed = parser.parse_args(arguments)
    run, values = Run(parsed.directory), parser.values(parsed)
    if not parser.is_supervised and (trained := run_named_by(parsed.directory)):
        run, values = trained, _with_recorded_policy(trained, parsed.directory, values)
    run_server = import_quickly("robolearn.serve.service:run_server")
    run_server(run, ServeSettings.parse(values), Shutdown().on_signals())


def _with_recorded_policy(run: Run, ref: str, given: Values) -> Values:
    """Serve the policy that `train` left, unless the server is meant to follow a learner.

    Services that were started one by one record no robot, and go on finding each other.
    """
    from robolearn.policy.loading import with_recorded_networks

    values = with_recorded_networks(ref, run.reuse_settings(given, _REUSED_BY_SERVE))
    if not Run(ref).path.exists():  # it is RUN@WHICH
        if "checkpoint" in given:
            raise InputError(f"Both {ref} and --checkpoint name a policy", "Give only one of them")
        return {"checkpoint": ref} | values
    is_trained = "robot" in run.settings() and run.checkpoints()
    is_chosen = any(map(given.get, _CHOOSING_THE_POLICY))
    if is_trained and not is_chosen and run.lock("learn").holder() is None:
        log.info("serving the run's newest checkpoint; to go on learning, give --learner")
        return {"checkpoint": ref} | values
    return values


def learn_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The run directory; resumed if it exists.")
    parsed, values = parser.parse_with_algorithm(LearnSettings, arguments)
    shutdown = Shutdown().on_signals()
    # This imports torch, so bad input is refused before it.
    run_learner = import_quickly("robolearn.learn.service:run_learner")
    run, settings = Run(parsed.directory), LearnSettings.parse_own(values)
    with run.ending_if_deleted(shutdown):
        run_learner(run, settings, LearnSettings.others(values), shutdown)


def keys_command(parser: Parser, arguments: list[str]) -> None:
    about = "Where to make them. Default: keys."
    parser.add_argument(
        "folder", nargs="?", type=Path, default="keys", metavar="FOLDER", help=about
    )
    parser.add_argument("--add-robot", metavar="NAME", help="Add another robot to existing keys.")
    parsed = parser.parse_args(arguments)
    folder, name = parsed.folder, parsed.add_robot
    if name is None:
        learn = Keys.create(folder / "learn")
        serve = Keys.create(folder / "serve", upstream=learn)
        made = [learn, serve, Keys.create(folder / "robot", upstream=serve)]
    elif re.fullmatch(r"\w[\w-]*", name):
        made = [Keys.create(folder / name, upstream=Keys(folder / "serve"))]
    else:
        raise InputError(f"'{name}' cannot name a folder", "Use letters, digits, - and _")
    for keys in made:
        print(f"made {keys.folder}")
    print("Copy each folder to its service's machine only, and pass it there as --keys.")
    if name is not None:
        print(f"The server needs {folder / 'serve' / 'allowed' / name}.key too.")
