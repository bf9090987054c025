"""The algorithms that learn from rollouts: first on real batches, then against worked values."""

import copy
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from learners import ON_POLICY, train_tiny
from lockstep import LockstepTrainer
from pytest import approx
from torch import nn, tensor

from robolearn.algos import acer, ppo, trpo
from robolearn.core.errors import InputError
from robolearn.data.batch import ReplayedRollout
from robolearn.nets.distributions import Choices


def last_rollout(algo, robot, **tuning):
    """Return an agent, and a rollout that its present weights drew."""
    trainer = train_tiny(algo, robot, 300, **tuning)
    trainer.agent.config = trainer.agent.config.model_copy(update={"freeze_actor": True})
    return trainer.train(520).agent, trainer.batch


@pytest.mark.parametrize("robot", ["Aim", "PickTwo", "SeenPick"])
def test_the_learner_gives_an_action_the_probability_that_the_server_did(robot):
    agent, batch = last_rollout("ppo", robot)
    found = agent.policy(batch.seen).log_prob(batch.sample)
    torch.testing.assert_close(found[batch.drawn], batch.log_prob[batch.drawn], atol=1e-3, rtol=0)


@pytest.mark.parametrize("algo", [*ON_POLICY, "acer"])
def test_without_lag_every_ratio_is_one_while_the_normaliser_moves(algo):
    tuning = {"segment_steps": 10} if algo == "a3c" else {}
    trainer = train_tiny(algo, "SeenPick", 320, **tuning)
    assert trainer.metrics["effective_sample_share"].item() == approx(1, abs=1e-5)
    assert trainer.sampler.report() == {"lag": 0, "dropped_share": 0}


