"""`--device mps`, as far as it can be tested without a Mac."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from learners import TINY
from lockstep import CPU, open_robot, run_episode
from support import wait_for
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from robolearn.algos.registry import BUILT_IN, configure, find_algorithm
from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown, is_main_thread
from robolearn.data.checkpoint import Manifest
from robolearn.data.run import Run
from robolearn.learn import device as devices
from robolearn.learn.diagnostics import LearnerDiagnostics
from robolearn.learn.gpu import Transfer
from robolearn.learn.prefetch import Prefetcher
from robolearn.learn.replay import make_replay, rows_needed
from robolearn.learn.samplers import make_sampler
from robolearn.learn.settings import LearnSettings
from robolearn.learn.trainer import Trainer, restore
from robolearn.policy.loading import load_policy
from robolearn.telemetry.events import EventWriter, Tail

MPS, SLOW = torch.device("mps"), [pytest.mark.slow]
TAKE_BOTH_DEVICES = {"copy_", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type"}
ROBOTS = {"sac-rad": "Dot", "ddpg": "Dot", "spiral": "Stamp"}
BRIEF = {"rollout_steps": 20, "batch_size": 8, "epochs": 1, "value_epochs": 1, "policy_steps": 2}
BRIEF |= {"solver_steps": 2, "discriminator_updates": 1, "max_lag": 100}


def is_on_mps(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_mps")


class EmulatedMps(TorchFunctionMode):
    """Computes on the CPU, marks the memory that would be on the GPU, and enforces mps's rules."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        given = args[0] if name == "__deepcopy__" else (args, kwargs)
        tensors = [each for each in tree_leaves(given) if isinstance(each, Tensor)]
        is_there = any(map(is_on_mps, tensors))
        if name == "__get__" and is_there:
            answers = {"device": MPS, "is_mps": True, "is_cpu": False}
            if (attribute := function.__self__.__name__) in answers:
                return answers[attribute]
        if name in ("__get__", "__set__", "_parse_to"):
            return function(*args, **kwargs)
        if is_there:
            self._check_inputs(name, tensors, args)

        target = CPU if name == "cpu" else kwargs.get("device")
        if name == "to" and args[1:] and isinstance(args[1], torch.device | str):
            target, args = args[1], (args[0], CPU, *args[2:])
        if kwargs.get("device"):
            kwargs["device"] = CPU
        result = function(*args, **kwargs)
        goes_there = is_there if target is None else torch.device(target) == MPS
        assert is_main_thread() or not (is_there or goes_there), f"{name} in another thread"
        if tensors and goes_there != is_there:
            assert result.dtype != torch.float64, "mps has no float64"
            result = result.clone()
        if goes_there and name != "copy_":
            for tensor in (each for each in tree_leaves(result) if isinstance(each, Tensor)):
                assert tensor.dtype != torch.float64, f"{name}: mps has no float64"
                tensor.untyped_storage().is_on_mps = True
        return result

    def _check_inputs(self, name, tensors, args):
        assert all(each.dtype != torch.float64 for each in tensors), f"{name}: mps has no float64"
        assert name not in ("numpy", "pin_memory", "linalg_eigh"), f"mps has no {name}"
        if name == "adaptive_avg_pool2d":
            assert args[0].shape[-1] % args[1] == 0, "mps pools only by whole numbers"
        if name not in TAKE_BOTH_DEVICES:
            assert all(is_on_mps(each) or not each.ndim for each in tensors), f"{name} on both"


