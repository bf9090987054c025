import itertools
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_step

from robolearn import Box, Discrete, Image, Spec
from robolearn.core.step import Source
from robolearn.data.batch import Transitions
from robolearn.data.preprocessing import Preprocessor
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.robot.simulators import Reach

SPEC = Spec({"eye": Image(2, 2, 1), "q": Box([0], [9999])}, Box([0], [2000]), 0.1)


def needs(n_step=1, discount=0.5, batch_size=64):
    return Transitions(batch_size, n_step, discount, 0, 0, updates_per_step=1, mean_action=True)


def filled(*steps, spec=SPEC, stack=1, history=0):
    replay = ReplayBuffer(Preprocessor(spec, 100, stack, history), 100)
    for step in steps:
        replay.add(0, step)
    return replay


def sample(replay, **options):
    return replay.sample(needs(**options), np.random.default_rng(0))


def episode(rewards, **ending):
    steps = [make_step(SPEC, 1, i, fill=i, reward=r) for i, r in enumerate([0, *rewards])]
    return [*steps[:-1], replace(steps[-1], **ending)]


def by_start(batch):
    rows = zip(
        batch.before.state[:, 0], batch.reward, batch.discount, batch.after.state[:, 0], strict=True
    )
    return {int(start): tuple(map(float, rest)) for start, *rest in rows}


def test_the_n_step_return():
    reward, discount, _ = by_start(sample(filled(*episode([1, 2, 3, 4])), n_step=3))[0]
    assert reward + discount * 8 == 3.75


@pytest.mark.parametrize(("ending", "goes_on"), [("truncated", 1), ("terminated", 0)])
def test_only_a_true_ending_stops_bootstrapping_and_its_reward_is_sampled(ending, goes_on):
    later = [make_step(SPEC, 2, 0, fill=50), make_step(SPEC, 2, 1, fill=51, reward=100)]
    found = by_start(sample(filled(*episode([1, 2], **{ending: True}), *later), n_step=3))
    assert found == {0: (2, 0.25 * goes_on, 2), 1: (2, 0.5 * goes_on, 2), 50: (100, 0.5, 51)}


def test_choices_reach_an_algorithm_as_they_were_made():
    spec = replace(SPEC, action=Discrete([3, 5]))
    made = np.array([[0, 0], [2, 4], [0, 1], [1, 3]])
    steps = [make_step(spec, 1, i, fill=i, applied=made[i] if i else None) for i in range(4)]
    batch = sample(filled(*steps, spec=spec), n_step=3)
    assert batch.action.dtype == np.int64
    assert (batch.action == made[batch.before.state[:, 0].astype(int) + 1]).all()


@pytest.mark.parametrize(("mean_action", "expected"), [(False, -1), (True, 0)])
def test_actions_are_averaged_only_for_an_algorithm_that_asks(mean_action, expected):
    moves = [make_step(SPEC, 1, i + 1, applied=np.float32([1000 * i])) for i in range(3)]
    asked = replace(needs(n_step=3), mean_action=mean_action)
    assert filled(make_step(SPEC), *moves).transitions(np.array([0]), asked).action == expected


def test_a_move_beyond_the_policys_range_keeps_its_size_but_is_imitated_at_the_limit():
    fast = make_step(SPEC, 1, 1, applied=np.float32([3000]), source=Source.HUMAN)
    batch = sample(filled(make_step(SPEC), fast))
    assert (batch.action[0], batch.shown[0], batch.is_shown[0]) == (2, 1, 1)


def test_a_lost_step_cuts_the_trajectory():
    steps = episode([1, 1, 1, 1])
    found = by_start(sample(filled(*steps[:2], *steps[3:]), n_step=3))
    assert found == {0: (1, 0.5, 1), 3: (1, 0.5, 4)}


@pytest.mark.parametrize(("simulated", "starts"), [(True, {0, 1, 2}), (False, {0, 2})])
def test_a_stall_cuts_it_on_hardware_only(simulated, starts):
    steps = episode([1, 1, 1])
    steps[2] = replace(steps[2], skipped_ticks=3)
    assert set(by_start(sample(filled(*steps, spec=replace(SPEC, simulated=simulated))))) == starts


@pytest.mark.parametrize(("recency", "newer_half"), [(0, 0.5), (1, 0.75), (2, 0.875)])
def test_recent_steps_are_drawn_more_often(recency, newer_half):
    asked = replace(needs(batch_size=4000), recency=recency)
    batch = filled(*episode([0] * 249)).sample(asked, np.random.default_rng(0))
    assert np.mean(batch.before.state >= 200) == pytest.approx(newer_half, abs=0.025)


