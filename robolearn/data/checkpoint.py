"""Checkpoints and published policies: one safetensors file with a manifest and a hash inside.

The header's metadata has two entries: `manifest`, which is JSON, and `sha256`, the hash of the
whole file as it would be with 64 zeros in that entry's place. Format 2 adds the tensors
`graph/*` and `probe/*`.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from robolearn.core.errors import InputError, NewerFormatError, describe
from robolearn.core.files import write_atomically
from robolearn.core.spec import Array, Spec

FORMAT = 2
SUFFIX = ".safetensors"
POLICY_PREFIX = "policy."

_HASH_KEY, _NO_HASH = b'"sha256":"', b"0" * 64
_LONGEST_HEADER = 2**24
_GRAPH, _PROBE = "graph/", "probe/"
_DTYPES = {"BOOL": "?", "U8": "u1"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fi" for size in (1, 2, 4, 8)
}
_REMEDY = "Copy it again, or use another checkpoint"


@dataclass(frozen=True)
class Manifest:
    """All that is not a tensor.

    policy: the kind of actor and its network's settings, which need no knowledge of the algorithm.
    score: the mean return of the last ten training episodes.
    """

    spec: Spec
    algorithm: str
    settings: Mapping[str, Any]
    policy: Mapping[str, Any]
    steps: int = 0
    updates: int = 0
    policy_version: int = 0
    score: float | None = None

    def __post_init__(self) -> None:
        counts = (self.steps, self.updates, self.policy_version)
        if not (
            all(isinstance(count, int) and 0 <= count < 2**63 for count in counts)
            and isinstance(self.score, float | int | None)
            and isinstance(self.algorithm, str)
            and isinstance(self.settings, Mapping)
            and isinstance(self.policy, Mapping)
        ):
            raise ValueError("a field of the manifest has the wrong type")

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"spec": self.spec.to_json()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Manifest:
        return cls(**{**fields, "spec": Spec.from_json(fields["spec"])})

    def continued_as(self, new: Manifest) -> Manifest:
        """Return this run's progress under `new` settings, which must build the same networks."""
        if new.algorithm != self.algorithm:
            raise InputError(
                f"The run was trained with {self.algorithm}, not {new.algorithm}",
                "Keep its --algo, or start a new run",
            )
        for key, value in self.policy.items():
            if new.policy.get(key) != value and not key.startswith("noise"):
                raise InputError(
                    f"The run's policy was built with {key} = {value}, not {new.policy.get(key)}",
                    "Keep that setting, or start a new run",
                )
        return replace(self, settings=new.settings, policy=new.policy)


@dataclass(frozen=True)
class Checkpoint:
    """With only the tensors named `policy.*` it can act; with all of them, go on learning.

    graphs: ONNX models. `policy` takes those tensors as inputs, and is missing if the network does
        not export. `pretrained` is the frozen encoder, with its weights inside.
    probe: inputs, and the outputs that torch computed for them with these weights. It is empty
        only in format 1, and in a checkpoint that the learner has not yet packaged.
    """

    manifest: Manifest
    tensors: Mapping[str, Array] = field(repr=False)
    graphs: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    probe: Mapping[str, Array] = field(default_factory=dict, repr=False)

    @property
    def policy_tensors(self) -> dict[str, Array]:
        return under(POLICY_PREFIX, self.tensors)

    def policy_alone(self) -> Checkpoint:
        kept = {name: t for name, t in self.tensors.items() if name.startswith(POLICY_PREFIX)}
        return replace(self, tensors=kept)

    def non_finite(self) -> str | None:
        """Name a tensor that holds NaN or infinity."""
        return next((n for n, t in self.tensors.items() if not np.isfinite(t).all()), None)

    def to_bytes(self) -> bytearray:
        manifest = {"format": FORMAT, **self.manifest.to_json()}
        metadata = {"manifest": json.dumps(manifest), "sha256": _NO_HASH.decode()}
        tensors = {name: np.asarray(tensor, order="C") for name, tensor in self.tensors.items()}
        tensors |= {_GRAPH + name: np.frombuffer(g, np.uint8) for name, g in self.graphs.items()}
        tensors |= {_PROBE + name: np.asarray(t, order="C") for name, t in self.probe.items()}
        data = bytearray(safetensors.numpy.save(tensors, metadata))
        at = data.index(_HASH_KEY) + len(_HASH_KEY)
        data[at : at + len(_NO_HASH)] = hashlib.sha256(data).hexdigest().encode()
        return data

    def save(self, path: Path) -> None:
        write_atomically(path, self.to_bytes())

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> Checkpoint:
        """Verify `data` and view its tensors in place.

        The library's loader would copy them all while holding the interpreter lock, for long
        enough to cost a serving process a deadline.
        """
        with _reading(name):
            header, start = _header(data, name)
            metadata = _metadata(header, name)
            _verify(data, name)
            manifest = _manifest(metadata, name)
            tensors = {key: _view(data, start, **entry) for key, entry in header.items()}
        state = {key: t for key, t in tensors.items() if not key.startswith((_GRAPH, _PROBE))}
        graphs = {key: tensor.tobytes() for key, tensor in under(_GRAPH, tensors).items()}
        checkpoint = cls(manifest, state, graphs, under(_PROBE, tensors))
        if broken := checkpoint.non_finite():
            raise InputError(f"{name} holds NaN or infinity in '{broken}'", "Use an earlier one")
        return checkpoint

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        _read_metadata(path)  # so that a huge file of something else is not read whole
        with _reading(str(path)):
            return cls.from_bytes(path.read_bytes(), str(path))


