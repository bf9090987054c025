"""`robolearn eval`: run a policy's episodes through the same control loop and guard as training."""

from __future__ import annotations

import itertools
import json
import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from robolearn.core.compatibility import check_policy, resized
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.files import output_path, writing
from robolearn.core.interfaces import Memory, Policy
from robolearn.core.process import Shutdown, give_way
from robolearn.core.spec import Array, Discrete
from robolearn.core.step import Step
from robolearn.data.checkpoint import POLICY_PREFIX, Checkpoint
from robolearn.data.run import Run, with_recorded_robot
from robolearn.policy.loading import (
    Saved,
    build_policy,
    load_policy,
    with_graph,
    with_recorded_networks,
)
from robolearn.policy.network_policy import NetworkPolicy
from robolearn.robot.driver import Driver
from robolearn.robot.loop import Budget, ControlLoop
from robolearn.robot.policy_client import LocalClient
from robolearn.robot.service import taking_commands
from robolearn.robot.settings import DriverSettings, EvalSettings
from robolearn.telemetry.diagnostics import UNFAMILIAR_STARTS, changed_views
from robolearn.telemetry.events import EventWriter
from robolearn.telemetry.plots import Video

log = logging.getLogger(__name__)
CONFIDENCE = 0.95
Result = dict[str, Any]
_POLL_INTERVAL = 0.25
_EVENT_KEYS = ("mean_return", "confidence_interval", "success_rate")
_ACTOR = f"{POLICY_PREFIX}actor."
_FIXED = ("log_std", "running_mean", "running_var")
_ADAPTATION = 1.01


def confidence_interval(returns: Sequence[float]) -> tuple[float, float] | None:
    """Return Student's t interval for the mean return, or None for a single episode."""
    if len(returns) < 2:
        return None
    error = statistics.stdev(returns) / math.sqrt(len(returns))
    mean, margin = statistics.fmean(returns), _critical_t(len(returns) - 1) * error
    return mean - margin, mean + margin


def _critical_t(degrees: int) -> float:
    """Integrate Student's t density, which is cos(a) ** (degrees - 1) for t = √degrees · tan(a)."""
    edges = np.linspace(0, math.pi / 2, 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))


def perturbed(checkpoint: Checkpoint, deviation: float, rng: np.random.Generator) -> Checkpoint:
    """Return a copy with noise in the actor's weights, but not the normaliser's or encoder's."""
    noisy = {
        name: tensor + deviation * rng.standard_normal(tensor.shape, np.float32)
        for name, tensor in sorted(checkpoint.tensors.items())
        if name.startswith(_ACTOR) and tensor.dtype == np.float32 and not name.endswith(_FIXED)
    }
    return replace(checkpoint, tensors={**checkpoint.tensors, **noisy})


def distance(actions: Sequence[Array], others: Sequence[Array]) -> float:
    return float(np.sqrt(np.square(np.subtract(actions, others)).mean()))


def adapted(deviation: float, measured: float, wanted: float) -> float:
    return deviation * _ADAPTATION if measured < wanted else deviation / _ADAPTATION


