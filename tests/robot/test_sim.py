import numpy as np
import pytest
import reach_task

from robolearn.robot.sim import reach


@pytest.mark.parametrize("kind", [reach.Reach, reach.Track])
def test_the_simulator_is_the_yardstick(kind):
    env, robot = reach_task.Reach(moving=kind is reach.Track), kind()
    env.reset(seed=5)
    robot.reset(5)
    actions = np.random.default_rng(0).uniform(-0.3, 0.3, (5, 5)).repeat(20, 0).astype(np.float32)
    for action in actions:
        observation, reward, _, truncated, _ = env.step(action)
        robot.apply(action)
        reading = robot.read()
        assert (reading.observation["image"] == observation["image"]).all()
        assert reading.observation["joints"] == pytest.approx(observation["joints"])
        assert (reading.reward, reading.truncated) == (pytest.approx(reward), truncated)
