import copy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from agents import ACTION, BOTH, CPU, STATE, agent_for, fresh, tensors
from plain_sac import PlainSac

from robolearn import Image, Spec
from robolearn.algos.registry import configure
from robolearn.algos.sac_rad import SacRad, SacRadConfig
from robolearn.data.checkpoint import Checkpoint, Manifest, under
from robolearn.learn.trainer import restore
from robolearn.nets.encoders import Keypoints
from robolearn.nets.mlp import MlpEnsemble
from robolearn.nets.settings import PolicySettings
from robolearn.robot.simulators import Reach

GOLDEN = Path(__file__).parents[1] / "golden"


def test_terminal_rewards_are_learned():
    agent = agent_for(Spec({"q": STATE}, ACTION, 0.1))
    batch = replace(tensors(agent, 0), reward=torch.ones(16), discount=torch.zeros(16))
    assert [agent.update(batch) for _ in range(100)][-1]["value"].item() == pytest.approx(
        1, abs=0.02
    )


@pytest.mark.parametrize(
    ("spec", "preset", "tuning"),
    [
        (BOTH, "paper", {}),
        (BOTH, None, {"encoder": "keypoints", "frame_stack": 2}),
        (Spec({"eye": Image(24, 24)}, ACTION, 0.1), None, {"encoder": "keypoints"}),
        (Spec({"q": STATE}, ACTION, 0.1), None, {}),
        (Spec({"q": STATE}, ACTION, 0.1), "paper", {}),
    ],
    ids=["paper", "keypoints", "pixels", "state", "paper-state"],
)
def test_the_optimised_update_matches_the_reference_implementation(spec, preset, tuning):
    agent = agent_for(spec, preset, **tuning)
    seen = fresh(agent)
    agent.observe(seen)
    plain, start = PlainSac(agent, seen), copy.deepcopy(agent.state_dict())
    for step in range(4):
        torch.manual_seed(step)
        tuned = agent.update(tensors(agent, step))
        torch.manual_seed(step)
        for name, value in plain.update(tensors(agent, step)).items():
            assert tuned[name].item() == pytest.approx(value, rel=2e-3, abs=1e-4), (step, name)
    # Adam turns rounding noise in a gradient of zero into a full step, so compare whole changes.
    for part, expected in plain.weights().items():
        before, after, expected = (
            torch.cat([source[name].flatten() for name in expected])
            for source in (start, agent.state_dict(), expected)
        )
        assert (after - expected).norm() < 0.02 * (expected - before).norm(), part


@pytest.mark.parametrize(("preset", "encodings"), [("paper", 3), (None, 2)])
def test_images_are_encoded_no_more_often_than_needed(monkeypatch, preset, encodings):
    agent = agent_for(Spec({"eye": Image(40, 40)}, ACTION, 0.1), preset, encoder="keypoints")
    calls, forward = [], Keypoints.forward
    monkeypatch.setattr(Keypoints, "forward", lambda *args: (calls.append(1), forward(*args))[1])
    assert "actor_loss" in agent.update(tensors(agent, 0))
    assert len(calls) == encodings


