"""The control loop's clients of a policy, which is behind robot.proto or in the same process."""

from __future__ import annotations

import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from robolearn.core.clock import Every
from robolearn.core.errors import InputError
from robolearn.core.spec import Array, Spec
from robolearn.core.step import Step
from robolearn.robot.settings import RobotSettings
from robolearn.wire import codec
from robolearn.wire.auth import Keys
from robolearn.wire.sockets import ReconnectingDealer
from robolearn.wire.v1 import robot_pb2 as pb

log = logging.getLogger(__name__)


class PolicyClient(Protocol):
    """What the control loop sends steps to, and gets actions from."""

    connected: bool

    def connect(self, timeout: float) -> None:
        """Try to connect, for up to `timeout` seconds."""

    def send(self, step: Step) -> None: ...

    def receive(self, timeout: float) -> Array | None:
        """Return the action for the step that was sent last, if it comes in time."""

    def idle(self, reason: str) -> None:
        """Report why the robot is held. The loop calls this repeatedly."""


class RemoteClient:
    """Talks to a policy server."""

    def __init__(self, spec: Spec, settings: RobotSettings) -> None:
        self._spec, self._jpeg = spec, settings.jpeg
        keys = Keys.at(settings.keys)
        self._dealer = ReconnectingDealer(
            "the policy server", settings.server, keys, settings.insecure
        )
        self._session = secrets.randbits(64) | 1
        self._hello = pb.Hello(
            protocol_version=codec.PROTOCOL_VERSION,
            spec=codec.encode_spec(spec),
            lockstep=settings.pace == "lockstep",
            name=settings.name or settings.robot,
            host=socket.gethostname(),
            pid=os.getpid(),
        )
        self._hello_timer, self._heartbeat = Every(0.1), Every(1.0)
        self._last_step, self._resend = pb.Step(), Every(1.0)
        self._last_logged: str | None = None
        self._reason: str | None = None  # for being idle, as last sent to the server
        self._pinged: float | None = None  # when the unanswered Hello was sent
        self._confirmed = -math.inf  # when the last answered Hello was sent
        self._ping_timeout = max(1.0, settings.watchdog)
        self.connected = self._was_welcomed = False
        self.run_id = ""
        self.answer = pb.Action()  # the last one accepted
        self.dropped_answers = 0

    def connect(self, timeout: float) -> None:
        if self._hello_timer.due() and not self._send(hello=self._hello):
            self._hello_timer = Every(0.1)  # Nothing was sent, so try again at once.
        message = self._read(timeout)
        if message is None:
            if trouble := self._dealer.check_silence():
                self._log_once(trouble)
        elif message.HasField("wait"):
            self._log_once(f"waiting for {message.wait.reason}")
        elif message.HasField("welcome"):
            self._reason = self._pinged = None
            self.connected = self._was_welcomed = True
            self._log_once(f"connected to the policy server at {self._dealer.endpoint}")

    def send(self, step: Step) -> None:
        message = pb.ToServer(session=self._session)
        self._last_step, self._reason = codec.encode_step(step, message.step), None
        if self._jpeg:
            codec.compress_images(self._last_step, self._jpeg)
        self._dealer.send(message)
        self._resend = Every(1.0, at_once=False)

    def receive(self, timeout: float) -> Array | None:
        if self._hello.lockstep and self._resend.due():
            self._send(step=self._last_step)
            if trouble := self._dealer.check_silence():
                self._log_once(trouble)
        deadline = time.monotonic() + timeout
        while self.connected and (message := self._read(deadline - time.monotonic())) is not None:
            if message.HasField("action"):
                if (action := self._accept(message.action)) is not None:
                    self.answer = message.action
                    return action
                self.dropped_answers += 1
            elif message.HasField("wait") and self._hello.lockstep:
                self._log_once(f"waiting for {message.wait.reason}")
            if time.monotonic() > deadline:
                break
        return None

    def idle(self, reason: str) -> None:
        """Report why the robot is held. For hardware, keep checking that the server is alive."""
        # A server that seems gone may only be frozen, and then reads this when it wakes.
        if self._was_welcomed and (
            reason != self._reason or (self.connected and self._heartbeat.due())
        ):
            self._send(idle=pb.Idle(reason=reason))
        self._reason = reason
        if self.connected:
            self._drain()
        if self._spec.simulated or not self.connected:
            return
        if self._pinged is None:
            if self._hello_timer.due():
                self._send_ping()
        elif time.monotonic() - self._pinged > self._ping_timeout:
            self.connected = False

    def cut(self, reason: str) -> None:
        """Tell the server why the episode ended without a last step."""
        self._send(idle=pb.Idle(reason=reason, cuts_episode=True))

    def ping(self, since: float, timeout: float) -> bool:
        """Return whether a Hello sent after `since` has been answered, before an episode starts.

        A Welcome does not say which Hello it answers, so only one is ever in flight.
        """
        if not self._spec.simulated:
            self._drain()
            if self._confirmed < since and self.connected:
                if self._pinged is None:
                    self._send_ping()
                self._read(timeout)
            if self._confirmed < since or not self.connected:
                return False
        if self._reason is not None:  # Otherwise the robot would seem held during its reset.
            self._reason = None
            self._send(idle=pb.Idle(reason="running"))
        return True

    def close(self) -> None:
        self._send(goodbye=pb.Goodbye())
        self._dealer.close()

    def _send_ping(self) -> None:
        self._pinged = time.monotonic()
        self.connected = self._send(hello=self._hello)

    def _drain(self) -> None:
        while (message := self._read(0)) is not None:
            self.dropped_answers += message.HasField("action")

    def _accept(self, answer: pb.Action) -> Array | None:
        if (answer.episode, answer.index) != (self._last_step.episode, self._last_step.index):
            return None
        try:
            return codec.decode_tensor("The action", self._spec.action, answer.action)
        except InputError:
            return None

    def _send(self, **body: Any) -> bool:
        return self._dealer.send(pb.ToServer(session=self._session, **body))

    def _read(self, timeout: float) -> pb.ToRobot | None:
        """Return the next message, and act on refusals. A malformed or foreign one is empty."""
        data = self._dealer.receive(timeout)
        if data is None:
            return None
        try:
            message = codec.parse(pb.ToRobot, data)
        except InputError:
            message = pb.ToRobot()
        if message.session != self._session:
            self.dropped_answers += 1
            return pb.ToRobot()
        refusal = message.refusal
        if refusal.code == pb.Refusal.CODE_INCOMPATIBLE:
            raise InputError(refusal.cause, refusal.remedy)
        if refusal.code == pb.Refusal.CODE_UNKNOWN_SESSION:
            self.connected, self._last_logged = False, None
        if message.HasField("welcome"):
            self.run_id = message.welcome.run_id
            if self._pinged is not None:
                self._confirmed, self._pinged = self._pinged, None
        return message

    def _log_once(self, text: str) -> None:
        if text != self._last_logged:
            log.info("%s", text)
        self._last_logged = text


class LocalClient:
    """Runs a policy in a thread of this process, so that the loop still keeps its deadlines."""

    connected = True

    def __init__(self, act: Callable[[Step], Array], on_step: Callable[[Step], None]) -> None:
        self._act, self._on_step = act, on_step
        self._thread = ThreadPoolExecutor(1)
        self._answer: Future[Array] = Future()

    def connect(self, timeout: float) -> None:
        self.connected = True

    def send(self, step: Step) -> None:
        if not step.is_last:
            self._answer = self._thread.submit(self._act, step)
        self._on_step(step)

    def receive(self, timeout: float) -> Array | None:
        try:
            return self._answer.result(timeout)
        except TimeoutError:
            return None

    def idle(self, reason: str) -> None:
        """There is no server to report to."""

    def drain(self) -> None:
        """Wait for answers that came too late to be used."""
        self._thread.submit(lambda: None).result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
