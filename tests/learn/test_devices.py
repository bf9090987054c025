"""Devices, precision, copies and CUDA graphs. On the CPU, a trace stands in for the graph."""

import copy
import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from agents import BOTH, CPU, agent_for, fresh, random_batch, tensors
from learners import CUDA, ON_GPU
from lockstep import LockstepTrainer
from support import make_step, status
from torch.fx.experimental.proxy_tensor import make_fx

from robolearn.algos.registry import BUILT_IN, find_algorithm
from robolearn.core.errors import InputError
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.policy_store import resolve
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.learn import device as devices
from robolearn.learn.gpu import (
    CudaRecorder,
    DeviceFrames,
    Download,
    GraphedUpdates,
    Transfer,
    side_streams,
)

DECAYING_DDPG = {"algo": "ddpg", "rate_decay": 0.5, "critic_steps": 2}
each_device = pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=ON_GPU)], ids=str)
gpu_only = pytest.mark.parametrize("device", [pytest.param(CUDA, marks=ON_GPU)], ids=str)


class Tracer:
    """Like a CUDA graph, a trace replays operations on fixed tensors and runs none of our code.

    Tracing fails if a tensor's value is read.
    """

    def __init__(self, agent):
        self.agent = agent

    def run(self, work):
        return work()

    def record(self, work):
        tensors = [*self.agent.parameters(), *self.agent.buffers()]
        state, random = copy.deepcopy(tensors), torch.get_rng_state()
        try:
            trace = make_fx(lambda: work())()
        finally:
            for tensor, saved in zip(tensors, state, strict=True):
                tensor.detach().copy_(saved)
            torch.set_rng_state(random)
        return torch.no_grad()(trace)


def graphed(agent, device):
    return GraphedUpdates(agent, Tracer(agent) if device == CPU else CudaRecorder(device))


def losses(agent, update, device, count):
    transfer = Transfer(device)
    agent.observe(fresh(agent).map(lambda tensor: tensor.to(device)))
    metrics = [update(transfer.send(random_batch(agent, seed))) for seed in range(count)]
    return [each["critic_loss"].item() for each in metrics]


@pytest.fixture
def fixed_noise(monkeypatch):
    """Devices draw different random numbers. With crop=0, these are the only ones that count."""
    monkeypatch.setattr(torch, "randn_like", lambda mean: torch.full_like(mean, 0.3))

    def spread_out(*shape, device=None):
        return torch.linspace(0.01, 0.99, math.prod(shape), device=device).view(shape)

    monkeypatch.setattr(torch, "rand", spread_out)
    monkeypatch.setattr(torch, "randn", spread_out)
    monkeypatch.setattr(
        torch, "randint", lambda low, _, shape, device: torch.full(shape, low, device=device)
    )


@pytest.fixture(autouse=True)
def as_in_a_learner(monkeypatch):
    """With the settings for GPUs alone, since other tests share this process."""
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)
    devices.prepare_process(torch.get_num_threads())


@pytest.fixture
def gpus(monkeypatch):
    """Pretend that there is a GPU for each item of this list: None, or what using it raises."""
    found, ones = [], torch.ones

    def ones_on(*shape, device):
        if error := found[device.index]:
            raise error
        return ones(*shape)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(found))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(found))
    monkeypatch.setattr(torch.cuda, "set_device", MagicMock())
    monkeypatch.setattr(torch, "ones", ones_on)
    return found


NO_KERNELS = RuntimeError("CUDA error: no kernel image is available\nFor debugging consider")


def test_a_gpu_that_torch_cannot_run_is_passed_over_or_refused(gpus, caplog):
    gpus.append(NO_KERNELS)
    assert devices.choose_device("auto") == CPU
    assert "no kernel image is available); using the CPU" in caplog.text
    with pytest.raises(InputError, match=r"cuda:0 .*no kernel image.*Use --device cpu"):
        devices.choose_device("cuda")


@pytest.mark.parametrize(
    ("found", "taken"),
    [([None], [0, 0, 0]), ([None, None], [0, 1, 0]), ([NO_KERNELS, None, None], [1, 1, 2])],
)
def test_learners_are_dealt_the_gpus_that_work(gpus, found, taken):
    gpus += found
    for rank, index in enumerate(taken):
        assert devices.choose_device("auto", rank) == torch.device("cuda", index)
        torch.cuda.set_device.assert_called_with(torch.device("cuda", index))


