"""The policy network as it acts, its export to an ONNX graph, and the packaging of checkpoints.

The graph takes the weights as inputs, so one export serves an architecture for a whole run. Each
set of weights travels with a probe: fixed inputs, and what torch computed for them. A runtime must
reproduce the probe before the policy drives.
"""

from __future__ import annotations

import copy
import hashlib
import io
import json
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from robolearn.core.errors import InputError, describe
from robolearn.core.spec import Array, Discrete
from robolearn.data.checkpoint import POLICY_PREFIX, Checkpoint
from robolearn.data.preprocessing import Inputs
from robolearn.nets.network import PolicyNetwork, load_weights, rebuild, set_precision
from robolearn.nets.pooling import SpatialPool
from robolearn.nets.pretrained import FORMAT_1_PREFIX, ResNetFeatures
from robolearn.nets.runtime import OnnxRuntime, disagreement, make_probe
from robolearn.nets.settings import UR5_GRID, not_as_described

log = logging.getLogger(__name__)

OPSET = 18
# This last step of a trace has nothing to do here, but imports onnx, which would delay a robot's
# first tick by most of a second.
_INSERT_CUSTOM_FUNCTIONS = (
    "torch.onnx._internal.torchscript_exporter.onnx_proto_utils._add_onnxscript_fn"
)


class Inference(nn.Module):
    """A copy of a network in float32 and evaluation mode, as a function of plain tensors.

    Its inputs are `frames.N` for each camera, `state`, `noise` and `memory`. Its outputs are those
    of `Actor.act`, and with a built-in encoder `keypoints.N` and `attention.N`.
    """

    def __init__(self, network: PolicyNetwork, device: str = "cpu") -> None:
        super().__init__()
        self.policy, self._device = copy.deepcopy(network).to(device), device
        set_precision(self, torch.float32)
        frames = [f"frames.{index}" for index in range(len(network.preprocessor.cameras))]
        self.input_names = [*frames, "state", "noise", "memory"]
        self.eval()

    def outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        *frames, state, noise, memory = inputs
        shown: dict[str, Tensor] = {}

        def keep(camera: int, pool: Any, arguments: tuple[Tensor], pooled: Tensor) -> None:
            """Join what a camera's pools show. One that pools each frame has the newest last."""
            newest = slice(pool.frames - 1, None, pool.frames)
            maps, key = arguments[0][newest], f"keypoints.{camera}"
            keypoints, attention = pool.keypoints(maps, pooled[newest]), pool.attention(maps)
            if key in shown:
                keypoints = torch.cat([shown[key], keypoints], 2)
                attention = torch.maximum(shown[f"attention.{camera}"], attention)
            shown[key], shown[f"attention.{camera}"] = keypoints, attention

        with ExitStack() as hooks:
            for index, camera in enumerate(self.policy.encoder.cameras):
                for pool in camera.modules():
                    if isinstance(pool, SpatialPool):
                        hooks.enter_context(pool.register_forward_hook(partial(keep, index)))
            features = self.policy.features(Inputs(tuple(frames), state))
        return self.policy.actor.act(features, noise, memory) | shown

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(*inputs).values())

    @torch.no_grad()
    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Implements `Runtime`."""
        tensors = (torch.tensor(inputs[name], device=self._device) for name in self.input_names)
        return {name: output.cpu().numpy() for name, output in self.outputs(*tensors).items()}

    def example(self, batch: int) -> dict[str, Array]:
        """Return inputs like a robot's: frames of coloured blocks, and states in their range."""
        rng, policy = np.random.default_rng(batch), self.policy
        preprocessor, frames = policy.preprocessor, []
        for image in preprocessor.cameras.values():
            shape = (batch, preprocessor.frame_stack, 4, 4, image.channels)
            rows, columns = (np.arange(side) * 4 // side for side in image.shape[:2])
            frames.append(rng.integers(0, 256, shape, np.uint8).take(rows, 2).take(columns, 3))
        state, noise, memory = (
            rng.standard_normal((batch, size), np.float32)
            for size in (preprocessor.state_size, policy.actor.noise_size, policy.actor.memory_size)
        )
        scaling = policy.normaliser.state
        state = scaling.mean.numpy() + state / scaling.scale.numpy()
        # Noise alone decides between choices, so that rounding cannot tip a near tie.
        noise *= 1e6 if isinstance(preprocessor.spec.action, Discrete) else 0.1
        return dict(zip(self.input_names, [*frames, state, noise, memory], strict=True))


class Packager:
    """Exports a network once, and then adds its graphs and a probe to any set of its weights."""

    def __init__(self, network: PolicyNetwork) -> None:
        self._inference, self._lock = Inference(network), threading.Lock()
        self._graphs: dict[str, bytes] = {}
        try:
            self._graphs["policy"] = _export_policy(network)
        except ExportError as error:
            log.warning("the policy does not export to ONNX, so torch will run it (%s)", error)
        if isinstance(frozen := network.preprocessor.frozen, ResNetFeatures):
            cameras = enumerate(network.preprocessor.frozen_cameras.values())
            frames = {f"frame.{index}": np.zeros(image.shape, np.uint8) for index, image in cameras}
            self._graphs["pretrained"] = export_graph(frozen, frames, ["features"])

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Safe to call from any thread."""
        with self._lock:
            load_weights(self._inference.policy, checkpoint)
            inputs = self._inference.example(2)
            probe = make_probe(inputs, self._inference.run(inputs))
        manifest = checkpoint.manifest
        if frozen := self._inference.policy.preprocessor.frozen:
            manifest = replace(manifest, policy={**manifest.policy, "features": frozen.name})
        return Checkpoint(manifest, without_pretrained(checkpoint.tensors), self._graphs, probe)


def without_pretrained(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Format 1 kept the frozen encoder's weights among the policy's. Its graph holds them now."""
    prefix = POLICY_PREFIX + FORMAT_1_PREFIX
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}


