"""Tasks that the default recipe was not tuned on.

gymnasium.make("other_tasks:Disguised-v0")    # the yardstick in other colours and units
gymnasium.make("other_tasks:Delayed-v0")      # its actions take effect two steps late
gymnasium.make("other_tasks:PixelPole-v0")    # MuJoCo's InvertedPendulum, seen by a camera alone
gymnasium.make("other_tasks:PixelReacher-v0") # MuJoCo's Reacher, whose target must be seen
"""

from __future__ import annotations

import os
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
import reach_task
from gymnasium import spaces
from reach_task import DISC, MAX_SPEED, SCREEN_HALF, Observation

Outcome = tuple[Observation, float, bool, bool, dict[str, Any]]


class Disguised(reach_task.Reach):
    """A yellow disc on a dark screen, beside a cyan one that earns nothing.

    Joints read in degrees from 180, each action has a range of its own, and rewards are 1%.
    """

    palette = np.array([(150, 120, 95), (30, 35, 70), (230, 210, 40), (40, 200, 210)], np.uint8)
    LOW, HIGH = np.float32([0, -50, 1000, -1, 20]), np.float32([100, 10, 2000, 0, 21])

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        self.observation_space["joints"] = spaces.Box(0, 360, (10,))
        self.action_space = spaces.Box(self.LOW, self.HIGH)

    def step(self, action: np.ndarray) -> Outcome:
        speeds = MAX_SPEED * (2 * (action - self.LOW) / (self.HIGH - self.LOW) - 1)
        observation, reward, *rest = super().step(speeds)
        return observation, reward / 100, *rest

    def _look(self) -> np.ndarray:
        if self.steps == 0:
            self.decoy = self.np_random.uniform(-1, 1, 2) * SCREEN_HALF * 0.7
        seen, target = super()._look(), self.disc
        self.disc = self.decoy
        seen[(super()._look() == DISC) & (seen != DISC)] = 3
        self.disc = target
        return seen

    def _observe(self, seen: np.ndarray) -> Observation:
        observation = super()._observe(seen)
        return observation | {"joints": 180 + np.degrees(observation["joints"])}


class Delayed(reach_task.Reach):
    def reset(self, **arguments: Any) -> tuple[Observation, dict[str, Any]]:
        self.pending = deque([np.zeros(5)] * 2)
        return super().reset(**arguments)

    def step(self, action: np.ndarray) -> Outcome:
        self.pending.append(np.array(action))
        return super().step(self.pending.popleft())


def _filmed(name: str, camera: dict[str, Any], **arguments: Any) -> gym.Env:
    os.environ.setdefault("MUJOCO_GL", "osmesa")  # Debian's libosmesa6
    os.environ.setdefault("LP_NUM_THREADS", "0")
    env = gym.make(name, render_mode="rgb_array", default_camera_config=camera, **arguments)
    env.unwrapped.model.vis.quality.shadowsize = 0
    return env


def pixel_pole(render_mode: str | None = None) -> gym.Env:
    """Episodes are cut at 200 steps, so a return is the steps for which the pole stayed up."""
    camera = {"distance": 1.6, "elevation": 0, "lookat": np.array([0, 0, 0.3])}
    env = _filmed("InvertedPendulum-v5", camera, max_episode_steps=200, width=64, height=36)
    return gym.wrappers.AddRenderObservation(env)


def pixel_reacher(render_mode: str | None = None) -> gym.Env:
    """Like a real arm, it feels its joints but must see its target."""
    camera = {"distance": 0.6, "elevation": -90, "lookat": np.zeros(3)}
    env = _filmed("Reacher-v5", camera, width=48, height=48)
    joints = [0, 1, 2, 3, 6, 7]
    space = {"image": spaces.Box(0, 255, (48, 48, 3), np.uint8)}
    space["joints"] = spaces.Box(-np.inf, np.inf, (len(joints),))
    return gym.wrappers.TransformObservation(
        env,
        lambda state: {"image": env.render().copy(), "joints": np.float32(state[joints])},
        spaces.Dict(space),
    )


gym.register("Disguised-v0", Disguised)
gym.register("Delayed-v0", Delayed)
gym.register("PixelPole-v0", pixel_pole)
gym.register("PixelReacher-v0", pixel_reacher)
