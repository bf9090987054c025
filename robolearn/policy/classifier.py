"""The reward classifier. It is stored as a policy whose one action is the chance of success."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from robolearn.core.compatibility import check_policy, resized
from robolearn.core.errors import InputError
from robolearn.core.spec import Box, Observation, Provenance, Spec
from robolearn.core.step import Step
from robolearn.data.checkpoint import Checkpoint
from robolearn.policy.loading import build_policy

ALGORITHM = "success-classifier"


def classifier_spec(robot: Spec, names: Iterable[str]) -> Spec:
    """Return the spec of a classifier which sees these of the robot's cameras."""
    cameras, crops = {name: robot.cameras[name] for name in names}, robot.provenance.cameras
    provenance = Provenance(cameras={name: crops[name] for name in cameras.keys() & crops.keys()})
    return Spec(cameras, Box([0], [1], names=["success"]), 1.0, True, provenance)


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
        here = replace(mine, observations=shared or spec.observations, provenance=spec.provenance)
        check_policy(here, mine, f"{self._name} was fitted on other cameras")

    def chance(self, observation: Observation) -> float:
        memory = self._network.observe(None, resized(Step(0, 0, observation), self._network.spec))
        return float(self._network.act([memory], None)[0].action[0])
