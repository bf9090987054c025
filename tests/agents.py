"""Small agents and random batches for them."""

import numpy as np
import torch

from robolearn import Box, Image, Spec
from robolearn.algos.registry import configure, find_algorithm
from robolearn.data.batch import Batch, NewData
from robolearn.data.preprocessing import Inputs

CPU = torch.device("cpu")
ACTION, STATE = Box([-1, -1], [1, 1]), Box([0] * 3, [1] * 3)
BOTH = Spec({"eye": Image(40, 48), "grey": Image(20, 20, 1), "q": STATE}, ACTION, 0.1)
SMALL = {"width": 32, "channels": 6, "batch_size": 16}


def agent_for(spec, preset=None, device=CPU, algo="sac-rad", **tuning):
    torch.manual_seed(0)
    return find_algorithm(algo)(spec, configure(algo, spec, CPU, preset, SMALL | tuning), device)


def random_batch(agent, seed):
    rng, preprocessor, size = (
        np.random.default_rng(seed),
        agent.policy.preprocessor,
        agent.needs.batch_size,
    )

    def inputs():
        shapes = [
            (size, preprocessor.frame_stack, *image.shape)
            for image in preprocessor.cameras.values()
        ]
        frames = tuple(rng.integers(0, 256, shape, np.uint8) for shape in shapes)
        return Inputs(
            frames, rng.normal(50, 20, (size, preprocessor.state_size)).astype(np.float32)
        )

    action, reward = rng.uniform(-1, 1, (size, 2)), rng.normal(size=size)
    discount = 0.99 * (rng.random(size) > 0.2)
    action, reward, discount, none = map(np.float32, (action, reward, discount, np.zeros(size)))
    before, after = inputs(), inputs()
    later = reward, after.state
    return Batch(before, action, reward, discount, after, none, action, none, none + 1, *later)


def tensors(agent, seed):
    return random_batch(agent, seed).map(torch.from_numpy)


def fresh(agent):
    batch = tensors(agent, 99)
    cut = torch.zeros(len(batch.reward), len(batch.before.frames), dtype=torch.bool)
    return NewData(batch.before, 3 * batch.reward, batch.discount == 0, batch.discount > 0, cut)
