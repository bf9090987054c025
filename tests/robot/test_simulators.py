"""The published figures were measured on these episodes, so a seed must keep giving them."""

import gymnasium as gym
import numpy as np
import pytest

STILL = np.zeros((100, 5), np.float32)
WANDER = np.random.default_rng(0).uniform(-0.3, 0.3, (5, 5)).repeat(20, 0).astype(np.float32)


@pytest.mark.parametrize("through_gymnasium", [False, True])
@pytest.mark.parametrize(
    ("name", "actions", "total", "brightness"),
    [
        ("Reach", STILL, 28.7656, 230.1421),
        ("Reach", WANDER, -72.0030, 82.4541),
        ("Track", STILL, 44.4054, 230.1326),
        ("Track", WANDER, -71.6991, 82.4541),
    ],
)
def test_a_seed_repeats_its_episode(
    open_robot, through_gymnasium, name, actions, total, brightness
):
    wrapped = f"gym:reach_task:Yardstick{name}-v0"
    robot, readings = open_robot(robot=wrapped if through_gymnasium else f"sim-{name}"), []
    robot.reset(5)
    for action in actions:
        robot.apply(action)
        readings.append(robot.read())
    assert sum(reading.reward for reading in readings) == pytest.approx(total, abs=0.02)
    assert readings[-1].observation["image"].mean() == pytest.approx(brightness, abs=0.02)
    assert [reading.truncated for reading in readings] == [False] * 99 + [True]


@pytest.mark.parametrize("name", ["Disguised-v0", "Delayed-v0", "SparseDesk-v0"])
def test_the_benchmarks_variants_keep_to_their_spaces(name):
    env = gym.make(f"other_tasks:{name}")
    assert env.reset(seed=5)[0] in env.observation_space
    assert env.step(env.action_space.high)[0] in env.observation_space


@pytest.mark.parametrize(("name", "brightness"), [("clutter", 56.2060), ("marker", 70.6625)])
def test_a_room_keeps_the_reward_and_changes_the_picture(open_robot, name, brightness):
    robot, total = open_robot(robot=f"sim-{name}"), 0
    robot.reset(5)
    for _ in range(100):
        robot.apply(np.float32([0.1, -0.1, 0.05, 0.05, 0]))
        total += (reading := robot.read()).reward
    assert total == pytest.approx(-15.004, abs=0.02)
    assert reading.observation["image"].mean() == pytest.approx(brightness, abs=0.02)
