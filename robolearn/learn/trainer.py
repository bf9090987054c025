"""The update loop: take work from the tensor queue, train, publish and save."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robolearn.algos.base import Algorithm, AlgorithmSettings, Metrics
from robolearn.core.clock import Every
from robolearn.core.errors import InputError, NewerFormatError, RobolearnError
from robolearn.core.process import Shutdown
from robolearn.data.batch import ArrayGroup, Batch
from robolearn.data.checkpoint import POLICY_PREFIX, Checkpoint, Manifest
from robolearn.data.run import Run
from robolearn.learn.gpu import Download, call_on, updater
from robolearn.learn.prefetch import Prefetcher, StepMarker, Work
from robolearn.learn.publisher import Publisher
from robolearn.learn.samplers import Sampler
from robolearn.learn.settings import LearnSettings
from robolearn.nets.inference import Packager, without_pretrained
from robolearn.nets.network import load_tensors
from robolearn.policy.loading import build_policy
from robolearn.telemetry.events import EventWriter
from robolearn.telemetry.plots import draw_grid

log = logging.getLogger(__name__)

_PUBLISH_INTERVAL = 0.2
_METRICS_INTERVAL = 1.0
_CAMERA_CHECKS = 10
_RANDOM_STATE = "random_state"
_METRIC = "metric:"  # so that a metric may be named after a tensor
_MOST_ROLLBACKS = 5  # to the same checkpoint


class _Snapshot(NamedTuple):
    """Tensors on their way from the device, with metrics that show if training diverged."""

    manifest: Manifest
    download: Download

    def open(self) -> tuple[Checkpoint, str | None]:
        """Return them, and the name of one that is not finite."""
        arrays = self.download.arrays()
        broken = Checkpoint(self.manifest, arrays).non_finite()
        kept = {name: array for name, array in arrays.items() if not name.startswith(_METRIC)}
        return Checkpoint(self.manifest, kept), broken


class Trainer:
    def __init__(
        self,
        run: Run,
        settings: LearnSettings,
        algorithm: Algorithm,
        manifest: Manifest,
        events: EventWriter,
    ) -> None:
        self._run, self._settings, self._algorithm, self._events = run, settings, algorithm, events
        self._manifest, self._device = manifest, next(algorithm.parameters()).device
        self._update, self._report = self._updater(), Every(_METRICS_INTERVAL)
        self.config = algorithm.config  # any thread may replace it, for the next update
        self.spec = manifest.spec  # likewise, for the next snapshot
        self._publishing: _Snapshot | None = None
        self.metrics: Metrics = {}
        self.camera_uses: deque[float] = deque(maxlen=_CAMERA_CHECKS)
        self._disk = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self.rollbacks, self.busy_seconds = 0, 0.0
        self._saved = self._snapshot(_whole_state(algorithm)).open()[0]
        self._package = Packager(algorithm.policy)
        # Refuse now what a server would refuse, before any robot waits for it.
        named = algorithm.config.user_networks.values()
        build_policy(self._package(self._saved), f"The policy of {manifest.algorithm}", named)
        self.publisher = Publisher(manifest.policy_version + (manifest.steps > 0), self._package)

    @property
    def updates(self) -> int:
        return self._algorithm.updates

    def run(
        self,
        prefetcher: Prefetcher,
        shutdown: Shutdown,
        distributed_step: Callable[[], None] | None = None,
    ) -> None:
        publish = Every(_PUBLISH_INTERVAL)
        save = Every(self._settings.checkpoint_seconds, at_once=False)
        while not shutdown.requested:
            if distributed_step:
                distributed_step()
            else:
                self._turn(prefetcher)
            published = self.publisher.newest.policy.manifest
            may_publish = not (prefetcher.is_synchronous or self._publishing)
            if may_publish and self._changed_since(published) and publish.due():
                self._publishing = self._snapshot_policy()
            if self._publishing and self._publishing.download.has_arrived:
                self._publish(self._publishing)
            if (save.due() or self._is_due_by_steps) and self._changed_since(self._saved.manifest):
                self.save()
            if self._saving and self._saving.done():
                self._saving.result()

    def _turn(self, prefetcher: Prefetcher) -> None:
        work = prefetcher.take(0.005 if self._publishing else 0.05)
        if (config := self.config) is not self._algorithm.config:
            self.retune(config, prefetcher.sampler)
        if work is None:
            return
        if isinstance(work, StepMarker):
            self.do(work)
            if prefetcher.is_synchronous:
                self.publish()
        elif batch := prefetcher.sampler.drop_stale(work, self.updates):
            self.train_on(batch, prefetcher.sampler)
        prefetcher.tensor_queue.task_done()

    def train_on(self, batch: ArrayGroup[Tensor], sampler: Sampler) -> None:
        began = time.monotonic()
        self.do(batch)
        self.busy_seconds += time.monotonic() - began
        if self._report.due():
            self._measure_camera_use(batch)
            counts = {"steps": self._manifest.steps, "updates": self.updates}
            self._events.emit("update", **counts, **sampler.report(), **self.metrics)

    def _measure_camera_use(self, batch: ArrayGroup[Tensor]) -> None:
        """A pretrained encoder's features are in the state, where swapping frames misses them."""
        if isinstance(batch, Batch) and batch.before.frames and not self.config.pretrained:
            policy = self._algorithm.policy
            self.metrics = self.metrics | call_on(
                self._device, lambda moved: {"camera_use": policy.camera_use(moved.before)}, batch
            )
            self.camera_uses.append(float(self.metrics["camera_use"]))

    def retune(self, config: AlgorithmSettings, sampler: Sampler) -> None:
        self._algorithm.config = config
        self._manifest = replace(self._manifest, settings=config.model_dump(mode="json"))
        self._update = self._updater()  # CUDA graphs hold the old learning rates
        sampler.set_needs(self._algorithm.needs)

    def _updater(self) -> Callable[[Any], Metrics]:
        is_alone = self._settings.team_size == 1  # a CUDA graph cannot hold an all-reduce
        return updater(self._algorithm, self._device) if is_alone else self._algorithm.update

    @property
    def _is_due_by_steps(self) -> bool:
        every = self._settings.checkpoint_steps
        return (
            every is not None
            and self._manifest.steps // every > self._saved.manifest.steps // every
        )

    def _changed_since(self, manifest: Manifest) -> bool:
        return (manifest.steps, manifest.updates) != (self._manifest.steps, self.updates)

    def do(self, work: Work) -> None:
        if isinstance(work, StepMarker):
            metrics = call_on(self._device, self._algorithm.observe, work.new_data)
            self.metrics = self.metrics | metrics
            self.reach(work.steps, work.score)
        else:
            self.metrics = self.metrics | call_on(self._device, self._update, work)

    def reach(self, steps: int, score: float | None) -> None:
        self._manifest = replace(self._manifest, steps=steps, score=score)

    def publish(self) -> None:
        self._publish(self._snapshot_policy())

    def _snapshot_policy(self) -> _Snapshot:
        return self._snapshot(self._algorithm.policy.state_dict(prefix=POLICY_PREFIX))

    def _publish(self, snapshot: _Snapshot) -> None:
        self._publishing = None
        version = self.publisher.publish(self._checked(snapshot).policy_alone())
        self._manifest = replace(self._manifest, policy_version=version)

    def state(self) -> Checkpoint:
        return self._checked(self._snapshot(_whole_state(self._algorithm)))

    def adopt(self, state: Checkpoint) -> None:
        """Go on from another learner's state, with random numbers of our own."""
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            restore(self._algorithm, state)
        self.metrics = {}
        self.publish()

    def save(self) -> None:
        """Copy the state here, and write it in the background."""
        state = self.state()
        if state.manifest.updates > self._saved.manifest.updates:
            self.rollbacks = 0
        self._saved = state
        if self._saving:
            self._saving.result()
        source = self._algorithm.reward_source
        self._saving = self._disk.submit(self._write, state, source.picture() if source else None)

    def finish(self) -> None:
        """Save, and wait until that is on disk."""
        self._manifest = replace(self._manifest, settings=self.config.model_dump(mode="json"))
        if self._changed_since(self.publisher.newest.policy.manifest):
            self.publish()  # so that the checkpoint's weights have a version of their own
        self.save()
        self.flush()

    def flush(self) -> None:
        if self._saving:
            self._saving.result()

    def _write(self, checkpoint: Checkpoint, picture: Tensor | None) -> None:
        steps = checkpoint.manifest.steps
        path = self._run.checkpoint_path(steps)
        self._package(checkpoint).save(path)
        self._run.prune_checkpoints(self._settings.keep_checkpoints)
        self._events.emit("checkpoint", steps=steps, file=path.name)
        if picture is not None:
            path = self._run.images / f"{path.stem}.png"
            draw_grid(path, picture.numpy())
            self._events.emit("image", steps=steps, file=path.name)

    def _snapshot(self, tensors: dict[str, Tensor]) -> _Snapshot:
        metrics = {_METRIC + name: value for name, value in self.metrics.items()}
        download = Download(tensors | metrics, self._device)
        return _Snapshot(replace(self._manifest, spec=self.spec, updates=self.updates), download)

    def _checked(self, snapshot: _Snapshot) -> Checkpoint:
        """Return what `snapshot` holds if all is finite. If not, go back to the last checkpoint."""
        checkpoint, broken = snapshot.open()
        if broken is None:
            return checkpoint
        self.rollbacks += 1
        if self.rollbacks > _MOST_ROLLBACKS:
            raise RobolearnError(
                f"Training diverged {self.rollbacks} times in a row ('{broken}' is not finite)",
                "The last checkpoint is good: resume with lower learning rates or smaller rewards",
            )
        step = self._saved.manifest.steps
        log.warning("training diverged ('%s' is not finite): back to step %d", broken, step)
        self._events.emit("diverged", tensor=broken, back_to=step)
        restore(self._algorithm, self._saved)
        self.metrics, self._publishing = {}, None
        return self._snapshot(_whole_state(self._algorithm)).open()[0]


