"""The learner's end of learner.proto. It stores and acknowledges steps, and sends out weights."""

from __future__ import annotations

import logging
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from robolearn.core.clock import Every
from robolearn.core.compatibility import accepting, check_experience, check_peer, resized
from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown
from robolearn.core.spec import Spec
from robolearn.data.experience import ExperienceLog
from robolearn.learn.prefetch import Prefetcher
from robolearn.learn.publisher import Publisher
from robolearn.wire import codec
from robolearn.wire.sockets import Envelope, Router
from robolearn.wire.v1 import learner_pb2 as pb
from robolearn.wire.v1.robot_pb2 import Refusal
from robolearn.wire.weights import Subscription, Weights

log = logging.getLogger(__name__)

_SYNC_INTERVAL = 0.1
_SILENT_AFTER, _FORGET_AFTER = 2.0, 10.0


@dataclass
class _Connection:
    peer: bytes
    sources: list[int]
    heard: float
    received: int = 0
    weights: Subscription = field(default_factory=Subscription)


def _read_spec(opening: pb.Open, only_run: str | None) -> Spec:
    """Return the spec of a server's robot, unless the server belongs to another local run."""
    codec.check_version(opening.protocol_version)
    is_local = opening.host == socket.gethostname()
    if only_run and is_local and opening.run_id != only_run:
        raise InputError(
            "The learner at that address belongs to another run on this machine",
            "Give `serve` and `learn` the same RUN, and each run a --listen and --learner of its "
            "own. To feed one learner from several runs, use --keys, or give it --insecure",
        )
    return codec.decode_spec(opening.spec)


def await_spec(
    router: Router, only_run: str | None, shutdown: Shutdown
) -> tuple[Spec, Callable[[InputError], None]] | None:
    """Wait for a server to describe its robot. Return the spec, and a function that refuses it."""
    while not shutdown.requested:
        envelope = router.receive(0.1)
        try:
            message = codec.parse(pb.ToLearner, envelope.open() if envelope else b"")
        except InputError:
            continue
        if envelope and message.HasField("open"):
            refuse = _refuser(router, envelope, message)
            try:
                return _read_spec(message.open, only_run), refuse
            except InputError as error:
                refuse(error)
    return None


def _refuser(
    router: Router, envelope: Envelope, message: pb.ToLearner
) -> Callable[[InputError], None]:
    def refuse(error: InputError) -> None:
        refusal = codec.encode_refusal(Refusal.CODE_INCOMPATIBLE, error)
        router.send(envelope.peer, pb.FromLearner(connection=message.connection, refusal=refusal))

    return refuse


