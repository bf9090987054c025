"""One emulated SO-101 leads another."""

import numpy as np
import pytest

from robolearn.core.step import Source


@pytest.fixture
def pair(emulate, harness):
    leader, follower = emulate("so101"), emulate("so101")
    leader.device.motors[0].position = 50.0  # far from where the follower is

    def start(**settings):
        lead = {"teleop": "leader", "leader_port": str(leader.port), "episode_steps": 1000}
        return leader, harness(follower, **lead, **settings).arm()

    return start


@pytest.mark.parametrize("control", ["delta", "velocity", "position"])
def test_the_follower_copies_its_moves_with_no_jump(pair, control):
    leader, running = pair(joints="shoulder_pan", control=control)
    assert running.loop.command("takeover") == "the leader arm steers"
    running.run(5)
    assert running.steps[-1].source is Source.HUMAN
    assert max(abs(step.observation["joints"][0]) for step in running.steps) < 0.5
    leader.device.motors[0].position += 20
    running.until(lambda: abs(running.steps[-1].observation["joints"][0] - 20) < 0.5)
    goals = [step.applied[0] for step in running.steps[1:]]
    speeds = {"delta": np.divide(goals, 0.04), "velocity": goals, "position": np.diff(goals) / 0.04}
    assert max(speeds[control]) == pytest.approx(60, abs=0.01)
    assert not any(motor.powered for motor in leader.device.motors)


def test_it_lets_go_when_its_cable_comes_out_and_comes_back_with_no_jump(pair):
    leader, running = pair(joints="shoulder_pan")
    running.loop.command("takeover")
    running.until(lambda: running.steps[-1].source is Source.HUMAN)
    leader.switch(unplugged=True)
    running.until(lambda: running.steps[-1].source is Source.POLICY)
    leader.device.motors[0].position -= 80
    leader.switch(unplugged=False)
    running.until(lambda: running.steps[-1].source is Source.HUMAN)
    running.run(5)
    assert max(abs(step.observation["joints"][0]) for step in running.steps) < 0.5
    assert running.loop.command("takeover") == "the leader arm has let go"
    running.until(lambda: running.steps[-1].source is Source.POLICY)
