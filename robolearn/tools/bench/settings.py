"""Settings of the three benchmarks. Each also takes those of the algorithm."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from robolearn.core.settings import Count, Positive, Seed
from robolearn.learn.settings import ComputeSettings, LearningSettings
from robolearn.robot.settings import DriverSettings


class UpdateBench(ComputeSettings):
    seconds: Positive = 10.0
    """How long to measure for."""


class LatencyBench(ComputeSettings):
    seconds: Positive = 60.0
    """How long to measure for."""


class SkillBench(LearningSettings, DriverSettings):
    robot: str = "sim-reach"
    """The robot, as for train."""
    robots: Count = 1
    """How many copies of the robot to run."""
    goal: float = 200.0
    """The return that ten episodes in a row must average."""
    seeds: Annotated[list[Seed], Field(min_length=1)] = Field([0])
    """One run for each."""
    seconds: Positive = 600.0
    """Give up on a run after this many seconds."""
    picture: str | None = None
    """Draw the learning curves into this PNG file."""
