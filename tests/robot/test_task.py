"""A task's resets, the user's own functions, and tasks that are refused."""

import pytest

from robolearn.core.errors import InputError
from robolearn.testing.devices.so101 import HOME

PAN = {"joints": "shoulder_pan", "max_speed": 200}


def test_a_reset_can_wait_for_the_user(emulate, harness):
    emulator = emulate("so101")
    running = harness(emulator, 3.0, reset=["home", "wait"], episode_steps=3, **PAN)
    running.loop.command("arm")
    for episode in (1, 2):
        assert running.held() == "waiting for the scene to be set"
        assert emulator.device.motors[0].position == pytest.approx(0, abs=0.5)
        running.loop.command("arm")
        running.until(lambda episode=episode: len(running.endings) == episode)
    assert [(step.index, step.partial) for step in running.endings] == [(3, False)] * 2


def own_reward(observation, action, reward):
    return 10 * action[0] + reward


def own_success(observation):
    return observation["joints"][0] > 1000


def own_end(observation, steps):
    return steps == 2


def own_reset(move_to, rng):
    move_to([-20, *HOME[1:]])


def test_a_function_replaces_any_part(emulate, harness):
    parts = ("reward", "success", "end", "reset")
    functions = {f"{part}_function": f"{__name__}:own_{part}" for part in parts}
    task = {"joint_goal": -20, "goal_tolerance": 100, "success_ends": True}
    running = harness(emulate("so101"), 0.5, **PAN, **functions, **task).arm()
    first, last = running.steps[0], running.endings[0]
    assert first.observation["joints"] == pytest.approx([-20], abs=0.5)
    assert (last.index, last.terminated, last.reward) == (2, False, pytest.approx(6, abs=0.01))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"colour": [200, 0, 0]}, "needs a colour camera"),
        ({"joint_goal": [0, 0]}, "has 2 values"),
        ({"joint_goal": 150}, "out of reach"),
        ({"robot": "so100", "tip_goal": [0, 0, 0]}, "needs the observation 'tip'"),
        ({"reward_function": "own_reward"}, "names no module"),
        ({"reward_function": f"{__name__}:own_end"}, r"function\(observation, action, reward\)"),
        ({"control": "position", "action_penalty": 1}, "--change-penalty"),
        ({"screen": "reach"}, "Give --colour"),
    ],
)
def test_a_task_that_cannot_work_is_refused(emulate, open_robot, settings, message):
    with pytest.raises(InputError, match=message):
        open_robot(emulate("so101"), **PAN, **settings)
