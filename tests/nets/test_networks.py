from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_checkpoint, make_step

from robolearn import Box, Image, Spec
from robolearn.algos.optim import initialise
from robolearn.core.errors import InputError
from robolearn.data.checkpoint import Checkpoint, Manifest
from robolearn.data.preprocessing import Inputs, Preprocessor, ProcessedReading, shrink
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.nets.actors import SquashedActor
from robolearn.nets.crop import crop
from robolearn.nets.distributions import squashed_gaussian
from robolearn.nets.layout import margins
from robolearn.nets.network import PolicyNetwork
from robolearn.nets.normaliser import Colours, ZFilter
from robolearn.nets.policy import Memory, NumpyPolicy
from robolearn.nets.settings import PolicySettings, SquashedSettings

SPEC = Spec({"eye": Image(30, 40), "q": Box([0, 0], [1, 1])}, Box([-1, 100], [3, 101]), 0.1)


def test_the_log_density_of_a_squashed_normal():
    zero = torch.zeros(1, 1)
    assert squashed_gaussian(zero, zero, zero + 0.5)[1].item() == pytest.approx(-0.803710, abs=1e-6)
    assert squashed_gaussian(zero + 50, zero, zero)[1].isfinite()


def test_the_zfilter():
    whole, halves = ZFilter(1), ZFilter(1)
    values = torch.tensor([[1.0], [2], [3], [4]])
    whole.add(values)
    halves.add(values[:2])
    halves.add(values[2:])
    for each in (whole, halves):
        assert (each.moments.mean.item(), each.moments.variance.item()) == (2.5, 5 / 3)
        assert each(torch.tensor([4.0, 100])).tolist() == pytest.approx([1.161895, 5])


def test_whitening_makes_any_rare_colour_stand_out():
    for rare in ([200, 30, 30], [30, 200, 200], [120, 120, 250]):
        frames = torch.tensor([[60] * 3] * 500 + [[220] * 3] * 495 + [rare] * 5, dtype=torch.uint8)
        colours = Colours(3)
        colours.add(frames)
        sizes = ((frames - colours.mean) @ colours.mix).norm(dim=1)
        assert sizes[-1] > 5 * sizes[:995].max()


def test_crops_span_both_margins_with_one_offset_for_each_stack():
    torch.manual_seed(0)
    rows, columns = torch.meshgrid(torch.arange(9), torch.arange(12), indexing="ij")
    frame = torch.stack([rows, columns, rows + columns], 2).to(torch.uint8)
    frames = frame.expand(500, 2, -1, -1, -1).contiguous()
    cropped = crop(frames, (1, 2), random=True)
    offsets = cropped[:, 0, 0, :2].int().tolist()
    assert set(map(tuple, offsets)) == {(top, left) for top in range(3) for left in range(5)}
    for pixels, (top, left) in zip(cropped, offsets, strict=True):
        assert (pixels == frame[top : top + 7, left : left + 8].repeat(1, 1, 2)).all()
    assert crop(frames, (1, 2), random=False)[0, 0, 0, :2].tolist() == [1, 2]


def test_a_margin_never_rounds_to_zero():
    assert margins(Image(36, 48), 0.01) == (1, 1)
    assert margins(Image(90, 160), 0.01) == (1, 2)
    assert margins(Image(90, 160), 0) == (0, 0)


@pytest.mark.parametrize("to", [Image(4, 6), Image(3, 7), Image(9, 14), Image(1, 1)])
def test_shrinking_misses_no_pixel_and_keeps_colours_apart(to):
    for y, x in np.ndindex(10, 15):
        frame = np.zeros((10, 15, 3), np.uint8)
        frame[y, x, 1] = 255
        small = shrink(frame, to)
        row, column, channel = np.unravel_index(small.argmax(), to.shape)
        assert small.any((0, 1)).tolist() == [False, True, False] and channel == 1
        assert abs(row + 0.5 - (y + 0.5) * to.height / 10) < 1.5
        assert abs(column + 0.5 - (x + 0.5) * to.width / 15) < 1.5