class Ingest:
    """The thread that talks to policy servers. It logs each step once, and passes it on.

    `spec` is the run's. When a robot connects, `welcome` is given its spec. It returns the run's
    updated spec, or None if the learner must first be rebuilt for that robot.
    """

    def __init__(
        self,
        router: Router,
        only_run: str | None,
        accepted: Sequence[str],
        spec: Spec,
        experience: ExperienceLog,
        publisher: Publisher,
        prefetcher: Prefetcher,
        welcome: Callable[[Spec], Spec | None],
    ) -> None:
        self._router, self._spec, self._log, self._publisher = router, spec, experience, publisher
        self._prefetcher, self._only_run, self._welcome = prefetcher, only_run, welcome
        self._accepted = accepted
        self._connections: dict[int, _Connection] = {}
        self._warning = Every(10)
        self.refused = self.weights_sent = 0
        publisher.on_publish = router.wake

    @property
    def has_server(self) -> bool:
        return bool(self._connections)

    def run(self, shutdown: Shutdown) -> None:
        sync = Every(_SYNC_INTERVAL)
        while not shutdown.requested:
            if envelope := self._router.receive(_SYNC_INTERVAL / 2):
                self._read(envelope)
            if sync.due():
                self._sync()
                self._log.check_room()
            self._send_weights()
        self._sync()

    def _read(self, envelope: Envelope) -> None:
        try:
            message = codec.parse(pb.ToLearner, envelope.open())
            if message.HasField("open"):
                self._on_open(envelope, message)
            elif not self._on_message(envelope, message):
                self._connections.pop(message.connection, None)
                self._send(envelope.peer, message.connection, reopen=pb.Reopen())
        except InputError as error:
            self.refused += 1
            if self._warning.due():
                log.warning("refused a message: %s", error.cause[:200])

    def _on_open(self, envelope: Envelope, message: pb.ToLearner) -> None:
        opening = message.open
        try:
            spec = accepting(_read_spec(opening, self._only_run), *self._accepted)
            if not self._accept_robot(spec, opening):
                return
        except InputError as error:
            _refuser(self._router, envelope, message)(error)
            raise
        new = _Connection(envelope.peer, list(opening.sources), time.monotonic())
        connection = self._connections.setdefault(message.connection, new)
        connection.peer = envelope.peer
        self._prefetcher.set_lockstep(opening.lockstep)
        self._publisher.number_above(min(opening.policy_version, 2**62))
        self._sync()
        self._acknowledge(message.connection, connection)

    def _accept_robot(self, spec: Spec, opening: pb.Open) -> bool:
        """Check a server's robot. It may differ from the last only if no other is connected."""
        recently = time.monotonic() - _SILENT_AFTER
        live = (each for each in self._connections.values() if each.heard > recently)
        if any(set(each.sources).isdisjoint(opening.sources) for each in live):
            check_peer(spec, self._log.spec, "This robot is unlike the others of the run")
            if not spec.simulated:  # its steps must not be deleted with the simulators'
                self._log.change_spec(replace(self._log.spec, simulated=False))
            return True
        check_experience(spec, self._spec, "This robot is not the one that the run was trained on")
        if (welcomed := self._welcome(spec)) is None:
            return False
        if spec != self._log.spec:
            self._connections.clear()  # a silent server that returns must send its spec again
        self._spec = welcomed
        self._log.change_spec(spec)
        return True

    def _on_message(self, envelope: Envelope, message: pb.ToLearner) -> bool:
        """Return False if a message may have been lost, so that the server must reopen."""
        connection = self._connections.get(message.connection)
        if connection is None or connection.peer != envelope.peer:
            return False
        connection.heard = time.monotonic()
        if message.HasField("fetch"):
            connection.weights.requested = message.fetch.request
            self._acknowledge(message.connection, connection)
            return message.fetch.sent == connection.received
        if message.experience.number != connection.received:
            return False
        connection.received += 1
        self._store(message.experience.record)
        return True

    def _store(self, data: bytes) -> None:
        record = codec.parse(pb.Record, data)
        if self._log.written.holds(record):
            return
        try:
            step = codec.decode_record(self._log.spec, record)
        except InputError:
            self._log.written.sequences[record.source] = record.sequence  # or it is sent for ever
            raise
        self._log.append(record, data)
        self._prefetcher.deliver(record.session, resized(step, self._spec))

    def _sync(self) -> None:
        recently = time.monotonic() - _FORGET_AFTER
        self._connections = {n: c for n, c in self._connections.items() if c.heard > recently}
        if self._log.safe != self._log.written:
            self._log.sync()
            for number, connection in self._connections.items():
                self._acknowledge(number, connection)

    def _acknowledge(self, number: int, connection: _Connection) -> None:
        safe = self._log.safe
        stored = {source: safe.sequences.get(source, 0) for source in connection.sources}
        self._send(connection.peer, number, ack=pb.Ack(stored=stored, stored_steps=safe.steps))

    def _send_weights(self) -> None:
        newest = self._publisher.newest
        for number, connection in self._connections.items():
            if connection.weights.takes(newest.version):
                validity = self._prefetcher.policy_validity(newest.policy.manifest.steps)
                for part in Weights(newest.data, *validity).parts():
                    self._send(connection.peer, number, weights=part)
                self.weights_sent += 1

    def _send(self, peer: bytes, number: int, **body: Any) -> None:
        self._router.send(peer, pb.FromLearner(connection=number, **body))