@pytest.fixture
def stream_pool(monkeypatch):
    """Deals 32 streams in turn, as torch does, and notes those that work is put on."""
    pool = itertools.cycle([MagicMock(device=torch.device("cuda", 1)) for _ in range(32)])
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: next(pool))
    for name in ("stream", "current_stream", "set_device"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    yield lambda: torch.cuda.stream.call_args.args[0]
    side_streams.cache_clear()


def test_no_copy_is_ever_put_on_the_stream_that_is_captured(stream_pool):
    device, copying, capturing = torch.device("cuda", 1), set(), set()
    Transfer(device).upload_stream()
    copying.add(stream_pool())
    for _ in range(40):
        Download({}, device)
        copying.add(stream_pool())
        CudaRecorder(device).run(dict)
        capturing.add(stream_pool())
    assert copying.isdisjoint(capturing)


def test_the_prefetching_thread_makes_the_learners_gpu_its_own(stream_pool):
    transfer = Transfer(torch.device("cuda", 1))
    with ThreadPoolExecutor(1) as prefetcher:
        prefetcher.submit(transfer.upload_stream).result()
    torch.cuda.set_device.assert_called_once_with(transfer.device)


def test_a_learner_asks_for_whole_floats_and_kernels_that_repeat():
    cudnn = torch.backends.cudnn
    assert cudnn.deterministic and not cudnn.benchmark
    assert not (cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)


@gpu_only
def test_float32_is_as_exact_as_on_the_cpu(device):
    """TF32 is off by some 3e-4."""
    found = []
    for place in (CPU, device):
        agent = agent_for(BOTH, device=place, channels=32, frame_stack=4, keypoints="maps")
        batch = Transfer(place).send(random_batch(agent, 0))
        found.append(agent.policy.features(batch.before)[:, :-3].cpu())
    assert (found[1] - found[0]).norm() < 1e-5 * found[0].norm()


@gpu_only
def test_graphs_are_recorded_while_another_thread_copies(device):
    """As after each of many `robolearn set`s, which would go round torch's pool of streams."""
    agent, transfer, done = agent_for(BOTH, device=device), Transfer(device), []
    batch = random_batch(agent, 0)

    def copy_all_along():
        while not done:
            assert transfer.send(batch).reward.tolist() == batch.reward.tolist()

    with ThreadPoolExecutor(1) as prefetcher:
        copying = prefetcher.submit(copy_all_along)
        try:
            for _ in range(33):
                update = graphed(agent, device)
                metrics = [update(sent) for sent in [transfer.send(batch)] * 4]
                assert update.is_recorded and metrics[-1]["critic_loss"].isfinite()
        finally:
            done.append(True)
    copying.result()


@gpu_only
@pytest.mark.parametrize("algo", BUILT_IN)
def test_every_algorithm_repeats_bit_for_bit(device, algo):
    robot = {"acer": "robots:SeenPick", "spiral": "robots:Stamp"}.get(algo, "robots:Dot")
    tuning = find_algorithm(algo).Config.pick({"warmup_steps": 40, "rollout_steps": 20})
    a, b = (LockstepTrainer(algo, robot, device=device, **tuning).train(80).agent for _ in range(2))
    assert a.updates
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


@gpu_only
@pytest.mark.parametrize("wanted", ["float32", "bfloat16"])
def test_a_seeded_lockstep_run_repeats_bit_for_bit(processes, tmp_path, device, wanted):
    flags = ("--robot", "sim-reach", "--pace", "lockstep", "--steps", 400, "--seed", 7)
    tuning = ("--precision", wanted)
    for twin in [processes.start("train", name, *flags, *tuning) for name in "ab"]:
        assert "on cuda:0" in twin.finish() and "cannot run as a CUDA graph" not in twin.output
    a, b = (Checkpoint.load(resolve(str(tmp_path / name))) for name in "ab")
    assert a.manifest.updates >= 200
    np.testing.assert_equal(a.tensors, b.tensors)


@each_device
@pytest.mark.parametrize(
    ("preset", "tuning"),
    [
        pytest.param("paper", {}, marks=pytest.mark.slow),
        (None, {"cached_batch_size": 16, "cached_updates": 1, "model_horizon": 1}),
        (None, DECAYING_DDPG),
    ],
)
def test_a_recorded_update_is_the_eager_one_on_the_cpu(fixed_noise, device, preset, tuning):
    eager = agent_for(BOTH, preset, crop=0, **tuning)
    agent = agent_for(BOTH, preset, device, crop=0, **tuning)
    update = graphed(agent, device)
    expected = losses(eager, eager.update, CPU, 12)
    tolerance = 1e-5 if device == CPU else 0.03
    assert losses(agent, update, device, 12) == pytest.approx(expected, rel=tolerance)
    assert update.is_recorded and agent.updates == 12


@each_device
def test_a_recording_draws_new_crops_and_noise_and_follows_a_rollback(device):
    agent = agent_for(BOTH, device=device)
    update, batch = graphed(agent, device), Transfer(device).send(random_batch(agent, 0))
    losses(agent, update, device, 4)
    state, seen = copy.deepcopy(agent.state_dict()), []
    for seed in (1, 2, 1):
        agent.load_state_dict(state)
        torch.manual_seed(seed)
        seen.append(update(batch)["critic_loss"].item())
    assert update.is_recorded and seen[0] == pytest.approx(seen[2], rel=1e-5) and seen[0] != seen[1]


@each_device
def test_an_update_that_cannot_be_recorded_says_so_and_goes_on(device, caplog):
    agent = agent_for(BOTH, device=device)
    learn = agent.learn
    agent.learn = lambda batch, plan: (batch.reward.sum().item(), learn(batch, plan))[1]
    update = graphed(agent, device)
    assert np.isfinite(losses(agent, update, device, 6)).all()
    assert caplog.text.count("cannot run as a CUDA graph") == 1
    assert not update.is_recorded and agent.updates == 6


@pytest.mark.parametrize("preset", ["paper", None])
def test_no_shape_or_step_depends_on_a_value(preset):
    """Meta tensors have no values, so anything that would wait for a GPU raises."""
    agent = agent_for(BOTH, preset, torch.device("meta"))
    for optimiser in agent.children():
        optimiser.step = lambda gradients: None  # the fused kernel has no meta version
    metrics = agent.update(tensors(agent, 0).map(lambda tensor: tensor.to("meta")))
    assert {value.device.type for value in metrics.values()} == {"meta"} and "entropy" in metrics


@each_device
def test_frames_on_the_device_give_the_same_batches(device):
    agent, transfer = agent_for(BOTH, frame_stack=3), Transfer(device)
    preprocessor, batches = agent.policy.preprocessor, []
    for replay in (
        ReplayBuffer(preprocessor, 30),
        ReplayBuffer(preprocessor, 30, partial(DeviceFrames, transfer)),
    ):
        for index in range(50):
            replay.add(0, make_step(BOTH, 1, index, fill=index))
        batches.append(transfer.send(replay.sample(agent.needs, np.random.default_rng(0))).parts)
    torch.testing.assert_close(*batches, rtol=0, atol=0)


def test_batches_reach_a_device_that_has_no_streams():
    batch = Transfer(torch.device("meta")).send(random_batch(agent_for(BOTH), 0))
    assert {part.device.type for part in batch.parts} == {"meta"}


@each_device
def test_a_download_is_of_the_moment_that_it_began(device):
    weights = torch.ones(2000, 500, device=device).T
    download = Download({"weights": weights}, device)
    weights.zero_()
    assert download.arrays()["weights"].all() and download.has_arrived


@each_device
@pytest.mark.parametrize("preset", ["paper", None])
def test_bfloat16_is_near_float32(fixed_noise, device, preset):
    found = []
    for wanted in ("float32", "bfloat16"):
        agent = agent_for(BOTH, preset, device, crop=0)
        devices.settle_precision(agent, device, wanted)
        found.append(losses(agent, agent.update, device, 3))
    assert found[1] == pytest.approx(found[0], rel=0.03) and found[1] != found[0]


@pytest.mark.parametrize(
    ("has_it", "plain", "reduced", "chosen"),
    [
        (True, 0.1, 0.05, "bfloat16"),
        (True, 0.1, 0.09, "float32"),
        (True, 0.001, 0.0005, "float32"),
        (False, 0.1, 0.05, "float32"),
    ],
)
def test_bfloat16_is_chosen_only_for_a_clear_gain(monkeypatch, has_it, plain, reduced, chosen):
    clock = itertools.accumulate(itertools.cycle([0, plain, 0, reduced]))
    monkeypatch.setattr(devices.time, "thread_time", lambda: next(clock))
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: has_it)
    agent = agent_for(BOTH)
    state = copy.deepcopy(agent.state_dict())
    assert devices.settle_precision(agent, CPU, "auto") == chosen
    assert agent.critics.layers.precision == getattr(torch, chosen)
    torch.testing.assert_close(agent.state_dict(), state, rtol=0, atol=0)


@gpu_only
def test_a_replayed_update_never_waits_for_a_value(device):
    agent = agent_for(BOTH, device=device)
    update, batch = graphed(agent, device), Transfer(device).send(random_batch(agent, 0))
    losses(agent, update, device, 4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = update(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["critic_loss"].isfinite()


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=ON_GPU)]
)
def test_it_learns_in_bfloat16_and_resumes(train_here, tmp_path, device):
    flags = ("--robot", "robots:Dot", "--pace", "lockstep", "--steps", 700, "--seed", 0)
    tuning = ("--warmup-steps", 100, "--updates-per-step", 1, "--discount", 0.5, "--n-step", 1)
    small = ("--batch-size", 32, "--width", 32, "--precision", "bfloat16", "--device", device)
    said = train_here("run", *flags, *tuning, *small)
    assert "in bfloat16" in said and "cannot run as a CUDA graph" not in said
    assert status(tmp_path / "run")["mean_return"] > -2  # see Dot
    assert "resumed from step 700" in train_here("run", "--resume", "--steps", 30)
