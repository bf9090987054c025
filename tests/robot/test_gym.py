import sys

import numpy as np
import pytest
import robots
from gymnasium import spaces
from support import make_checkpoint

from robolearn import Box, Discrete, Image
from robolearn.core.errors import InputError
from robolearn.core.step import Step
from robolearn.policy.loading import build_policy
from robolearn.robot.driver import Driver
from robolearn.robot.guard import Guard
from robolearn.robot.gym import GymRobot
from robolearn.robot.settings import DriverSettings

SETTINGS = DriverSettings(robot="test")


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def open_robot(**declared):
    env = robots.Spaces(**declared)
    return env, Driver(GymRobot(env, SETTINGS, 0.01), SETTINGS)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(-1, 1, (2, 2), np.float64), {"observation": Box([-1] * 4, [1] * 4)}),
        (spaces.Box(-np.inf, np.inf, ()), {"observation": Box([-np.inf], [np.inf])}),
        (spaces.Discrete(4, start=-1), {"observation": Discrete([4])}),
        (spaces.MultiDiscrete([[2, 3], [4, 5]]), {"observation": Discrete([2, 3, 4, 5])}),
        (spaces.MultiBinary(2), {"observation": Box([0, 0], [1, 1])}),
        (pixels(128), {"observation": Box([0] * 128, [255] * 128)}),
        (pixels(20, 30, 3), {"observation": Image(20, 30)}),
        (pixels(7, 7, 3), {"observation": Image(7, 7)}),
        (pixels(20, 30), {"observation": Image(20, 30, 1)}),
        (pixels(20, 30, 1), {"observation": Image(20, 30, 1)}),
        (pixels(3, 20, 30), {"observation": Image(20, 30)}),
        (pixels(1, 20, 30), {"observation": Image(20, 30, 1)}),
        (pixels(4, 20, 30), {f"observation.{i}": Image(20, 30, 1) for i in range(4)}),
        (pixels(2, 20, 30, 3), {f"observation.{i}": Image(20, 30) for i in range(2)}),
        (spaces.Box(0, 1, (20, 30, 3)), {"observation": Image(20, 30)}),
        (
            spaces.Tuple([spaces.Discrete(2), pixels(8, 8, 3)]),
            {"0": Discrete([2]), "1": Image(8, 8)},
        ),
        (
            spaces.Dict(
                eyes=spaces.Dict(left=pixels(8, 9, 3), right=pixels(3, 10, 12)),
                arm=spaces.Tuple([spaces.Box(0, 1, (1,))]),
            ),
            {"arm.0": Box([0], [1]), "eyes.left": Image(8, 9), "eyes.right": Image(10, 12)},
        ),
    ],
)
def test_a_declared_space_reaches_the_policy_and_back(space, expected):
    _, robot = open_robot(observation_space=space)
    assert robot.spec.observations == expected
    policy = build_policy(make_checkpoint(robot.spec), "policy")
    memory = policy.observe(None, Step(1, 0, robot.reset(0).observation))
    robot.apply(policy.act([memory], None)[0].action)
    assert robot.read().reward == 1


def test_pictures_keep_their_content():
    env, robot = open_robot(observation_space=pixels(3, 20, 30))
    assert (robot.reset(0).observation["observation"] == env.observation.transpose(1, 2, 0)).all()
    env, robot = open_robot(observation_space=spaces.Box(0, 1, (8, 8, 3)))
    assert robot.reset(0).observation["observation"] == pytest.approx(
        env.observation * 255, abs=0.51
    )


@pytest.mark.parametrize(
    ("space", "middle"),
    [
        (spaces.Box(2, 6, (2, 1)), [4, 4]),
        (spaces.Box(-0.1, 0.1, (1,), np.float64), [0]),
        (spaces.Dict(a=spaces.Box(0, 1, (1,)), b=spaces.Box(-4, 0, (1,))), [0.5, -2]),
        (spaces.Discrete(3, start=5), [1]),
        (spaces.MultiDiscrete([3, 5]), [1, 2]),
        (spaces.MultiBinary(2), [1, 1]),
    ],
)
def test_actions_are_members_of_the_space_and_fall_back_to_its_middle(space, middle):
    _, robot = open_robot(action_space=space)
    guard = Guard(robot.spec, robot.limits)
    robot.reset(0)
    assert robot.apply(guard.filter(None, {})[0]).tolist() == middle
    robot.apply(guard.filter(np.full(len(middle), 1e9), {})[0])


def test_an_observation_that_breaks_its_space_is_named():
    env, robot = open_robot(observation_space=spaces.Dict(eye=pixels(8, 9, 3)))
    env.observation_space = spaces.Dict(eye=pixels(9, 8, 3))
    with pytest.raises(InputError, match=r"'eye' has the shape \(9, 8, 3\), not \(8, 9, 3\)"):
        robot.reset(0)


def test_text_is_refused_by_name():
    with pytest.raises(InputError, match="'order' is a Text space"):
        open_robot(observation_space=spaces.Dict(order=spaces.Text(5)))


@pytest.mark.parametrize(
    ("settings", "period"),
    [
        ({"robot": "gym:Pendulum-v1"}, 0.05),  # dt, though it renders at 30 frames a second
        ({"robot": "gym:CartPole-v1"}, 0.02),
        ({"robot": "gym:Pendulum-v1", "period": 0.2}, 0.2),
    ],
)
def test_the_period(settings, period):
    assert Driver.open(DriverSettings(**settings)).spec.period == period


@pytest.mark.parametrize(
    ("render", "names"), [("add", ["observation", "render"]), ("only", ["render"])]
)
def test_the_rendered_frame_as_a_camera(render, names):
    robot = Driver.open(DriverSettings(robot="gym:Pendulum-v1", render=render, render_size=40))
    seen = robot.reset(0).observation
    assert list(seen) == names
    assert seen["render"].shape == (40, 40, 3) and seen["render"].std() > 5


@pytest.mark.parametrize("render", ["off", "add"])
def test_a_missing_renderer_is_named_for_a_video_and_for_a_camera(monkeypatch, render):
    monkeypatch.setitem(sys.modules, "pygame", None)
    with pytest.raises(InputError, match="pip install pygame-ce"):
        Driver.open(DriverSettings(robot="gym:CartPole-v1", render=render), filmed=True).render()
