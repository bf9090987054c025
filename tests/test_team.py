"""Learners that average their gradients, over real gloo connections."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from agents import ACTION, BOTH, CPU, STATE, agent_for, fresh, tensors
from practice import Practice
from support import wait_for

from robolearn import Spec
from robolearn.learn.group import Disbanded, Group
from robolearn.learn.team import _pack, _unpack
from robolearn.learn.transfer import Transfer

SPEC = Spec({"q": STATE}, ACTION, 0.1)


def formed(folder, size=2):
    groups = [Group(folder, rank, size, "127.0.0.1", CPU) for rank in range(size)]
    each_of(groups, lambda group: wait_for(group.try_to_form))
    return groups


def each_of(members, work):
    with ThreadPoolExecutor(len(members)) as pool:
        return list(pool.map(work, members))


def assert_updates_as_one(folder, alone, batches):
    """The batches differ in size, so a plain mean of the gradients would not do."""
    agents, groups = [copy.deepcopy(alone) for _ in batches], formed(folder)
    before, rows = copy.deepcopy(alone.state_dict()), sum(batch.rows for batch in batches)
    joined = Transfer(CPU).join(batches)

    def update(rank):
        groups[rank].rows, groups[rank].share = rows, batches[rank].rows / rows
        agents[rank].join(groups[rank])
        for _ in range(2):
            agents[rank].update(batches[rank])

    each_of([0, 1], update)
    for _ in range(2):
        alone.update(joined)
    torch.testing.assert_close(agents[0].state_dict(), agents[1].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(agents[0].state_dict(), alone.state_dict(), rtol=1e-3, atol=1e-5)
    moved = (abs(alone.state_dict()[k] - v).max() for k, v in before.items() if "actor." in k)
    assert max(moved) > 1e-4


@pytest.mark.parametrize("algo", ["ddpg", "sac-rad"])
def test_two_learners_make_the_update_of_one_with_both_batches(tmp_path, monkeypatch, algo):
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, 0.3))
    agent = agent_for(SPEC, algo=algo)
    agent.observe(fresh(agent))
    batches = [tensors(agent, 0), tensors(agent, 1).map(lambda part: part[:9])]
    assert_updates_as_one(tmp_path, agent, batches)


@pytest.mark.parametrize("algo", ["dppo", "ppo", "a3c"])
def test_and_with_both_rollouts(tmp_path, algo):
    def practice(seed, steps):
        return Practice(algo, "robots:Aim", seed, warmup_steps=20, rollout_steps=steps)

    batches = [practice(seed, steps).train(20 + steps).batch for seed, steps in [(0, 40), (1, 20)]]
    assert_updates_as_one(tmp_path, practice(0, 40).train(20).agent, batches)


def test_a_group_notices_a_loss_and_forms_again(tmp_path):
    groups = formed(tmp_path, 3)
    assert each_of(groups, lambda g: g.gather(b"x" * g.rank)) == [[b"", b"x", b"xx"]] * 3
    groups[1].leave()

    def carry_on(group):
        if group.is_formed:
            with pytest.raises(Disbanded):
                group.gather(b"anyone?")
            group.leave()
        wait_for(group.try_to_form)
        return group.least(5 - group.rank)

    assert each_of(groups, carry_on) == [3, 3, 3]


def test_tickets_that_dead_learners_left_form_no_group(tmp_path):
    formed(tmp_path)
    late = Group(tmp_path, 0, 2, "127.0.0.1", CPU)
    assert not any(late.try_to_form() for _ in range(5))


def test_a_batch_with_cameras_can_be_lent():
    batch = tensors(agent_for(BOTH), 0)
    torch.testing.assert_close(_unpack(_pack(batch), CPU).parts, batch.parts, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (("--team-rank", 1), "has no rank 1"),
        (("--team-size", 2), "--team-folder"),
        (("--team-size", 2, "--team-folder", "f", "--listen", "192.0.2.1:7542"), "without keys"),
    ],
)
def test_a_team_that_cannot_work_is_refused(cli, tmp_path, flags, text):
    code, _, error = cli("learn", tmp_path, *flags)
    assert code == 2 and text in error
