"""The server's end of learner.proto. In its own thread, it sends steps and receives weights."""

from __future__ import annotations

import logging
import math
import secrets
import socket
import time
from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple

from robolearn.core.clock import Every
from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown
from robolearn.core.spec import Spec
from robolearn.core.step import Behaviour, Features
from robolearn.data.status import Status
from robolearn.serve.outbox import Outbox
from robolearn.serve.relay import WeightReceiver
from robolearn.wire import codec
from robolearn.wire.sockets import ReconnectingDealer
from robolearn.wire.v1 import learner_pb2 as pb
from robolearn.wire.v1 import robot_pb2
from robolearn.wire.weights import Fetcher, PartLost

log = logging.getLogger(__name__)

_TURN = 0.02  # seconds between looks at the steps to forward
_LOST_AFTER = 3.0  # seconds of silence
_FLUSH_TIMEOUT = 2.0  # seconds without progress, when shutting down


class Forward(NamedTuple):
    """A robot's step on its way to the learner, with what only the server knows about it."""

    session: int
    step: robot_pb2.Step
    policy_version: int
    behaviour: Behaviour | None
    features: Features | None = None


class LearnerLink:
    def __init__(
        self,
        dealer: ReconnectingDealer,
        outbox: Outbox,
        weights: WeightReceiver,
        run_id: str,
        jpeg: int | None,
        earlier: Status,
    ) -> None:
        self._dealer, self._outbox, self.weights, self._jpeg = dealer, outbox, weights, jpeg
        self.learner = dealer.endpoint  # any thread may replace it
        self._run_id = run_id
        self._source, self._sequence = secrets.randbits(64), 0
        self._queue: deque[Forward] = deque()
        self._transitions = 0
        self._wanted, self._lockstep = outbox.spec, False
        self._opening: tuple[Spec | None, bool] = (None, False)
        self._refusal: tuple[Spec | None, InputError] | None = None
        self._last_logged: str | None = None
        self._is_changing = False
        self.earlier_steps: int = earlier.get("steps", 0)  # those that did not pass through here
        self.stored_steps: int = earlier.get("stored_steps", 0)
        self._reset_connection()

    @property
    def waiting_for(self) -> str | None:
        return None if self.connected else f"the learner at {self._dealer.endpoint}"

    @property
    def has_work(self) -> bool:
        """The learner is not contacted until there is a robot to tell it about."""
        return self._opening[0] is not None

    @property
    def is_inline(self) -> bool:
        """Whether real-time answers wait for the learner. They never wait for one that is away."""
        return self.weights.binds_realtime and self.connected

    @property
    def unstored(self) -> int:
        return len(self._queue) + len(self._outbox)

    def propose(self, spec: Spec, lockstep: bool) -> str | None:
        """Ask the learner to train this robot. Return what to wait for; raise if it will not.

        Records carry no spec, so another robot's must all be stored before this one's begin.
        """
        self._lockstep = lockstep
        if self._outbox.spec not in (None, spec):
            if self._queue or not self._outbox.is_empty:
                return self.waiting_for or "the learner to store the last robot's steps"
            self._outbox.spec, self._is_changing = None, True
        refusal = self._refusal
        if refusal and refusal[0] == spec and self._outbox.spec is None:
            self._refusal = self._wanted = None  # the next robot is proposed afresh
            raise refusal[1]
        self._wanted = spec
        if self._is_changing and self._outbox.spec != spec:
            return self.waiting_for or "the learner to accept this robot"
        self._is_changing = False
        return None

    def commit(self, spec: Spec) -> None:
        """Take note that a robot is about to send steps."""
        self._outbox.spec = self._outbox.spec or spec

    def note_hardware(self) -> None:
        """Tell the learner that hardware has joined the simulators, so that it deletes nothing."""
        if spec := self._outbox.spec:
            self._outbox.spec = self._wanted = replace(spec, simulated=False)

    def forward(self, items: list[Forward], urgent: bool) -> None:
        """Queue steps. The sending thread is woken only if `urgent`, to spare the processor."""
        self._queue += items
        if urgent:
            self._dealer.wake()

    def run(self, done: Shutdown) -> None:
        """Work until `done`, then for as long as the learner keeps taking what is left."""
        try:
            while not done.requested:
                self._turn()
            left, progress = math.inf, 0.0
            while self.unstored and self.connected:
                if self.unstored < left:
                    left, progress = self.unstored, time.monotonic()
                if time.monotonic() - progress > _FLUSH_TIMEOUT:
                    break
                self._turn()
        finally:
            self._collect()
            self._outbox.close()
        if self._outbox.transitions:
            log.warning(
                "%d steps are kept on disk, and go to the learner when this run is next started",
                self._outbox.transitions,
            )

    def _turn(self) -> None:
        self._collect()
        self._outbox.spill()
        if self.learner != self._dealer.endpoint:
            self._dealer.connect(self.learner)
            self._reset_connection()
        if self._opening != (self._outbox.spec or self._wanted, self._lockstep):
            self._reset_connection()
        if self.connected:
            self._send_experience()
            self._fetch()
        elif self._opening[0] is not None and self._open_timer.due():
            self._open(self._opening[0])
        data = self._dealer.receive(_TURN)
        if data is None and self.has_work:
            self._check_silence()
        while data is not None:
            try:
                self._handle(codec.parse(pb.FromLearner, data))
            except InputError as error:
                self._log_once(f"ignored what the learner sent: {error}")
            data = self._dealer.receive(0)
        try:
            self.weights.turn(self.connected, self._lockstep)
        except InputError as error:
            self._log_once(f"ignored what a relay sent: {error}")

    def _collect(self) -> None:
        while self._queue:
            session, step, version, behaviour, features = self._queue[0]
            self._sequence += 1
            record = pb.Record(
                source=self._source,
                sequence=self._sequence,
                session=session,
                step=step,
                policy_version=version,
                behaviour=codec.encode_behaviour(behaviour) if behaviour else None,
                features=codec.encode_features(features) if features else None,
            )
            if self._jpeg:
                codec.compress_images(record.step, self._jpeg)
            self._outbox.add(record)
            self._transitions += step.index > 0
            self._queue.popleft()

    def _reset_connection(self) -> None:
        self.connected = False
        self._opening = (self._outbox.spec or self._wanted, self._lockstep)
        self._connection, self._number = secrets.randbits(64), 0
        self._open_timer, self._fetcher = Every(0.1), Fetcher()
        self._outbox.rewind()

    def _open(self, spec: Spec) -> None:
        message = pb.Open(
            protocol_version=codec.PROTOCOL_VERSION,
            spec=codec.encode_spec(spec),
            lockstep=self._opening[1],
            sources=self._outbox.sources | {self._source},
            policy_version=self.weights.version,
            host=socket.gethostname(),
            run_id=self._run_id,
        )
        self._send(open=message)

    def _send_experience(self) -> None:
        while (record := self._outbox.peek()) is not None:
            if not self._send(experience=pb.Experience(number=self._number, record=record)):
                return
            self._outbox.mark_sent()
            self._number += 1

    def _fetch(self) -> None:
        if request := self._fetcher.due():
            request = 0 if self.weights.is_relayed else request
            self._send(fetch=pb.Fetch(request=request, sent=self._number))

    def _send(self, **body: Any) -> bool:
        return self._dealer.send(pb.ToLearner(connection=self._connection, **body))

    def _check_silence(self) -> None:
        if self.connected and self._dealer.silence > _LOST_AFTER:
            log.warning("lost the learner; the last policy keeps driving, and steps are kept")
            self._reset_connection()
        if not self.connected and (trouble := self._dealer.check_silence()):
            self._log_once(trouble)

    def _handle(self, message: pb.FromLearner) -> None:
        if message.connection != self._connection:
            return
        match message.WhichOneof("body"):
            case "ack":
                self._on_ack(message.ack)
            case "weights":
                self._on_weights(message.weights)
            case "reopen":
                self._reset_connection()
            case "refusal":
                error = InputError(message.refusal.cause, message.refusal.remedy)
                self._refusal = (self._opening[0], error)
                if self._outbox.spec:  # otherwise the robot hears it, and says so itself
                    self._log_once(f"the learner refuses this server's steps: {error}")

    def _on_ack(self, ack: pb.Ack) -> None:
        if not self.connected and self._opening[0] is not None:
            self.commit(self._opening[0])
            self.connected, self._refusal = True, None
            self._log_once(f"connected to the learner at {self._dealer.endpoint}")
        self._outbox.acknowledge(ack.stored)
        self.stored_steps = ack.stored_steps
        self.earlier_steps = ack.stored_steps + self._outbox.transitions - self._transitions

    def _on_weights(self, part: pb.WeightsPart) -> None:
        try:
            if weights := self._fetcher.take(part, self._lockstep):
                self.weights.take(weights, self._lockstep)
        except PartLost:
            self._reset_connection()

    def _log_once(self, news: str) -> None:
        if news != self._last_logged:
            log.info("%s", news)
        self._last_logged = news
