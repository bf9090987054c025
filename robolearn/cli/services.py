"""The commands `robot`, `serve`, `learn`, `keys`."""

from __future__ import annotations

import re
from pathlib import Path

from robolearn.cli.flags import Parser
from robolearn.cli.hotkeys import hotkeys
from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown
from robolearn.data.run import Run
from robolearn.data.status import read_status
from robolearn.learn.settings import LearnSettings
from robolearn.robot.service import run_robot
from robolearn.robot.settings import RobotSettings
from robolearn.serve.service import run_server
from robolearn.serve.settings import ServeSettings
from robolearn.wire.keys import Keys


def robot_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_settings(RobotSettings)
    settings = RobotSettings.parse(values := parser.values(parser.parse_args(arguments)))
    if settings.run and "server" not in values:
        server = read_status(Run(settings.run).require(), exact=False)["server"]
        settings = RobotSettings.parse(values | {"server": server or settings.server})
    with hotkeys():
        run_robot(settings, Shutdown().on_signals())


def serve_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The run directory.")
    parser.add_settings(ServeSettings)
    parsed = parser.parse_args(arguments)
    settings = ServeSettings.parse(parser.values(parsed))
    run_server(Run(parsed.directory), settings, Shutdown().on_signals())


def learn_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The run directory; resumed if it exists.")
    parsed, values = parser.parse_with_algorithm(LearnSettings, arguments)
    shutdown = Shutdown().on_signals()
    from robolearn.learn.service import run_learner  # slow, so bad input is refused before it

    settings = LearnSettings.parse(LearnSettings.pick(values))
    run = Run(parsed.directory)
    with run.ending_if_deleted(shutdown):
        run_learner(run, settings, LearnSettings.others(values), shutdown)


def keys_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path("keys"), metavar="FOLDER")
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
