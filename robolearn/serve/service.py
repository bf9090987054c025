"""`robolearn serve`: the server with the threads that keep slow work away from it."""

from __future__ import annotations

import logging
import math
import time
from contextlib import ExitStack, closing, suppress
from functools import partial

from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown
from robolearn.core.spec import Spec
from robolearn.data.checkpoint import read_manifest
from robolearn.data.policy_store import resolve
from robolearn.data.run import Run
from robolearn.data.status import Status, last_report, reporting
from robolearn.serve.hot_loading import FolderWatch, PolicySlot
from robolearn.serve.learner_link import LearnerLink
from robolearn.serve.outbox import Outbox
from robolearn.serve.pins import Pin, PolicyCommands
from robolearn.serve.progress import Progress, preview
from robolearn.serve.relay import Relay, WeightReceiver
from robolearn.serve.server import Server
from robolearn.serve.settings import ServeSettings
from robolearn.telemetry.events import EventWriter
from robolearn.wire import control
from robolearn.wire.auth import Keys
from robolearn.wire.endpoint import DEFAULT_LEARNER, Endpoint
from robolearn.wire.sockets import ReconnectingDealer, listen
from robolearn.wire.v1.control_pb2 import Outcome

log = logging.getLogger(__name__)


def run_server(run: Run, settings: ServeSettings, shutdown: Shutdown) -> None:
    run.check_free("serve")
    left = Pin.left_for(run, settings)
    first = resolve(settings.checkpoint) if settings.checkpoint and not left else None
    pin = left or Pin(checkpoint=settings.checkpoint)
    learner = settings.learner or (None if settings.checkpoint else DEFAULT_LEARNER)
    with ExitStack() as stack:
        router = stack.enter_context(closing(listen(settings.listen, settings)))
        stack.enter_context(run.claim("serve"))
        stack.enter_context(run.ending_if_deleted(shutdown))
        events = stack.enter_context(closing(EventWriter(run.events)))
        earlier = last_report(run, "serve")
        slot, progress, uplink = (
            PolicySlot(settings.policy_lag, (settings.encoder, settings.actor)),
            Progress(events, earlier),
            None,
        )
        policies = PolicyCommands(run, pin, slot, events)
        endpoints = {"endpoint": str(router.endpoint)}
        if learner:
            relay, peers = None, Keys.at(settings.keys, among_peers=True)
            if settings.relay:
                outlet = stack.enter_context(closing(listen(settings.relay, settings, True)))
                relay, endpoints["relay"] = Relay(outlet), str(outlet.endpoint)
            weights = stack.enter_context(
                closing(WeightReceiver(slot, relay, settings.weights_from, peers))
            )
            dealer = ReconnectingDealer(
                "the learner", learner, Keys.at(settings.keys), settings.insecure
            )
            stack.callback(dealer.close)
            outbox = Outbox(run.outbox, int(settings.outbox_gb * 1e9))
            uplink = LearnerLink(dealer, outbox, weights, run.id, settings.jpeg, earlier)
        server = Server(router, slot, uplink, progress, run.id, settings.seed, _trained_on(run))

        def collect() -> Status:
            loaded = slot.current
            report = progress.report(slot.robot_spec, loaded.policy if loaded else None)
            report |= _describe(server, slot, uplink, earlier)
            return report | endpoints | {"refused_keys": router.refused_keys}

        watch = None
        if settings.watch:
            since = left.changed if left else math.inf
            watch = FolderWatch(run.adopt(settings.watch), policies.load, since)
        policies.start(first)
        policies.report_now = stack.enter_context(reporting(run, "serve", collect, shutdown))
        log.info("waiting for robots on %s", router.endpoint)
        if watch:
            stack.callback(shutdown.spawn(watch.run, shutdown).join)
            stack.callback(shutdown.request)

        def obey(verb: str, argument: str) -> str:
            return (
                _route(uplink, argument) if uplink and verb == "route" else policies(verb, argument)
            )

        stack.enter_context(control.listening(control.server_socket(run.id), obey, shutdown))
        watched = control.preview_socket(run.id)
        stack.enter_context(control.listening(watched, partial(_preview, server, slot), shutdown))
        if uplink:
            flushed = Shutdown()
            stack.callback(shutdown.spawn(uplink.run, flushed).join)
            stack.callback(flushed.request)
        server.run(shutdown)
        shutdown.check()
        policies.end()
    shutdown.check()


def _trained_on(run: Run) -> Spec | None:
    with suppress(InputError):  # the learner deals with a damaged checkpoint
        if checkpoint := run.newest_checkpoint():
            return read_manifest(checkpoint).spec
    return None


def _route(uplink: LearnerLink, endpoints: str) -> str:
    """Follow a learner or a relay that has moved."""
    learner, _, relay = endpoints.partition(" ")
    uplink.learner, uplink.weights.weights_from = Endpoint.parse(learner), relay or None
    return "routed"


def _preview(server: Server, slot: PolicySlot, verb: str, which: str) -> Outcome:
    slot.await_lull()
    robots, loaded = server.listed_sessions(), slot.current
    if not (loaded and which.isdecimal() and int(which) < len(robots)):
        return preview(slot.robot_spec, None)
    robot = robots[int(which)]
    return preview(slot.robot_spec, robot.last, loaded.policy.previews(robot.memory))


def _describe(
    server: Server, slot: PolicySlot, uplink: LearnerLink | None, earlier: Status
) -> Status:
    current, newest = slot.current, slot.newest
    robots = server.listed_sessions()
    waiting_for = uplink.waiting_for if uplink and uplink.has_work else None
    return {
        "steps": server.steps,
        "stored_steps": uplink.stored_steps if uplink else earlier.get("stored_steps", 0),
        "unstored": uplink.unstored if uplink else 0,
        "updates": newest.manifest.updates if newest else earlier.get("updates", 0),
        "policy": current.name if current else None,
        "policy_version": (
            current.manifest.policy_version if current else earlier.get("policy_version", 0)
        ),
        "policy_age": round(time.monotonic() - current.arrived, 2) if current else None,
        "pinned": slot.pinned,
        "route": f"{uplink.learner} {uplink.weights.weights_from or ''}".strip()
        if uplink
        else None,
        "relayed": bool(uplink and uplink.weights.is_relayed),
        "robots": [robot.report() for robot in robots],
        "waiting_for": waiting_for
        or (None if any(robot.is_live for robot in robots) else "a robot"),
    }