def train(folder, algo, device):
    """Train with a learner's own threads, save, and return the trainer and its algorithm."""
    robot = open_robot(f"robots:{ROBOTS.get(algo, 'SeenPick')}")
    small = {"warmup_steps": 20, "width": 8, "channels": 4}
    tuning = TINY[algo][2] | small | find_algorithm(algo).Config.pick(BRIEF)
    torch.manual_seed(0)
    config = configure(algo, robot.spec, device, None, tuning)
    algorithm = find_algorithm(algo)(robot.spec, config, device)
    assert devices.settle_precision(algorithm, device, "auto") == "float32"
    transfer, rng, run = Transfer(device), np.random.default_rng(0), Run(folder)
    replay = make_replay(algorithm.policy.preprocessor, rows_needed(algorithm.needs), transfer)
    sampler = make_sampler(algorithm, replay, rng)
    prefetcher, events = Prefetcher(sampler, transfer, 100), EventWriter(run.events)
    manifest = Manifest(
        robot.spec, algo, config.model_dump(mode="json"), algorithm.policy.describe()
    )
    trainer = Trainer(run, LearnSettings(), algorithm, manifest, events)
    trainer.publish()
    policy, shutdown = load_policy(trainer.state(), "the policy"), Shutdown()

    def prefetch():
        with EmulatedMps():  # a mode holds for one thread
            prefetcher.run(shutdown)

    def drive():
        episode = 0
        while trainer.updates < 2 and not shutdown.requested:
            for step in run_episode(robot, lambda: policy, rng, episode=(episode := episode + 1)):
                prefetcher.deliver(0, step)
            wait_for(lambda: prefetcher.is_idle or shutdown.requested)
        with EmulatedMps():
            LearnerDiagnostics(algorithm, trainer, prefetcher).findings()
        shutdown.request()

    threads = [shutdown.spawn(prefetch), shutdown.spawn(drive)]
    try:
        trainer.run(prefetcher, shutdown)
    finally:
        shutdown.request()
        for thread in threads:
            thread.join()
    shutdown.check()
    trainer.finish()
    events.close()
    return trainer, algorithm


@pytest.fixture(autouse=True)
def export_without_emulation(monkeypatch):
    """The exporter traces a copy on the CPU, and the emulation would only disturb it."""

    def export(*arguments, export=torch.onnx.export, **options):
        with torch._C.DisableTorchFunction():
            return export(*arguments, **options)

    monkeypatch.setattr(torch.onnx, "export", export)


@pytest.mark.parametrize("algo", [pytest.param(a, marks=SLOW * (a != "sac-rad")) for a in BUILT_IN])
def test_a_learner_keeps_to_what_mps_can_do(tmp_path, algo):
    with EmulatedMps():
        trainer, algorithm = train(tmp_path, algo, MPS)
        assert all(weight.is_mps for weight in algorithm.parameters())
        assert trainer.metrics and all(value.is_cpu for value in trainer.metrics.values())
        assert algorithm.reward_source is None or algorithm.reward_source.picture().is_cpu
        saved = trainer.state()
        restore(algorithm, saved)
    assert any('"update"' in line for line in Tail(Run(tmp_path).events).lines())
    assert saved.tensors["policy.normaliser.colours.0.moments.squares"].dtype == np.float64
    on_cpu = find_algorithm(algo)(saved.manifest.spec, algorithm.config, CPU)
    restore(on_cpu, saved)
    assert on_cpu.updates >= 2


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there.double(),
        lambda there: there + torch.ones(2),
        lambda there: (there + 1).numpy(),
        lambda there: torch.ones(2, dtype=torch.float64).to(there.device),
    ],
)
def test_the_emulation_refuses_what_mps_refuses(mistake):
    with EmulatedMps(), pytest.raises(AssertionError):
        mistake(torch.ones(2, device=MPS))


def test_mps_is_taken_only_when_it_is_asked_for_and_works(monkeypatch):
    settings = LearnSettings(device="mps")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"finds no Apple GPU.*Use --device cpu"):
        devices.choose_device(settings.device)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with EmulatedMps():
        assert (devices.choose_device("mps"), devices.choose_device("auto")) == (MPS, CPU)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("out of memory")))
    with pytest.raises(InputError, match=r"cannot run on it .*out of memory"):
        devices.choose_device("mps")
