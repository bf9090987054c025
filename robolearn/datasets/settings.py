"""How a dataset's fields become a robot's steps."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from robolearn.core.settings import Assignments, Settings
from robolearn.robot.settings import DriverSettings


class MappingSettings(Settings):
    like: str | None = None
    """A run or checkpoint of the robot that the steps are for, in place of opening --robot."""
    field: Assignments = Field([])
    """Which field holds an observation, the action or the reward, as NAME=FIELD. Repeat it."""
    scale: Assignments = Field([])
    """What to multiply by, as NAME=57.2958, or NAME=[...] with a number for each value."""
    offset: Assignments = Field([])
    """What to add after that, likewise."""
    reorder: bool = False
    """Pick values by their names, where the dataset has them in another order or has more."""
    resample: bool = False
    """Take the readings nearest to the robot's ticks, where the dataset has another rate."""
    resample_actions: Literal["last", "mean", "sum"] | None = None
    """How actions are merged then: the last for positions, mean for speeds, sum for moves."""
    from_positions: bool = False
    """Work out an arm's observations and actions from its joints' positions and their goals."""
    assume_success: bool = False
    """For a dataset with no reward: every episode ends in a success, which earns 1."""


class ImportSettings(MappingSettings, DriverSettings):
    robot: str = ""
