"""Small robots and environments for the tests."""

import os
import time
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from robolearn import Box, Discrete, Image, Reading, Robot, Spec

ONE_NUMBER = spaces.Box(-1, 1, (1,))


class Dot(Robot):
    """Point at a dot, in odd units. Only the camera shows where it is.

    An episode earns about -5 at random, -2.5 at best without looking, and 0 at best.
    """

    spec = Spec({"camera": Image(12, 16)}, Box([100], [300], "mm"), 0.01, simulated=True)

    def __init__(self):
        self.rng = np.random.default_rng()

    def reset(self, seed):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.steps, self.reward = 0, 0.0
        self.column = self.rng.integers(2, 14)
        return self.read()

    def read(self):
        image = np.full((12, 16, 3), 90, np.uint8)
        image[5:8, self.column - 1 : self.column + 1] = (20, 60, 240)
        return Reading({"camera": image}, self.reward, truncated=self.steps == 10)

    def apply(self, action):
        self.reward = -abs((action[0] - 100) / 200 - self.column / 16) * 1.3
        self.steps, self.column = self.steps + 1, self.rng.integers(2, 14)
        return action

    def stop(self):
        pass


class LargeDot(Dot):
    spec = replace(Dot.spec, observations={"camera": Image(24, 32)})

    def __init__(self, zoom=1):
        super().__init__()

    def read(self):
        reading = super().read()
        image = reading.observation["camera"].repeat(2, 0).repeat(2, 1)
        return replace(reading, observation={"camera": image})


class Aim(Robot):
    """Dot's task from one number in odd units, with the same returns."""

    spec = Spec({"where": Box([1000], [2000])}, Box([100], [300]), 0.01, simulated=True)

    def __init__(self, bonus=0.0):
        self.rng, self.bonus = np.random.default_rng(), bonus

    def reset(self, seed, steps=10):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.left, self.reward, self.place = steps, 0.0, self.rng.uniform(0.125, 0.875)
        return self.read()

    def read(self):
        seen, close = self.see(), self.reward > self.bonus - 0.2
        return Reading(seen, self.reward, truncated=self.left == 0, success=close)

    def see(self):
        return {"where": [1000 + 1000 * self.place]}

    def miss(self, action):
        return abs((action[0] - 100) / 200 - self.place) * 1.3

    def apply(self, action):
        self.reward, self.left = self.bonus - self.miss(action), self.left - 1
        self.place = self.rng.uniform(0.125, 0.875)
        return action

    def stop(self):
        pass


class Pick(Aim):
    """Name the third of the line that the place is in."""

    spec = replace(Aim.spec, action=Discrete([3]))

    def miss(self, action):
        return 0.7 * (action[0] != int(3 * self.place))


class PickTwo(Aim):
    spec = replace(Aim.spec, action=Discrete([3, 2], ["third", "half"]))

    def miss(self, action):
        return 0.4 * np.sum(action != (np.array([3, 2]) * self.place).astype(int))


class SeenPick(Pick):
    """Shows the place to a camera, and not as a number."""

    spec = replace(Pick.spec, observations={"camera": Image(12, 18)})

    def see(self):
        image, column = np.full((12, 18, 3), 90, np.uint8), int(18 * self.place)
        image[5:8, column - 1 : column + 1] = (20, 60, 240)
        return {"camera": image}


class Stamp(Robot):
    """Stamps a bar twice, to copy a target with one bar. It earns -1 for each bar that is wrong.

    An episode earns about -1.7 at random, and -1.3 at best without looking.
    """

    spec = Spec(
        {"canvas": Image(6, 6, 1), "target": Image(6, 6, 1), "left": Discrete([3])},
        Discrete([3], ["column"]),
        0.01,
        simulated=True,
    )

    def __init__(self):
        self.rng = np.random.default_rng()

    def reset(self, seed):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.bars, self.wanted, self.left = np.zeros(3), np.eye(3)[self.rng.integers(3)], 2
        return self.read()

    def read(self):
        canvas, target = (
            np.tile(np.uint8(255 * b).repeat(2), (6, 1)) for b in (self.bars, self.wanted)
        )
        wrong = 0 if self.left else abs(self.bars - self.wanted).sum()
        seen = {"canvas": canvas, "target": target, "left": [self.left]}
        return Reading(seen, -wrong, terminated=not self.left)

    def column(self, action):
        return action[0]

    def apply(self, action):
        self.bars[self.column(action)], self.left = 1, self.left - 1
        return action

    def stop(self):
        pass


