from __future__ import annotations

import time

from robolearn.cli.flags import Parser
from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown
from robolearn.dashboard.settings import DashboardSettings
from robolearn.dashboard.site import dashboard
from robolearn.data.run import Run


class WatchSettings(DashboardSettings):
    quiet: bool = False
    """Do not print the link, which holds the token. `robolearn status` tells it."""


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The run directory.")
    parser.add_settings(WatchSettings)
    parsed = parser.parse_args(arguments)
    settings, shutdown = WatchSettings.parse(parser.values(parsed)), Shutdown().on_signals()
    with dashboard(Run(parsed.directory).require(), settings) as link:
        if link is None:
            raise InputError("With the dashboard off there is nothing to do", "Give it a port")
        if not settings.quiet:
            print(link, flush=True)
        while not shutdown.requested:
            time.sleep(0.1)
