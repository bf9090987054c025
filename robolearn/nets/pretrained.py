"""Reads ResNet-18's weights from a folder, or from the Hugging Face Hub."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import safetensors

from robolearn.core import plugins
from robolearn.core.errors import InputError, describe
from robolearn.core.spec import Array
from robolearn.nets.resnet import LAYERS, ResNet

USUAL = "timm/resnet18.a1_in1k"
_FILE, _EPSILON = "model.safetensors", 1e-5
_REMEDY = f"Give --pretrained {USUAL}, or a folder with that model's {_FILE}"


def read_pretrained(source: str) -> dict[str, Array]:
    """Return the tensors for a `ResNet`, with batch normalisation folded into the convolutions."""
    path, tensors = _find(source), {}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            for name in LAYERS:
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
        ResNet(tensors)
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