class SlideStamp(Stamp):
    spec = replace(Stamp.spec, action=Box([0], [2.999]))

    def column(self, action):
        return int(action[0])


class Counter(Robot):
    """Stamps each reading with the steps taken, and writes its calls to ROBOT_CALL_LOG if set."""

    spec = Spec({"count": Box([0], [np.inf])}, Box([-1], [1]), 0.02, simulated=True)
    episode_steps = 25

    def __init__(self):
        self.count = self.index = 0
        self.calls = []

    def note(self, call, detail=""):
        if call_log := os.environ.get("ROBOT_CALL_LOG"):
            with Path(call_log).open("a") as file:
                print(call, time.monotonic(), detail, file=file)
        self.calls.append(call)

    def reset(self, seed):
        self.note("reset")
        self.index = 0
        return self.read()

    def read(self):
        return Reading({"count": [self.count]}, 1.0, truncated=self.index == self.episode_steps)

    def apply(self, action):
        self.note("apply", action[0])
        self.count, self.index = self.count + 1, self.index + 1
        return action

    def stop(self):
        self.note("stop")

    def estop(self):
        self.note("estop")


class Hardware(Counter):
    spec = Spec(Counter.spec.observations, Counter.spec.action, Counter.spec.period)


class SlowReset(Hardware):
    def reset(self, seed):
        self.note("homing")
        while "estop" not in self.calls:
            time.sleep(0.01)
        return super().reset(seed)


class Homing(Hardware):
    """Its second reset goes on until an emergency stop."""

    episode_steps = 10**6

    def reset(self, seed):
        if self.calls.count("reset") == 1:
            self.note("homing")
            while "estop" not in self.calls:
                time.sleep(0.01)
        return super().reset(seed)


class GoesNan(Counter):
    def read(self):
        return Reading({"count": [np.nan if self.count == 10 else self.count]})


class Raises(Counter):
    def apply(self, action):
        if self.count == 10:
            raise OSError("the cable fell out")
        return super().apply(action)


class Spaces(gym.Env):
    """Samples its observations, and insists that actions are members of its action space."""

    dt = 0.01

    def __init__(self, observation_space=ONE_NUMBER, action_space=ONE_NUMBER):
        self.observation_space, self.action_space = observation_space, action_space
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.action = action
        return self.reset()[0], np.float32(1), False, False, {}


gym.register("Unbounded-v0", Spaces, kwargs={"action_space": spaces.Box(-np.inf, np.inf, (1,))})


class Park(Robot):
    """Drive a dot to the right edge of the picture. The robot itself gives no reward."""

    spec = Spec({"camera": Image(12, 32)}, Box([-1], [1], names=["slide"]), 0.02, simulated=True)
    rng = np.random.default_rng(0)

    def reset(self, seed):
        self.place, self.steps = self.rng.uniform(2, 8), 0
        return self.read()

    def read(self):
        image = self.rng.integers(86, 94, (12, 32, 3), np.uint8)
        image[4:8, round(self.place) - 1 : round(self.place) + 2] = (240, 200, 20)
        return Reading({"camera": image}, truncated=self.steps == 40)

    def apply(self, action):
        self.place, self.steps = np.clip(self.place + action[0], 1, 28), self.steps + 1
        return action

    def stop(self):
        pass


def is_parked(observation):
    return observation["camera"][5, 28, 0] == 240


def park(observation, steps):
    return None if steps < 2 else [0.8]
