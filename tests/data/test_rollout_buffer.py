"""From several robots' steps to rollouts: cuts, lag, the queue's bound, and resuming."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_checkpoint, make_step

from robolearn import Box, Discrete, Image, Spec
from robolearn.core.step import Behaviour
from robolearn.data.batch import ReplayedRollout, Rollouts
from robolearn.data.preprocessing import Preprocessor
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.learn.replay import rows_needed
from robolearn.learn.samplers import RolloutSampler
from robolearn.serve.hot_loading import PolicySlot
from robolearn.wire import codec
from robolearn.wire.v1.learner_pb2 import Record

SPEC = Spec({"eye": Image(2, 2, 1), "q": Box([0], [999])}, Discrete([1000]), 0.1)
BLANK = Behaviour(np.zeros(1, np.int64), 0.0, np.zeros(3, np.float32), np.zeros(0, np.float32))


class SamplerHarness:
    def __init__(self, size=None, stack=1, **needs):
        needs = Rollouts(**needs)
        replay = ReplayBuffer(Preprocessor(SPEC, 10, stack, 0), size or rows_needed(needs))
        self.sampler, self.steps = RolloutSampler(replay, np.random.default_rng(0), needs, BLANK), 0

    def add(self, step, robot=0):
        self.steps += step.is_transition
        self.sampler.add(robot, step, self.steps)

    def episode(self, number, steps, updates=0, **ending):
        for index in range(steps + 1):
            fields = {
                "behaviour": replace(BLANK, updates=updates),
                **(ending if index == steps else {}),
            }
            self.add(make_step(SPEC, number, index, fill=index, **fields))

    def drain(self):
        drawn = []
        while self.sampler.is_batch_due:
            drawn.append(self.sampler.draw())
        return list(filter(None, drawn))

    def usable(self, updates):
        return [
            self.sampler.drop_stale(each.map(torch.from_numpy), updates) for each in self.drain()
        ]


@given(
    st.integers(0, 2**32), st.integers(1, 4), st.sampled_from([None, 1, 3, 8]), st.integers(1, 2)
)
def test_every_step_comes_once_with_its_own_reading_and_successor(seed, robots, length, stack):
    rng, harness = (
        np.random.default_rng(seed),
        SamplerHarness(stack=stack, batch_size=10, segment_steps=length),
    )
    last, episodes, before, found = {}, [0] * robots, {}, []
    for stamp in range(1, 200):
        robot, ends = rng.integers(robots), rng.random() < 0.15
        if robot not in last:
            episodes[robot] += 1
        index, previous = last.pop(robot, (0, None))
        if index:
            before[stamp] = previous
        drawn = replace(BLANK, sample=np.array([stamp]), log_prob=-stamp) if stamp % 5 else None
        fields = {"applied": np.array([stamp]), "reward": stamp, "behaviour": drawn}
        ending = {"terminated" if stamp % 2 else "truncated": ends}
        harness.add(make_step(SPEC, episodes[robot], index, stamp, **fields, **ending), robot)
        if not ends:
            last[robot] = (index + 1, stamp)
        else:
            before[-stamp] = None
        for batch in harness.drain():
            stamps = batch.seen.state[:, 0].astype(int)
            assert not batch.moved[-1] and not (batch.drawn & ~batch.moved).any()
            assert np.diff(np.flatnonzero(~batch.moved), prepend=-1).max() <= (length or 10) + 1
            for row in np.flatnonzero(batch.moved):
                found.append(after := stamps[row + 1])
                assert before[after] == stamps[row] == batch.seen.frames[0][row, -1, 0, 0, 0]
                assert batch.reward[row] == batch.action[row, 0] == after
                assert batch.ending[row] == (-after in before)
                assert batch.continues[row] == (not (-after in before and after % 2))
                assert batch.drawn[row] == bool(after % 5)
                assert batch.sample[row, 0] == -batch.log_prob[row] == after * batch.drawn[row]
    assert len(set(found)) == len(found) > harness.steps - 10 - robots * (length or 0)


def test_a_lost_step_cuts_the_segment():
    harness = SamplerHarness(batch_size=5)
    for index in (0, 1, 2, 4, 5, 6):
        harness.add(make_step(SPEC, 1, index, fill=index))
    [batch] = harness.drain()
    assert batch.seen.state[:, 0].tolist() == [0, 1, 2, 4, 5, 6]
    assert batch.moved.tolist() == [True, True, False] * 2


def test_the_warm_up_is_a_round_of_its_own_that_is_not_trained_on():
    harness = SamplerHarness(batch_size=10, warmup_steps=4)
    assert [harness.sampler.round_end(steps) for steps in (0, 3, 4, 13, 14)] == [4, 4, 14, 14, 24]
    harness.episode(1, 14)
    assert [batch.seen.state[0, 0] for batch in harness.drain()] == [4]


def test_stale_steps_are_dropped_and_reported():
    harness = SamplerHarness(batch_size=10, max_lag=2)
    harness.episode(1, 4, updates=2)
    harness.episode(2, 6, updates=3)
    [batch] = harness.usable(updates=5)
    assert batch.updates[batch.drawn].tolist() == [3] * 6
    assert harness.sampler.report() == {"lag": 2.4, "dropped_share": 0.4}
    harness.episode(3, 10, updates=1)
    assert harness.usable(updates=5) == [None] and harness.sampler.report()["dropped_share"] == 0.7


def test_the_queue_keeps_the_newest_rounds_and_counts_the_rest():
    harness = SamplerHarness(batch_size=10)
    harness.episode(1, 100)
    assert [batch.seen.state[0, 0] for batch in harness.usable(0)] == [60, 70, 80, 90]
    assert harness.sampler.report()["dropped_share"] == 0.6


def test_replayed_segments_are_never_overwritten_ones():
    harness = SamplerHarness(
        size=50, stack=3, batch_size=10, segment_steps=5, replay_ratio=3, replay_size=50
    )
    replayed = []
    for index in range(201):
        harness.add(make_step(SPEC, 1, index, fill=index))
        replayed += [(index, each) for each in harness.drain() if isinstance(each, ReplayedRollout)]
    assert len(replayed) == 60
    for index, batch in replayed[15:]:
        stamps = batch.seen.state[:, 0]
        assert (np.diff(stamps)[batch.moved[:-1]] == 1).all() and stamps.min() > index - 50
        assert (batch.seen.frames[0][:, 0, 0, 0, 0] == stamps - 2).all()


def test_after_a_resume_only_what_was_not_learned_from_is_new():
    harness = SamplerHarness(batch_size=10)
    for number, (steps, updates) in enumerate([(10, 6), (10, 7), (4, 7)]):
        harness.episode(number, steps, updates)
    harness.sampler.resume(updates=7)
    harness.episode(9, 6, updates=7)
    assert [batch.updates[batch.drawn].tolist() for batch in harness.drain()] == [[7] * 10] * 2


@pytest.mark.parametrize(
    ("change", "is_used"),
    [
        ({}, True),
        ({"log_prob": np.nan}, False),
        ({"sample": np.float32([0])}, False),
        ({"distribution": np.zeros(4, np.float32)}, False),
        ({"memory": np.zeros(4, np.float32)}, False),
    ],
)
def test_a_behaviour_that_makes_no_sense_is_left_out_and_its_step_kept(change, is_used):
    harness, behaviour = (
        SamplerHarness(batch_size=2),
        codec.encode_behaviour(replace(BLANK, updates=8, **change)),
    )
    for index in range(3):
        record = Record(step=codec.encode_step(make_step(SPEC, 1, index)), behaviour=behaviour)
        harness.add(codec.decode_record(SPEC, record))
    [batch] = harness.drain()
    assert batch.moved[0] and batch.drawn[0] == is_used and batch.updates[0] == 8 * is_used


def test_a_server_can_hold_weights_back():
    slot, driving, spec = PolicySlot(lag=2), [], replace(SPEC, action=Box([0], [1]))
    for version in range(5):
        slot.offer(slot.build(make_checkpoint(spec, version=version), "", b""))
        driving.append(slot.current.manifest.policy_version)
    assert driving == [0, 0, 0, 1, 2] and slot.follow().manifest.policy_version == 2