@pytest.mark.parametrize("recurrent", [True, False])
@pytest.mark.parametrize("autoregressive", [True, False])
def test_spiral_replays_a_segment_from_the_memory_that_it_began_with(recurrent, autoregressive):
    options = {"recurrent": recurrent, "autoregressive": autoregressive, "segment_steps": 2}
    trainer = LockstepTrainer(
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
        for weight in trainer.agent.policy.actor.parameters():
            weight += 0.3 * torch.randn_like(weight)
    policy, batch = trainer.agent.policy, trainer.train(60).batch
    context = policy.actor.context(policy.features(batch.seen), batch.moved, batch.memory)
    heads = policy.actor(context, batch.sample)
    found = torch.cat(heads.heads, 1)[batch.drawn]
    torch.testing.assert_close(found, batch.distribution[batch.drawn], atol=1e-3, rtol=0)
    assert batch.memory.any() == recurrent
    other = policy.actor(context, 1 - batch.sample.clamp(max=1)).heads
    assert other[0].equal(heads.heads[0]) and other[2].equal(heads.heads[2]) != autoregressive
    assert {"entropy_x", "entropy_y", "entropy_ink"} < trainer.metrics.keys()


def test_without_lag_a3c_is_n_step_actor_critic():
    agent, batch = last_rollout("a3c", "Aim", segment_steps=4, discount=0.9)
    policy, value = agent.policy(batch.seen), agent.critic(batch.seen)[:, 0]
    returns, (reward, discount) = value.detach().clone(), agent.rewards_and_discounts(batch)
    for row in reversed(batch.moved.nonzero()[:, 0].tolist()):
        returns[row] = reward[row] + discount[row] * returns[row + 1]
    gain = (returns - value).detach() * policy.log_prob(batch.sample) + 0.01 * policy.entropy()
    plain = (0.5 * (returns - value).square() - gain)[batch.moved].mean()
    gradients = [
        torch.autograd.grad(loss, list(agent.parameters()))
        for loss in (
            plain,
            agent.loss(batch, agent.policy(batch.seen), agent.critic(batch.seen)[:, 0])[0],
        )
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("algo", ON_POLICY)
def test_a_step_that_no_policy_drew_teaches_the_actor_nothing(algo):
    agent, batch = last_rollout(algo, "Aim")
    agent.config = agent.config.model_copy(update={"freeze_actor": False})
    intervened = torch.arange(len(batch.drawn)) % 7 == 3
    batch, results = replace(batch, drawn=batch.drawn & ~intervened), []
    for junk in (0, 50):
        each = copy.deepcopy(agent)
        torch.manual_seed(0)
        each.update(replace(batch, reward=batch.reward + junk * intervened))
        results.append(each.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_dppo_stops_early_and_keeps_its_kl_weight_from_round_to_round():
    trainer = train_tiny("dppo", steps=400, target_kl=1e-5, policy_steps=20)
    assert trainer.metrics["policy_steps"] < 3 and trainer.metrics["kl"] > 4e-5
    assert trainer.agent.kl_weight.item() == approx(1.5**3)


def test_dppo_clips_rewards_only_when_asked():
    means = [train_tiny("dppo", steps=200, reward_clip=c).agent.rewards.mean for c in (0, 0.01)]
    assert means[0] < -0.2 and means[1] >= -0.01


def test_trpo_stays_within_its_region():
    metrics = train_tiny("trpo", steps=300, target_kl=0.002).metrics
    assert 0.0003 < metrics["kl"] <= 0.002 and metrics["step_share"] > 0


def test_acer_replays_as_often_as_asked_and_its_average_trails():
    trainer = train_tiny("acer", steps=260, replay_ratio=2.5)
    assert trainer.agent.updates == 4 + 10 and isinstance(trainer.batch, ReplayedRollout)
    start, agent = train_tiny("acer", steps=10).agent, trainer.agent
    moved = [
        (actor.layers.weights[0] - start.policy.actor.layers.weights[0]).norm()
        for actor in (agent.average_actor, agent.policy.actor)
    ]
    assert 0 < moved[0] < 0.1 * moved[1]


def test_trpo_refuses_a_rate_that_it_would_ignore():
    assert trpo.TrpoConfig.parse(trpo.TrpoConfig().model_dump()) == trpo.TrpoConfig()
    with pytest.raises(InputError, match="target_kl sets the length"):
        trpo.TrpoConfig.parse({"actor_rate": 0.01})


@pytest.mark.parametrize(
    ("ratio", "advantage", "gain", "slope"),
    [(1.5, 2, 2.4, 0), (0.5, -1, -0.8, 0), (1.5, -1, -1.5, -1)],
)
def test_the_clipped_objective(ratio, advantage, gain, slope):
    ratio = tensor(ratio, requires_grad=True)
    found = ppo.clipped_objective(ratio, tensor(advantage), 0.2)
    assert (found.item(), torch.autograd.grad(found, ratio)[0].item()) == approx((gain, slope))


@pytest.mark.parametrize(
    ("kl", "penalty", "next_weight"), [(0.01, 0.01, 1), (0.03, 0.13, 1.5), (0.005, 0.005, 1 / 1.5)]
)
def test_the_kl_penalty_and_its_adaptation(kl, penalty, next_weight):
    assert ppo.kl_penalty(tensor(kl), tensor(1.0), ppo.DppoConfig()).item() == approx(penalty)
    assert ppo.kl_weight_factor(kl, 0.01) == next_weight


def test_the_natural_step():
    config = trpo.TrpoConfig(damping=0, target_kl=0.01)
    step = trpo.natural_gradient_step(torch.ones(2), tensor([2, 0.5]).mul, config)
    assert step.tolist() == approx([0.044721, 0.178885], abs=1e-6)
    assert trpo.natural_gradient_step(torch.zeros(2), tensor([2, 0.5]).mul, config).tolist() == [
        0,
        0,
    ]


def test_conjugate_gradient_solves_a_system():
    torch.manual_seed(0)
    root, target = torch.randn(6, 6).double(), torch.randn(6).double()
    matrix = root @ root.T + torch.eye(6)
    solution = trpo.conjugate_gradient(matrix.mv, target, 6)
    torch.testing.assert_close(solution, torch.linalg.solve(matrix, target))


def test_the_line_search_halves_and_a_failed_one_leaves_no_trace():
    weights = [tensor([0.1, -0.0]), tensor([[1e-8]])]
    before = [weight.numpy().tobytes() for weight in weights]
    assert trpo.line_search(weights, torch.ones(3) / 3, lambda: False, 10) == 0
    assert [weight.numpy().tobytes() for weight in weights] == before
    assert trpo.line_search(weights, torch.ones(3), lambda: weights[1].item() < 0.3, 10) == 0.25
    assert weights[0].tolist() == approx([0.35, 0.25])


def test_acers_trust_region_is_for_each_sample():
    gradient, kl_gradient = tensor([[3.0, 1], [0.5, 0]]), torch.ones(2, 2)
    assert acer.project_to_trust_region(gradient, kl_gradient, 1).tolist() == [
        [1.5, -0.5],
        [0.5, 0],
    ]


def test_acers_bias_correction():
    weights = acer.bias_correction_weights(tensor([0.8, 0.2]), tensor([0.5, 0.5]), 1.2)
    assert weights.tolist() == approx([0.2, 0])


def test_spirals_loss():
    agent, one = train_tiny("spiral", steps=2, entropy_weight=0.01).agent, torch.ones(1)
    heads = Choices(tuple(torch.full((1, n), -math.log(n)) for n in (2, 4)))
    sample, yes = tensor([[1, 3]]), one.bool()
    step = SimpleNamespace(sample=sample, log_prob=heads.log_prob(sample), drawn=yes, moved=yes)
    step.reward, step.continues = one, 0 * one  # the advantage is 1, and the value's error -1
    assert agent.loss(step, heads, 0 * one)[0].item() == approx(2.308647, abs=1e-6)


def test_dropout_in_the_actor_does_not_count_as_a_change_of_policy():
    agent, batch = last_rollout("trpo", "Aim")
    agent.config = agent.config.model_copy(update={"freeze_actor": False})
    agent.policy.actor.layers = nn.Sequential(nn.Dropout(0.5), agent.policy.actor.layers)
    metrics = agent.update(batch)
    assert metrics["effective_sample_share"].item() == approx(1, abs=1e-4)
    assert metrics["step_share"] > 0
