"""One absurd reward must not set the scale of all values, and a real bonus must stay whole."""

import numpy as np
import pytest
import torch
from robots import Counter
from support import make_step

from robolearn.core.rewards import RewardClipper
from robolearn.data.batch import Transitions
from robolearn.data.preprocessing import Preprocessor
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.learn.gpu import Transfer
from robolearn.learn.prefetch import Prefetcher
from robolearn.learn.samplers import TransitionSampler
from robolearn.nets.preprocessing import ZFilter


def clipped(rewards, ending=()):
    clipper = RewardClipper()
    return [clipper.clip(reward, index in ending) for index, reward in enumerate(rewards)]


@pytest.mark.parametrize("glitch", [1e3, 1e6, -1e9])
@pytest.mark.parametrize("places", [[0], [700], [5, 600, 900, 1400]])
def test_glitches_are_taken_at_an_ordinary_size(glitch, places):
    rewards = np.random.default_rng(0).uniform(-2, 2, 1500)
    rewards[places] = glitch
    taken = np.array(clipped(rewards))
    assert abs(taken).max() <= 2 and (np.sign(taken) == np.sign(rewards)).all()
    assert np.flatnonzero(taken != rewards).tolist() == places


@pytest.mark.parametrize(("bonus", "ending"), [(100, ()), (-100, ()), (5000, [900])])
def test_a_rare_bonus_stays_whole(bonus, ending):
    rewards = [-0.001] * 900 + [bonus]
    assert clipped(rewards, ending) == rewards


def test_rewards_that_are_large_throughout_are_the_scale():
    rewards = np.random.default_rng(0).uniform(1e4, 1e6, 100).tolist()
    assert clipped(rewards)[2:] == rewards[2:]


def test_the_learner_neither_trains_on_a_glitch_nor_scores_a_checkpoint_by_it():
    replay, rng = ReplayBuffer(Preprocessor(Counter.spec, 8, 1, 0), 100), np.random.default_rng(0)
    sampler = TransitionSampler(replay, rng, Transitions(8, 1, 0.9, 100, 0, 1), "free")
    prefetcher = Prefetcher(sampler, Transfer(torch.device("cpu")), 100)
    for index in range(31):
        reward = 1e6 if index == 20 else 0.5 * (index > 0)
        prefetcher.add(0, make_step(Counter.spec, 1, index, reward=reward, truncated=index == 30))
    assert replay.newest(31).rewards.max() == 1
    assert prefetcher.end_round().score == 15.5


@pytest.mark.parametrize("place", [0, 700])
def test_a_sensors_glitch_does_not_flatten_its_value_and_a_lasting_jump_counts(place):
    torch.manual_seed(0)
    rows, normalise = torch.randn(1500, 3) * torch.tensor([0.5, 3e4, 0]), ZFilter(3)
    rows[place, 0], rows[800:, 2] = 1e6, 5e4
    for some in rows.split(20):
        normalise.add(some)
    assert (1 / normalise.scale).tolist() == pytest.approx([0.5, 3e4, 2.5e4], rel=0.1)
