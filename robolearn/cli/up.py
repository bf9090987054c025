from __future__ import annotations

import socket
from contextlib import closing
from pathlib import Path

from robolearn.cli.flags import Parser
from robolearn.cli.hotkeys import hotkeys
from robolearn.cli.status import summary
from robolearn.cluster.supervisor import Supervisor
from robolearn.cluster.topology import read_topology
from robolearn.core.process import Shutdown
from robolearn.data.run import ROLES
from robolearn.data.status import read_status
from robolearn.telemetry.display import Display
from robolearn.wire.control import robot_sockets


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="A topology, as in launch/.")
    parser.add_argument(
        "--machine",
        default=socket.gethostname(),
        help="Which of the file's machines this is. The default is the host name.",
    )
    parsed = parser.parse_args(arguments)
    run, plan = read_topology(parsed.file, parsed.machine)
    run.check_free(*ROLES)
    with (
        run.claim("train"),
        closing(Display(parsed.file.name, run.events)) as display,
        hotkeys(robot_sockets, lambda: run.id, display.say),
    ):
        Supervisor(run, plan, display, Shutdown().on_signals()).run()
    print(summary(read_status(run)))
