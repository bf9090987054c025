"""The reward classifier's mistakes on the cluttered table, judged by the simulator's truth.

python benchmarks/classifier.py [--seeds 0 1 2] [--episodes 20]

A script slides the cube before the front camera, onto the target in three episodes of four, and
marks each episode as a person would. The classifier is fitted to those, and then shown single
frames of 200 new scenes. Frames with the cube within 1 cm of the target's edge are not counted.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence

import numpy as np
from bench import report

from robolearn.core.spec import Box, Image, Spec
from robolearn.policy.classifier import Classifier, classifier_spec
from robolearn.testing import clutter, scene
from robolearn.testing.devices.so101 import PUSH_HOME
from robolearn.tools.classifier_training import fit
from robolearn.tools.reward_classifier import UNSURE, FitSettings, Marked

CAMERA, STEPS, MARGIN, SCENES = Image(120, 160), 40, 0.01, 200
TARGET = np.array(scene.TARGET)
SPEC = classifier_spec(Spec({"front": CAMERA}, Box([0], [1]), 0.1), ["front"])


class Table:
    def __init__(self, seed: int) -> None:
        mujoco, self.rng = scene.load_mujoco(), np.random.default_rng(seed)
        self._model = scene.build_model(None, with_target=True, cluttered=True)
        self._data = mujoco.MjData(self._model)
        self.renderer = mujoco.Renderer(self._model, CAMERA.height, CAMERA.width)

    def film(self, path: Sequence[np.ndarray]) -> list[dict[str, np.ndarray]]:
        """Set up a new scene, and return a frame with the cube at each of these places."""
        clutter.rearrange(self._model, self.rng, [path[0], TARGET], np.array([0.8, 0.15, 0.15]))
        turn, frames = self.rng.uniform(0, math.pi), []
        for place in path:
            joints = np.radians(PUSH_HOME + self.rng.normal(0, 3, 6))
            self._data.qpos[:] = [*joints, *place, scene.CUBE, math.cos(turn), 0, 0, math.sin(turn)]
            scene.place_for_rendering(self._model, self._data)
            self.renderer.update_scene(self._data, "front")
            frames.append({"front": self.renderer.render().copy()})
        return frames

    def around_target(self, nearest: float, farthest: float) -> np.ndarray:
        angle = self.rng.uniform(0, 2 * math.pi)
        return TARGET + self.rng.uniform(nearest, farthest) * np.array(
            [np.cos(angle), np.sin(angle)]
        )

    def episode(self, succeeds: bool) -> Marked:
        start = self.rng.uniform((0.185, -0.05), (0.21, 0.05))
        end = self.around_target(0, 0.015) if succeeds else self.around_target(0.035, 0.07)
        path = np.linspace(start, end, STEPS - 5).tolist() + [end] * 5
        labels = np.zeros(STEPS, np.int64)
        if succeeds:
            labels[np.linalg.norm(path - TARGET, axis=1) < scene.TARGET_RADIUS + MARGIN] = UNSURE
            labels[-3:] = 1
        return Marked("", self.film(np.array(path)), labels)


def measure(seed: int, episodes: int) -> None:
    table = Table(seed)
    marked = [table.episode(succeeds=index % 4 > 0) for index in range(episodes)]
    classifier = Classifier(fit(SPEC, marked, FitSettings(seed=seed)), "the classifier")
    called = {}
    radius = scene.TARGET_RADIUS
    for name, span in {"on": (0, radius - MARGIN), "off": (radius + MARGIN, 0.08)}.items():
        frames = [table.film([table.around_target(*span)])[0] for _ in range(SCENES)]
        called[name] = sum(classifier.chance(each) >= classifier.threshold for each in frames)
    table.renderer.close()
    report(seed=seed, scenes=SCENES, false_positives=called["off"], recognised=called["on"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=20)
    args = parser.parse_args()
    for seed in args.seeds:
        measure(seed, args.episodes)


if __name__ == "__main__":
    main()
