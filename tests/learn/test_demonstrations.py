"""Learning from demonstrations and interventions: batch mixing and behaviour cloning."""

from dataclasses import replace

import numpy as np
import pytest
from agents import ACTION, CPU, agent_for, tensors
from stored_runs import write_run
from support import make_step

from robolearn import Box, Spec
from robolearn.core.errors import InputError
from robolearn.core.step import Source
from robolearn.data.batch import Rollouts, Transitions
from robolearn.data.preprocessing import Preprocessor
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.learn.demonstrations import DemonstrationBuffer
from robolearn.learn.gpu import Transfer
from robolearn.learn.samplers import TransitionSampler

SPEC = Spec({"at": Box([0], [999])}, Box([-1], [1], names=["pan"]), 0.1)
NEEDS = Transitions(64, 1, 0.9, 100, 0, 1)


def episode(length, fill, source=Source.HUMAN, **last):
    steps = [make_step(SPEC, 1, index, fill, source=source) for index in range(length + 1)]
    return [*steps[:-1], replace(steps[-1], **{"terminated": True} | last)]


def sampler_with(tmp_path, *demonstrations):
    preprocessor = Preprocessor(SPEC, 10, 1, 0)
    buffer = DemonstrationBuffer(replay := ReplayBuffer(preprocessor, 400), Transfer(CPU))
    if demonstrations:
        buffer.read_demonstrations(
            [write_run(tmp_path, *demonstrations, spec=SPEC)], preprocessor, NEEDS
        )
    return TransitionSampler(replay, np.random.default_rng(0), NEEDS, "free", buffer)


def origins(sampler, *episodes):
    """Add episodes. Return each fill value's share of sampled rows, and how much is cloned."""
    for step in (step for each in episodes for step in each):
        sampler.add(0, step, 1)
    batches = [sampler.draw() for _ in range(20)]
    assert all(len(part) == NEEDS.batch_size for part in batches[0].parts)
    fills = np.concatenate([batch.before.state[:, 0] for batch in batches])
    shown = np.concatenate([batch.is_shown for batch in batches])
    return {int(k): (float((fills == k).mean()), shown[fills == k].mean()) for k in set(fills)}


def test_half_of_a_batch_is_demonstrations_and_interventions_and_failures_are_not_cloned(tmp_path):
    sampler = sampler_with(tmp_path, episode(10, 1, success=True), episode(10, 2, success=False))
    found = origins(sampler, episode(300, 0, Source.POLICY))
    assert found[0] == (0.5, 0) and (found[1][1], found[2][1]) == (1, 0)
    found = origins(sampler, episode(20, 3))
    assert found[3] == (pytest.approx(0.25 + 0.5 * 20 / 320, abs=0.03), 1)
    after_the_ring_has_wrapped = origins(sampler, episode(500, 0, Source.POLICY))
    assert after_the_ring_has_wrapped.keys() == {0, 1, 2}


ENDINGS = [
    ({"success": True}, 1),
    ({"success": True, "partial": True}, 1),  # the rest of a paused take, which was marked
    ({"success": True, "terminated": False, "truncated": True}, 1),
    ({}, 1),
    ({"terminated": False, "truncated": True}, 1),
    ({"success": False}, 0),
    ({"success": False, "terminated": False, "truncated": True}, 0),
    ({"terminated": False, "truncated": True, "partial": True}, 0),
    ({"terminated": False}, 0),  # its robot vanished
]


@pytest.mark.parametrize(("ending", "is_imitated"), ENDINGS)
def test_a_person_is_imitated_only_in_an_episode_that_went_well(tmp_path, ending, is_imitated):
    sampler = sampler_with(tmp_path, episode(10, 1, **ending))
    found = origins(sampler, episode(10, 2, **ending), episode(10, 3, success=True))
    assert [found[fill][1] for fill in (1, 2, 3)] == [is_imitated, is_imitated, 1]


def test_each_robots_intervention_waits_for_its_own_outcome(tmp_path):
    sampler = sampler_with(tmp_path)
    won, lost = episode(20, 1, success=True), episode(20, 2, success=False)
    for first, second in zip(won[:-1], lost[:-1], strict=True):
        sampler.add(1, first, 1)
        sampler.add(2, second, 1)
    assert [shown for _, shown in origins(sampler).values()] == [0, 0]  # but both are drawn
    sampler.add(1, won[-1], 1)
    sampler.add(2, lost[-1], 1)
    assert {fill: shown for fill, (_, shown) in origins(sampler).items()} == {1: 1, 2: 0}


def test_a_success_does_not_reach_rows_that_have_been_overwritten(tmp_path):
    sampler, won = sampler_with(tmp_path), episode(20, 1, success=True)
    for step in won[:-1]:
        sampler.add(1, step, 1)
    origins(sampler, episode(390, 0, Source.POLICY))
    sampler.add(1, won[-1], 1)
    assert {fill: shown for fill, (_, shown) in origins(sampler).items()} == {0: 0, 1: 1}


def test_dropped_demonstrations_are_not_learned_from(cli, tmp_path):
    write_run(tmp_path, episode(10, 1, success=True), spec=SPEC)
    write_run(tmp_path, episode(10, 2, success=True), spec=SPEC)
    assert cli("data", "drop", tmp_path, 1)[0] == 0
    found = origins(sampler_with(tmp_path, episode(10, 3)), episode(50, 0, Source.POLICY))
    assert found.keys() == {0, 2, 3}


def test_a_first_intervention_does_not_fill_half_a_batch(tmp_path):
    found = origins(sampler_with(tmp_path), episode(8, 3), episode(300, 0, Source.POLICY))
    assert found[3][0] == pytest.approx(1 / 64 + 8 / 308, abs=0.015)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"action": Box([-1], [1], "rad", ["pan"])}, "action.units is '', not 'rad'"),
        ({"action": Box([-2], [2], names=["lift"])}, r"action.names is \['pan'\], not \['lift'\]"),
        ({"period": 0.2}, "period is 0.1, not 0.2"),
    ],
)
def test_demonstrations_of_another_robot_are_refused_by_field(tmp_path, change, cause):
    run, preprocessor = (
        write_run(tmp_path, episode(3, 0), spec=replace(SPEC, **change)),
        Preprocessor(SPEC, 10, 1, 0),
    )
    buffer = DemonstrationBuffer(ReplayBuffer(preprocessor, 10), Transfer(CPU))
    with pytest.raises(InputError, match=cause):
        buffer.read_demonstrations([run], preprocessor, NEEDS)
    with pytest.raises(InputError, match="its own rollouts"):
        buffer.read_demonstrations([run], preprocessor, Rollouts(10))


@pytest.mark.parametrize(
    ("imitation", "is_shown", "follows"), [(50, 1, True), (0, 1, False), (50, 0, False)]
)
def test_behaviour_cloning_pulls_the_actor_to_demonstrated_actions(imitation, is_shown, follows):
    agent = agent_for(replace(SPEC, action=ACTION), imitation=imitation)
    batch = tensors(agent, 0)
    batch = replace(batch, shown=0 * batch.shown - 0.6, is_shown=batch.is_shown + is_shown)
    for _ in range(60):
        agent.update(batch)
    assert bool((agent.policy(batch.before).mean.tanh() + 0.6).abs().mean() < 0.1) == follows
