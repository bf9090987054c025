from __future__ import annotations

import logging
import sys
from contextlib import closing, redirect_stdout

from robolearn.cli.findings import report
from robolearn.cli.flags import Parser
from robolearn.robot.settings import DriverSettings
from robolearn.testing.check_client import ClientCheck
from robolearn.testing.check_robot import check_robot
from robolearn.wire.endpoint import DEFAULT_SERVER, Endpoint
from robolearn.wire.sockets import Router

log = logging.getLogger(__name__)

_SECONDS_TO_CONNECT = 120


def main(parser: Parser, arguments: list[str]) -> None:
    about = f"With no --robot, wait here for a client. Default: {DEFAULT_SERVER}."
    parser.add_argument("--listen", default=DEFAULT_SERVER, metavar="ENDPOINT", help=about)
    parser.add_argument("--insecure", action="store_true", help="Listen beyond loopback.")
    parser.add_argument("--move", action="store_true", help="Let hardware reset and move gently.")
    parser.add_json()
    parser.add_settings(DriverSettings)
    parsed = parser.parse_args(arguments)
    if values := DriverSettings.pick(parser.values(parsed)):
        with redirect_stdout(sys.stderr):  # whatever the robot's code prints is not a finding
            findings = list(check_robot(DriverSettings.parse(values), parsed.move))
        report(findings, parsed.json)
        return
    with closing(Router(Endpoint.parse(parsed.listen), insecure=parsed.insecure)) as router:
        log.info("start your client now, with the server %s", router.endpoint)
        report(ClientCheck(router, parsed.move).findings(_SECONDS_TO_CONNECT), parsed.json)
