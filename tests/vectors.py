"""Vector environments of a counter, in each of Gymnasium's autoreset modes."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv


class Count(gym.Env):
    """Sees its length and its step, earns its action, and ends after `length` steps."""

    observation_space, action_space = gym.spaces.Box(0, 99, (2,)), gym.spaces.Box(1, 9, (1,))
    dt = 0.02

    def __init__(self, length=3):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.float32([self.length, 0]), {}

    def step(self, action):
        self.count += 1
        ends = self.count == self.length
        told = {"is_success": True} if ends else {}
        return np.float32([self.length, self.count]), float(action[0]), ends, False, told


def own_vector(mode, num_envs):
    """Its copies end at different times, and it writes into the same arrays again."""
    copies = [partial(Count, 2 + index) for index in range(num_envs)]
    return SyncVectorEnv(copies, copy=False, autoreset_mode=mode)


gym.register("Count-v0", Count)
for each in AutoresetMode:
    gym.register(f"{each.value}-v0", vector_entry_point=partial(own_vector, each))
