"""Environments as people write them: wrongly scaled images, interventions, and the old API."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from support import status, stored_steps

from robolearn.core.errors import InputError
from robolearn.core.step import Source
from robolearn.robot.driver import Driver
from robolearn.robot.settings import RobotSettings
from robolearn.robot.vector import Vector

SHAPE = (24, 32, 3)
NOISE = np.random.default_rng(0).random(SHAPE, np.float32)
SQUARE = np.pad(np.ones((4, 4, 3), np.float32), [(10, 10), (14, 14), (0, 0)])
TWO = spaces.Box(-1, 1, (2,))


class Scripted(gym.Env):
    """Its observation and its info are functions of the step."""

    dt = 0.02

    def __init__(
        self, space=TWO, observe=None, action_space=TWO, info_at=lambda step: {}, length=30
    ):
        self.observation_space, self.action_space = spaces.Dict(eye=space), action_space
        self.observe, self.info_at, self.length = (
            observe or (lambda step: np.float32([0, 0])),
            info_at,
            length,
        )

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return {"eye": self.observe(0)}, {}

    def step(self, action):
        self.steps += 1
        ends = self.steps == self.length
        return {"eye": self.observe(self.steps)}, 0.0, False, ends, self.info_at(self.steps)


def play(robot, steps):
    """Return the applied action and the reading of each step."""
    with closing(robot):
        robot.reset(0)
        played, action = [], np.zeros(robot.spec.action.shape, robot.spec.action.dtype)
        for _ in range(steps):
            played.append((robot.apply(action).tolist(), reading := robot.read()))
            if reading.terminated or reading.truncated:
                robot.reset(None)
        return played


@pytest.fixture
def run(monkeypatch):
    """Play an environment alone, or as the last copy of a vector."""

    def play_it(make, steps, copies=1, limit=None, **settings):
        spec = gym.envs.registration.EnvSpec("It-v0", make, max_episode_steps=limit)
        monkeypatch.setitem(gym.registry, "It-v0", spec)
        settings = RobotSettings(**{"robot": "gym:It-v0", "pace": "lockstep"} | settings)
        if copies == 1:
            return play(Driver.open(settings), steps)
        vector = Vector.make(settings, copies)
        robots = [Driver(robot, settings) for robot in vector.robots(settings)]
        with ThreadPoolExecutor(copies) as pool:
            played = pool.map(play, robots, [steps] * copies)
            vector.run()
            return list(played)[-1]

    return play_it


@pytest.mark.parametrize(
    ("declared", "picture", "found"),
    [
        ((0, 255), NOISE, "0 to 1"),
        ((0, 255), SQUARE, "0 to 1"),
        ((0, 255), 2 * NOISE - 1, "-1 to 1"),
        ((0, 255), 4 * NOISE - 2, "-2 to 2"),
        ((0, 1), 255 * NOISE, "0 to 255"),
        ((0, 1), np.uint8(255 * SQUARE), "0 to 255"),
        ((0, 1), 2 * NOISE - 1, "-1 to 1"),
        ((0, 1), NOISE - 0.5 + 0.01, "-0 to 1"),
        ((-1, 1), 255 * NOISE, "0 to 255"),
    ],
)
def test_a_picture_on_another_scale_is_refused_in_the_first_episode(run, declared, picture, found):
    space = spaces.Box(*declared, SHAPE)
    with pytest.raises(InputError, match="'eye' .* from {} to {},".format(*declared)) as refusal:
        run(lambda: Scripted(space, lambda step: picture * (step > 0)), 30)
    ends = re.search(r"values are from (\S+) to (\S+)$", refusal.value.cause).groups()
    assert "{:.0f} to {:.0f}".format(*map(float, ends)) == found


@pytest.mark.parametrize(
    ("length", "steps", "more"),
    [(None, 50, {}), (None, 5, {"episode_steps": 5}), (9, 9, {"copies": 2})],
)
def test_a_wrong_scale_is_refused_however_long_the_first_episode_is(run, length, steps, more):
    space = spaces.Box(0, 255, SHAPE)
    with pytest.raises(InputError, match="from 0 to 255"):
        run(lambda: Scripted(space, lambda step: NOISE, length=length), steps, **more)


@pytest.mark.parametrize(
    ("top", "observe"),
    [
        (255, lambda step: 0 * NOISE),
        (255, lambda step: 255 * NOISE * (step > 0)),
        (255, lambda step: NOISE * (255 if step > 10 else 0.5)),  # a camera that starts up
        (255, lambda step: NOISE * (255 if step < 5 else 0.5)),  # the light goes out
        (255, lambda step: 4 * NOISE),
        (255, lambda step: NOISE.round()),
        (1, lambda step: 0.02 * NOISE),
        (1, lambda step: NOISE.round() / 255),
        (1, lambda step: SQUARE + 0.3 * (NOISE - 0.5)),  # noise that nobody clipped
    ],
)
def test_dark_scenes_and_black_frames_are_taken(run, top, observe):
    assert len(run(lambda: Scripted(spaces.Box(0, top, SHAPE), observe), 70)) == 70


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize(
    ("space", "given", "stored"),
    [
        (TWO, np.float32([0.25, -0.5]), [0.25, -0.5]),
        (TWO, [1.4, -0.5], [1, -0.5]),
        (spaces.Box(-1, 1, (2, 1), np.float64), np.array([[0.5], [1]]), [0.5, 1]),
        (spaces.Dict(a=TWO, b=TWO), {"b": np.ones(2), "a": [0.5, 0]}, [0.5, 0, 1, 1]),
        (spaces.Tuple([TWO, TWO]), (np.ones(2), np.zeros(2)), [1, 1, 0, 0]),
        (spaces.Discrete(3, start=5), 7, [2]),
        (spaces.Discrete(3), 0, [0]),
        (spaces.MultiDiscrete([3, 4], start=[1, 0]), np.array([3, 3]), [2, 3]),
        (spaces.MultiBinary(2), np.array([True, False]), [1, 0]),
    ],
)
def test_a_persons_action_is_the_one_applied(run, copies, space, given, stored):
    made = []

    def make():
        """Each copy is taken over at another step than the one before it."""
        when = 1 + len(made) % 2
        made.append(when)
        info_at = lambda step: {"intervene_action": given if step == when else None}  # noqa: E731
        return Scripted(action_space=space, info_at=info_at)

    played = run(make, 3, copies)
    expected = [(stored, True) if n == made[-1] else ([0] * len(stored), False) for n in (1, 2, 3)]
    assert [(applied, reading.intervened) for applied, reading in played] == expected


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("key", ["teleop_action", "action_intervention", "intervene_action"])
def test_with_a_flag_the_action_counts_only_while_it_is_set(run, copies, key):
    def info_at(step):
        return {"is_intervention": step == 2, key: np.ones(2)}

    played = run(lambda: Scripted(info_at=info_at), 2, copies)
    assert [(applied, each.intervened) for applied, each in played] == [([0, 0], 0), ([1, 1], 1)]


@pytest.mark.parametrize("copies", [1, 2])
def test_success_goes_by_any_of_its_names(run, copies):
    told = [{}, {"succeed": 0}, {"succeed": 1}, {"is_success": True}]
    told += [{"succeed": mine, "next.success": not mine} for mine in (True, False)]
    played = run(lambda: Scripted(info_at=lambda step: told[step - 1]), 6, copies)
    assert [reading.success for _, reading in played] == [None, False, True, True, True, True]


@pytest.mark.parametrize(
    ("space", "info", "cause"),
    [
        (TWO, {"intervene_action": [1, 1, 1]}, "not in the action space"),
        (TWO, {"intervene_action": [np.inf, 0]}, "not in the action space"),
        (spaces.Dict(a=TWO), {"intervene_action": np.ones(2)}, "not in the action space"),
        (spaces.Discrete(3), {"intervene_action": 0.5}, "not in the action space"),
        (spaces.Discrete(3), {"intervene_action": 3}, "outside its counts"),
        (TWO, {"is_intervention": True}, "not what they did"),
    ],
)
def test_an_intervention_that_cannot_be_stored_is_refused(run, space, info, cause):
    with pytest.raises(InputError, match=cause):
        run(lambda: Scripted(action_space=space, info_at=lambda step: info), 1)


class NoInfo(Scripted):
    def reset(self, **arguments):
        return super().reset()[0]


class FourValues(Scripted):
    def step(self, action):
        observation, reward, _, done, info = super().step(action)
        return observation, reward, done, info


class NoSeed(FourValues):
    def reset(self):
        return super().reset()[0]


class OfGym:
    """Like a subclass of gym.Env, it has nothing of Gymnasium's."""

    metadata = {"render_modes": [], "video.frames_per_second": 50}  # noqa: RUF012
    observation_space = action_space = type("Box", (), vars(TWO) | {"shape": (2,)})()
    type(action_space).__module__ = "gym.spaces.box"

    def reset(self):
        self.steps = 0
        return np.zeros(2)

    def step(self, action):
        self.steps += 1
        return np.zeros(2), 0.0, self.steps == 30, {"TimeLimit.truncated": self.steps == 30}


