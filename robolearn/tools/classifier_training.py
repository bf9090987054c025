"""Fits a success classifier to labelled frames."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robolearn.algos.optim import Adam, initialise, minimise
from robolearn.algos.representation import Representation
from robolearn.core.spec import Spec
from robolearn.core.step import Step
from robolearn.data.checkpoint import POLICY_PREFIX, Checkpoint, Manifest
from robolearn.data.preprocessing import Inputs, Preprocessor
from robolearn.nets.actors import DeterministicActor
from robolearn.nets.inference import Packager
from robolearn.nets.network import PolicyNetwork
from robolearn.nets.settings import DeterministicSettings
from robolearn.policy.classifier import ALGORITHM
from robolearn.tools.reward_classifier import FitSettings, Marked

_BATCH, _RATE, _DECAY = 32, 3e-3, 0.1
_SAMPLE = 512  # frames, for statistics
_STRICTNESS, _THRESHOLD_LOGITS = 0.75, (2.0, 12.0)


def fit(spec: Spec, episodes: Sequence[Marked], settings: FitSettings) -> Checkpoint:
    torch.manual_seed(settings.seed)
    torch.set_num_threads(1)  # more threads gain little, and are slower on a busy machine
    shape = DeterministicSettings(
        encoder="heatmaps", image_size=settings.image_size, pretrained=settings.pretrained
    )
    network = PolicyNetwork(spec, shape, DeterministicActor)
    initialise(network)
    assert isinstance(network.actor, DeterministicActor)
    layers, inputs = network.actor.layers, _prepared(network.preprocessor, episodes)
    labels = torch.from_numpy(np.concatenate([episode.labels for episode in episodes]))
    classes = [(labels == label).nonzero()[:, 0] for label in (0, 1)]
    some = torch.randperm(len(labels))[:_SAMPLE]
    network.normaliser.add(inputs.map(lambda part: part[some]), colours=True)

    # The losses that RL uses find the object, and the classifier's own places it exactly.
    representation = Representation(network.encoder.cameras, 0, shape)

    def logits(batch: Inputs[Tensor], learning: bool = True) -> Tensor:
        # Without random crops, it would know a success by how its pixels fall on a map's cells.
        features = network.encoder(*network.normaliser(batch, learning), learning=learning)
        return 2 * layers(features).flatten()  # because (1 + tanh(x)) / 2 = sigmoid(2x)

    optimiser = Adam([*network.actor.parameters(), *representation.parameters()], _RATE)
    optimiser.decay = _DECAY
    for update in range(settings.updates):
        optimiser.rate = _RATE * (1 + math.cos(math.pi * update / settings.updates)) / 2
        rows = torch.cat([each[torch.randint(len(each), (_BATCH // 2,))] for each in classes])
        rows = rows[torch.randperm(_BATCH)]  # or each class would be mirrored in its own way
        batch, truth = inputs.map(itemgetter(rows)), labels[rows].float()
        pictures, state = network.normaliser(batch, False)
        losses = representation.losses(pictures, state, 2 * truth - 1)
        loss = functional.binary_cross_entropy_with_logits(logits(batch), truth)
        minimise([loss, *losses.values()], optimiser)

    with torch.no_grad():
        successes = logits(inputs.map(lambda part: part[classes[1][-_SAMPLE:]]), learning=False)
    described = settings.model_dump(mode="json", exclude={"output"})
    described["threshold"] = settings.classifier_threshold or _threshold(successes)
    manifest = Manifest(spec, ALGORITHM, described, network.describe(), 0, settings.updates)
    weights = network.state_dict(prefix=POLICY_PREFIX)
    return Packager(network)(Checkpoint(manifest, {k: t.numpy() for k, t in weights.items()}))


def _threshold(successes: Tensor) -> float:
    """Return a threshold just below the logits of the marked successes.

    Nobody labelled the frames between successes and failures, and a policy would exploit a
    threshold that let any of them pass.
    """
    logit = _STRICTNESS * successes.quantile(0.1)
    return float(logit.clamp(*_THRESHOLD_LOGITS).double().sigmoid())


def _prepared(preprocessor: Preprocessor, episodes: Sequence[Marked]) -> Inputs[Tensor]:
    readings = [
        preprocessor.prepare(Step(0, 0, seen), None) for each in episodes for seen in each.frames
    ]
    cameras = zip(*(reading.frames for reading in readings), strict=True)
    frames = tuple(np.array(camera)[:, None] for camera in cameras)
    return Inputs(frames, np.array([reading.state for reading in readings])).map(torch.from_numpy)
