"""A success classifier. Its file is a policy's, whose one action is the chance of success."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from robolearn.core.errors import InputError
from robolearn.core.spec import Box, Image, Observation, Spec
from robolearn.core.step import Step
from robolearn.data.checkpoint import Checkpoint
from robolearn.nets.loading import build_policy

ALGORITHM = "success-classifier"


def classifier_spec(cameras: Mapping[str, Image]) -> Spec:
    return Spec(cameras, Box([0], [1], names=["success"]), period=1.0, simulated=True)


class Classifier:
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        manifest, self._name = checkpoint.manifest, name
        threshold = manifest.settings.get("threshold")
        if manifest.algorithm != ALGORITHM or not isinstance(threshold, float):
            raise InputError(f"{name} is no classifier", "Make one with `robolearn reward fit`")
        self.threshold, self._network = threshold, build_policy(checkpoint, name)

    @classmethod
    def load(cls, path: Path) -> Classifier:
        return cls(Checkpoint.load(path), str(path))

    def check(self, spec: Spec) -> None:
        mine = self._network.spec
        shared = {name: spec.cameras[name] for name in mine.cameras.keys() & spec.cameras.keys()}
        if difference := replace(mine, observations=shared or spec.observations).difference(mine):
            raise InputError(
                f"{self._name} was fitted on other cameras: here, {difference}",
                "Give the --camera and --camera-size that it was fitted with, or fit another",
            )

    def chance(self, observation: Observation) -> float:
        memory = self._network.observe(None, Step(0, 0, observation))
        return float(self._network.act([memory], None)[0].action[0])
