"""Rewards from pictures, and the robot that draws them."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import PIL.Image
import pytest
import torch
from learners import evaluation_return, train_tiny
from lockstep import CPU, open_robot

from robolearn import Image
from robolearn.algos.image_reward import gradient_penalty
from robolearn.algos.registry import configure, find_algorithm
from robolearn.core.errors import InputError
from robolearn.data.images import read_images
from robolearn.data.run import Run
from robolearn.robot.simulators import _SHAPES
from robolearn.telemetry.events import Tail

MAPS = {"keypoints": "maps", "channels": 4, "crop": 0, "discount": 0.9}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "robot", "steps", "reward"),
    [
        ("spiral", "Stamp", 1600, "distance"),
        ("ppo", "Stamp", 2000, "discriminator"),
        ("sac-rad", "SlideStamp", 1500, "discriminator"),
    ],
)
def test_any_algorithm_learns_from_a_reward_source(algo, robot, steps, reward):
    assert (
        evaluation_return(
            train_tiny(algo, robot, steps, reward=reward, discriminator_updates=0.1, **MAPS)
        )
        > -0.7
    )


def test_only_final_frames_are_rewarded_and_the_robots_reward_is_ignored():
    trainer = train_tiny("spiral", steps=220, reward="distance")
    source, batch = trainer.agent.reward_source, trainer.batch
    rewards = source.rewards(replace(batch, reward=batch.reward + 100))
    last = batch.ending > 0
    assert not rewards[~last].any() and trainer.agent.rewards.count == 0
    assert np.corrcoef(rewards[last], batch.reward[last])[0, 1] == pytest.approx(1)


def test_the_discriminator_prefers_targets_and_scores_with_its_present_weights():
    trainer = train_tiny("spiral", steps=300, discriminator_updates=0.2, discriminator_replay=50)
    source = trainer.agent.reward_source
    assert source.episodes == 150 and source.optimiser.step_0 == 30 and len(source.finals) == 50
    assert source.score(source.finals[:, [1, 1]]).mean() > source.score(source.finals).mean()
    before = source.rewards(trainer.batch)
    source._update_discriminator(20)
    assert not source.rewards(trainer.batch).equal(before)


def test_unconditioned_any_target_will_do():
    source = train_tiny(
        "spiral", steps=220, reward="distance", conditioned=False
    ).agent.reward_source
    targets = source.finals[:100, 1]
    assert source.score(torch.stack([targets, targets.flip(0)], 1)).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("robot", "tuning", "cause"),
    [
        ("Aim", {}, "robot has none"),
        ("SeenPick", {}, "nothing to compare the camera 'camera' with"),
        ("Stamp", {"reward_camera": "eye"}, r"none named 'eye'.*\['canvas'\]"),
    ],
)
def test_a_reward_source_with_nothing_to_go_by_is_refused(robot, tuning, cause):
    spec = open_robot(f"robots:{robot}").spec
    config = configure("ppo", spec, CPU, None, tuning | {"reward": "discriminator"})
    with pytest.raises(InputError, match=cause):
        find_algorithm("ppo")(spec, config, CPU)


def test_every_built_in_target_can_be_drawn_exactly():
    robot, drawn = open_robot("sim-draw"), []
    for path in _SHAPES.values():
        robot.reset(0)
        strokes = [(*path[0], 0), *((*end, 1) for _, end in pairwise(path))]
        for stroke in [*strokes, *[(0, 0, 0)] * (5 - len(strokes))]:
            assert not robot.read().terminated and robot.read().reward == 0
            robot.apply(np.array(stroke))
        drawn.append(robot.read())
    assert all(reading.terminated for reading in drawn)
    assert sorted(reading.reward == 0 for reading in drawn) == [False] * 7 + [True]
    canvases = {reading.observation["canvas"].tobytes() for reading in drawn}
    assert canvases == {robot.reset(seed).observation["target"].tobytes() for seed in range(60)}


def save_bars(folder):
    """The same dark bar on light paper, as people might save it."""
    (folder / "more").mkdir(parents=True)
    bar = np.full((64, 48), 255, np.uint8)
    bar[:, :12] = 0
    PIL.Image.fromarray(bar).convert("RGB").save(folder / "photo one.JPG", quality=95)
    PIL.Image.fromarray(bar.astype(np.uint16) * 257).save(folder / "more" / "deep.png")
    PIL.Image.fromarray(np.dstack([0 * bar, 255 - bar])).save(folder / "transparent.png")
    (folder / "notes.txt").write_text("not a picture")
    (folder / "._photo one.JPG").write_bytes(b"what macOS leaves")
    return folder


def test_a_folder_of_images_is_read_whatever_their_kind(tmp_path):
    images = read_images(save_bars(tmp_path), Image(8, 8, 1)).astype(int)
    assert images.shape == (3, 8, 8, 1) and abs(images - images[0]).max() < 4
    target = open_robot("sim-draw", targets=str(tmp_path)).reset(0).observation["target"]
    assert target[:, :6].min() > 250 and target[:, 10:].max() < 5
    (tmp_path / "broken.png").write_bytes(b"\x89PNG")
    with pytest.raises(InputError, match=r"broken\.png is not a readable image"):
        read_images(tmp_path, Image(8, 8))
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="holds no images"):
        read_images(tmp_path / "empty", Image(8, 8))


@pytest.mark.slow
def test_a_robot_with_no_target_camera_is_scored_against_a_folder(processes, tmp_path):
    flags = ("--robot", "robots:SeenPick", "--pace", "lockstep", "--steps", 600, "--algo", "spiral")
    processes.run("train", "run", *flags, "--targets", save_bars(tmp_path / "my targets"))
    run = Run(tmp_path / "run")
    *_, last = (event for event in Tail(run.events).events() if event["kind"] == "image")
    sheet = np.asarray(PIL.Image.open(run.images / last["file"]))
    assert sheet.shape == (2 * 2 * 14, 2 * 16 * 20, 3)
    assert sheet[40, 4].max() < 5 and sheet[40, 30].min() > 250 and sheet[4, 4, 0] == 90


def test_the_gradient_penalty():
    assert (
        20 * gradient_penalty(lambda x: x @ torch.tensor([3.0, 4]), torch.rand(5, 2)).item() == 320
    )
