"""What every algorithm must do."""

import copy
import json

import numpy as np
import pytest
import torch
from learners import (
    CUDA,
    ON_GPU,
    ON_POLICY,
    TINY,
    evaluation_return,
    tiny_trainer,
    train_tiny,
    trained,
)
from lockstep import CPU, open_robot, run_episode
from support import status, wait_for
from torch import nn

from robolearn.algos.registry import BUILT_IN, configure, find_algorithm
from robolearn.core.errors import InputError
from robolearn.data.batch import Rollout
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.policy_store import resolve
from robolearn.data.run import Run
from robolearn.nets import network
from robolearn.nets.network import load_tensors
from robolearn.policy.loading import load_policy
from robolearn.telemetry.events import Tail

each_algorithm = pytest.mark.parametrize("algo", BUILT_IN)
slow = pytest.mark.slow


def actions(trainer, policy, rng=None):
    return [step.applied for step in run_episode(trainer.robot, lambda: policy, rng, seed=5)]


def learns(trainer, goal):
    """Train until the policy's return is above `goal`, for at most twice the usual steps."""
    usual = TINY[trainer.algo][1]
    budgets = (usual // 2, usual, 2 * usual)
    return any(evaluation_return(trainer.train(steps)) > goal for steps in budgets)


@each_algorithm
def test_it_learns_a_tiny_task(algo):
    assert evaluation_return(trained(algo)) > -1


@slow
@pytest.mark.parametrize("robot", ["Pick", "PickTwo"])
@pytest.mark.parametrize("algo", ON_POLICY)
def test_it_learns_choices(algo, robot):
    assert learns(tiny_trainer(algo, robot), -1)


@slow
@pytest.mark.parametrize("algo", [*ON_POLICY, "acer", "spiral"])
def test_it_learns_with_weights_held_two_versions_back(algo):
    trainer = tiny_trainer(algo, lag=2)
    assert learns(trainer, -1) and trainer.sampler.report()["lag"] >= 1
    assert trainer.metrics["effective_sample_share"] <= 1


@slow
@pytest.mark.parametrize("algo", ["ddpg", *ON_POLICY, "acer"])
def test_it_learns_from_pixels(algo):
    robot = "Dot" if algo == "ddpg" else "SeenPick"
    gentler = {"actor_rate": 1e-3} if algo == "dppo" else {}
    assert learns(tiny_trainer(algo, robot, frame_stack=1, channels=8, **gentler), -1.5)


@each_algorithm
@pytest.mark.parametrize("seed", [None, 3], ids=["likeliest", "exploring"])
def test_it_acts_the_same_after_saving_and_loading(tmp_path, algo, seed):
    trainer = trained(algo)
    trainer.checkpoint().save(tmp_path / "saved")
    loaded = load_policy(Checkpoint.load(tmp_path / "saved"), "saved")
    found = [
        actions(trainer, policy, seed and np.random.default_rng(seed))
        for policy in (trainer.policy(), loaded)
    ]
    np.testing.assert_equal(*found)


@each_algorithm
def test_a_checkpoint_is_all_it_takes_to_go_on(algo):
    trainer = trained(algo)
    saved = Checkpoint.from_bytes(bytes(trainer.checkpoint().to_bytes()), "saved")
    resumed = find_algorithm(algo)(trainer.robot.spec, trainer.agent.config, CPU)
    load_tensors(resumed, dict(saved.tensors))
    resumed.updates, original = saved.manifest.updates, copy.deepcopy(trainer.agent)
    for agent in (original, resumed):
        torch.manual_seed(1)
        agent.update(trainer.batch)
    torch.testing.assert_close(resumed.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert any(
        (resumed.state_dict()[name].numpy() != old).any() for name, old in saved.tensors.items()
    )


@each_algorithm
@pytest.mark.parametrize("frozen", ["actor", "critic"])
def test_either_network_freezes_while_the_other_learns(algo, frozen):
    trainer = trained(algo)
    agent = copy.deepcopy(trainer.agent)
    agent.config = agent.config.model_copy(update={f"freeze_{frozen}": True})
    before = copy.deepcopy(agent.state_dict())
    agent.observe(trainer.send(trainer.sampler.replay.newest(20)))
    agent.update(trainer.batch)
    changed = {name for name, now in agent.state_dict().items() if not now.equal(before[name])}
    actor = "policy." if frozen == "actor" else "policy.actor."
    assert any(name.startswith(actor) for name in changed) == (frozen == "critic")
    assert any(name.startswith(("critic.", "critics.")) for name in changed) == (frozen == "actor")


class UnusualEncoder(nn.Module):
    """Has the layers and buffers that a user's encoder may have and no built-in one does."""

    size = 8

    def __init__(self, preprocessor, settings):
        super().__init__()
        self.embed = nn.Linear(preprocessor.state_size + 4 * len(preprocessor.cameras), 8)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1, batch_first=True)
        self.norm, self.unused = nn.BatchNorm1d(8), nn.Linear(2, 2)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.register_buffer("order", torch.arange(8).flip(0))
        nn.init.constant_(self.embed.bias, 0.25)

    def initialise(self):
        raise AssertionError("a user's method is not robolearn's to call")

    def forward(self, pictures, state, learning=False):
        self.train(learning)
        pixels = [picture.pixels.flatten(1)[:, :4] / 255 for picture in pictures]
        tokens = self.embed(torch.cat([*pixels, state], 1)).unflatten(1, (2, 4))
        return self.norm(self.frozen(self.attention(tokens).flatten(1)))[:, self.order]


@each_algorithm
def test_it_trains_an_encoder_with_unusual_layers(monkeypatch, algo):
    trainer = trained(algo)
    monkeypatch.setattr(network, "Encoder", UnusualEncoder)
    config = trainer.agent.config.model_copy(update={"encoder_tau": 0.5})
    agent = find_algorithm(algo)(trainer.robot.spec, config, CPU)
    copies = [module for module in agent.modules() if isinstance(module, UnusualEncoder)]
    assert all((each.embed.bias == 0.25).all() for each in copies)
    before = copy.deepcopy(agent.policy.encoder.state_dict())
    agent.observe(trainer.send(trainer.sampler.replay.newest(100)))
    batch = trainer.batch
    if isinstance(batch, Rollout):  # as new, since replayed ones leave running statistics alone
        batch = Rollout(**vars(batch))
    for _ in range(2):
        assert all(value.isfinite() for value in agent.update(batch).values())
    after = agent.policy.encoder.state_dict()
    changed = {name for name, old in before.items() if not old.equal(after[name])}
    assert {"embed.weight", "attention.linear1.weight", "norm.running_mean"} <= changed
    assert not any(name.startswith(("frozen", "order")) for name in changed)
    assert all(each.norm.num_batches_tracked > 0 for each in copies)


@each_algorithm
def test_the_state_is_normalised_by_every_reading_once(algo):
    trainer = train_tiny(algo, steps=200)
    state = trainer.agent.policy.normaliser.state
    seen = trainer.sampler.replay.readings(np.arange(int(state.moments.count))).state
    assert len(seen) > trainer.steps - 100
    assert state.mean.numpy() == pytest.approx(seen.mean(0, np.float64), rel=1e-5)


@pytest.mark.parametrize(
    ("algo", "robot", "fitting"),
    [
        ("ddpg", "gym:CartPole-v1", "ppo, dppo, trpo, a3c, acer"),
        ("spiral", "gym:CartPole-v1", "ppo, dppo, trpo, a3c, acer"),
        ("acer", "gym:Pendulum-v1", "sac-rad, ddpg, ppo, dppo, trpo, a3c"),
        ("acer", "sim-draw", "ppo, dppo, trpo, a3c, spiral"),
    ],
)
def test_one_that_does_not_fit_names_those_that_do(algo, robot, fitting):
    with pytest.raises(InputError, match=f"{algo} needs .* fits it: {fitting}.$"):
        configure(algo, open_robot(robot).spec, CPU, None, {})


@each_algorithm
@pytest.mark.parametrize("device", [pytest.param(CUDA, marks=ON_GPU)], ids=str)
def test_it_learns_on_a_gpu(algo, device):
    assert evaluation_return(train_tiny(algo, device=device)) > -1


@slow
@each_algorithm
def test_two_robots_train_it_through_the_services_and_it_resumes_and_hot_loads(
    processes, train_here, tmp_path, cli, algo
):
    (robot, steps, tuning), run = TINY[algo], tmp_path / "run"
    robot_flags = ("--robot", f"robots:{robot}", "--pace", "lockstep")
    more = ("--robots", 2, "--steps", 2 * steps, "--seed", 0, "--threads", 1)  # and on any core
    tuned = [f"--{key.replace('_', '-')}={value}" for key, value in tuning.items()]
    train_here(run, "--algo", algo, *robot_flags, *more, *tuned)
    first, saved = status(run), resolve(str(run))
    # The robots' steps interleave differently in each run. The best blind policy earns -2.4.
    assert json.loads(cli("eval", run, *robot_flags, "--json")[1])["mean_return"] > -1.5
    assert first["stored_steps"] == 2 * steps
    assert (first["dropped_share"] is None) == (algo in ("sac-rad", "ddpg"))
    assert (first["dropped_share"] or 0) < 0.05
    assert cli("policy", "save", saved, "kept")[0] == 0

    training = processes.start("train", run, "--resume")
    assert training.says(f"resumed from step {2 * steps} and update {first['updates']}")
    wait_for(lambda: status(run)["updates"] > first["updates"])
    assert cli("policy", "load", run, "kept")[0] == 0
    pinned = status(run)
    assert pinned["pinned"] and pinned["policy_version"] == first["policy_version"]
    wait_for(lambda: status(run)["steps"] > pinned["steps"] + 300)
    assert cli("policy", "follow", run)[0] == 0
    assert status(run)["policy_version"] > first["policy_version"]
    training.interrupt()
    assert any(event["kind"] == "update" for event in Tail(Run(run).events).events())
