"""Learners that average their gradients, over real gloo connections."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import MagicMock

import pytest
import torch
from agents import ACTION, BOTH, CPU, STATE, agent_for, fresh, tensors
from learners import CUDA, ON_GPU
from lockstep import LockstepTrainer
from support import make_checkpoint, wait_for

from robolearn import Spec
from robolearn.core.errors import InputError, RobolearnError
from robolearn.learn import distributed
from robolearn.learn.distributed import DataParallel, MemberLost, ProcessGroup, _pack, _unpack
from robolearn.learn.gpu import Transfer

SPEC = Spec({"q": STATE}, ACTION, 0.1)


def formed(folder, size=2):
    groups = [ProcessGroup(folder, rank, size, "127.0.0.1", CPU) for rank in range(size)]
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
    def train(seed, steps):
        return LockstepTrainer(algo, "robots:Aim", seed, warmup_steps=20, rollout_steps=steps)

    batches = [train(seed, steps).train(20 + steps).batch for seed, steps in [(0, 40), (1, 20)]]
    assert_updates_as_one(tmp_path, train(0, 40).train(20).agent, batches)


def test_running_statistics_are_averaged_and_constants_stay_exact(tmp_path):
    def run(group):
        agent, group.share = agent_for(BOTH), (0.3, 0.7)[group.rank]
        agent.critics.norm = norm = torch.nn.BatchNorm1d(1, momentum=1)
        agent.critics.register_buffer("constant", torch.arange(100) / 7)
        blobs = agent.policy.encoder.cameras[0].standardise
        with distributed.averaging_changes(distributed.running_statistics(agent), group):
            norm(torch.full((2, 1), 10.0 * group.rank))
            blobs.mean += group.rank
        assert agent.critics.constant.equal(torch.arange(100) / 7)
        return norm.running_mean.item(), blobs.mean[0].item()

    first, second = each_of(formed(tmp_path), run)
    assert first == second == pytest.approx((7, 0.7))


def test_a_group_notices_a_loss_and_forms_again(tmp_path):
    groups = formed(tmp_path, 3)
    assert each_of(groups, lambda g: g.gather(b"x" * g.rank)) == [[b"", b"x", b"xx"]] * 3
    groups[1].leave()

    def carry_on(group):
        if group.is_formed:
            with pytest.raises(MemberLost):
                group.gather(b"anyone?")
            group.leave()
        wait_for(group.try_to_form)
        return group.minimum(5 - group.rank)

    assert each_of(groups, carry_on) == [3, 3, 3]


def test_tokens_that_dead_learners_left_form_no_group(tmp_path):
    formed(tmp_path)
    late = ProcessGroup(tmp_path, 0, 2, "127.0.0.1", CPU)
    assert not any(late.try_to_form() for _ in range(5))


def average_of_ranks(folder, devices):
    def member(rank):
        group = ProcessGroup(folder, rank, len(devices), "127.0.0.1", devices[rank])
        wait_for(group.try_to_form)
        [mean] = group.mean([torch.tensor([float(rank)], device=devices[rank])])
        assert mean.device == devices[rank]
        return mean.item()

    return each_of(range(len(devices)), member)


@pytest.mark.parametrize(
    ("gpus", "tries"), [([b"a", b"a"], 0), ([b"a", b""], 0), ([b"a", b"b"], 2)]
)
def test_gloo_serves_where_nccl_cannot(tmp_path, monkeypatch, gpus, tries):
    nccl, ids = MagicMock(side_effect=[MagicMock(), RuntimeError("no shared memory")]), iter(gpus)
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", nccl, raising=False)
    monkeypatch.setattr(distributed, "_gpu_id", lambda device: next(ids))
    assert average_of_ranks(tmp_path, [CPU, CPU]) == [0.5, 0.5] and nccl.call_count == tries


@pytest.mark.parametrize(
    "devices", [pytest.param(each, marks=ON_GPU) for each in ([CUDA], [CUDA, CUDA], [CUDA, CPU])]
)
def test_learners_average_whatever_gpus_they_have(tmp_path, caplog, devices):
    """One alone has a GPU to itself, so that is over NCCL."""
    assert set(average_of_ranks(tmp_path, devices)) == {(len(devices) - 1) / 2}
    assert "NCCL failed" not in caplog.text


def test_a_group_that_cannot_connect_gives_up_unless_its_members_change(tmp_path, monkeypatch):
    monkeypatch.setattr(
        ProcessGroup, "_connect", MagicMock(side_effect=RuntimeError("no route to host"))
    )
    first = ProcessGroup(tmp_path, 0, 2, "127.0.0.1", CPU)

    def fail_with(other):
        with pytest.raises(MemberLost):
            for _ in range(5):
                with suppress(MemberLost, RobolearnError):
                    other.try_to_form()
                first.try_to_form()
        first.leave()
        other.leave()

    for _ in range(5):
        fail_with(other := ProcessGroup(tmp_path, 1, 2, "127.0.0.1", CPU))
    fail_with(other)
    with pytest.raises(RobolearnError, match=r"3 times in a row .*no route to host"):
        fail_with(other)


def test_a_learner_with_other_networks_than_the_first_is_told_which_setting():
    group, first = MagicMock(is_formed=False, rank=1), make_checkpoint(BOTH, image_size=72)
    group.gather.return_value = [bytes(first.to_bytes()), b""]
    learner = DataParallel(
        group, agent_for(BOTH, width=16, channels=4, encoder="keypoints"), MagicMock(), MagicMock()
    )
    with pytest.raises(InputError, match=r"image_size = 72, and this one 48.*--device"):
        learner.step()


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
