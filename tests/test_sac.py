import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from plain_sac import PlainSac

from robolearn import Box, Image, Spec
from robolearn.algos.recipe import configure
from robolearn.algos.sac_rad import SacRad, SacRadConfig, soft_target
from robolearn.data.replay import Batch
from robolearn.data.view import Inputs
from robolearn.learn.device import Transfer
from robolearn.nets.encoder import Keypoints
from robolearn.robot.sim.arm import Reach

CPU = torch.device("cpu")
ACTION, STATE = Box([-1, -1], [1, 1]), Box([0] * 3, [1] * 3)
BOTH = Spec({"eye": Image(40, 48), "grey": Image(20, 20, 1), "q": STATE}, ACTION, 0.1)
SMALL = {"width": 32, "channels": 6, "batch_size": 16}


def agent_for(spec, preset=None, device=CPU, **tuning):
    torch.manual_seed(0)
    return SacRad(spec, configure("sac-rad", spec, CPU, preset, SMALL | tuning), device)


def random_batch(agent, seed):
    rng, view, size = np.random.default_rng(seed), agent.policy.view, agent.needs.batch_size

    def inputs():
        shapes = [(size, view.frame_stack, *image.shape) for image in view.cameras.values()]
        frames = tuple(rng.integers(0, 256, shape, np.uint8) for shape in shapes)
        return Inputs(frames, rng.normal(50, 20, (size, view.state_size)).astype(np.float32))

    action, reward = rng.uniform(-1, 1, (size, 2)), rng.normal(size=size)
    discount = 0.99 * (rng.random(size) > 0.2)
    return Batch(inputs(), *map(np.float32, (action, reward, discount)), inputs())


def tensors(agent, seed):
    return random_batch(agent, seed).map(torch.from_numpy)


@pytest.mark.parametrize(("discount", "expected"), [(0.99, 3.079), (0.0, 1.0)])
def test_the_target(discount, expected):
    batch = Batch(None, None, torch.tensor([1.0]), torch.tensor([discount]), None)
    target = soft_target(batch, torch.tensor([[2.0], [3.0]]), torch.tensor([-1.0]), 0.1)
    assert target.item() == pytest.approx(expected)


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
        (BOTH, None, {"frame_stack": 2, "bold_updates": 3}),
        (Spec({"eye": Image(24, 24)}, ACTION, 0.1), None, {}),
        (Spec({"q": STATE}, ACTION, 0.1), None, {}),
        (Spec({"q": STATE}, ACTION, 0.1), "paper", {}),
    ],
    ids=["paper", "default", "pixels", "state", "paper-state"],
)
def test_the_tuned_update_is_the_plain_one(spec, preset, tuning):
    agent = agent_for(spec, preset, **tuning)
    seen = tensors(agent, 99).before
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
    agent = agent_for(Spec({"eye": Image(40, 40)}, ACTION, 0.1), preset)
    calls, forward = [], Keypoints.forward
    monkeypatch.setattr(Keypoints, "forward", lambda *args: (calls.append(1), forward(*args))[1])
    assert "actor_loss" in agent.update(tensors(agent, 0))
    assert len(calls) == encodings


def test_an_update_reads_no_tensors_value():
    """Meta tensors have no values, so anything that would wait for a GPU raises."""
    agent = agent_for(BOTH, "paper", torch.device("meta"))
    for optimiser in agent.children():
        optimiser.step = lambda gradients: None  # the fused kernel has no meta version
    metrics = agent.update(tensors(agent, 0).map(lambda tensor: tensor.to("meta")))
    assert {value.device.type for value in metrics.values()} == {"meta"} and "entropy" in metrics


def test_the_state_dict_is_all_it_takes_to_go_on():
    agent, heir = agent_for(BOTH, "paper"), agent_for(BOTH, "paper")
    agent.observe(tensors(agent, 9).before)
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
    assert config.model_fields_set == set(SacRadConfig.model_fields)
    assert (config.batch_size, config.n_step, config.warmup_steps) == (128, 1, 1000)
    policy = SacRad(Reach.spec, config, CPU).policy
    assert policy.view.cameras["image"].shape == (90, 160, 3)
    shapes = [tuple(layer.weight.shape) for layer in policy.encoder.cameras[0].convolutions]
    assert shapes == [(32, 9, 3, 3), *[(32, 32, 3, 3)] * 3]
    assert [tuple(w.shape[1:]) for w in policy.actor.layers.weights] == [
        (74, 1024),
        (1024, 1024),
        (1024, 10),
    ]


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_an_update_on_cuda_matches_the_cpu_without_a_sync(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda mean: torch.full_like(mean, 0.3))
    losses = []
    for device in (CPU, torch.device("cuda")):
        agent = agent_for(BOTH, device=device, crop=0)
        batch = Transfer(device).batch(random_batch(agent, 0))
        agent.observe(batch.before)
        torch.cuda.set_sync_debug_mode("error")
        metrics = [agent.update(batch) for _ in range(3)]
        torch.cuda.set_sync_debug_mode("default")
        losses.append([each["critic_loss"].item() for each in metrics])
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
