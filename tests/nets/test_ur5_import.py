"""State dicts with the names and shapes that ur5_async_rl saves."""

import numpy as np
import pytest
import torch
from policies import assert_export_agrees
from robots import Counter
from torch.nn import functional

from robolearn import Box, Image, Spec
from robolearn.core.step import Step
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.policy_store import resolve
from robolearn.nets.ur5_import import convert
from robolearn.policy.loading import load_policy

STRIDES = (2, 2, 2, 1)


class Arm(Counter):
    def __init__(self, height=90, width=160, joints=4):
        seen = {"image": Image(height, width)} if height else {}
        seen |= {"joint": Box([-99] * joints, [99] * joints)} if joints else {}
        self.spec = Spec(seen, Box([-1, -1], [1, 1]), 0.04)


def margins(image):
    return round(0.01 * image.height), round(0.01 * image.width)


def random_actor(spec):
    torch.manual_seed(0)
    shapes, state = {}, {}
    for image in spec.cameras.values():
        shapes = {f"encoder.convs.{2 * i}": (8, 8 if i else 9, 3, 3) for i in range(4)}
        sides = np.subtract(image.shape[:2], 2 * np.array(margins(image)))
        for stride in STRIDES:
            sides = (sides - 3) // stride + 1
        ys, xs = torch.meshgrid(*(torch.linspace(-1, 1, side) for side in sides), indexing="ij")
        state = {"encoder.ss.pos_x": xs.flatten(), "encoder.ss.pos_y": ys.flatten()}
    inputs = 16 * len(spec.cameras) + spec.state_size
    shapes |= {"trunk.0": (24, inputs), "trunk.2": (24, 24), "trunk.4": (4, 24)}
    for name, shape in shapes.items():
        gain = 3 if "convs" in name else 0.7
        state[f"{name}.weight"] = gain * torch.randn(shape) / np.prod(shape[1:]) ** 0.5
        state[f"{name}.bias"] = 0.1 * torch.randn(shape[0])
    return state


def their_output(actor, frames, joints, image):
    features = [torch.tensor(joints)]
    if image:
        top, left = margins(image)
        maps = torch.tensor(np.concatenate(frames, 2)).permute(2, 0, 1) / 255
        maps = maps[:, top : image.height - top, left : image.width - left]
        for index, stride in enumerate(STRIDES):
            weight, bias = (actor[f"encoder.convs.{2 * index}.{p}"] for p in ("weight", "bias"))
            maps = functional.conv2d(maps.relu(), weight, bias, stride)
        grid = torch.stack([actor["encoder.ss.pos_x"], actor["encoder.ss.pos_y"]], 1)
        features.insert(0, (maps.flatten(1).softmax(1) @ grid).flatten())
    values = torch.cat(features)
    for index in (0, 2, 4):
        values = values.relu() if index else values
        values = actor[f"trunk.{index}.weight"] @ values + actor[f"trunk.{index}.bias"]
    return torch.cat([values[:2], -10 + 6 * (values[2:].tanh() + 1)]).numpy()


def imported(cli, *files, arguments=(), flags=()):
    robot = ("--robot", "test_ur5_import:Arm", *(f"--env-arg={each}" for each in arguments))
    return cli("policy", "import", *files, "ur5", *robot, *flags)


@pytest.mark.parametrize(
    ("sizes", "bgr"),
    [
        ({}, False),
        ({}, True),
        ({"height": 48, "width": 64, "joints": 0}, False),
        ({"height": 0}, False),
    ],
)
def test_it_acts_as_that_network_does(cli, tmp_path, sizes, bgr):
    spec, rng = Arm(**sizes).spec, np.random.default_rng(0)
    torch.save(actor := random_actor(spec), tmp_path / "actor_5000.pt")
    torch.save({"Q1.trunk.0.weight": torch.ones(2, 2)}, tmp_path / "critic_5000.pt")
    arguments = [f"{key}={value}" for key, value in sizes.items()]
    said = imported(cli, tmp_path / "critic_5000.pt", arguments=arguments, flags=["--bgr"] * bgr)
    assert said[0] == 0, said
    stored = Checkpoint.load(resolve("ur5"))
    assert stored.manifest.steps == 5000 and "imported_critic.Q1.trunk.0.weight" in stored.tensors
    policy, memory, frames, image = (
        load_policy(stored, ""),
        None,
        [],
        spec.cameras.get("image"),
    )
    for index in range(3):
        seen = {"joint": np.float32([7, -0.5, 0.1, -6][: spec.state_size])}
        if image:
            seen["image"] = rng.integers(0, 256, image.shape, np.uint8)
            frames.append(seen["image"][..., :: -1 if bgr else 1])
        memory = policy.observe(memory, Step(1, index, seen))
    expected = their_output(actor, frames, seen["joint"], image)
    assert policy.act([memory], None)[0].action == pytest.approx(np.tanh(expected[:2]), abs=1e-4)
    [explored] = policy.act([memory], rng)
    sample = expected[:2] + np.exp(expected[2:]) * memory.noise
    assert explored.action == pytest.approx(np.tanh(sample), abs=1e-4)


def test_an_imported_policy_exports(tmp_path):
    torch.save(random_actor(Arm().spec), tmp_path / "actor_1.pt")
    checkpoint = convert([tmp_path / "actor_1.pt"], Arm().spec, 0.01, False)
    assert_export_agrees(checkpoint, tmp_path / "policy.onnx")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file's code ran",)


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        (None, ["height=120"], "not trained on 160x120 frames"),
        (None, ["joints=5"], "takes 4 state values"),
        (None, ["height=0"], "not for this robot's senses"),
        ({"weight": torch.ones(1)}, [], "not an actor of ur5_async_rl"),
        (random_actor(Arm().spec) | {"trunk.0.bias": torch.ones(())}, [], "not laid out as"),
        (Trap(), [], "not a state dict of plain tensors"),
    ],
)
def test_what_does_not_fit_is_refused(cli, tmp_path, content, arguments, cause):
    torch.save(content or random_actor(Arm().spec), tmp_path / "actor_1.pt")
    code, _, errors = imported(cli, tmp_path / "actor_1.pt", arguments=arguments)
    assert code == 2 and cause in errors
