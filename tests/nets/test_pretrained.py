"""The frozen encoder, with ResNet-18's real weights from the Hugging Face Hub."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from agents import agent_for
from huggingface_hub import hf_hub_download
from policies import STEERED, actions, assert_export_agrees
from support import make_checkpoint, make_step
from torch.nn import functional

from robolearn import Image
from robolearn.core.errors import InputError
from robolearn.core.step import Features
from robolearn.data import experience
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.preprocessing import FROZEN_FEATURES
from robolearn.data.run import Run
from robolearn.learn.trainer import restore
from robolearn.nets.pretrained import USUAL, ResNetFeatures, read_pretrained
from robolearn.nets.runtime import OnnxFrozenEncoder
from robolearn.policy.loading import load_policy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def file():
    return hf_hub_download(USUAL, "model.safetensors")


def textbook(weights, pixels):
    def layer(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    x = functional.max_pool2d(layer(x.permute(2, 0, 1)[None], "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block, stride in [("layer1.0", 1), ("layer1.1", 1), ("layer2.0", 2), ("layer2.1", 1)]:
        inner = layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        if stride == 2:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + layer(inner, f"{block}.conv2", f"{block}.bn2", 1)).relu()
    return x[0].permute(1, 2, 0).numpy()


def test_it_computes_what_resnet_does(file):
    frame = np.random.default_rng(0).integers(256, size=(45, 70, 3), dtype=np.uint8)
    expected = textbook(safetensors.torch.load_file(file), torch.from_numpy(frame))
    encoder = ResNetFeatures(
        read_pretrained(USUAL), replace(STEERED, observations={"eye": Image(45, 70)})
    )
    mass = encoder.encode([frame])[-128:] ** 2
    assert mass == pytest.approx(expected.mean((0, 1)) + 0.005, abs=1e-4)


def test_a_folder_will_do_and_a_checkpoint_then_needs_neither(file, tmp_path):
    (tmp_path / "my weights").mkdir()
    shutil.copy(file, tmp_path / "my weights/model.safetensors")
    checkpoint = make_checkpoint(STEERED, pretrained=str(tmp_path / "my weights"))
    shutil.rmtree(tmp_path / "my weights")
    assert_export_agrees(checkpoint, tmp_path / "policy.onnx")


def test_features_that_came_with_a_step_are_not_worked_out_again(monkeypatch):
    policy = load_policy(make_checkpoint(STEERED, pretrained=USUAL), "policy")
    learner, step = (
        agent_for(STEERED, pretrained=USUAL).policy.preprocessor,
        make_step(STEERED, fill=1),
    )
    expected, enriched = learner.prepare(step, None).state, policy.with_features(step)
    foreign = make_step(STEERED, fill=1, features=Features("other", 0 * enriched.features.values))
    assert (learner.prepare(foreign, None).state == expected).all()
    monkeypatch.setattr(ResNetFeatures, "encode", None)
    monkeypatch.setattr(OnnxFrozenEncoder, "encode", None)
    assert learner.prepare(enriched, None).state == pytest.approx(expected, abs=1e-4)
    assert policy.observe(None, enriched).readings[-1].state == pytest.approx(expected, abs=1e-4)


def test_format_1_with_its_weights_among_the_tensors_acts_the_same_and_resumes():
    new = make_checkpoint(STEERED, pretrained=USUAL)
    described = dict(new.manifest.policy)
    assert described.pop("features") == "resnet18/2/96/5e7ba671"  # as stored logs name it
    frozen = {f"policy.frozen.{name}": tensor for name, tensor in read_pretrained(USUAL).items()}
    state = {**new.tensors, **frozen, "random_state": torch.get_rng_state().numpy()}
    old = Checkpoint(replace(new.manifest, policy=described | {"pretrained": "gone"}), state)
    assert actions(load_policy(old, "it")) == pytest.approx(actions(load_policy(new, "it")))
    restore(agent := agent_for(STEERED, pretrained=USUAL, width=16, channels=4), old)
    assert agent.updates == 1


def test_a_run_stores_them_with_each_step(processes, tmp_path):
    flags = ("--robot", "robots:Dot", "--pace", "lockstep", "--warmup-steps", 20, "--steps", 40)
    processes.run("train", "run", *flags, "--pretrained", USUAL)
    records = [record for _, record in experience.read(Run(tmp_path / "run").experience)]
    assert {len(record.features.values.data) for record in records} == {4 * FROZEN_FEATURES}
    assert "resumed from step 40" in processes.run("train", "run", "--resume", "--steps", 5)


def test_other_files_are_refused(tmp_path):
    make_checkpoint(STEERED).save(tmp_path / "model.safetensors")
    for source, cause in [(tmp_path, "is no ResNet-18"), (tmp_path / "gone", "There is no folder")]:
        with pytest.raises(InputError, match=cause):
            read_pretrained(str(source))
