"""A reward function: that of the published UR5 experiments, for launch/ur5-reach.toml."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]


def reward(observation: Mapping[str, Vector], action: Vector, colour: float) -> float:
    """Pay for the disc, and charge for turning the camera away from the monitor."""
    base, shoulder, elbow, wrist_1, wrist_2 = observation["joints"].tolist()
    turned, tilted = base + wrist_2, math.pi + shoulder + elbow + wrist_1
    return 4 * colour - abs(turned) - abs(tilted)
