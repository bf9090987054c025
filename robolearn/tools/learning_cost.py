"""Measures the time and memory that learning takes, for `doctor` and `bench update`."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from robolearn.algos.registry import configure, find_algorithm
from robolearn.core.errors import InputError
from robolearn.core.platform import memory_bytes, tune_allocator
from robolearn.core.spec import Box, Image, Spec
from robolearn.core.step import Step
from robolearn.data.batch import Transitions
from robolearn.data.checkpoint import Checkpoint, Manifest
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.learn.device import choose_device, prepare_process, settle_precision
from robolearn.learn.gpu import GraphedUpdates, Transfer, updater
from robolearn.learn.replay import make_replay, rows_needed
from robolearn.learn.settings import ComputeSettings
from robolearn.policy.loading import build_policy

# `bench update` uses the observation size of Yuan and Mahmood (2022).
SPEC = Spec({"image": Image(90, 160), "state": Box([-1] * 15, [1] * 15)}, Box([-1] * 5, [1] * 5), 1)
_FULL_WORK = {"image_size": 120, "frame_stack": 3}
_ROWS = 512
_ANSWERS = 200
_REST = 0.002  # seconds between answers, in which caches cool as they do in a run


def measure_policy(
    spec: Spec, settings: ComputeSettings, tuning: Mapping[str, Any]
) -> tuple[list[float], int, int]:
    """Return the seconds of each answer, and the bytes of a full replay buffer and of memory."""
    from robolearn.nets.inference import Packager

    config = configure(settings.algo, spec, choose_device(settings.device), settings.preset, tuning)
    algorithm = find_algorithm(settings.algo)(spec, config, torch.device("cpu"))
    manifest = Manifest(spec, settings.algo, {}, algorithm.policy.describe(), updates=1)
    tensors = {name: tensor.numpy() for name, tensor in algorithm.state_dict().items()}
    packaged = Packager(algorithm.policy)(Checkpoint(manifest, tensors))
    policy = build_policy(packaged, "A new policy", config.user_networks.values())
    step = Step(0, 0, {name: np.zeros(s.shape, s.dtype) for name, s in spec.observations.items()})
    rng, seconds = np.random.default_rng(0), []
    for _ in range(_ANSWERS):
        time.sleep(_REST)
        began = time.monotonic()
        policy.act([policy.observe(None, step)], rng)
        seconds.append(time.monotonic() - began)
    replay = rows_needed(algorithm.needs) * ReplayBuffer.row_bytes(algorithm.policy.preprocessor)
    return seconds, replay, memory_bytes()


def measure_updates(seconds: float, values: Mapping[str, Any]) -> dict[str, Any]:
    """Measure the update rate, and compare its FLOPS with the device's matrix multiplication."""
    from torch.utils.flop_counter import FlopCounterMode

    settings, tuning = ComputeSettings.parse_own(values), ComputeSettings.others(values)
    device = choose_device(settings.device)
    prepare_process(settings.threads)
    tune_allocator()
    kind = find_algorithm(settings.algo)
    chosen = {**kind.Config.pick(_FULL_WORK), **tuning}
    algorithm = kind(SPEC, configure(settings.algo, SPEC, device, settings.preset, chosen), device)
    needs = algorithm.needs
    if not isinstance(needs, Transitions):
        raise InputError(
            f"{settings.algo} learns from rollouts, so it has no steady rate of updates",
            "Measure sac-rad or ddpg, or use `robolearn bench skill`",
        )
    precision = settle_precision(algorithm, device, settings.precision)
    transfer, rng = Transfer(device), np.random.default_rng(0)
    replay = make_replay(algorithm.policy.preprocessor, _ROWS, transfer)
    _fill(replay, rng)
    algorithm.observe(transfer.send(replay.newest(20)))

    def two_updates(update: Callable[..., object]) -> None:
        """Update twice, because the actor may be updated only every second time."""
        for _ in range(2):
            batch = replay.sample(needs, rng)
            assert batch is not None, "the replay is full"
            update(transfer.send(batch))

    with FlopCounterMode(display=False) as counter:
        two_updates(algorithm.update)
    update = updater(algorithm, device)
    rate = 2 * _calls_per_second(partial(two_updates, update), seconds, device)
    gigaflop = counter.get_total_flops() / 2e9
    best = _best_gigaflops(device, getattr(torch, precision), seconds / 20)
    figures = {
        "updates_per_second": round(rate, 3),
        "precision": precision,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "cuda_graph": isinstance(update, GraphedUpdates) and update.is_recorded,
        "gigaflop_per_update": round(gigaflop, 3),
        "matmul_gigaflops": round(best, 1),
        "share_of_matmul_rate": round(rate * gigaflop / best, 3),
    }
    if figures["cuda_graph"]:
        eager = partial(two_updates, algorithm.update)
        rate = 2 * _calls_per_second(eager, seconds / 4, device)
        figures["updates_per_second_without_graph"] = round(rate, 3)
    return figures


def _fill(replay: ReplayBuffer, rng: np.random.Generator) -> None:
    for index in range(_ROWS):
        observation = {
            "image": rng.integers(0, 256, SPEC.observations["image"].shape, np.uint8),
            "state": rng.random(SPEC.state_size, np.float32),
        }
        applied = rng.random(SPEC.action.shape, np.float32)
        replay.add(0, Step(0, index, observation, applied, reward=rng.random()))


def _best_gigaflops(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """Take the fastest of three ways to multiply, which use different libraries on a CPU."""
    side = 4096 if device.type == "cuda" else 1024
    a, b = torch.rand(2, side, side, device=device).to(dtype)
    as_maps = a.view(1, side // 32, 32, side).permute(0, 3, 1, 2)
    ways = [
        partial(torch.mm, a, b),
        partial(torch.mm, a, b.T),
        partial(functional.conv2d, as_maps, b[..., None, None]),
    ]
    return max(_calls_per_second(way, seconds, device) for way in ways) * 2 * side**3 / 1e9


def _calls_per_second(call: Callable[[], object], seconds: float, device: torch.device) -> float:
    on_gpu = device.type != "cpu"
    finish = torch.get_device_module(device).synchronize
    for _ in range(10 if on_gpu else 2):
        call()
    finish()
    began, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - began < seconds:
        call()
        calls += 1
    finish()
    return calls / (time.perf_counter() - began)
