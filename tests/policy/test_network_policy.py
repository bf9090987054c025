from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from policies import untidy
from support import make_checkpoint, make_step

from robolearn import Box, Image, Spec
from robolearn.algos.optim import initialise
from robolearn.data.checkpoint import Checkpoint, Manifest
from robolearn.data.preprocessing import Inputs, ProcessedReading
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.nets.actors import SquashedActor
from robolearn.nets.inference import package
from robolearn.nets.network import PolicyNetwork
from robolearn.nets.settings import SquashedSettings
from robolearn.policy.loading import load_policy
from robolearn.policy.network_policy import PolicyState

SPEC = Spec({"eye": Image(30, 40), "q": Box([0, 0], [1, 1])}, Box([-1, 100], [3, 101]), 0.1)


def policy_of(checkpoint):
    return load_policy(checkpoint, "the policy")


def test_acting_sees_exactly_what_training_samples():
    policy = policy_of(make_checkpoint(SPEC, image_size=20, frame_stack=3, action_history=2))
    replay, memory = ReplayBuffer(policy.observe(None, make_step(SPEC)).preprocessor, 100), None
    for index in range(5):
        applied = np.float32([index / 4, 100]) if index else None
        step = make_step(SPEC, 1, index, fill=10 * index, applied=applied)
        replay.add(0, step)
        memory = policy.observe(memory, step)
        stored, seen = replay.readings(np.array([index])), policy.inputs([memory])
        assert np.array_equal(stored.frames[0], seen.frames[0])
        assert np.array_equal(stored.state, seen.state)


@settings(max_examples=15)
@given(
    st.lists(st.builds(Image, *[st.integers(1, 30)] * 2, st.sampled_from([1, 3])), max_size=2),
    st.fixed_dictionaries(
        {
            "frame_stack": st.integers(1, 3),
            "crop": st.sampled_from([0, 0.1]),
            "keypoints": st.sampled_from(["blobs", "softmax", "maps"]),
            "depth": st.integers(1, 3),
            "strides": st.lists(st.integers(1, 4), min_size=1, max_size=3),
            **dict.fromkeys(["whiten", "padding", "layer_norm"], st.booleans()),
        }
    ),
)
def test_acting_computes_what_the_trained_network_does(cameras, chosen):
    torch.manual_seed(0)
    spec = replace(SPEC, observations={"q": SPEC.action, **dict(zip("ab", cameras, strict=False))})
    network = PolicyNetwork(spec, SquashedSettings(channels=4, width=8, **chosen), SquashedActor)
    initialise(network)
    shapes = [(5, chosen["frame_stack"], *image.shape) for image in cameras]
    frames = tuple(torch.randint(256, shape, dtype=torch.uint8) for shape in shapes)
    inputs = Inputs(frames, 3 + torch.randn(5, 2))
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.2 * torch.randn_like(weight)
        network.normaliser.add(inputs, colours=True)
        network.encoder(*network.normaliser(inputs, augment=True), learning=True)
        mean, log_std = (each.numpy() for each in network(inputs))
    tensors = {name: t.numpy() for name, t in network.state_dict(prefix="policy.").items()}
    policy = policy_of(Checkpoint(Manifest(spec, "", {}, network.describe(), updates=1), tensors))
    memories = [
        PolicyState(
            network.preprocessor,
            [
                ProcessedReading(tuple(f[row, at].numpy() for f in frames), state)
                for at in range(chosen["frame_stack"])
            ],
        )
        for row, state in enumerate(inputs.state.numpy())
    ]
    found = np.array([each.action for each in policy.act(memories, np.random.default_rng(0))])
    expected = np.tanh(mean + np.exp(log_std) * [state.noise for state in memories])
    assert network.preprocessor.to_unit(found) == pytest.approx(expected, abs=2e-3)


def test_a_batch_of_robots_acts_as_each_would_alone():
    policy = policy_of(make_checkpoint(SPEC))
    memories = [policy.observe(None, make_step(SPEC, fill=fill)) for fill in (0, 1, 2)]
    together = [decision.action for decision in policy.act(memories, None)]
    alone = [policy.act([memory], None)[0].action for memory in memories]
    assert np.allclose(together, alone) and not np.allclose(alone[0], alone[1])


def test_warm_up_actions_are_uniform_and_drift():
    checkpoint = make_checkpoint(SPEC)
    untrained = replace(checkpoint, manifest=replace(checkpoint.manifest, updates=0))
    policy, rng = policy_of(untrained), np.random.default_rng(0)
    memory = policy.observe(None, make_step(SPEC))
    decisions = [policy.act([memory], rng)[0] for _ in range(8000)]
    actions = np.array([decision.action[0] for decision in decisions])
    assert np.histogram(actions, 4, (-1, 3))[0] == pytest.approx(2000, rel=0.2)
    assert np.corrcoef(actions[1:], actions[:-1])[0, 1] == pytest.approx(0.85, abs=0.03)
    assert decisions[0].behaviour is None


def test_the_behaviour_explains_the_action():
    policy = policy_of(untidy(SPEC, "ppo"))
    [decision] = policy.act([policy.observe(None, make_step(SPEC))], np.random.default_rng(0))
    mean, log_std = torch.tensor(decision.behaviour.distribution).chunk(2)
    sample, normal = decision.behaviour.sample, torch.distributions.Normal(mean, log_std.exp())
    log_prob = normal.log_prob(torch.tensor(sample)).sum().item()
    assert decision.behaviour.log_prob == pytest.approx(log_prob, abs=1e-4)
    assert decision.action == pytest.approx([1, 100.5] + sample.clip(-1, 1) * [2, 0.5])


def test_the_preview_puts_a_keypoint_on_a_bright_spot():
    checkpoint = make_checkpoint(SPEC)
    checkpoint.tensors["policy.normaliser.colours.0.mix"][:] *= 50  # as whitening would
    checkpoint = package(checkpoint, "it")
    policy, step = policy_of(checkpoint), make_step(SPEC, fill=0)
    step.observation["eye"][4:7, 30:33] = [255, 0, 255]
    frame, keypoints, attention = policy.previews(policy.observe(None, step))["eye"]
    assert frame.shape == (28, 38, 3)
    assert keypoints[keypoints[:, 2].argmax()] == pytest.approx([-0.68, 0.65, 1], abs=0.15)
    assert np.argwhere(attention == attention.max()).tolist() == [[1, 7]]
    dark = policy.previews(policy.observe(None, make_step(SPEC, fill=0)))["eye"].keypoints
    assert dark == pytest.approx(0, abs=1e-3)


def test_noise_that_is_drawn_ahead_gives_the_same_actions():
    policy, found = policy_of(make_checkpoint(SPEC)), []
    for ahead in (False, True):
        state, rng, taken = None, np.random.default_rng(0), []
        for _ in range(4):
            state = policy.observe(state, make_step(SPEC))
            taken.append(policy.act([state], rng)[0].action[0])
            if ahead:
                policy.draw_ahead([state], rng)
        found.append(taken)
    assert found[0] == found[1] and len(set(found[0])) == 4