def restore(algorithm: Algorithm, checkpoint: Checkpoint) -> None:
    tensors = without_pretrained(checkpoint.tensors)
    try:
        torch.set_rng_state(torch.tensor(tensors.pop(_RANDOM_STATE)))
        load_tensors(algorithm, tensors)
    except (KeyError, RuntimeError) as error:
        raise InputError(
            "The run's checkpoint does not fit the networks that these settings build",
            "Keep the run's sizes and its reward source, and encoder_tau on its side of 1",
        ) from error
    algorithm.updates = checkpoint.manifest.updates
    torch.cuda.manual_seed_all(algorithm.updates + torch.initial_seed() % 2**32)


def _whole_state(algorithm: Algorithm) -> dict[str, Tensor]:
    return algorithm.state_dict() | {_RANDOM_STATE: torch.get_rng_state()}


def last_whole_checkpoint(run: Run) -> Checkpoint | None:
    """Load the newest checkpoint. If it is damaged take an older one, but never random weights."""
    failures = []
    for path in reversed(run.checkpoints().values()):
        try:
            checkpoint = Checkpoint.load(path)
        except NewerFormatError:
            raise
        except InputError as error:
            failures.append((path, error))
            continue
        for damaged, failure in failures:
            damaged.rename(damaged.with_suffix(".damaged"))
            log.warning("%s; set it aside and went back to %s", failure.cause, path.name)
        return checkpoint
    if failures:
        raise InputError(
            f"The run has no checkpoint that is whole: {failures[0][1].cause}",
            "Put a good copy back, or delete the checkpoints to learn anew from its experience",
        )
    return None