def under(prefix: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Return the tensors whose names start with `prefix`, named without it."""
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def read_manifest(path: Path) -> Manifest:
    """Read the manifest alone, without verifying the file."""
    with _reading(str(path)):
        return _manifest(_read_metadata(path), str(path))


def _read_metadata(path: Path) -> dict[str, str]:
    if not path.is_file():
        raise InputError(f"{path} is not a file", "Give the path of a checkpoint")
    if path.suffix.lower() == ".onnx":
        raise InputError(f"{path} is an export, which can only be run", "Give its checkpoint")
    with _reading(str(path)), path.open("rb") as file:
        start = file.read(8)
        start += file.read(min(int.from_bytes(start, "little"), _LONGEST_HEADER))
        return _metadata(_header(start, str(path))[0], str(path))


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}", "Check the path") from error
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise InputError(f"{name} is damaged ({describe(error)})", _REMEDY) from error


def _header(data: bytes, name: str) -> tuple[dict[str, Any], int]:
    end = 8 + int.from_bytes(data[:8], "little")
    if data[8:9] != b"{" or end > min(len(data), _LONGEST_HEADER):
        raise InputError(f"{name} is not a checkpoint, or only the start of one", _REMEDY)
    return json.loads(data[8:end]), end


def _metadata(header: dict[str, Any], name: str) -> dict[str, str]:
    metadata = header.pop("__metadata__", {})
    if "manifest" not in metadata:
        raise InputError(f"{name} has no robolearn manifest", "Use a checkpoint of a robolearn run")
    return metadata


def _manifest(metadata: Mapping[str, str], name: str) -> Manifest:
    fields = json.loads(metadata["manifest"])
    if (found := fields.pop("format")) not in (1, FORMAT):
        raise NewerFormatError(name, found, FORMAT)
    try:
        return Manifest.from_json(fields)
    except InputError as error:
        raise ValueError(error.cause) from error


def _verify(data: bytes, name: str) -> None:
    at = data.index(_HASH_KEY) + len(_HASH_KEY)
    end = at + len(_NO_HASH)
    digest = hashlib.sha256(data[:at] + _NO_HASH)
    digest.update(memoryview(data)[end:])
    if digest.hexdigest().encode() != data[at:end]:
        raise InputError(f"{name} is damaged or half copied: its hash does not match", _REMEDY)


def _view(data: bytes, start: int, dtype: str, shape: list[int], data_offsets: list[int]) -> Array:
    flat = np.frombuffer(data, _DTYPES[dtype], math.prod(shape), start + data_offsets[0])
    return flat.reshape(shape)