def test_shrinking_gives_the_nearest_mean_however_large_the_boxes():
    frame = np.random.default_rng(0).integers(200, 256, (600, 90, 1), np.uint8)
    for to in (Image(200, 30, 1), Image(2, 2, 1)):
        boxes = frame.reshape(to.height, 600 // to.height, to.width, -1, 1)
        assert abs(shrink(frame, to) - boxes.mean((1, 3))).max() <= 0.5


def test_each_action_is_scaled_by_its_own_range():
    view = Preprocessor(SPEC, 48, 1, 0)
    assert view.from_unit(np.float32([[-1, 1], [0.5, 0]])).tolist() == [[-1, 101], [2, 100.5]]
    assert view.to_unit(np.float32([2, 100.5])).tolist() == [0.5, 0]


def policy_of(checkpoint):
    return NumpyPolicy.from_checkpoint(checkpoint, "the policy")


def test_acting_sees_exactly_what_training_samples():
    policy = policy_of(make_checkpoint(SPEC, image_size=20, frame_stack=3, action_history=2))
    replay, memory = ReplayBuffer(policy.observe(None, make_step(SPEC)).preprocessor, 100), None
    for index in range(5):
        applied = np.float32([index / 4, 100]) if index else None
        step = make_step(SPEC, 1, index, fill=10 * index, applied=applied)
        replay.add(0, step)
        memory = policy.observe(memory, step)
        stored, seen = replay._gather(replay._stack(np.array([index]))), policy.inputs([memory])
        assert np.array_equal(stored.frames[0], seen.frames[0])
        assert np.array_equal(stored.state, seen.state)


@settings(max_examples=40)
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
        expected = torch.cat(network(inputs), 1).numpy()
    tensors = {name: t.numpy() for name, t in network.state_dict(prefix="policy.").items()}
    policy = policy_of(Checkpoint(Manifest(spec, "", {}, network.describe(), updates=1), tensors))
    memories = [
        Memory(
            network.preprocessor,
            [
                ProcessedReading(tuple(f[row, at].numpy() for f in frames), state)
                for at in range(chosen["frame_stack"])
            ],
        )
        for row, state in enumerate(inputs.state.numpy())
    ]
    found = [each.behaviour.distribution for each in policy.act(memories, np.random.default_rng(0))]
    assert np.array(found) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("keypoints", ["blobs", "softmax"])
def test_a_batch_encoded_in_pieces_gives_the_same_gradients(monkeypatch, keypoints):
    torch.manual_seed(0)
    network = PolicyNetwork(SPEC, PolicySettings(channels=4, width=8, keypoints=keypoints))
    initialise(network)
    [image] = network.preprocessor.cameras.values()
    frames = torch.randint(256, (5, 1, *image.shape), dtype=torch.uint8)
    inputs = Inputs((frames,), torch.randn(5, network.preprocessor.state_size))
    network.normaliser.add(inputs, colours=True)
    found = []
    for piece in (frames.numel(), 2 * frames[0].numel()):
        monkeypatch.setattr("robolearn.nets.normaliser._PIECE", piece)
        loss = network(inputs)[0].square().sum()
        found.append(torch.autograd.grad(loss, list(network.encoder.parameters())))
    assert found[0][0].abs().sum() > 0
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-8)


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
    policy = policy_of(make_checkpoint(SPEC))
    [decision] = policy.act([policy.observe(None, make_step(SPEC))], np.random.default_rng(0))
    mean, log_std = torch.tensor(decision.behaviour.distribution).chunk(2)
    action = torch.tensor(decision.behaviour.sample).tanh()
    density = torch.distributions.TransformedDistribution(
        torch.distributions.Normal(mean, log_std.exp()), torch.distributions.TanhTransform()
    )
    assert decision.behaviour.log_prob == pytest.approx(
        density.log_prob(action).sum().item(), abs=1e-4
    )
    assert decision.action == pytest.approx([1, 100.5] + action.numpy() * [2, 0.5])


def test_a_missing_weight_is_fatal():
    whole = make_checkpoint(SPEC)
    tensors = {name: t for name, t in whole.tensors.items() if "actor.layers.biases.2" not in name}
    with pytest.raises(InputError, match=r"biases\.2"):
        policy_of(Checkpoint(whole.manifest, tensors))
