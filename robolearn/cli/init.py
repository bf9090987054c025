from __future__ import annotations

import shlex
from pathlib import Path

from robolearn.cli.flags import Parser
from robolearn.core.errors import InputError
from robolearn.core.files import write_atomically
from robolearn.setup import survey
from robolearn.setup.config import config_text
from robolearn.setup.survey import Found

_ARMS = ("so101", "so100", "dynamixel")
_ROBOTS = (*_ARMS, "create2", "serial")


def main(parser: Parser, arguments: list[str]) -> None:
    about = "The config to write. Default: robot.toml."
    parser.add_argument("file", nargs="?", default="robot.toml", metavar="FILE", help=about)
    about = "The driver, if the port's adapter does not tell."
    parser.add_argument("--robot", type=str.lower, choices=_ROBOTS, help=about)
    parser.add_argument("--port", help="Its serial port, if there are several.")
    parsed = parser.parse_args(arguments)
    ports, cameras, path = list(survey.find_ports()), list(survey.find_cameras()), Path(parsed.file)
    for kind, each in [*(("port", p) for p in ports), *(("camera", c) for c in cameras)]:
        print(f"{kind:8}{each.path}  ({', '.join(filter(None, (each.about, each.robot)))})")
    if path.exists():
        raise InputError(f"{path} exists already", "Name another file, or remove it")
    port, robot = _choose(ports, parsed.port, parsed.robot)
    sources = [each.camera for each in ([port] if port.is_emulated else cameras) if each.camera]
    theirs = survey.find_lerobot_calibration(port.path, robot) if robot.startswith("so") else None
    ours = path.with_suffix(".calibration.json").absolute() if robot in _ARMS else None
    write_atomically(path, config_text(robot, port.path, ours, sources).encode())

    config = f"--config {shlex.quote(parsed.file)}"
    print(f"\nWrote {path}. Look through it, and then:")
    if theirs:
        print(f"  robolearn calibrate {config} --keep-ranges   # they are those of {theirs}")
    elif ours:
        print(f"  robolearn calibrate {config}")
    print(f"  robolearn doctor {config}\n  robolearn train runs/first {config}")


def _choose(ports: list[Found], path: str | None, robot: str | None) -> tuple[Found, str]:
    if path:
        device = Path(path).expanduser().resolve()
        ports = [each for each in ports if Path(each.path).resolve() == device] or [Found(path, "")]
    driver = "so101" if robot == "so100" else robot
    likely = [each for each in ports if each.robot and driver in (None, each.robot)] or ports
    if not likely:
        remedy = "Plug in the robot, or rehearse on `robolearn emulate so101 --scene`"
        raise InputError("There is no USB serial port", remedy)
    if len(likely) > 1:
        raise InputError(f"{len(likely)} ports could be the robot's", "Choose one with --port")
    if not (robot := robot or likely[0].robot):
        cause = f"The adapter at {likely[0].path} does not tell which robot it leads to"
        raise InputError(cause, f"Give --robot one of {', '.join(_ROBOTS)}")
    return likely[0], robot
