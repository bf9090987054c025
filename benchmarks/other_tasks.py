"""Tasks of other kinds than the built-in simulators.

gymnasium.make("other_tasks:Disguised-v0")    # reaching in other colours and units
gymnasium.make("other_tasks:Delayed-v0")      # its actions take effect two steps late
gymnasium.make("other_tasks:PixelPole-v0")    # MuJoCo's InvertedPendulum, seen by a camera alone
gymnasium.make("other_tasks:PixelReacher-v0") # MuJoCo's Reacher, whose target must be seen
gymnasium.make("other_tasks:Desk-v0")         # a fixed camera above clutter
gymnasium.make("other_tasks:SparseDesk-v0")   # the same with a sparse reward
"""

from __future__ import annotations

import os
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from reach_task import Observation, Outcome, ReachEnv

from robolearn.robot.simulators import DISC, MAX_SPEED, SCREEN_HALF_SIZE, Reach

DISTRACTOR = DISC + 1


class WithDistractor(Reach):
    """A yellow disc on a dark screen, beside a cyan one that earns nothing."""

    colours = np.array([(150, 120, 95), (30, 35, 70), (230, 210, 40), (40, 200, 210)], np.uint8)

    def _cast_rays(self, pose: np.ndarray) -> np.ndarray:
        if self._steps == 0:
            self._distractor = self._rng.uniform(-1, 1, 2) * SCREEN_HALF_SIZE * 0.7
        surfaces, target = super()._cast_rays(pose), self._disc
        self._disc = self._distractor
        surfaces[(super()._cast_rays(pose) == DISC) & (surfaces != DISC)] = DISTRACTOR
        self._disc = target
        return surfaces


class Rescaled(ReachEnv):
    """Joints read in degrees from 180, each action has a range of its own, and rewards are 1%."""

    LOW, HIGH = np.float32([0, -50, 1000, -1, 20]), np.float32([100, 10, 2000, 0, 21])

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.observation_space["joints"] = spaces.Box(0, 360, (10,))
        self.action_space = spaces.Box(self.LOW, self.HIGH)

    def reset(self, **kwargs: Any) -> tuple[Observation, dict[str, Any]]:
        observation, info = super().reset(**kwargs)
        return _in_degrees(observation), info

    def step(self, action: np.ndarray) -> Outcome:
        speeds = MAX_SPEED * (2 * (action - self.LOW) / (self.HIGH - self.LOW) - 1)
        observation, reward, *rest = super().step(speeds)
        return _in_degrees(observation), reward / 100, *rest


def _in_degrees(observation: Observation) -> Observation:
    return observation | {"joints": 180 + np.degrees(observation["joints"])}


class Delayed(ReachEnv):
    def reset(self, **kwargs: Any) -> tuple[Observation, dict[str, Any]]:
        self.pending = deque([np.zeros(5)] * 2)
        return super().reset(**kwargs)

    def step(self, action: np.ndarray) -> Outcome:
        self.pending.append(np.array(action))
        return super().step(self.pending.popleft())


class Desk(gym.Env[Observation, np.ndarray]):
    """A pointer must rest on a green triangle, which lies among other shapes.

    Each step costs the distance between them or, if `sparse`, earns 1 when they touch.
    The camera is fixed. The shapes and the light change with each episode of 50 steps.
    """

    dt, SIDE, GREEN = 0.04, 96, (30, 160, 60)
    action_space = spaces.Box(-1, 1, (2,))
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8), joints=spaces.Box(-1, 1, (4,))
    )

    def __init__(self, sparse: bool = False, render_mode: str | None = None) -> None:
        self._is_sparse = sparse
        axis = (np.arange(self.SIDE) + 0.5) / self.SIDE * 2 - 1
        self._places = np.stack(np.meshgrid(axis, axis), 2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        self._pointer, self._speed = rng.uniform(-0.8, 0.8, 2), np.zeros(2)
        self._target = rng.uniform(-0.7, 0.7, 2)
        self._desk = np.full((self.SIDE, self.SIDE, 3), (170.0, 150.0, 120.0))
        for colour in rng.integers(0, 236, (6, 3)):
            offsets = (self._places - rng.uniform(-0.9, 0.9, 2)) / rng.uniform(0.06, 0.14, 2)
            if np.linalg.norm(colour - self.GREEN) > 100:
                self._desk[np.linalg.norm(offsets, rng.choice([2, np.inf]), 2) < 1] = colour
        x, y = (self._places - self._target).transpose(2, 0, 1)
        self._desk[(y < 0.08) & (abs(x) < 0.57 * (y + 0.15))] = self.GREEN
        self._light = rng.uniform(0.6, 1) * rng.uniform(0.88, 1, 3)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Outcome:
        self._speed += (action - self._speed) / 2
        self._pointer = (self._pointer + 0.08 * self._speed).clip(-1, 1)
        distance = float(np.linalg.norm(self._pointer - self._target))
        reward = float(distance < 0.2) if self._is_sparse else -distance
        return self._observe(), reward, False, False, {}

    def _observe(self) -> Observation:
        image = self._desk.copy()
        image[np.linalg.norm(self._places - self._pointer, axis=2) < 0.07] = 240
        image = image * self._light + self.np_random.integers(0, 10, image.shape)
        joints = np.concatenate([self._pointer, self._speed], dtype=np.float32)
        return {"image": image.astype(np.uint8), "joints": joints}


def _with_camera(name: str, camera: dict[str, Any], **arguments: Any) -> gym.Env:
    os.environ.setdefault("MUJOCO_GL", "osmesa")  # Debian's libosmesa6
    os.environ.setdefault("LP_NUM_THREADS", "0")
    env = gym.make(name, render_mode="rgb_array", default_camera_config=camera, **arguments)
    env.unwrapped.model.vis.quality.shadowsize = 0
    return env


def pixel_pole(render_mode: str | None = None) -> gym.Env:
    """Episodes are cut at 200 steps, so a return is the steps for which the pole stayed up."""
    camera = {"distance": 1.6, "elevation": 0, "lookat": np.array([0, 0, 0.3])}
    env = _with_camera("InvertedPendulum-v5", camera, max_episode_steps=200, width=64, height=36)
    return gym.wrappers.AddRenderObservation(env)


def pixel_reacher(render_mode: str | None = None) -> gym.Env:
    """Like a real arm, it senses its joints but must see its target."""
    camera = {"distance": 0.6, "elevation": -90, "lookat": np.zeros(3)}
    env = _with_camera("Reacher-v5", camera, width=48, height=48)
    joints = [0, 1, 2, 3, 6, 7]
    space = {"image": spaces.Box(0, 255, (48, 48, 3), np.uint8)}
    space["joints"] = spaces.Box(-np.inf, np.inf, (len(joints),))
    return gym.wrappers.TransformObservation(
        env,
        lambda state: {"image": env.render().copy(), "joints": np.float32(state[joints])},
        spaces.Dict(space),
    )


gym.register("Disguised-v0", Rescaled, kwargs={"simulator": WithDistractor})
gym.register("Delayed-v0", Delayed)
gym.register("Desk-v0", Desk, max_episode_steps=50)
gym.register("SparseDesk-v0", Desk, max_episode_steps=50, kwargs={"sparse": True})
gym.register("PixelPole-v0", pixel_pole)
gym.register("PixelReacher-v0", pixel_reacher)
