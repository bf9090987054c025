from __future__ import annotations

from robolearn.cli.flags import Parser
from robolearn.cli.hotkeys import hotkeys
from robolearn.core.process import Shutdown
from robolearn.robot.service import run_robot
from robolearn.robot.settings import RobotSettings


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_settings(RobotSettings)
    settings = RobotSettings.parse(parser.values(parser.parse_args(arguments)))
    with hotkeys():
        run_robot(settings, Shutdown().on_signals())
