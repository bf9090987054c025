"""What every algorithm is held to."""

import copy
import json
import os
from functools import cache

import numpy as np
import pytest
import torch
from practice import CPU, Practice, mean_return, open_robot, play
from support import status, wait_for
from test_devices import CUDA, ON_GPU

from robolearn.algos.registry import BUILT_IN, configure, find_algorithm
from robolearn.core.errors import InputError
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.policy_store import resolve
from robolearn.data.run import Run
from robolearn.nets.network import load_tensors
from robolearn.policy.loading import load_policy
from robolearn.telemetry.events import Tail

SMALL = {"warmup_steps": 100, "width": 32, "discount": 0.3}
REPLAYING = SMALL | {"batch_size": 32, "updates_per_step": 0.5, "actor_rate": 3e-3}
ROUNDS = SMALL | {"rollout_steps": 100, "actor_rate": 3e-3}
DRAWING = ROUNDS | {"rollout_steps": 20, "warmup_steps": 40, "discount": 0.99}
DRAWING |= {"discriminator_updates": 0.2}
# For each algorithm: a task that it learns to a return above -1, in so many steps, and how.
TINY = {
    "sac-rad": ("Aim", 500, REPLAYING | {"n_step": 1}),
    "ddpg": ("Aim", 500, REPLAYING),
    "ppo": ("Aim", 1200, ROUNDS),
    "dppo": ("Aim", 1200, ROUNDS | {"target_kl": 0.05, "policy_steps": 10}),
    "trpo": ("Aim", 1200, SMALL | {"rollout_steps": 100, "target_kl": 0.05}),
    "a3c": ("Aim", 4000, ROUNDS | {"rollout_steps": 40, "actor_rate": 1.5e-3}),
    "acer": ("Pick", 1200, ROUNDS | {"rollout_steps": 40}),
    "spiral": ("Stamp", 1200, DRAWING),
}
ON_POLICY = ["ppo", "dppo", "trpo", "a3c"]
each_algorithm = pytest.mark.parametrize("algo", BUILT_IN)
slow = pytest.mark.slow


def practise(algo, robot=None, steps=None, **more):
    usual_robot, usual_steps, tuning = TINY[algo]
    practice = Practice(algo, f"robots:{robot or usual_robot}", **tuning | more)
    return practice.train(steps or usual_steps)


trained = cache(practise)


def earns(practice):
    return mean_return(practice.robot, practice.policy())


def actions(practice, policy, rng=None):
    return [step.applied for step in play(practice.robot, lambda: policy, rng, seed=5)]


@each_algorithm
def test_it_learns_a_tiny_task(algo):
    assert earns(trained(algo)) > -1


@slow
@pytest.mark.parametrize("robot", ["Pick", "PickTwo"])
@pytest.mark.parametrize("algo", ON_POLICY)
def test_it_learns_choices(algo, robot):
    assert earns(practise(algo, robot, 2 * TINY[algo][1])) > -1


@slow
@pytest.mark.parametrize("algo", [*ON_POLICY, "acer", "spiral"])
def test_it_learns_with_weights_held_two_versions_back(algo):
    practice = practise(algo, steps=2 * TINY[algo][1], lag=2)
    assert earns(practice) > -1 and practice.feed.report()["lag"] >= 1
    assert practice.metrics["effective_sample_share"] <= 1


@slow
@pytest.mark.parametrize("algo", ["ddpg", *ON_POLICY, "acer"])
def test_it_learns_from_pixels(algo):
    robot = "Dot" if algo == "ddpg" else "SeenPick"
    gentler = {"actor_rate": 1e-3} if algo == "dppo" else {}
    practice = practise(algo, robot, 2 * TINY[algo][1], frame_stack=1, channels=8, **gentler)
    assert earns(practice) > -1.5


@each_algorithm
@pytest.mark.parametrize("seed", [None, 3], ids=["likeliest", "exploring"])
def test_it_acts_the_same_after_saving_and_loading(tmp_path, algo, seed):
    practice = trained(algo)
    practice.checkpoint().save(tmp_path / "saved")
    loaded = load_policy(Checkpoint.load(tmp_path / "saved"), "saved")
    found = [
        actions(practice, policy, seed and np.random.default_rng(seed))
        for policy in (practice.policy(), loaded)
    ]
    np.testing.assert_equal(*found)


@each_algorithm
def test_a_checkpoint_is_all_it_takes_to_go_on(algo):
    practice = trained(algo)
    saved = Checkpoint.from_bytes(bytes(practice.checkpoint().to_bytes()), "saved")
    heir = find_algorithm(algo)(practice.robot.spec, practice.agent.config, CPU)
    load_tensors(heir, dict(saved.tensors))
    heir.updates, original = saved.manifest.updates, copy.deepcopy(practice.agent)
    for agent in (original, heir):
        torch.manual_seed(1)
        agent.update(practice.batch)
    torch.testing.assert_close(heir.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert any(
        (heir.state_dict()[name].numpy() != old).any() for name, old in saved.tensors.items()
    )


@each_algorithm
@pytest.mark.parametrize("frozen", ["actor", "critic"])
def test_either_network_freezes_while_the_other_learns(algo, frozen):
    practice = trained(algo)
    agent = copy.deepcopy(practice.agent)
    agent.config = agent.config.model_copy(update={f"freeze_{frozen}": True})
    before = copy.deepcopy(agent.state_dict())
    agent.observe(practice.send(practice.feed.replay.newest(20)))
    agent.update(practice.batch)
    changed = {name for name, now in agent.state_dict().items() if not now.equal(before[name])}
    actor = "policy." if frozen == "actor" else "policy.actor."
    assert any(name.startswith(actor) for name in changed) == (frozen == "critic")
    assert any(name.startswith(("critic.", "critics.")) for name in changed) == (frozen == "actor")


@each_algorithm
def test_the_state_is_normalised_by_every_reading_once(algo):
    practice = practise(algo, steps=200)
    state = practice.agent.policy.normaliser.state
    seen = practice.feed.replay.readings(np.arange(int(state.moments.count))).state
    assert len(seen) > practice.steps - 100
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
    assert earns(practise(algo, device=device)) > -1


@slow
@each_algorithm
def test_two_robots_train_it_through_the_services_and_it_resumes_and_hot_loads(
    processes, tmp_path, cli, algo
):
    (robot, steps, tuning), run = TINY[algo], tmp_path / "run"
    robot_flags = ("--robot", f"robots:{robot}", "--pace", "lockstep")
    more = ("--robots", 2, "--steps", 2 * steps, "--seed", 0)
    tuned = os.environ | {"ROBOLEARN_SETTINGS": json.dumps(tuning)}
    processes.run("train", run, "--algo", algo, *robot_flags, *more, env=tuned)
    first, saved = status(run), resolve(str(run))
    assert json.loads(cli("eval", run, *robot_flags, "--json")[1])["mean_return"] > -1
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
