"""`robolearn init`: finds the robots and cameras that are plugged in, and writes a config."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from serial.tools.list_ports import comports

from robolearn.core import platform
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.files import write_atomically
from robolearn.robot.cameras import Capture
from robolearn.robot.drivers.calibration import lerobot_files
from robolearn.robot.drivers.so101 import So101
from robolearn.robot.settings import DriverSettings
from robolearn.testing.emulator import running_emulators

_ARMS = ("so101", "so100", "dynamixel")
ROBOTS = (*_ARMS, "create2", "serial")

# By USB vendor and product. Ports are not probed, since a Create takes any bytes for commands.
_ADAPTERS = {
    (0x1A86, 0x55D3): "so101",  # the CH343 on Waveshare's and Seeed's servo boards
    (0x0403, 0x6014): "dynamixel",  # the U2D2
    (0x0403, 0x6015): "create2",  # iRobot's cable
    (0x2341, None): "serial",  # any Arduino
}


class Found(NamedTuple):
    path: str
    about: str
    robot: str | None = None
    camera: str | None = None  # an emulator's own
    is_emulated: bool = False


def find_ports() -> Iterator[Found]:
    for emulator in running_emulators():
        robot, camera = emulator.port.name.split("-")[1], emulator.switch()["camera"]
        yield Found(str(emulator.port), "an emulator", robot, camera, is_emulated=True)
    for port in sorted(comports()):
        if port.vid is not None:
            kind = _ADAPTERS.get((port.vid, port.pid or 0)) or _ADAPTERS.get((port.vid, None))
            yield Found(platform.stable_path(Path(port.device), "serial"), port.description, kind)


def find_cameras() -> Iterator[Found]:
    for path, name in platform.camera_devices():
        try:
            with closing(Capture(Path(path).name, path)) as capture:
                height, width, _ = capture.open().shape
            yield Found(path, f"{name}, {width}x{height}", camera=path)
        except RobolearnError as error:
            if path.isdecimal():  # The numbers that are tried have passed the last camera.
                return
            yield Found(path, f"{name}: {error}")


def write_config(
    path: Path, ports: list[Found], cameras: list[Found], named_port: str | None, robot: str | None
) -> tuple[Path | None, Path | None]:
    """Write a config. Return its calibration file, and LeRobot's for the same arm, if any."""
    if path.exists():
        raise InputError(f"{path} exists already", "Name another file, or remove it")
    port, robot = _choose_port(ports, named_port, robot)
    sources = [each.camera for each in ([port] if port.is_emulated else cameras) if each.camera]
    theirs = _find_lerobot_calibration(port.path, robot) if robot.startswith("so") else None
    ours = path.with_suffix(".calibration.json").absolute() if robot in _ARMS else None
    write_atomically(path, _config_text(robot, port.path, ours, sources).encode())
    return ours, theirs


def _choose_port(ports: list[Found], path: str | None, robot: str | None) -> tuple[Found, str]:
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
        raise InputError(cause, f"Give --robot one of {', '.join(ROBOTS)}")
    return likely[0], robot


def _find_lerobot_calibration(port: str, robot: str) -> Path | None:
    """Return the file that agrees with the servos on that port."""
    for path in lerobot_files():
        try:
            So101(DriverSettings(robot=robot, port=port, calibration=str(path))).close()
        except RobolearnError:
            continue
        return path
    return None


_ARM = """
# The joints that the policy moves. The fewer they are, the sooner it learns.
joints = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex"]
max_speed = 60  # degrees a second
"""
_MOTION = {
    "so100": _ARM,
    "so101": _ARM
    + """
# The gripper's tip stays in this box: the lowest x, y and z, then the highest, in metres.
# x is forwards from the base, y to its left, and z up from the table.
workspace = [0.10, -0.20, 0.04, 0.35, 0.20, 0.30]
# move_tip = true  # actions move the tip, in place of the joints
""",
    "dynamixel": """
# servos = [1, 2]       # the default is all that answer
# control = "velocity"  # for wheels, also take out `calibration`
max_speed = 60  # degrees a second
""",
    "create2": """
max_speed = 300  # mm/s
reset = "random"  # back off and turn
""",
    "serial": """
# Limits in the firmware's own units. A range needs the first sensors to be the positions.
# min_position = -90
# max_position = 90
# max_speed = 45
""",
}
_TASK = """
# The task. Rewards from several goals add up.
{off}colour = [200, 40, 40]  # get this colour large and central; see `doctor --picture`
{off}colour_share = 0.03     # of the picture, for the full reward
# joint_goal = [0, 0]   # or reach these positions
{key}key_reward = true     # or press s for a success and f for a failure
# reward_function = "my_task:reward"
# action_penalty = 0.05

period = 0.04        # seconds a step; `robolearn doctor` recommends one
episode_steps = 100
"""


def _config_text(robot: str, port: str, calibration: Path | None, cameras: Sequence[str]) -> str:
    text = (
        "# Each key is a flag of `robolearn train`, and docs/configuration.md lists them all.\n\n"
    )
    text += f"robot = {_quoted(robot)}\nport = {_quoted(port)}\n"
    if calibration:
        text += f"calibration = {_quoted(str(calibration))}\n"
    text += _MOTION[robot] + "\n# Each camera is a device, a video file or a URL.\n"
    for index, source in enumerate(cameras or [platform.camera_device("0")]):
        off = "# " * (index > 0 or not cameras)
        text += f"{off}camera.{f'other_{index}' if index else 'main'} = {_quoted(source)}\n"
    text += "# camera_crop.main = [0, 0, 160, 120]  # left, top, width and height\n"
    return text + _TASK.format(off="# " * (not cameras), key="# " * bool(cameras))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
