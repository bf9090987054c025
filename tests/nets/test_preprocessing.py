import numpy as np
import pytest
import torch

from robolearn import Box, Image, Spec
from robolearn.algos.optim import initialise
from robolearn.data.preprocessing import Inputs, Preprocessor, shrink
from robolearn.nets.distributions import squashed_gaussian
from robolearn.nets.network import PolicyNetwork
from robolearn.nets.preprocessing import Colours, ZFilter, centre_crop, random_crop
from robolearn.nets.settings import PolicySettings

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
    cropped = random_crop(frames, (1, 2))
    offsets = cropped[:, 0, 0, 0, :2].int().tolist()
    assert set(map(tuple, offsets)) == {(top, left) for top in range(3) for left in range(5)}
    for pixels, (top, left) in zip(cropped, offsets, strict=True):
        assert (pixels == frame[top : top + 7, left : left + 8]).all()
    assert centre_crop(frames, (1, 2))[0, 0, 0, 0, :2].tolist() == [1, 2]


def test_a_margin_never_rounds_to_zero():
    assert PolicySettings(crop=0.01).margins(Image(36, 48)) == (1, 1)
    assert PolicySettings(crop=0.01).margins(Image(90, 160)) == (1, 2)
    assert PolicySettings(crop=0).margins(Image(90, 160)) == (0, 0)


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
    preprocessor = Preprocessor(SPEC, 48, 1, 0)
    assert preprocessor.from_unit(np.float32([[-1, 1], [0.5, 0]])).tolist() == [
        [-1, 101],
        [2, 100.5],
    ]
    assert preprocessor.to_unit(np.float32([2, 100.5])).tolist() == [0.5, 0]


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
        monkeypatch.setattr("robolearn.nets.preprocessing._PIECE", piece)
        loss = network(inputs)[0].square().sum()
        found.append(torch.autograd.grad(loss, list(network.encoder.parameters())))
    assert found[0][0].abs().sum() > 0
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-8)
