"""The update loop's duties besides updating: pacing, publishing, and surviving divergence."""

from contextlib import closing

import numpy as np
import pytest
import torch
from learners import LearnerHarness
from robots import Counter
from support import make_step, wait_for

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.process import Shutdown
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.data.run import Run
from robolearn.learn import replay
from robolearn.telemetry.events import EventWriter, Tail

SPEC = Counter.spec


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize(
    ("schedule", "ratio", "updates"),
    [("free", 0.1, 5), ("free", 3, 150), ("paired", 3, 50), ("inline", 3, 50)],
)
def test_updates_stop_at_the_update_to_data_ratio(tmp_path, lockstep, schedule, ratio, updates):
    harness, shutdown = LearnerHarness(tmp_path, schedule, updates_per_step=ratio), Shutdown()
    harness.prefetcher.set_lockstep(lockstep)
    threads = [
        shutdown.spawn(harness.prefetcher.run, shutdown),
        shutdown.spawn(harness.trainer.run, harness.prefetcher, shutdown),
    ]
    for index in range(61):
        harness.prefetcher.deliver(0, make_step(SPEC, index=index))
    wait_for(lambda: harness.prefetcher.steps == 60 and harness.prefetcher.is_idle)
    wait_for(lambda: harness.published.manifest.updates == updates)
    shutdown.request()
    for thread in threads:
        thread.join()
    assert harness.agent.updates == updates


def test_a_published_policy_never_changes_and_holds_only_the_policy(tmp_path):
    harness = LearnerHarness(tmp_path)
    first = harness.trainer.publisher.newest
    before = {name: tensor.copy() for name, tensor in first.policy.tensors.items()}
    harness.update()
    harness.trainer.publish()
    np.testing.assert_equal(first.policy.tensors, before)
    assert harness.published.manifest.policy_version == first.version + 1
    assert all(name.startswith("policy.") for name in harness.published.tensors)


def test_a_restarted_learner_numbers_on_from_what_the_server_has_seen(tmp_path):
    harness = LearnerHarness(tmp_path)
    for seen, version in ((0, 0), (40, 41), (41, 41)):
        harness.trainer.publisher.number_above(seen)
        assert harness.published.manifest.policy_version == version


def test_a_diverged_learner_goes_back_instead_of_publishing_and_in_the_end_gives_up(tmp_path):
    harness = LearnerHarness(tmp_path)
    harness.update()
    harness.trainer.finish()
    good = Checkpoint.load(harness.run.newest_checkpoint())
    for _ in range(5):
        harness.update(reward=3e38)
        harness.trainer.publish()
        np.testing.assert_equal(harness.published.policy_tensors, good.policy_tensors)
        assert harness.agent.updates == 1
    harness.update(reward=3e38)
    with pytest.raises(RobolearnError, match="diverged 6 times"):
        harness.trainer.save()
    np.testing.assert_equal(Checkpoint.load(harness.run.newest_checkpoint()).tensors, good.tensors)


def test_a_metric_named_after_a_tensor_does_not_take_its_place(tmp_path):
    harness = LearnerHarness(tmp_path)
    state = {name: tensor.numpy() for name, tensor in harness.agent.state_dict().items()}
    harness.agent.learn = lambda batch, plan: {name: torch.tensor(7.0) for name in state}
    harness.update()
    harness.trainer.finish()
    saved = Checkpoint.load(harness.run.newest_checkpoint()).tensors
    np.testing.assert_equal(saved, {**state, "random_state": saved["random_state"]})


def test_the_output_queue_drops_instead_of_blocking(tmp_path):
    release = Shutdown()

    class Slow:
        def __float__(self):
            wait_for(lambda: release.requested)
            return float("nan")

    with closing(EventWriter(tmp_path / "events")) as events:
        for _ in range(5000):
            events.emit("update", loss=Slow())
        release.request()
    written = Tail(tmp_path / "events").events()
    assert events.dropped > 0 and len(written) + events.dropped == 5000
    assert written[0]["loss"] is None


def test_a_default_replay_shrinks_to_fit_and_a_chosen_one_is_refused(tmp_path, monkeypatch):
    agent = LearnerHarness(tmp_path).agent
    arguments = (Run(tmp_path), agent.policy.preprocessor, agent.needs)
    monkeypatch.setattr(
        replay, "memory_bytes", lambda: 4000 * ReplayBuffer.row_bytes(agent.policy.preprocessor)
    )
    assert replay.fit_replay(*arguments, log_bytes=10**9, chosen=False) == 3000
    with pytest.raises(InputError, match=r"100,000 steps.*of memory"):
        replay.fit_replay(*arguments, log_bytes=10**9, chosen=True)
    with pytest.raises(InputError, match="--log-gb"):
        replay.fit_replay(*arguments, log_bytes=1000, chosen=False)
