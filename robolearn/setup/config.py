"""The commented config that `robolearn init` writes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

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
{mute}colour = [200, 40, 40]  # get this colour large and central; see `doctor --picture`
{mute}colour_share = 0.03     # of the picture, for the full reward
# joint_goal = [0, 0]   # or reach these positions
{key}key_reward = true     # or press s for a success and f for a failure
# reward_function = "my_task:reward"
# action_penalty = 0.05

period = 0.04        # seconds a step; `robolearn doctor` recommends one
episode_steps = 100
"""


def config_text(robot: str, port: str, calibration: Path | None, cameras: Sequence[str]) -> str:
    text = "# Each key is a flag of `robolearn train`, whose --help lists them all.\n\n"
    text += f"robot = {_quoted(robot)}\nport = {_quoted(port)}\n"
    if calibration:
        text += f"calibration = {_quoted(str(calibration))}\n"
    text += _MOTION[robot] + "\n# Each camera is a device, a video file or a URL.\n"
    for index, source in enumerate(cameras or ["/dev/video0"]):
        mute = "# " * (index > 0 or not cameras)
        text += f"{mute}camera.{f'other_{index}' if index else 'main'} = {_quoted(source)}\n"
    text += "# camera_crop.main = [0, 0, 160, 120]  # left, top, width and height\n"
    return text + _TASK.format(mute="# " * (not cameras), key="# " * bool(cameras))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