def test_rare_rewards_are_drawn_more_often_and_the_weights_undo_that():
    asked = replace(needs(batch_size=4000), reward_priority=2)
    batch = filled(*episode([0] * 48 + [1, 1])).sample(asked, np.random.default_rng(0))
    assert batch.reward.mean() == pytest.approx(0.24, abs=0.03)
    assert np.average(batch.reward, weights=batch.weight) == pytest.approx(0.04, abs=0.008)


def filmed(pan):
    """Two episodes of 30 steps, before a camera that pans by so many pixels a step."""
    spec = Spec({"eye": Image(12, 12, 1), "q": Box([0], [9999])}, SPEC.action, 0.1)
    wall, steps = np.random.default_rng(0).integers(0, 256, (12, 200, 1), np.uint8), []
    for number, index in itertools.product((1, 2), range(31)):
        frame, value = wall[:, pan * index :][:, :12].copy(), 100 * number + index
        frame[index % 12] = 255  # something moves through the view
        step = make_step(spec, number, index, reward=value, truncated=index == 30)
        steps.append(replace(step, observation={"eye": frame, "q": np.float32([value])}))
    return filled(*steps, spec=spec)


@pytest.mark.parametrize(("pan", "lags", "cuts"), [(0, set(range(11)), 0), (3, {0}, 60)])
def test_a_lookahead_stays_in_the_episode_and_in_the_view(pan, lags, cuts):
    replay = filmed(pan)
    batch = replay.sample(replace(needs(batch_size=2000), lookahead=10), np.random.default_rng(0))
    assert set((batch.later_state - batch.after.state)[:, 0]) == lags
    assert batch.later_reward.tolist() == batch.later_state[:, 0].tolist()
    assert replay.newest(100).cut.sum() == cuts


def test_fresh_rewards_are_those_of_transitions_only():
    assert filled(*episode([1, 2]), make_step(SPEC, 2)).newest(4).rewards.tolist() == [1, 2]


def test_nothing_to_sample():
    assert sample(filled()) is None
    assert sample(filled(make_step(SPEC))) is None


def test_action_history_is_the_applied_actions_oldest_first():
    steps = [make_step(SPEC)]
    steps += [make_step(SPEC, 1, i, applied=np.float32([500 * i])) for i in (1, 2, 3)]
    history = filled(*steps, history=2).newest(4).readings.state[:, 1:]
    assert history.tolist() == [[0, 0], [0, -0.5], [-0.5, 0], [0, 0.5]]


@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(1, 4), st.integers(1, 3))
def test_all_stamps_of_a_sample_agree_while_the_ring_wraps(seed, stack, n_step, robots):
    rng, replay = np.random.default_rng(seed), ReplayBuffer(Preprocessor(SPEC, 100, stack, 0), 40)
    trajectories, place, episodes = {robot: [] for robot in range(robots)}, {}, [1] * robots
    for stamp in range(250):
        robot = rng.integers(robots)
        trajectory, ends = trajectories[robot], rng.random() < 0.1
        fields = {"applied": np.float32([stamp]), "reward": stamp, "truncated": ends}
        replay.add(robot, make_step(SPEC, episodes[robot], len(trajectory), stamp, **fields))
        place[stamp] = (trajectory, len(trajectory))
        trajectory.append(stamp)
        if ends:
            trajectories[robot], episodes[robot] = [], episodes[robot] + 1
        if stamp % 50 != 49:
            continue
        batch = replay.sample(needs(n_step, discount=1.0, batch_size=16), rng)
        for row in range(16):
            path, at = place[int(batch.before.state[row, 0])]
            end = min(at + n_step, len(path) - 1)
            for inputs, newest in ((batch.before, at), (batch.after, end)):
                expected = [path[max(0, i)] for i in range(newest - stack + 1, newest + 1)]
                assert inputs.frames[0][row, :, 0, 0, 0].tolist() == expected
                assert inputs.state[row, 0] == path[newest]
            assert batch.reward[row] == sum(path[at + 1 : end + 1])
            mean = np.mean(path[at + 1 : end + 1])
            assert (batch.action[row, 0] + 1) * 1000 == pytest.approx(mean, abs=0.01)


def test_each_frame_is_stored_once():
    preprocessor = Preprocessor(Reach.spec, image_size=120, frame_stack=3, action_history=0)
    tracemalloc.start()
    replay = ReplayBuffer(preprocessor, 101_000)  # 100,000 steps, and each episode's first reading
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(replay) == 0
    assert 101_000 * 160 * 90 * 3 < allocated < 4.5e9
    assert allocated == pytest.approx(101_000 * ReplayBuffer.row_bytes(preprocessor), rel=1e-4)
