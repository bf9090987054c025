"""Settings of teleoperation. The dashboard's keyboard needs none."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator, Field

from robolearn.core.settings import Settings, as_list


class TeleopSettings(Settings):
    teleop: str | None = None
    """What else a person steers with: gamepad, leader, or a script's module:function."""
    gamepad_axes: Annotated[list[int], BeforeValidator(as_list), Field(min_length=1)] | None = None
    """The gamepad's axis for each action, counted from 1. Negative reverses it, and 0 is none."""
    leader_port: str | None = None
    """The serial port of the SO-101 leader arm."""
    leader_calibration: str | None = None
    """The leader's calibration file. The default is the ranges in its servos."""
