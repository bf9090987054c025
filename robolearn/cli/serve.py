from __future__ import annotations

from robolearn.cli.flags import Parser
from robolearn.core.process import Shutdown
from robolearn.data.run import Run
from robolearn.serve.service import run_server
from robolearn.serve.settings import ServeSettings


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The run directory.")
    parser.add_settings(ServeSettings)
    parsed = parser.parse_args(arguments)
    settings = ServeSettings.parse(parser.values(parsed))
    run_server(Run(parsed.directory), settings, Shutdown().on_signals())
