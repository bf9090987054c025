"""A robot of your own: a cart on a rail that learns to park under a lamp.

    cd examples
    robolearn train ../runs/slider --robot slider:Slider --pace lockstep --steps 3000

For a real machine, talk to its motors and sensors in these methods, and leave out `simulated`.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from robolearn import Box, Limits, Reading, Robot, Spec

PERIOD = 0.05  # s
EPISODE_STEPS = 60


class Slider(Robot):
    spec = Spec(
        observations={"cart": Box([0], [500], "mm"), "lamp": Box([0], [500], "mm")},
        action=Box([-300], [300], "mm/s"),
        period=PERIOD,
        simulated=True,
    )
    limits = Limits(positions="cart", min_position=10, max_position=490, max_change=150)

    def __init__(self) -> None:
        self._rng = np.random.default_rng()

    def reset(self, seed: int | None) -> Reading:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._cart, self._lamp, self._steps = 250.0, self._rng.uniform(20, 480), 0
        return self.read()

    def read(self) -> Reading:
        return Reading(
            observation={"cart": [self._cart], "lamp": [self._lamp]},
            reward=-abs(self._cart - self._lamp) / 100,
            truncated=self._steps >= EPISODE_STEPS,
        )

    def apply(self, action: NDArray[np.float32]) -> NDArray[np.float32]:
        self._cart += float(action[0]) * PERIOD
        self._steps += 1
        return action

    def stop(self) -> None:
        """A real cart would brake here."""
