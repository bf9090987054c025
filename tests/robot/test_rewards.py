"""The built-in rewards and a person's success labels, on emulated robots."""

import numpy as np
import pytest
from harness import lapse, swing

from robolearn import Box, Image, Spec
from robolearn.core.errors import RobolearnError
from robolearn.core.rewards import ColourGoal, GoalSettings

PAN = {"joints": "shoulder_pan", "max_speed": 200}


@pytest.mark.parametrize("colour", [(200, 40, 40), (30, 90, 220), (230, 220, 30)])
def test_a_colour_earns_more_the_larger_and_the_more_central(colour):
    goal = ColourGoal(colour, Spec({"eye": Image(60, 80)}, Box([0], [1]), 1), GoalSettings())

    def earned(size, across=40, light=1.0):
        frame = np.full((60, 80, 3), 150, np.uint8)
        frame[:5] = 0
        frame[30 - size : 30 + size, across - size : across + size] = np.multiply(colour, light)
        return goal({"eye": frame})

    assert 0 == earned(0).reward < earned(4, 10).reward < earned(4).reward < earned(8).reward < 1
    assert earned(8, light=0.4) == earned(8) and not earned(8).success
    assert earned(13) == (1, True)


def test_a_joint_goal_rewards_the_approach_and_ends_in_success(emulate, harness):
    task = {"joint_goal": 12, "goal_tolerance": 2, "success_ends": True, "success_reward": 50}
    running = harness(emulate("so101"), 1.0, **PAN, **task).arm()
    last = running.until(lambda: running.endings)[0]
    rewards = [step.reward for step in running.steps[1 : last.index + 1]]
    assert rewards == sorted(rewards) and 50.9 < last.reward <= 51
    assert last.terminated and last.observation["joints"] == pytest.approx([11], abs=1.1)


def test_a_tip_goal_and_a_time_limit(emulate, harness):
    running = harness(emulate("so101"), tip_goal=[0.2, 0.1, 0.1], episode_steps=3, **PAN).arm(4)
    last = running.endings[0]
    distance = np.linalg.norm(last.observation["tip"] - (0.2, 0.1, 0.1))
    assert (last.index, last.truncated, last.terminated) == (3, True, False)
    assert last.reward == pytest.approx(1 - np.tanh(distance / 0.2))


def test_the_penalties_use_the_applied_action(emulate, harness):
    running = harness(
        emulate("serial"), swing(500, 2), action_penalty=0.1, change_penalty=0.25
    ).arm(4)
    assert [step.reward for step in running.steps[1:5]] == pytest.approx([-0.1, -0.1, -1.1, -0.1])


def test_a_label_ends_the_episode(emulate, harness):
    running = harness(emulate("serial"), key_reward=True, reset="none")
    with pytest.raises(RobolearnError, match="too late"):
        running.loop.command("success")
    running.arm(0)
    for count, verb in enumerate(("failure", "success"), 1):
        running.run(15)
        running.loop.command(verb)
        running.until(lambda count=count: len(running.endings) == count)
    assert [(step.reward, step.terminated) for step in running.endings] == [(0, True), (1, True)]


def test_a_late_label_counts_once_and_in_the_right_episode(emulate, harness):
    emulator = emulate("serial")
    running = harness(emulator, key_reward=True, reset="none", episode_steps=20).arm(15)
    running.until(lambda: not emulator.device.is_armed)
    lapse(emulator, 0.1)
    running.loop.command("success")
    running.until(lambda: running.steps[-1].episode == 2 and running.steps[-1].index)
    with pytest.raises(RobolearnError, match="too late"):
        running.loop.command("success")  # the key was pressed twice
    running.until(lambda: len(running.endings) == 2)
    assert [(s.episode, s.index, s.reward) for s in running.steps if s.reward] == [(1, 20, 1)]