# By architecture, since building and exporting take far longer than loading weights.
_packagers: dict[str, Packager] = {}
_networks: dict[str, PolicyNetwork] = {}


def package(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """Add graphs and a probe to a checkpoint of built-in networks that has none, as in format 1."""
    if (architecture := _architecture(checkpoint)) not in _packagers:
        _packagers[architecture] = Packager(rebuild(checkpoint, name))
    try:
        return _packagers[architecture](checkpoint)
    except RuntimeError as error:
        raise not_as_described(name, str(error)) from error


def torch_runtime(checkpoint: Checkpoint, name: str, device: str) -> Inference:
    if (architecture := _architecture(checkpoint)) not in _networks:
        _networks[architecture] = rebuild(checkpoint, name)
    if device == "cuda":  # TF32 keeps too few bits to reproduce a probe
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    inference = Inference(_networks[architecture], device)
    load_weights(inference.policy, checkpoint)
    return inference


def _architecture(checkpoint: Checkpoint) -> str:
    """Digest all that a network is built from, which in format 1 includes some tensors."""
    manifest, digest = checkpoint.manifest, hashlib.sha256()
    digest.update(json.dumps([manifest.spec.to_json(), manifest.policy]).encode())
    for name, tensor in sorted(checkpoint.policy_tensors.items()):
        if name.startswith((FORMAT_1_PREFIX, UR5_GRID)):
            digest.update(tensor.tobytes())
    return digest.hexdigest()


class ExportError(Exception):
    """Neither of torch's exporters gave a graph that computes what the module does."""


def _export_policy(network: PolicyNetwork) -> bytes:
    inference, changed = Inference(network), Inference(network)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():  # other weights than the export's, and none that is still zero
        for weight in changed.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.add_(noise * (0.01 + 0.1 * weight.abs().mean()))
    weights = {name: tensor.numpy() for name, tensor in changed.state_dict().items()}

    def check(graph: bytes) -> None:
        others = changed.example(3)
        probe = make_probe(others, changed.run(others))
        if fault := disagreement(OnnxRuntime(graph, weights), probe):
            raise ExportError(fault)

    inputs = inference.example(2)
    return export_graph(inference, inputs, list(inference.run(inputs)), check, for_any_weights=True)


def export_graph(
    module: nn.Module,
    inputs: Mapping[str, Array],
    outputs: Sequence[str],
    check: Callable[[bytes], None] = lambda graph: None,
    for_any_weights: bool = False,
) -> bytes:
    """Export with torch.onnx. `for_any_weights` makes them inputs, and frees the batch size.

    Tracing takes a fraction of a second, so it is tried first. torch.export takes several seconds,
    and covers more layers.
    """
    arguments = tuple(torch.tensor(array) for array in inputs.values())
    export = partial(
        torch.onnx.export,
        module,
        arguments,
        input_names=list(inputs),
        output_names=list(outputs),
        opset_version=OPSET,
    )
    for exporter in (_by_tracing, _by_torch_export):
        try:
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
                graph = exporter(export, for_any_weights)
            check(graph)
            return graph
        except Exception as error:  # the exporters and the runtime share no class of error
            cause = describe(error.__cause__ or error).splitlines()[0]
            log.debug("%s failed", exporter.__name__, exc_info=True)
    raise ExportError(cause[:200])


def _by_tracing(export: partial[Any], for_any_weights: bool) -> bytes:
    # A trace would keep just one side of an `if` on a tensor. torch's own layers only test sizes.
    category = torch.jit.TracerWarning  # type: ignore[attr-defined]
    warnings.filterwarnings("error", category=category, module=r"(?!torch\.)")
    file, names = io.BytesIO(), export.keywords["input_names"]
    with patch(_INSERT_CUSTOM_FUNCTIONS, lambda graph, _: graph):
        export(
            file,
            dynamo=False,
            export_params=not for_any_weights,
            keep_initializers_as_inputs=for_any_weights,  # or weights that start equal are merged
            do_constant_folding=not for_any_weights,
            dynamic_axes={name: {0: "batch"} for name in names} if for_any_weights else None,
        )
    return file.getvalue()


def _by_torch_export(export: partial[Any], for_any_weights: bool) -> bytes:
    module, arguments = export.args
    shapes = (({0: torch.export.Dim.DYNAMIC},) * len(arguments),) if for_any_weights else None
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), ExitStack() as stack:
        logging.disable(logging.ERROR)  # a failure prints pages of graphs
        stack.callback(logging.disable, logging.NOTSET)
        program = export(dynamo=True, dynamic_shapes=shapes, optimize=False, verbose=False)
    graph = program.model.graph
    for name in module.state_dict() if for_any_weights else ():
        if name in graph.initializers:
            graph.inputs.append(graph.initializers.pop(name))
    return program.model_proto.SerializeToString()


if __name__ == "__main__":  # a process of its own, so that a server or a robot never imports torch
    torch.set_num_threads(1)
    try:
        old = Checkpoint.from_bytes(sys.stdin.buffer.read(), sys.argv[1])
        sys.stdout.buffer.write(package(old, sys.argv[1]).to_bytes())
    except InputError as refusal:
        sys.exit(refusal.cause)
