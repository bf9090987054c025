"""Copies of a Gymnasium environment in one process."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from support import status, stored_steps, wait_for

from robolearn.robot.driver import Driver
from robolearn.robot.settings import RobotSettings
from robolearn.robot.vector import Vector


def play(robot, episodes):
    """Return each episode's readings, as (length, step, reward, terminated, success)."""
    played = []
    with closing(robot):
        for _ in range(episodes):
            readings = [robot.reset(None)]
            while not (readings[-1].terminated or readings[-1].truncated):
                robot.apply(np.float32([len(readings)]))
                readings.append(robot.read())
            played.append(
                [
                    (*r.observation["observation"], r.reward, r.terminated, r.success)
                    for r in readings
                ]
            )
    return played


def together(name, episodes, **settings):
    settings = RobotSettings(robot=f"gym:vectors:{name}-v0", pace="lockstep", **settings)
    vector = Vector.make(settings, len(episodes))
    robots = [Driver(robot, settings) for robot in vector.robots(settings)]
    assert robots[0].spec.period == 0.02
    with ThreadPoolExecutor(len(robots)) as pool:
        played = pool.map(play, robots, episodes)
        vector.run()
        return list(played)


def whole(length):
    return [(length, n, n, n == length, n == length or None) for n in range(length + 1)]


@pytest.mark.parametrize("mode", [mode.value for mode in AutoresetMode])
def test_in_every_autoreset_mode_episodes_are_whole_and_hold_no_reset(mode):
    assert together(mode, [1, 6, 3]) == [[whole(2)], [whole(3)] * 6, [whole(4)] * 3]


@pytest.mark.parametrize("name", ["Count", *(mode.value for mode in AutoresetMode)])
def test_an_episode_that_is_cut_short_is_followed_by_a_new_one(name):
    for episodes in together(name, [3, 2, 4], episode_steps=2):
        assert all([step for _, step, *_ in episode] == [0, 1, 2] for episode in episodes)


def test_a_budget_and_the_seeds_are_shared_out():
    settings = RobotSettings(robot="arm", robots=5, steps=12, seed=7)
    assert [tuple(share.values()) for share in settings.shares(2)] == [
        (2, "arm 1", 7, 6),
        (2, "arm 2", 9, 4),
        (1, "arm 3", 11, 2),
    ]
    assert len(RobotSettings(robot="arm", robots=5, steps=2).shares()) == 2


def test_only_a_plain_environment_in_lockstep_is_a_vector(cli):
    flags = ("robot", "--robot", "gym:vectors:Count-v0", "--robots", 2)
    for more in [(), ("--pace", "lockstep", "--key-reward")]:
        code, _, error = cli(*flags, *more)
        assert code == 2 and "give --robots to `train`" in error


@pytest.mark.slow
def test_one_process_trains_and_obeys_a_stop(processes, tmp_path, cli):
    flags = ("--robot", "gym:CartPole-v1", "--algo", "a3c", "--pace", "lockstep", "--robots", 5)
    train, run = processes.start("train", "run", *flags, "--steps", 4001), tmp_path / "run"
    wait_for(lambda: status(run)["steps"] > 100)
    assert (len(status(run)["pids"]["robot"]), len(status(run)["robots"])) == (1, 5)
    assert cli("estop", run)[0] == 0
    wait_for(lambda: any(robot["state"] == "emergency stop" for robot in status(run)["robots"]))
    assert cli("arm", run)[0] == 0
    train.finish()
    steps = [step for step in stored_steps(run) if step.index]
    assert len(steps) == 4001 and {step.reward for step in steps} == {1}  # a reset would earn 0
