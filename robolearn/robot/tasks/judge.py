"""A fitted classifier's verdict on a task's frames, worked out beside the tick."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from robolearn.core.compatibility import accepting
from robolearn.core.spec import Observation, Spec
from robolearn.policy.classifier import Classifier
from robolearn.robot.settings import DriverSettings


class ClassifierThread:
    """Each frame's verdict is collected a tick later, so the loop never waits for a network."""

    def __init__(self, spec: Spec, settings: DriverSettings) -> None:
        self._classifier = Classifier.load(Path(settings.classifier or "").expanduser())
        self._classifier.check(accepting(spec, *settings.accept_changes))
        self._threshold = settings.classifier_threshold or self._classifier.threshold
        self._enough, self._waits = settings.classifier_frames, settings.pace == "lockstep"
        self._thread = ThreadPoolExecutor(1)
        self.begin()

    def begin(self) -> None:
        self._chance: Future[float] | None = None
        self._in_a_row = 0

    def sees_success(self, observation: Observation) -> bool:
        if self._chance is not None:
            if not (self._waits or self._chance.done()):
                return False
            self._in_a_row = self._in_a_row + 1 if self._chance.result() >= self._threshold else 0
        self._chance = self._thread.submit(self._classifier.chance, observation)
        return self._in_a_row >= self._enough

    def close(self) -> None:
        self._thread.shutdown()
