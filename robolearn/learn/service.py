"""`robolearn learn`: puts the learner together for a robot's spec, and runs its threads."""

from __future__ import annotations

import gc
import logging
import secrets
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from robolearn.algos.registry import configure, find_algorithm
from robolearn.core.clock import Every
from robolearn.core.compatibility import can_recompute, check_experience, continued
from robolearn.core.errors import InputError
from robolearn.core.platform import tune_allocator
from robolearn.core.process import Shutdown, give_way, settle
from robolearn.core.spec import Spec
from robolearn.data import experience
from robolearn.data.checkpoint import Checkpoint, Manifest
from robolearn.data.images import read_images
from robolearn.data.run import Run
from robolearn.data.status import Status, last_report, reporting
from robolearn.learn.demonstrations import DemonstrationBuffer
from robolearn.learn.device import choose_device, prepare_process, settle_precision
from robolearn.learn.diagnostics import LearnerDiagnostics
from robolearn.learn.distributed import DataParallel, ProcessGroup
from robolearn.learn.gpu import Transfer
from robolearn.learn.ingest import Ingest, await_spec
from robolearn.learn.prefetch import Prefetcher
from robolearn.learn.replay import fit_replay, make_replay, refill_replay
from robolearn.learn.samplers import make_sampler
from robolearn.learn.settings import LearnSettings, Tuner
from robolearn.learn.trainer import Trainer, last_whole_checkpoint, restore
from robolearn.telemetry.events import EventWriter
from robolearn.telemetry.metrics import Rate
from robolearn.wire import control
from robolearn.wire.endpoint import Endpoint
from robolearn.wire.sockets import Router, listen

log = logging.getLogger(__name__)


def run_learner(
    run: Run, settings: LearnSettings, tuning: Mapping[str, Any], shutdown: Shutdown
) -> None:
    """`tuning` holds those of the algorithm's settings that the user gave."""
    device = choose_device(settings.device, settings.team_rank)
    settings = settings.model_copy(update={"device": device.type})  # say only once why not a GPU
    _check_distributed(settings)
    run.check_free("learn")
    prepare_process(settings.threads)
    give_way(leave_a_core=settings.threads is None)
    tune_allocator()
    with ExitStack() as stack:
        router = stack.enter_context(closing(listen(settings.listen, settings)))
        stack.enter_context(run.claim("learn"))
        events = stack.enter_context(closing(EventWriter(run.events)))
        learner: Learner | None = None
        earlier = last_report(run, "learn")
        stored = earlier.get("stored_steps", 0) if run.has_data else 0

        def collect() -> Status:
            if learner:
                return learner.report() | {"endpoint": str(router.endpoint)}
            kept = {key: earlier[key] for key in ("stored_steps", "updates") if key in earlier}
            return kept | {"waiting_for": "the learner to start", "endpoint": str(router.endpoint)}

        stack.enter_context(reporting(run, "learn", collect, shutdown))
        checkpoint = last_whole_checkpoint(run)
        log.info("waiting for a policy server on %s", router.endpoint)
        only_run = _only_run(run, settings)
        offer = (
            (checkpoint.manifest.spec, None)
            if checkpoint
            else await_spec(router, only_run, shutdown)
        )
        if offer is None:
            return
        spec, refuse = offer
        while True:
            try:
                learner = Learner(run, settings, tuning, spec, checkpoint, router, events, stored)
            except InputError as error:
                if refuse:
                    refuse(error)
                raise
            del checkpoint
            if (changed := learner.run(shutdown)) is None:
                return
            log.info("the reward has changed, so the stored steps are rewarded anew")
            tuning = {**tuning, **learner.report()["tuned"]}
            learner, spec, refuse, checkpoint = None, changed, None, last_whole_checkpoint(run)
            gc.unfreeze()  # or the old replay would stay beside the new
            gc.collect()


def _only_run(run: Run, settings: LearnSettings) -> str | None:
    """Without keys or --insecure, only this run's own server may send steps."""
    return None if settings.keys or settings.insecure else run.id


