"""Whether to train in bfloat16. Some processors have it and gain little, so it is measured."""

from __future__ import annotations

import copy
import time
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from robolearn.algos.base import Algorithm
from robolearn.data.batch import Rollouts
from robolearn.data.view import Inputs
from robolearn.nets.network import PolicyNetwork, set_precision

_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's
_MARGIN = 1.3  # how much faster it must be
_NEGLIGIBLE = 0.003  # seconds for a pass; below this the time goes on calls, not on arithmetic
_LARGEST_BATCH, _PASSES = 64, 4


def settle_precision(algorithm: Algorithm, device: torch.device, wanted: str) -> str:
    """Put the algorithm's networks in the precision `wanted`, and return what `auto` came to."""
    if wanted == "auto":
        if isinstance(algorithm.needs, Rollouts):
            faster = False  # rounding would show as a difference from the policy that acted
        elif device.type == "cuda":
            faster = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            faster = cpu_has_bfloat16() and _is_faster(algorithm)
        wanted = "bfloat16" if faster else "float32"
    set_precision(algorithm, getattr(torch, wanted))
    return wanted


def cpu_has_bfloat16() -> bool:
    with suppress(OSError):
        return not _FLAGS.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


def _is_faster(algorithm: Algorithm) -> bool:
    network, view = copy.deepcopy(algorithm.policy), algorithm.policy.view
    size = min(algorithm.needs.batch_size, _LARGEST_BATCH)
    shapes = [(size, view.frame_stack, *image.shape) for image in view.cameras.values()]
    frames = tuple(torch.ones(shape, dtype=torch.uint8) for shape in shapes)
    inputs = Inputs(frames, torch.ones(size, view.state_size))
    # The two take turns, so that a slow spell of the machine does not count against one alone.
    passes = [
        [_seconds_a_pass(network, inputs, dtype) for dtype in (torch.float32, torch.bfloat16)]
        for _ in range(_PASSES)
    ]
    plain, halved = map(min, zip(*passes, strict=True))
    return plain > max(_NEGLIGIBLE, _MARGIN * halved)


def _seconds_a_pass(network: PolicyNetwork, inputs: Inputs[Tensor], dtype: torch.dtype) -> float:
    """Processor time, which the other services' start-up does not add to."""
    set_precision(network, dtype)
    began = time.thread_time()
    network(inputs)[0].sum().backward()
    return time.thread_time() - began
