"""Diagnostics that warn, with a remedy, when the learner is starved, behind, diverging or stuck."""

from __future__ import annotations

import statistics
import time
from collections import deque

from robolearn.algos.base import Algorithm
from robolearn.data.batch import Transitions
from robolearn.learn.prefetch import Prefetcher
from robolearn.learn.trainer import Trainer
from robolearn.telemetry.diagnostics import Diagnosis

_WINDOW = 20.0  # seconds
_MAX_IDLE_SHARE, _MAX_DROPPED_SHARE = 0.9, 0.3
_TOLERATED_BACKLOG = 500  # updates
_MAX_HORIZON = 1000  # steps
_UPDATES_TO_SEE, _LEAST_CAMERA_USE = 4000, 0.15
_VALUE_MARGIN = 10  # times the largest plausible return


class LearnerDiagnostics:
    def __init__(self, algorithm: Algorithm, trainer: Trainer, prefetcher: Prefetcher) -> None:
        self._algorithm, self._trainer = algorithm, trainer
        self._sampler, self._stalls = prefetcher.sampler, prefetcher.stalls
        self._first_update = trainer.updates
        self._busy: deque[tuple[float, float]] = deque()

    def findings(self) -> list[Diagnosis]:
        texts = {
            "starved_learner": self._starved(),
            "learner_behind": self._behind(),
            "diverging_values": self._diverging(),
            "stalled_learning": self._stalled(),
            "unused_camera": self._unused_camera(),
        }
        return [Diagnosis(kind=kind, text=text) for kind, text in texts.items() if text]

    def _starved(self) -> str | None:
        now, busy = time.monotonic(), self._trainer.busy_seconds
        if not (busy and isinstance(self._algorithm.needs, Transitions)):
            return None  # it is warming up, or waits for each rollout by design
        self._busy.append((now, busy))
        while len(self._busy) > 1 and self._busy[1][0] < now - _WINDOW:
            self._busy.popleft()
        then, before = self._busy[0]
        if now - then < _WINDOW or (idle := 1 - (busy - before) / (now - then)) < _MAX_IDLE_SHARE:
            return None
        if busy == before:
            return "The learner is starved: no steps are reaching it. See that a robot is armed"
        return (
            f"The learner is starved: it waits for steps {idle:.0%} of the time. To learn more "
            "from each, raise updates_per_step with `robolearn set`"
        )

    def _behind(self) -> str | None:
        made, due = self._trainer.updates - self._first_update, self._sampler.updates_due
        remedy = "Use a GPU, or lower --batch-size or --image-size"
        if due > max(_TOLERATED_BACKLOG, made):
            share = made / (made + due)
            return f"The learner is far behind: it has made {share:.0%} of its updates. {remedy}"
        if (dropped := self._sampler.report().get("dropped_share", 0)) > _MAX_DROPPED_SHARE:
            return f"The learner is far behind: {dropped:.0%} of steps came to nothing. {remedy}"
        return None

    def _stalled(self) -> str | None:
        if self._algorithm.config.freeze_actor or (mean := self._stalls.stalled_return()) is None:
            return None
        return (
            f"Learning has stalled at a return of {mean:.3g}, far below the robot's best moments. "
            "Check on the dashboard that the policy attends to the right thing, and that the "
            "reward rises on the way to the goal; or give --demos, or take over"
        )

    def _unused_camera(self) -> str | None:
        uses = self._trainer.camera_uses.copy()
        if self._trainer.updates < _UPDATES_TO_SEE or len(uses) != uses.maxlen:
            return None
        if statistics.median(uses) >= _LEAST_CAMERA_USE:
            return None
        return (
            "The policy does not use the camera: it acts almost the same on another step's "
            "picture. If the task needs sight, check that the object is in view and several pixels "
            "wide at --image-size, and that the reward depends on it"
        )

    def _diverging(self) -> str | None:
        algorithm, value = self._algorithm, self._trainer.metrics.get("value")
        remedy = "Lower critic_rate with `robolearn set`, or load an earlier checkpoint"
        if self._trainer.rollbacks:
            return f"Values are diverging: the learner has gone back to a checkpoint. {remedy}"
        if value is None:
            return None
        reward_size = float(algorithm.rewards.mean.abs() + algorithm.rewards.variance.sqrt())
        reward_size *= max(1.0, float(algorithm.reward_scale()))
        horizon = 1 / max(1 - algorithm.config.discount, 1 / _MAX_HORIZON)
        if abs(float(value)) <= _VALUE_MARGIN * horizon * max(1.0, reward_size):
            return None
        return (
            f"Values are diverging: the critics expect {float(value):.3g}, far more than the "
            f"rewards could add up to. {remedy}"
        )
