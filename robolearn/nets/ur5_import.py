"""Converts the networks that YufengYuan/ur5_async_rl saves, so that they act as they did there."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from robolearn.core.errors import InputError, describe
from robolearn.core.spec import Array, Box, Image, Spec
from robolearn.data.checkpoint import POLICY_PREFIX, Checkpoint, Manifest
from robolearn.nets.actors import UNIT_STD, SquashedActor
from robolearn.nets.encoders import Keypoints
from robolearn.nets.inference import package
from robolearn.nets.settings import UR5_GRID, Ur5Settings

Tensors = dict[str, Array]

_FILE = re.compile(r"(actor|critic)(_\d+)?\.pt", re.IGNORECASE)
# Its state is not normalised, and ours is clipped. So shrink it, and let the first layer undo that.
_HEADROOM = 2.0**20
_OTHER_ROBOT = "Give the --robot that it was trained on, with one camera of single frames"


def convert(paths: Sequence[Path], spec: Spec, crop: float, bgr: bool) -> Checkpoint:
    """`crop` is that project's rad_offset. With `bgr`, the network saw OpenCV's colour order."""
    try:
        return _converted(*_read_pair(paths), spec, crop, bgr)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"{paths[0]} is not laid out as ur5_async_rl saves it ({describe(error)})",
            "Give its actor_STEP.pt, unchanged",
        ) from error


def _converted(
    actor: Tensors, critic: Tensors, steps: int, spec: Spec, crop: float, bgr: bool
) -> Checkpoint:
    if len(spec.cameras) > 1 or not isinstance(spec.action, Box):
        raise InputError("That network takes one camera, and continuous actions", _OTHER_ROBOT)
    layers, convolutions = _layers(actor, "trunk"), _layers(actor, "encoder.convs")
    if len(layers) < 2 or bool(convolutions) != bool(spec.cameras):
        raise InputError("The actor's layers are not for this robot's senses", _OTHER_ROBOT)
    settings = {"width": len(layers[0][1]), "depth": len(layers) - 1, "layer_norm": False}
    settings |= {"whiten": False, "padding": False, "noise_correlation": 0}
    tensors = {
        "normaliser.state.mean": np.zeros(spec.state_size),
        "normaliser.state.scale": np.full(spec.state_size, 1 / _HEADROOM),
    }
    chosen = Ur5Settings.parse(settings)
    for image in spec.cameras.values():
        chosen = _with_camera(chosen, convolutions, image, crop)
        tensors |= _camera(actor, convolutions, image, chosen, bgr)
    tensors |= _actor(layers, spec, keypoints=2 * chosen.channels * len(spec.cameras))
    named = {POLICY_PREFIX + name: tensor for name, tensor in tensors.items()}
    named |= {f"imported_critic.{name}": t for name, t in critic.items() if name.startswith("Q")}
    described = {"kind": SquashedActor.kind, **chosen.model_dump(mode="json")}
    manifest = Manifest(spec, "sac-rad", {}, described, steps, updates=1)  # 0 would mean untrained
    arrays = {name: np.asarray(tensor, np.float32) for name, tensor in named.items()}
    return package(Checkpoint(manifest, arrays), "The imported network")


def _read_pair(paths: Sequence[Path]) -> tuple[Tensors, Tensors, int]:
    """Either file will do for both, if the other is beside it. Acting needs only the actor."""
    found: dict[str, Tensors] = {}
    for path in paths:
        tensors = _read(path)
        found["critic" if "Q1.trunk.0.weight" in tensors else "actor"] = tensors
    match = _FILE.fullmatch(paths[0].name)
    number = (match[2] if match else None) or ""
    for role in {"actor", "critic"} - found.keys():
        if match and (beside := paths[0].with_name(f"{role}{number}.pt")).is_file():
            found[role] = _read(beside)
    actor, critic = found.get("actor", {}), found.get("critic", {})
    if "trunk.0.weight" not in actor:
        raise InputError(
            f"{paths[0]} is not an actor of ur5_async_rl, and there is none beside it",
            "Give its actor_STEP.pt",
        )
    return actor, critic, int(number[1:] or 0)


def _read(path: Path) -> Tensors:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)  # runs none of its code
        return {name: tensor.detach().float().numpy() for name, tensor in state.items()}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}", "Check the path") from error
    except Exception as error:
        raise InputError(
            f"{path} is not a state dict of plain tensors ({type(error).__name__})",
            "Give a file that torch.save(network.state_dict(), ...) wrote",
        ) from error


def _layers(tensors: Tensors, prefix: str) -> list[tuple[Array, Array]]:
    """Every second module is an activation."""
    layers: list[tuple[Array, Array]] = []
    while {f"{prefix}.{2 * len(layers)}.{part}" for part in ("weight", "bias")} <= tensors.keys():
        name = f"{prefix}.{2 * len(layers)}"
        layers.append((tensors[f"{name}.weight"], tensors[f"{name}.bias"]))
    return layers


def _with_camera(
    settings: Ur5Settings, convolutions: list[tuple[Array, Array]], image: Image, crop: float
) -> Ur5Settings:
    channels, planes = convolutions[0][0].shape[:2]
    if planes % image.channels:
        raise InputError(f"The actor takes {planes} colour planes", _OTHER_ROBOT)
    seen = {
        "image_size": max(4, math.ceil(math.sqrt(image.height * image.width))),
        "frame_stack": planes // image.channels,
        "strides": [2] * (len(convolutions) - 1) + [1],  # they are not in the file
    }
    return settings.parse(
        settings.model_dump() | seen | {"crop": crop, "channels": channels, "keypoints": "softmax"}
    )


def _camera(
    actor: Tensors,
    convolutions: list[tuple[Array, Array]],
    image: Image,
    settings: Ur5Settings,
    bgr: bool,
) -> Tensors:
    """The softmax's grid is taken from the file, since its order is not ours."""
    places = Keypoints(image, settings).pool.places[:2].numpy()
    grid = [actor.get(f"encoder.ss.pos_{axis}", np.zeros(0)) for axis in "xy"]
    if sorted(len(np.unique(axis)) for axis in grid) != sorted(len(np.unique(a)) for a in places):
        raise InputError(
            f"The actor was not trained on {image.width}x{image.height} frames "
            f"with a crop of {settings.crop}",
            "Give the --robot that it was trained on, and its rad_offset as --crop",
        )
    mix = np.eye(image.channels) / 255
    tensors = {
        "normaliser.colours.0.mean": np.zeros(image.channels),
        "normaliser.colours.0.mix": mix[::-1] if bgr else mix,
        UR5_GRID: np.array([*grid, np.ones_like(grid[0])]),
    }
    for index, (weight, bias) in enumerate(convolutions):
        name = f"encoder.cameras.0.convolutions.{index}"
        tensors |= {f"{name}.weight": weight, f"{name}.bias": bias}
    return tensors


def _actor(layers: list[tuple[Array, Array]], spec: Spec, keypoints: int) -> Tensors:
    states, actions = layers[0][0].shape[1] - keypoints, len(layers[-1][1]) // 2
    if (states, actions) != (spec.state_size, spec.action.shape[0]):
        raise InputError(
            f"The actor takes {states} state values and gives {actions} actions, "
            f"and the robot has {spec.state_size} and {spec.action.shape[0]}",
            _OTHER_ROBOT,
        )
    weights, biases = [w.T.copy() for w, _ in layers], [bias.copy() for _, bias in layers]
    weights[0][keypoints:] *= _HEADROOM
    biases[-1][actions:] -= UNIT_STD
    tensors = {f"actor.layers.weights.{index}": w[None] for index, w in enumerate(weights)}
    return tensors | {f"actor.layers.biases.{i}": b[None, None] for i, b in enumerate(biases)}