def _check_distributed(settings: LearnSettings) -> None:
    if settings.team_rank >= settings.team_size:
        cause = f"A team of {settings.team_size} has no rank {settings.team_rank}"
        raise InputError(cause, "Count --team-rank from 0, and give --team-size")
    if settings.team_size == 1:
        return
    if settings.team_folder is None:
        raise InputError(
            "The learners have no folder in which to find each other",
            "Give all the same --team-folder",
        )
    endpoint = Endpoint.parse(settings.listen)
    if endpoint.host in ("*", "0.0.0.0", "[::]"):
        raise InputError("The other learners need this one's address", "Give it in --listen")
    if not (endpoint.is_local or settings.insecure):
        cause = "Gradients travel without keys, so anyone on the network could change them"
        raise InputError(cause, "Give --insecure if you trust it; --keys still guards the rest")


def _group(settings: LearnSettings, endpoint: Endpoint, device: torch.device) -> ProcessGroup:
    folder, host = Path(settings.team_folder or "").expanduser(), endpoint.host.strip("[]")
    return ProcessGroup(folder, settings.team_rank, settings.team_size, host or "127.0.0.1", device)


class Learner:
    def __init__(
        self,
        run: Run,
        settings: LearnSettings,
        tuning: Mapping[str, Any],
        spec: Spec,
        checkpoint: Checkpoint | None,
        router: Router,
        events: EventWriter,
        stored_steps: int,
    ) -> None:
        """`stored_steps` is the count that the run was last known to have."""
        self._run, self._events, self._rate = run, events, Rate()
        self._threads, self._measure_disk = Shutdown(), Every(2.0)
        self._changed: Spec | None = None
        if not checkpoint and (logged := experience.read_spec(run.experience)):
            check_experience(spec, logged, f"The experience in {run} is of another robot")
        device = choose_device(settings.device, settings.team_rank)
        seed = secrets.randbits(62) if settings.seed is None else settings.seed
        saved = checkpoint.manifest if checkpoint else None
        is_taught = bool(settings.demos)
        config = configure(settings.algo, spec, device, settings.preset, tuning, saved, is_taught)
        torch.manual_seed(seed)
        algorithm = find_algorithm(settings.algo)(spec, config, device)
        description = algorithm.policy.describe()
        manifest = Manifest(spec, settings.algo, config.model_dump(mode="json"), description)
        if checkpoint:
            manifest = replace(checkpoint.manifest.continued_as(manifest), spec=spec)
            restore(algorithm, checkpoint)
        if (source := algorithm.reward_source) and source.wants_examples:
            examples = read_images(Path(config.targets or ""), source.image)
            source.examples = torch.from_numpy(examples).to(device)
        precision = settle_precision(algorithm, device, settings.precision)

        preprocessor, needs = algorithm.policy.preprocessor, algorithm.needs
        log_bytes = int(settings.log_gb * 1e9) if settings.log_gb else None
        size = fit_replay(run, preprocessor, needs, log_bytes, chosen="replay_size" in tuning)
        logged, steps = experience.read_spec(run.experience), max(manifest.steps, stored_steps)
        self._log = experience.ExperienceLog(run.experience, logged or spec, log_bytes, steps)
        rng = np.random.default_rng([seed, self._log.safe.steps])
        transfer = Transfer(device)
        replay, step_bytes = make_replay(preprocessor, size, transfer), spec.observation_bytes
        demonstrations = DemonstrationBuffer(replay, transfer)
        if settings.demos:
            demos = list(map(Run, settings.demos))
            new_data = demonstrations.read_demonstrations(
                demos, preprocessor, needs, settings.accept_changes
            )
            if not checkpoint:
                algorithm.observe(transfer.send(new_data))
        sampler = make_sampler(algorithm, replay, rng, settings.schedule, demonstrations)
        self._prefetcher = Prefetcher(sampler, transfer, step_bytes, settings.schedule)
        self._trainer = Trainer(run, settings, algorithm, manifest, events)
        self._data_parallel = None
        if settings.team_size > 1:
            group = _group(settings, router.endpoint, device)
            self._data_parallel = DataParallel(group, algorithm, self._trainer, self._prefetcher)
        self._tuner = Tuner(run, self._trainer, events)
        refilled = refill_replay(run, spec, self._prefetcher, self._trainer, size, manifest.steps)
        self._prefetcher.steps = self._log.safe.steps
        self._close_round()
        if saved and can_recompute(saved.spec.provenance.reward, spec.provenance.reward):
            algorithm.rescale_rewards(torch.from_numpy(replay.rewards()).to(device))
        self._trainer.publish()
        if checkpoint:
            log.info(
                "resumed from step %d and update %d: weights, targets, optimisers and "
                "normaliser, with %d of the %d stored steps in the replay",
                *(manifest.steps, manifest.updates, min(refilled, size), self._log.safe.steps),
            )
        else:
            self._trainer.save()
            self._trainer.flush()  # before any experience, so that a run always has its spec
        log.info(
            "training %s on %s in %s; warm-up %d steps",
            *(settings.algo, device, precision, needs.warmup_steps),
        )
        self._diagnostics = LearnerDiagnostics(algorithm, self._trainer, self._prefetcher)
        publisher, only_run = self._trainer.publisher, _only_run(run, settings)
        self._ingest = Ingest(
            router,
            only_run,
            settings.accept_changes,
            spec,
            self._log,
            publisher,
            self._prefetcher,
            self._admit_robot,
        )

    def _admit_robot(self, robot: Spec) -> Spec | None:
        old, new = self._trainer.spec, continued(self._trainer.spec, robot)
        if can_recompute(old.provenance.reward, new.provenance.reward):
            self._changed = new
            self._threads.request()
            return None
        self._trainer.spec = new
        return new

    def run(self, shutdown: Shutdown) -> Spec | None:
        """Return the run's new spec if a robot has come whose reward needs a new replay buffer."""
        settle()
        threads = self._threads

        def follow_shutdown() -> None:
            while not (shutdown.requested or threads.requested):
                time.sleep(0.02)
            threads.request()

        threads.spawn(follow_shutdown)
        ingest = threads.spawn(self._ingest.run, threads)
        prefetcher = threads.spawn(self._prefetcher.run, threads)
        try:
            with control.listening(control.learner_socket(self._run.id), self._tuner, threads):
                self._trainer.run(
                    self._prefetcher,
                    threads,
                    self._data_parallel.step if self._data_parallel else None,
                )
        finally:
            threads.request()
            if self._data_parallel:
                self._data_parallel.leave()
            ingest.join()
            prefetcher.join()
            self._log.close()
        for marker in self._prefetcher.remainder():
            self._trainer.do(marker)
        self._prefetcher.steps = self._log.safe.steps
        self._close_round()
        self._trainer.finish()
        log.info("saved %s", self._run.newest_checkpoint())
        threads.check()
        shutdown.check()
        return None if shutdown.requested else self._changed

    def _close_round(self) -> None:
        if marker := self._prefetcher.end_round():
            self._trainer.do(marker)
        self._prefetcher.skip_round()
        self._trainer.reach(self._prefetcher.steps, self._prefetcher.returns.recent_mean)

    def report(self) -> Status:
        waiting_for = self._data_parallel.waiting_for if self._data_parallel else None
        caught_up = self._prefetcher.steps == self._log.written.steps and self._prefetcher.is_idle
        if self._measure_disk.due():
            self._on_disk = experience.on_disk(self._run.experience, self._log.safe.steps)
        return {
            "stored_steps": self._log.safe.steps,
            "steps_on_disk": self._log.safe.steps - self._on_disk.deleted_steps,
            "deleted_steps": self._on_disk.deleted_steps,
            "log_bytes": self._on_disk.bytes,
            "updates": self._trainer.updates,
            "updates_per_second": self._rate.measure(self._trainer.updates),
            "mean_return": self._prefetcher.returns.recent_mean,
            **self._prefetcher.sampler.report(),
            "findings": self._diagnostics.findings(),
            "tuned": self._tuner.tuned,
            "caught_up": caught_up,
            "waiting_for": waiting_for or (None if self._ingest.has_server else "a policy server"),
            "weights_sent": self._ingest.weights_sent,
            "refused_messages": self._ingest.refused,
            "dropped_events": self._events.dropped,
        }
