"""DDPG: its TD target, its actor updates, its schedule and its exploration noise."""

import numpy as np
import pytest
import torch
from learners import evaluation_return, train_tiny
from lockstep import run_episode
from pytest import approx
from torch import tensor

from robolearn.algos import ddpg


@pytest.mark.parametrize(
    ("options", "discount", "next_q", "expected"),
    [
        ({}, 1, -149, -150),
        ({"lowest_reward": -1}, 1, -149, -100),
        ({"lowest_reward": -1}, 1, 5, 0),
        ({}, 0, 7, -1),
        ({"absorbing": True}, 0, 7, -100),
        ({"absorbing": True}, 1, 7, 6),
    ],
)
def test_the_ddpg_target(options, discount, next_q, expected):
    config = ddpg.DdpgConfig(discount=0.99, **options)
    assert ddpg.td_target(*tensor([-1.0, discount, next_q]), config).item() == approx(expected)


@pytest.mark.parametrize(
    ("mode", "rate"), [("inject", 0.1), ("backpropagate", 0.1), ("regress", 1)]
)
def test_ddpg_moves_the_action_uphill(mode, rate):
    """At a rate of 1, regression lands on its target."""
    action = torch.zeros(1, 1, requires_grad=True)
    loss = ddpg.actor_loss(action, lambda a: 5 - (a[:, 0] - 2) ** 2, mode)
    assert (action - rate * torch.autograd.grad(loss, action)[0]).item() == approx(0.4)


@pytest.mark.parametrize("mode", ["inject", "regress"])
def test_ddpg_learns_with_each_actor_update(mode):
    assert evaluation_return(train_tiny("ddpg", actor_update=mode, noise="gaussian")) > -1


def test_ddpg_delays_the_actor_and_decays_its_learning_rates():
    agent = train_tiny("ddpg", steps=120, critic_steps=5, target_every=2, rate_decay=0.1).agent
    assert (agent.critic_optimiser.step_0, agent.actor_optimiser.step_0) == (10, 2)
    assert float(agent.critic_optimiser.rate) == approx(1e-3 / 1.9)
    assert agent.plan() == (False, False)


@pytest.mark.parametrize(("noise", "correlation"), [("ou", 0.85), ("gaussian", 0)])
def test_ddpgs_noise_is_a_share_of_the_range(noise, correlation):
    trainer = train_tiny("ddpg", steps=110, noise=noise, noise_scale=0.01)
    policy, rng = trainer.policy(), np.random.default_rng(0)
    state = policy.observe(None, next(run_episode(trainer.robot, lambda: policy)))
    actions = np.array([policy.act([state], rng)[0].action[0] for _ in range(2000)])
    assert np.corrcoef(actions[1:], actions[:-1])[0, 1] == approx(correlation, abs=0.05)
    assert np.std(actions) * np.sqrt(1 - correlation**2) == approx(2, rel=0.15)


def test_ornstein_uhlenbeck_noise_falls_back_and_is_each_robots_own_for_one_episode():
    trainer = train_tiny("ddpg", steps=120, noise_scale=0)
    policy, rng = trainer.policy(), np.random.default_rng(0)
    first = next(run_episode(trainer.robot, lambda: policy))
    memories = [policy.observe(None, first) for _ in range(2)]
    policy.act(memories, rng)
    memories[0].noise = np.float32([1])
    policy.act(memories, rng)
    assert [state.noise.item() for state in memories] == approx([0.85, 0])