class SpacesOfGym(OfGym, gym.Env):
    pass


OLD = [NoInfo, FourValues, NoSeed, OfGym, SpacesOfGym]


@pytest.mark.parametrize("how", [{}, {"limit": 100}, {"copies": 2}])
@pytest.mark.parametrize("kind", OLD)
def test_the_old_api_is_refused_by_name(run, kind, how):
    with pytest.raises(InputError, match="old `gym` API"):
        run(kind, 1, **how)


def test_an_environment_that_only_the_old_gym_knows_is_refused_by_name(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "gym.envs", SimpleNamespace(registry={"Theirs-v0": None}))
    with pytest.raises(InputError, match=r"old `gym` API.*gym.make\('Theirs-v0'\)"):
        run(Scripted, 1, robot="gym:Theirs-v0")


@pytest.mark.parametrize(
    ("kind", "more", "is_terminal"),
    [(NoSeed, "", True), (OfGym, "", False), *((kind, ", time_limit=30", False) for kind in OLD)],
)
def test_the_remedy_works_as_it_is_printed(run, monkeypatch, kind, more, is_terminal):
    with pytest.raises(InputError) as refusal:
        run(kind, 1)
    importing, registering = re.findall("`(.*?)`", refusal.value.remedy)[:2]
    monkeypatch.setitem(gym.registry, "Wrapped-v0", None)
    del gym.registry["Wrapped-v0"]
    exec(f"{importing}\n{registering[:-1]}{more})", {"YourEnv": kind})
    readings = [reading for _, reading in run(kind, 31, robot="gym:Wrapped-v0", pace="realtime")]
    ends = [
        (n, each.terminated)
        for n, each in enumerate(readings, 1)
        if each.terminated or each.truncated
    ]
    assert ends == [(30, is_terminal)]


def taken_over(step):
    person = {"intervene_action": np.float32([0.25, -0.5])} if 10 < step <= 20 else {}
    return {"succeed": step == 30, **person}


gym.register("TakenOver-v0", lambda: Scripted(info_at=taken_over))


@pytest.mark.slow
def test_a_run_stores_the_interventions_and_successes(processes, tmp_path):
    robot = ("--robot", "gym:test_gym_conventions:TakenOver-v0", "--pace", "lockstep")
    processes.run("train", "run", *robot, "--steps", 60, "--algo", "a3c", "--dashboard", "off")
    steps = stored_steps(tmp_path / "run")
    theirs = [
        np.frombuffer(s.applied.data, "f4").tolist() for s in steps if s.source == Source.HUMAN
    ]
    assert theirs == [[0.25, -0.5]] * 20 and sum(step.success for step in steps) == 2
    assert status(tmp_path / "run")["unassisted_success"] == 0
