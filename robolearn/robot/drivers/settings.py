"""Settings of the built-in drivers. Each driver refuses those that it has no use for."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator, Field

from robolearn.core.settings import AS_WORDS, Count, Numbers, Positive, Settings, Share, as_list

ServoId = Annotated[int, Field(ge=0, le=252)]


class DeviceSettings(Settings):
    port: str | None = None
    """The serial port. A path in /dev/serial/by-id stays the same after replugging."""
    baud: Count | None = None
    """The port's speed, if it is not the device's usual one."""
    host: str | None = None
    """The address of a UR controller."""
    servos: Annotated[list[ServoId], BeforeValidator(as_list), Field(min_length=1)] | None = None
    """The IDs of the Dynamixel servos. The default is all that answer."""
    calibration: str | None = None
    """A file from `robolearn calibrate` or LeRobot. The default is the ranges in the servos."""
    joints: Annotated[list[str], AS_WORDS, Field(min_length=1)] | None = None
    """The joints that the policy moves and sees. The others stay at home."""
    move_tip: bool | None = None
    """Make actions move the gripper's tip in x, y and z, inside the workspace."""
    workspace: Annotated[list[float], Field(min_length=6, max_length=6)] | None = None
    """The box that the tip stays in, in metres from the base: lowest x y z, then highest."""
    home: Numbers | None = None
    """The pose to reset to, for all joints. The default is the calibration's, or the first seen."""
    max_load: Share | None = None
    """A joint that stands still under this share of its full load has stalled. Default: 0.6."""
    max_temperature: Positive | None = None
    """Stop at this many degrees Celsius. Default: 60."""
