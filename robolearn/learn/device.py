"""Choosing the device and the precision to train in, and preparing the process."""

from __future__ import annotations

import copy
import logging
import time

import torch
from torch import Tensor
from torch.nn import functional

from robolearn.algos.base import Algorithm
from robolearn.core.errors import InputError, describe
from robolearn.core.platform import cpu_has_bfloat16, usable_cores
from robolearn.data.batch import Rollouts
from robolearn.data.preprocessing import Inputs
from robolearn.nets.network import PolicyNetwork, set_precision

log = logging.getLogger(__name__)

_MOST_THREADS = 8  # these networks gain nothing from more
_MARGIN = 1.3  # how much faster bfloat16 must be than float32
_NEGLIGIBLE = 0.003  # seconds for a pass; below this the time goes on calls, not on arithmetic
_LARGEST_BATCH, _PASSES = 64, 4


def choose_device(name: str, rank: int = 0) -> torch.device:
    """Return the device to train on. Data-parallel learners take the GPUs in turn, by `rank`.

    `auto` never takes mps, which has not been shown to train these small networks well or faster.
    """
    if name == "mps":
        return _apple_gpu()
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    failures = []
    for turn in range(count):
        device = torch.device("cuda", (rank + turn) % count)
        try:
            torch.cuda.set_device(device)
            _try_kernels(device)
        except Exception as error:  # torch has no common class for what CUDA can raise
            failures.append(f"{device} ({describe(error).splitlines()[0]})")
        else:
            if failures:
                log.warning("torch cannot run on %s; using %s", ", ".join(failures), device)
            return device
    cause = f"torch cannot run on {', '.join(failures)}" if count else "torch finds no CUDA device"
    if name == "cuda":
        raise InputError(
            f"--device cuda was asked for, but {cause}",
            "Use --device cpu, or install a build of torch and an NVIDIA driver that suit the GPU",
        )
    if failures:
        log.warning("%s; using the CPU", cause)
    return torch.device("cpu")


def _apple_gpu() -> torch.device:
    device, cause = torch.device("mps"), "torch finds no Apple GPU"
    if torch.backends.mps.is_available():
        try:
            _try_kernels(device)
        except RuntimeError as error:
            cause = f"torch cannot run on it ({describe(error).splitlines()[0]})"
        else:
            return device
    raise InputError(
        f"--device mps was asked for, but {cause}",
        "Use --device cpu, or a Mac with Apple silicon and a recent macOS",
    )


def _try_kernels(device: torch.device) -> None:
    """torch also lists a GPU that is full, or for which it, cuBLAS or cuDNN has no kernels."""
    ones = torch.ones(8, 8, 3, 3, device=device)
    maps = functional.conv2d(ones, ones).flatten(1)
    (maps @ maps).sum().item()


def prepare_process(threads: int | None) -> None:
    torch.set_num_threads(threads or max(1, min(usable_cores() - 1, _MOST_THREADS)))
    torch.set_flush_denormal(True)  # a peaked softmax is full of them, and they are slow
    # Kernels that are chosen by timing, or that add in any order, keep a seed from repeating.
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
    # TF32 keeps 10 of float32's 23 bits, so the policy would differ from the one that is served.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def settle_precision(algorithm: Algorithm, device: torch.device, wanted: str) -> str:
    """Put the algorithm's networks in the precision `wanted`, and return what `auto` came to."""
    if wanted == "auto":
        if isinstance(algorithm.needs, Rollouts):
            faster = False  # rounding would show as a difference from the policy that acted
        elif device.type == "cuda":
            faster = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            faster = device.type == "cpu" and cpu_has_bfloat16() and _is_faster(algorithm)
        wanted = "bfloat16" if faster else "float32"
    set_precision(algorithm, getattr(torch, wanted))
    return wanted


def _is_faster(algorithm: Algorithm) -> bool:
    network, preprocessor = copy.deepcopy(algorithm.policy), algorithm.policy.preprocessor
    size = min(algorithm.needs.batch_size, _LARGEST_BATCH)
    shapes = [
        (size, preprocessor.frame_stack, *image.shape) for image in preprocessor.cameras.values()
    ]
    frames = tuple(torch.ones(shape, dtype=torch.uint8) for shape in shapes)
    inputs = Inputs(frames, torch.ones(size, preprocessor.state_size))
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
