"""Joins a checkpoint's graphs and their preprocessing into one self-contained ONNX model."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir.passes.common
import torch
from onnx import compose, numpy_helper
from torch import Tensor, nn

from robolearn.core.spec import Array, Box, Discrete, Image
from robolearn.data.checkpoint import Checkpoint, under
from robolearn.data.preprocessing import FROZEN_FEATURES, Preprocessor, boxes
from robolearn.nets.inference import export_graph
from robolearn.nets.runtime import INPUT, OUTPUT


def standalone_model(checkpoint: Checkpoint, preprocessor: Preprocessor) -> onnx.ModelProto:
    surround = Surround(preprocessor, checkpoint.probe)
    names = list(surround.outputs(*map(torch.tensor, surround.example.values())))
    model = onnx.load_from_string(export_graph(surround, surround.example, names))
    graph = model.graph
    for name, data in checkpoint.graphs.items():
        inner = onnx.load_from_string(data)
        weights = [each.name for each in inner.graph.input if each.name in checkpoint.tensors]
        inner.graph.initializer.extend(
            numpy_helper.from_array(np.array(checkpoint.tensors[key]), key) for key in weights
        )
        inner = compose.add_prefix(inner, f"{name}/")
        graph.node.extend(inner.graph.node)
        graph.initializer.extend(inner.graph.initializer)
        model.functions.extend(inner.functions)
        domains = {each.domain for each in model.opset_import}
        model.opset_import.extend(each for each in inner.opset_import if each.domain not in domains)
        model.ir_version = max(model.ir_version, inner.ir_version)

    # A caller gives every input, even one that this policy ignores.
    del graph.input[:]
    for name, array in surround.example.items():
        if name in surround.public_inputs:
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
    del graph.output[2:]
    joined = onnx_ir.from_proto(model)
    joined.graph.sort()
    onnx_ir.passes.common.RemoveUnusedNodesPass()(joined)
    return onnx_ir.to_proto(joined)


class Surround(nn.Module):
    """What `Preprocessor` and `NetworkPolicy` do before and after the network, for one robot.

    A graph's inputs are among its outputs, and a graph's outputs among its inputs. Both are named
    GRAPH/NAME, which is how they join up.
    """

    def __init__(self, preprocessor: Preprocessor, probe: Mapping[str, Array]) -> None:
        super().__init__()
        self._preprocessor, spec = preprocessor, preprocessor.spec
        given, computed = under(INPUT, probe), under(OUTPUT, probe)
        self._noise_size = given["noise"].shape[1]
        self._older = [
            (preprocessor.frame_stack - 1, *i.shape) for i in preprocessor.cameras.values()
        ]
        history = preprocessor.action_history * preprocessor.action_size
        self._sizes = [1, history, given["memory"].shape[1], *map(math.prod, self._older)]

        spaces = {f"observation.{name}": space for name, space in spec.observations.items()}
        spaces["applied"] = spec.action
        self.example = {name: np.zeros(space.shape, space.dtype) for name, space in spaces.items()}
        self.example["memory"] = np.zeros(sum(self._sizes), np.float32)
        self.public_inputs = set(self.example)
        for name in sorted(computed.keys() & {"action", "next_memory"}):
            self.example[f"policy/{name}"] = computed[name][:1]
        if preprocessor.frozen:
            size = FROZEN_FEATURES * len(spec.cameras)
            self.example["pretrained/features"] = np.zeros(size, np.float32)

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(*values).values())

    def outputs(self, *values: Tensor) -> dict[str, Tensor]:
        preprocessor, inputs = self._preprocessor, dict(zip(self.example, values, strict=True))
        seen = {name: inputs[f"observation.{name}"] for name in preprocessor.spec.observations}
        has_begun, history, hidden, *stacks = inputs["memory"].split(self._sizes)
        if preprocessor.action_history:
            middle, scale = map(torch.tensor, preprocessor.middle_and_scale)
            applied = ((inputs["applied"] - middle) * scale).clamp(-1, 1).float()
            history = torch.cat([history[preprocessor.action_size :], applied * has_begun])

        state = []
        for name, space in preprocessor.spec.observations.items():
            if isinstance(space, Box):
                state.append(seen[name])
            elif isinstance(space, Discrete):
                counts = enumerate(space.counts)
                state += [(torch.arange(count) == seen[name][at]).float() for at, count in counts]
        inner = {}
        if preprocessor.frozen:
            state.append(inputs["pretrained/features"])
            for index, (name, image) in enumerate(preprocessor.frozen_cameras.items()):
                inner[f"pretrained/frame.{index}"] = self._shrink(name, seen[name], image).byte()
        inner["policy/state"] = torch.cat([part[None] for part in (*state, history)], 1)
        inner["policy/noise"] = has_begun.new_zeros(1, self._noise_size)
        inner["policy/memory"] = hidden[None]

        kept = [torch.ones(1), history, inputs.get("policy/next_memory", hidden[None])[0]]
        for index, (name, image) in enumerate(preprocessor.cameras.items()):
            stack = self._shrink(name, seen[name], image)[None]
            if preprocessor.frame_stack > 1:  # an episode's first frame fills the stack
                older = stacks[index].view(self._older[index]) + (1 - has_begun) * stack
                stack = torch.cat([older, stack])
                kept.append(stack[1:].flatten())
            inner[f"policy/frames.{index}"] = stack.byte()[None]

        action = inputs["policy/action"][0]
        if isinstance(preprocessor.spec.action, Box):
            low, high = map(torch.tensor, preprocessor.action_range)
            action = torch.minimum(low + (action.double() + 1) / 2 * (high - low), high).float()
        return {"action": action, "next_memory": torch.cat(kept), **inner}

    def _shrink(self, name: str, frame: Tensor, to: Image) -> Tensor:
        rows, columns = boxes(self._preprocessor.spec.cameras[name].shape, to)
        count = len(rows) * len(columns)
        strips = frame[torch.tensor(rows)].float().sum(0).view(to.height, -1)
        sums = strips.t()[torch.tensor(columns)].sum(0)
        return ((sums + count // 2) / count).floor().t().reshape(to.shape)