class _Rollout:
    """A policy with its state in the current episode."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._memory: Memory | None = None

    def act(self, step: Step, rng: np.random.Generator | None) -> Array:
        step = resized(step, self._policy.spec)
        self._memory = self._policy.observe(self._memory if step.index else None, step)
        return self._policy.act([self._memory], rng)[0].action


class EvalPolicy:
    """Acts in an evaluation, with or without parameter noise (Plappert et al. 2017)."""

    def __init__(self, saved: Saved, name: str, settings: EvalSettings) -> None:
        if settings.noise_distance and not settings.parameter_noise:
            raise InputError(
                "--noise-distance adapts a deviation, and there is none to start from",
                "Give --parameter-noise too",
            )
        if not isinstance(saved, Checkpoint) and (settings.sample or settings.parameter_noise):
            cause = f"{name} is an export, which has no noise to --sample and no weights to perturb"
            raise InputError(cause, "Evaluate its checkpoint")
        self._saved, self._name, self._settings = saved, name, settings
        self._named = settings.encoder, settings.actor
        self._clean = build_policy(saved, name, self._named)
        self.deviation = settings.parameter_noise
        self._starts: deque[Step] = deque(maxlen=UNFAMILIAR_STARTS)

    def warnings(self) -> list[str]:
        return changed_views(self._clean, self._starts) if self._starts else []

    def begin(self, seed: int) -> None:
        """Start an episode, which depends only on its seed and the noise's deviation."""
        rng, policy = np.random.default_rng([seed, 1]), self._clean
        if self.deviation and isinstance(self._saved, Checkpoint):
            noisy = perturbed(with_graph(self._saved, self._name), self.deviation, rng)
            policy = load_policy(noisy, self._name, self._named, check=False)
        self._rng = rng if self._settings.sample else None
        self._acting = _Rollout(policy)
        self._compared = _Rollout(self._clean), _Rollout(policy)
        self._pairs: list[list[Array]] = []

    def act(self, step: Step) -> Array:
        if step.index == 0:
            self._starts.append(step)
        if self.deviation:
            self._pairs.append([self._scaled(each.act(step, None)) for each in self._compared])
        return self._acting.act(step, self._rng)

    def end(self) -> float | None:
        """End an episode, and return how far parameter noise moved the actions."""
        if not self._pairs:
            return None
        measured = distance(*zip(*self._pairs, strict=True))
        if wanted := self._settings.noise_distance:
            self.deviation = adapted(self.deviation, measured, wanted)
        return measured

    def _scaled(self, action: Array) -> Array:
        """Scale an action for measuring distances. Discrete ones become one-hot vectors."""
        if isinstance(space := self._clean.spec.action, Discrete):
            pairs = zip(action, space.counts, strict=True)
            return np.concatenate([np.arange(count) == choice for choice, count in pairs]) * 1.0
        assert isinstance(self._clean, NetworkPolicy)
        return self._clean.preprocessor.to_unit(action)


class EpisodeLogger:
    """Writes an evaluation's steps to `--log` and its frames to `--video`."""

    def __init__(self, robot: Driver, log: str | None, video: str | None) -> None:
        self._robot, self._log = robot, output_path(log) if log else None
        self._video = Video(output_path(video), robot.spec.period) if video else None
        self._thread = ThreadPoolExecutor(1)
        self._work: list[Future[None]] = []
        self._lines: list[dict[str, Any]] = []
        self._episode = 0

    def add(self, step: Step) -> None:
        cameras = self._robot.spec.cameras
        if self._video and self._video.wants_next():
            frames = [step.observation[name] for name in cameras] or [self._rendered()]
            self._work.append(self._thread.submit(self._video.add, frames))
        if self._log:
            entries = step.observation.items()
            self._lines.append(
                {
                    "episode": self._episode,
                    "step": step.index,
                    "observation": {name: v.tolist() for name, v in entries if name not in cameras},
                    "action": None if step.applied is None else step.applied.tolist(),
                    "source": step.source.name.lower() if step.index else None,
                    "reward": step.reward,
                    "terminated": bool(step.terminated),
                    "truncated": bool(step.truncated),
                    "end_reason": step.end_reason or None,
                }
            )

    def note_cut(self, reason: str) -> None:
        """Mark the most recent step as the last of its episode."""
        if self._lines and not self._lines[-1]["end_reason"]:
            self._lines[-1] |= {"truncated": True, "end_reason": reason}

    def end_episode(self) -> None:
        if self._log and self._lines:
            with writing(self._log), self._log.open("a" if self._episode else "w") as file:
                file.writelines(json.dumps(line) + "\n" for line in self._lines)
        work, self._work, self._lines = self._work, [], []
        self._episode += 1
        for each in work:
            each.result()

    def close(self) -> None:
        """Write what has been collected, even if the episode failed."""
        try:
            self.end_episode()
        finally:
            self._thread.shutdown()
            if self._video:
                self._video.close()

    def _rendered(self) -> Array:
        if (frame := self._robot.render()) is None:
            raise InputError(
                "The robot has no camera and renders nothing, so there is nothing to film",
                "Leave out --video, or give the robot a render() method",
            )
        return frame


def with_recorded_settings(ref: str, given: dict[str, Any]) -> dict[str, Any]:
    """Add the robot and the networks that the run recorded to the settings that were given."""
    return with_recorded_networks(ref, with_recorded_robot(ref, given, DriverSettings.model_fields))


