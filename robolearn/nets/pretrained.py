"""A frozen ResNet-18 from the transformers library, with weights from a folder or the Hub.

Only its first two stages run. They keep where things are, to eight pixels, and have a sixteenth of
the weights. Each channel reports where it responds and how much, as the trained encoder's do.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors
import torch
from torch import Tensor, nn

from robolearn.core import plugins
from robolearn.core.errors import InputError, describe
from robolearn.core.spec import Array, Spec
from robolearn.data.preprocessing import FROZEN_IMAGE_SIZE, fit
from robolearn.nets.pooling import Blobs

USUAL = "timm/resnet18.a1_in1k"
FORMAT_1_PREFIX = "frozen."  # of these weights in a policy that has no graph to hold them

_FILE, _EPSILON = "model.safetensors", 1e-5
_REMEDY = f"Give --pretrained {USUAL}, or a folder with that model's {_FILE}"
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
# The convolutions by their names in timm and torchvision, in the order that transformers has them.
_LAYERS = (
    "conv1",
    *(f"layer1_{block}_conv{number}" for block in (0, 1) for number in (1, 2)),
    "layer2_0_downsample_0",
    *(f"layer2_{block}_conv{number}" for block in (0, 1) for number in (1, 2)),
)


class ResNetFeatures(nn.Module):
    """Implements `FrozenEncoder`, with the weights that `read_pretrained` returns."""

    def __init__(self, weights: Mapping[str, Array], spec: Spec) -> None:
        super().__init__()
        library = plugins.extra("transformers", "pretrained", "A pretrained encoder")
        config = library.ResNetConfig(layer_type="basic", depths=[2, 2], hidden_sizes=[64, 128])
        with torch.random.fork_rng([]):
            resnet = library.ResNetModel(config)
        self.stem, self.stages = resnet.embedder.embedder, nn.Sequential(*resnet.encoder.stages)
        self.pooler = resnet.embedder.pooler
        layers = [part for part in self.modules() if hasattr(part, "convolution")]
        for name, layer in zip(_LAYERS, layers, strict=True):
            weight = torch.tensor(weights[name]).permute(3, 2, 0, 1)
            layer.convolution.load_state_dict({"weight": weight})  # type: ignore[union-attr]
            layer.convolution.bias = nn.Parameter(torch.tensor(weights[f"{name}_bias"]))  # type: ignore[union-attr]
            layer.normalization = nn.Identity()
        images = [fit(image, FROZEN_IMAGE_SIZE) for image in spec.cameras.values()]
        self.pools = nn.ModuleList(Blobs(-(-i.height // 8), -(-i.width // 8)) for i in images)
        self.name = _name(weights)
        self.eval()

    def forward(self, *frames: Tensor) -> Tensor:
        mean, deviation = (255 * torch.tensor(each).view(3, 1, 1) for each in (_MEAN, _DEVIATION))
        features = []
        for frame, pool in zip(frames, self.pools, strict=True):
            image = (frame.permute(2, 0, 1)[None].float() - mean) / deviation
            features.append(pool(self.stages(self.pooler(self.stem(image))).flatten(2)).flatten())
        return torch.cat(features)

    @torch.no_grad()
    def encode(self, frames: Sequence[Array]) -> Array:
        return self(*map(torch.tensor, frames)).numpy()


def _name(weights: Mapping[str, Array]) -> str:
    """Logs store this beside the features, so it must not change for the same weights."""
    order = (*_LAYERS[:5], _LAYERS[6], _LAYERS[5], *_LAYERS[7:])
    checksum = zlib.crc32(b"".join(weights[f"{name}_bias"].tobytes() for name in order))
    return f"resnet18/2/{FROZEN_IMAGE_SIZE}/{checksum:08x}"


def read_pretrained(source: str) -> dict[str, Array]:
    """Return each convolution as (side, side, inputs, outputs), with its batch norm folded in."""
    path, tensors = _find(source), {}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if file.get_slice("layer1.0.conv1.weight").get_shape() != [64, 64, 3, 3]:
                raise ValueError("its first block has other sizes")
            for name in _LAYERS:
                layer = name.replace("_", ".")
                norm = layer.replace("conv", "bn").replace("downsample.0", "downsample.1")
                gain, shift, mean, variance = (
                    file.get_tensor(f"{norm}.{part}").astype(np.float32)
                    for part in ("weight", "bias", "running_mean", "running_var")
                )
                scale = gain / np.sqrt(variance + _EPSILON)
                weight = file.get_tensor(f"{layer}.weight").transpose(2, 3, 1, 0) * scale
                tensors[name] = np.ascontiguousarray(weight, np.float32)
                tensors[f"{name}_bias"] = shift - mean * scale
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is no ResNet-18 ({describe(error)})", _REMEDY) from error
    return tensors


def _find(source: str) -> Path:
    if (path := Path(source).expanduser()).exists():
        return path / _FILE if path.is_dir() else path
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise InputError(f"There is no folder {path}", _REMEDY)
    hub = plugins.extra("huggingface_hub", "pretrained", f"Downloading {source}")
    try:
        if isinstance(cached := hub.try_to_load_from_cache(source, _FILE), str):
            return Path(cached)  # a run resumes with the weights that it began with, also offline
        return Path(hub.hf_hub_download(source, _FILE))
    except Exception as error:
        cause = f"{source} is no folder, and could not be downloaded ({type(error).__name__})"
        raise InputError(cause, _REMEDY) from error
