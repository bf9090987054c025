"""What sets one algorithm apart, on real batches."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from practice import Practice, play
from pytest import approx
from test_every_algorithm import ON_POLICY, earns, practise

from robolearn.algos.on_policy import earnings
from robolearn.algos.trpo import TrpoConfig
from robolearn.core.errors import InputError
from robolearn.data.batch import Replayed


def last_rollout(algo, robot, **tuning):
    """Return an agent, and a rollout that its present weights drew."""
    practice = practise(algo, robot, 300, **tuning)
    practice.agent.config = practice.agent.config.model_copy(update={"freeze_actor": True})
    return practice.train(520).agent, practice.batch


@pytest.mark.parametrize("robot", ["Aim", "PickTwo", "SeenPick"])
def test_the_learner_gives_an_action_the_probability_that_the_server_did(robot):
    agent, batch = last_rollout("ppo", robot)
    found = agent.policy(batch.seen).log_prob(batch.sample)
    torch.testing.assert_close(found[batch.drawn], batch.log_prob[batch.drawn], atol=1e-3, rtol=0)


@pytest.mark.parametrize("algo", [*ON_POLICY, "acer"])
def test_without_lag_every_ratio_is_one_while_the_normaliser_moves(algo):
    tuning = {"segment_steps": 10} if algo == "a3c" else {}
    practice = practise(algo, "SeenPick", 320, **tuning)
    assert practice.metrics["effective_sample_share"].item() == approx(1, abs=1e-5)
    assert practice.feed.report() == {"lag": 0, "dropped_share": 0}


@pytest.mark.parametrize("recurrent", [True, False])
@pytest.mark.parametrize("autoregressive", [True, False])
def test_spiral_replays_a_segment_from_the_memory_that_it_began_with(recurrent, autoregressive):
    options = {"recurrent": recurrent, "autoregressive": autoregressive, "segment_steps": 2}
    practice = Practice(
        "spiral",
        "sim-draw",
        **options,
        reward="distance",
        width=16,
        warmup_steps=20,
        rollout_steps=20,
        freeze_actor=True,
    )
    with torch.no_grad():
        for weight in practice.agent.policy.actor.parameters():
            weight += 0.3 * torch.randn_like(weight)
    policy, batch = practice.agent.policy, practice.train(60).batch
    context = policy.actor.context(policy.features(batch.seen), batch.moved, batch.memory)
    heads = policy.actor(context, batch.sample)
    found = torch.cat(heads.heads, 1)[batch.drawn]
    torch.testing.assert_close(found, batch.distribution[batch.drawn], atol=1e-3, rtol=0)
    assert batch.memory.any() == recurrent
    other = policy.actor(context, 1 - batch.sample.clamp(max=1)).heads
    assert other[0].equal(heads.heads[0]) and other[2].equal(heads.heads[2]) != autoregressive
    assert {"entropy_x", "entropy_y", "entropy_ink"} < practice.metrics.keys()


def test_without_lag_a3c_is_n_step_actor_critic():
    agent, batch = last_rollout("a3c", "Aim", segment_steps=4, discount=0.9)
    now, value = agent.policy(batch.seen), agent.critic(batch.seen)[:, 0]
    returns, (reward, discount) = value.detach().clone(), earnings(agent, batch)
    for row in reversed(batch.moved.nonzero()[:, 0].tolist()):
        returns[row] = reward[row] + discount[row] * returns[row + 1]
    gain = (returns - value).detach() * now.log_prob(batch.sample) + 0.01 * now.entropy()
    plain = (0.5 * (returns - value).square() - gain)[batch.moved].mean()
    gradients = [
        torch.autograd.grad(loss, list(agent.parameters()))
        for loss in (plain, agent.loss(batch)[0])
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("algo", ON_POLICY)
def test_a_step_that_no_policy_drew_teaches_the_actor_nothing(algo):
    agent, batch = last_rollout(algo, "Aim")
    agent.config = agent.config.model_copy(update={"freeze_actor": False})
    taken_over = torch.arange(len(batch.drawn)) % 7 == 3
    batch, results = replace(batch, drawn=batch.drawn & ~taken_over), []
    for junk in (0, 50):
        each = copy.deepcopy(agent)
        torch.manual_seed(0)
        each.update(replace(batch, reward=batch.reward + junk * taken_over))
        results.append(each.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_dppo_stops_early_and_keeps_its_kl_weight_from_round_to_round():
    practice = practise("dppo", steps=400, target_kl=1e-5, policy_steps=20)
    assert practice.metrics["policy_steps"] < 3 and practice.metrics["kl"] > 4e-5
    assert practice.agent.kl_weight.item() == approx(1.5**3)


def test_dppo_clips_rewards_only_when_asked():
    means = [practise("dppo", steps=200, reward_clip=c).agent.rewards.mean for c in (0, 0.01)]
    assert means[0] < -0.2 and means[1] >= -0.01


def test_trpo_stays_within_its_region():
    metrics = practise("trpo", steps=300, target_kl=0.002).metrics
    assert 0.0003 < metrics["kl"] <= 0.002 and metrics["step_share"] > 0


def test_acer_replays_as_often_as_asked_and_its_average_trails():
    practice = practise("acer", steps=260, replay_ratio=2.5)
    assert practice.agent.updates == 4 + 10 and isinstance(practice.batch, Replayed)
    start, agent = practise("acer", steps=10).agent, practice.agent
    moved = [
        (actor.layers.weights[0] - start.policy.actor.layers.weights[0]).norm()
        for actor in (agent.average_actor, agent.policy.actor)
    ]
    assert 0 < moved[0] < 0.1 * moved[1]


@pytest.mark.parametrize("mode", ["inject", "regress"])
def test_ddpg_learns_with_each_actor_update(mode):
    assert earns(practise("ddpg", actor_update=mode, noise="gaussian")) > -1


def test_ddpg_takes_turns_and_slows_down():
    agent = practise("ddpg", steps=120, critic_steps=5, target_every=2, rate_decay=0.1).agent
    assert (agent.critic_optimiser.step_0, agent.actor_optimiser.step_0) == (10, 2)
    assert float(agent.critic_optimiser.rate) == approx(1e-3 / 1.9)
    assert agent.plan() == (False, False)


def test_ornstein_uhlenbeck_noise_falls_back_and_is_each_robots_own_for_one_episode():
    practice = practise("ddpg", steps=120, noise_scale=0)
    policy, rng = practice.policy(), np.random.default_rng(0)
    first = next(play(practice.robot, lambda: policy))
    memories = [policy.observe(None, first) for _ in range(2)]
    policy.act(memories, rng)
    memories[0].carried = np.float32([1])
    policy.act(memories, rng)
    assert [memory.carried.item() for memory in memories] == approx([0.85, 0])


@pytest.mark.parametrize(("noise", "correlation"), [("ou", 0.85), ("gaussian", 0)])
def test_ddpgs_noise_is_a_share_of_the_range(noise, correlation):
    practice = practise("ddpg", steps=110, noise=noise, noise_scale=0.01)
    policy, rng = practice.policy(), np.random.default_rng(0)
    memory = policy.observe(None, next(play(practice.robot, lambda: policy)))
    actions = np.array([policy.act([memory], rng)[0].action[0] for _ in range(2000)])
    assert np.corrcoef(actions[1:], actions[:-1])[0, 1] == approx(correlation, abs=0.05)
    assert np.std(actions) * np.sqrt(1 - correlation**2) == approx(2, rel=0.15)


def test_trpo_refuses_a_rate_that_it_would_ignore():
    assert TrpoConfig.parse(TrpoConfig().model_dump()) == TrpoConfig()
    with pytest.raises(InputError, match="target_kl sets the length"):
        TrpoConfig.parse({"actor_rate": 0.01})
