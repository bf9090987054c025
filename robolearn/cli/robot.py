from __future__ import annotations

from robolearn.cli.flags import Parser
from robolearn.cli.hotkeys import hotkeys
from robolearn.core.process import Shutdown
from robolearn.data.run import Run
from robolearn.data.status import read_status
from robolearn.robot.service import run_robot
from robolearn.robot.settings import RobotSettings


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_settings(RobotSettings)
    settings = RobotSettings.parse(values := parser.values(parser.parse_args(arguments)))
    if settings.run and "server" not in values:
        server = read_status(Run(settings.run).require(), exact=False)["server"]
        settings = RobotSettings.parse(values | {"server": server or settings.server})
    with hotkeys():
        run_robot(settings, Shutdown().on_signals())