def test_the_units_of_rewards_do_not_matter():
    losses = []
    for unit in (1, 1000):
        agent = agent_for(BOTH)
        seen, batch = fresh(agent), tensors(agent, 0)
        agent.observe(replace(seen, rewards=unit * seen.rewards))
        losses.append(agent.update(batch.with_reward(unit * batch.reward))["critic_loss"].item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


@pytest.mark.parametrize(("reward", "value"), [(0.0, 0), (0.01, 10), (-5.0, -10)])
def test_a_reward_that_never_varies_gets_a_sane_scale(reward, value):
    agent = agent_for(Spec({"q": STATE}, ACTION, 0.1))
    rewards = torch.full([16], reward)
    agent.observe(replace(fresh(agent), rewards=rewards))
    batch = replace(tensors(agent, 0), reward=rewards, discount=torch.zeros(16))
    assert agent.update(batch)["critic_loss"] ** 0.5 == pytest.approx(abs(value) * 2**0.5, abs=0.5)


def test_the_state_dict_is_all_it_takes_to_go_on():
    agent, heir = agent_for(BOTH, "paper"), agent_for(BOTH, "paper")
    agent.observe(fresh(agent))
    for step in range(3):
        agent.update(tensors(agent, step))
    heir.load_state_dict(agent.state_dict())
    heir.updates = agent.updates
    for each in (agent, heir):
        torch.manual_seed(1)
        each.update(tensors(agent, 3))
        each.update(tensors(agent, 4))
    torch.testing.assert_close(heir.state_dict(), agent.state_dict(), rtol=0, atol=0)


def test_the_paper_preset_is_the_published_network_whatever_the_defaults():
    config = configure("sac-rad", Reach.spec, CPU, "paper", {})
    assert config == configure("sac-rad", Reach.spec, torch.device("cuda"), "paper", {})
    unset = set(SacRadConfig.model_fields) - config.model_fields_set
    reward_model = {"reward", "reward_camera", "target_camera", "targets", "conditioned"}
    reward_model |= {"discriminator_rate", "discriminator_updates", "discriminator_replay"}
    reward_model |= {"gradient_penalty"}
    unused = {"reward_maps", "landmarks", "cached_updates", "cached_batch_size", "model_rate"}
    unused |= {"reward_lookahead"}
    assert unset == {*reward_model, "freeze_actor", "freeze_critic", "pretrained", *unused}
    assert (config.batch_size, config.n_step, config.warmup_steps) == (128, 1, 1000)
    policy = SacRad(Reach.spec, config, CPU).policy
    assert policy.preprocessor.cameras["image"].shape == (90, 160, 3)
    shapes = [tuple(layer.weight.shape) for layer in policy.encoder.cameras[0].convolutions]
    assert shapes == [(32, 9, 3, 3), *[(32, 32, 3, 3)] * 3]
    assert [tuple(w.shape[1:]) for w in policy.actor.layers.weights] == [
        (74, 1024),
        (1024, 1024),
        (1024, 10),
    ]


@pytest.mark.parametrize(
    ("tuning", "encoder"),
    [
        ({}, "heatmaps"),
        ({"channels": 8}, "heatmaps"),
        ({"encoder": "keypoints"}, "keypoints"),
        ({"keypoints": "softmax"}, "keypoints"),
        ({"strides": [2]}, "keypoints"),
        ({"encoder": "mine:Encoder"}, "mine:Encoder"),
    ],
)
def test_the_recipe_applies_only_to_its_own_encoder(tuning, encoder):
    config = configure("sac-rad", Reach.spec, CPU, None, tuning)
    assert config.encoder == encoder
    assert bool(config.model_horizon) == (config.crop == 0) == (encoder == "heatmaps")


def test_a_resumed_run_keeps_its_recipe():
    config = configure("sac-rad", Reach.spec, torch.device("cuda"), None, {})
    manifest = Manifest(Reach.spec, "sac-rad", config.model_dump(mode="json"), {})
    assert configure("sac-rad", Reach.spec, CPU, None, {}, manifest) == config


@pytest.mark.parametrize(("updates", "steps"), [(0, 840), (1000, 420), (3000, 210), (10**6, 105)])
def test_the_encoder_takes_ever_fewer_steps(updates, steps):
    agent, taken = agent_for(BOTH, encoder_slowdown=1000), 0
    for agent.updates in range(updates, updates + 840):
        taken += agent.plan().update_encoder
    assert taken == steps


@pytest.mark.parametrize(("pessimism", "value"), [(0, 3), (0.5, 2), (1, 1)])
def test_pessimism_runs_from_the_mean_of_the_critics_to_the_lower(pessimism, value):
    agent = agent_for(BOTH, pessimism=pessimism)
    assert agent._value(lambda *_: torch.tensor([[5.0], [1.0]]), None, None) == value


@pytest.mark.parametrize(("period", "discount"), [(0.001, 0.99), (0.08, 0.96), (60, 0.9)])
def test_without_a_state_the_discount_follows_the_period(period, discount):
    spec = Spec({"eye": Image(8, 8)}, ACTION, period)
    assert configure("sac-rad", spec, CPU, None, {}).discount == discount


def test_the_temperature_never_passes_its_cap():
    agent = agent_for(BOTH, target_entropy=0.69, temperature_rate=1.0, temperature_cap=0.3)
    temperatures = [agent.update(tensors(agent, step))["temperature"] for step in range(4)]
    assert max(temperatures).item() == pytest.approx(0.3)


@pytest.mark.parametrize("state", [{"q": STATE}, {}], ids=["joints", "landmarks"])
@pytest.mark.parametrize("image", [Image(1, 1), Image(3, 2, 1), Image(9, 30)], ids=str)
def test_any_camera_trains_to_finite_weights(image, state):
    agent = agent_for(Spec({"eye": image, **state}, ACTION, 0.1), batch_size=2)
    agent.observe(fresh(agent))
    agent.update(tensors(agent, 0))
    assert all(tensor.isfinite().all() for tensor in agent.state_dict().values())


def test_a_forecast_of_the_first_release_is_folded_into_the_critics():
    saved = Checkpoint.load(GOLDEN / "run-1/checkpoints/step-000000025.safetensors")
    spec, old = saved.manifest.spec, {k: torch.tensor(t) for k, t in saved.tensors.items()}
    agent = SacRad(spec, configure("sac-rad", spec, CPU, None, {}, saved.manifest), CPU)
    restore(agent, saved)
    size, actions = agent.policy.encoder.size, spec.action.shape[0]
    forecast = MlpEnsemble(1, size + actions, size, PolicySettings(width=64))
    forecast.load_state_dict(under("forecast.layers.", old))
    critics = MlpEnsemble(2, 2 * size + actions, 1, agent.config)
    critics.load_state_dict(under("critics.layers.", old))
    features, action = 0.5 * torch.randn(500, size), 0.5 * torch.randn(500, actions)
    change = forecast(torch.cat([features, 4 * action], 1))[0]
    before = critics(torch.cat([features, change, action], 1))[..., 0]
    without = critics(torch.cat([features, 0 * change, action], 1))[..., 0]
    error = (agent.critics(features, action) - before).norm()
    assert error < 0.1 * before.norm() and error < 0.7 * (without - before).norm()