def evaluate(saved: Saved, path: Path, settings: EvalSettings, shutdown: Shutdown) -> Result:
    trained_on, policy = saved.manifest.spec, EvalPolicy(saved, str(path), settings)
    filmed = settings.video is not None and not trained_on.cameras
    with ExitStack() as stack:
        robot = stack.enter_context(closing(Driver.open(settings, trained_on.period, filmed)))
        check_policy(robot.spec, trained_on, f"{path} was trained on another robot")
        logger = stack.enter_context(closing(EpisodeLogger(robot, settings.log, settings.video)))
        client = stack.enter_context(closing(LocalClient(policy.act, logger.add)))
        loop = ControlLoop(robot, client, settings, shutdown)
        loop.on_cut = logger.note_cut
        if not settings.follow:  # with --follow, `arm` and `pause` are for the training robot
            run_id = _run_id(path)
            stack.enter_context(taking_commands([loop], settings.robot, lambda: run_id, shutdown))
        seeds, successes, noises = itertools.count(settings.seed), [], []
        for episode in range(settings.episodes):
            deviation = policy.deviation
            policy.begin(settings.seed + episode)
            loop.run(Budget(episodes=episode + 1), seeds)
            if len(loop.returns) <= episode:
                raise RobolearnError(
                    f"Interrupted after the returns {loop.returns}", "Run it again"
                )
            client.drain()
            logger.end_episode()
            successes.append(_succeeded(loop.returns[-1], robot, settings))
            noises.append({"deviation": deviation, "distance": policy.end()})
    for warning in policy.warnings():
        log.warning("%s", warning)
    has_success = any(success is not None for success in successes)
    return {
        "mean_return": statistics.fmean(loop.returns),
        "confidence_interval": confidence_interval(loop.returns),
        "success_rate": statistics.fmean(map(bool, successes)) if has_success else None,
        "returns": loop.returns,
        "end_reasons": loop.end_reasons,
        "checkpoint": str(path),
        "missed_deadlines": loop.missed_deadlines,
        "parameter_noise": noises if settings.parameter_noise else None,
    }


def _run_id(path: Path) -> str:
    """Return the id of the run that holds `path`, so that its `estop` also reaches this robot."""
    for folder in (*path.parents, *path.resolve().parents):
        with suppress(InputError, OSError):
            return Run(folder).require().id
    return ""


def _succeeded(episode_return: float, robot: Driver, settings: EvalSettings) -> bool | None:
    if settings.success_return is not None:
        return episode_return >= settings.success_return
    if robot.success is not None or robot.skilled_return is None:
        return robot.success
    return episode_return >= robot.skilled_return


def follow(run: Run, settings: EvalSettings, shutdown: Shutdown) -> None:
    """Evaluate each of a run's checkpoints as it appears, newest first, until shutdown."""
    if settings.sample or settings.parameter_noise or settings.log or settings.video:
        raise InputError(
            "--follow scores checkpoints without noise, and keeps no log or video",
            "Evaluate the one that interests you on its own",
        )
    give_way(leave_a_core=False)
    unreadable: set[Path] = set()
    with closing(EventWriter(run.events)) as events:
        while not shutdown.requested:
            paths = reversed(run.checkpoints().values())
            waiting = (p for p in paths if p not in unreadable and run.evaluation(p) is None)
            if (path := next(waiting, None)) is None:
                time.sleep(_POLL_INTERVAL)
                continue
            try:
                checkpoint = Checkpoint.load(path)
            except InputError:  # pruned since, or damaged
                unreadable.add(path)
                continue
            manifest = checkpoint.manifest
            if not manifest.spec.simulated:
                raise InputError(
                    "Evaluating beside training takes a second copy of the robot, "
                    "and this one is hardware",
                    "Leave that out, and use `robolearn eval` when the robot is free",
                )
            try:
                result = evaluate(checkpoint, path, settings, shutdown)
            except RobolearnError:
                if shutdown.requested:
                    return
                raise
            events.emit("evaluation", steps=manifest.steps, **{k: result[k] for k in _EVENT_KEYS})
            run.save_evaluation(path, manifest.updates, result["mean_return"])
            log.info("step %d earns %.4g without noise", manifest.steps, result["mean_return"])
