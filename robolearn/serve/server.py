"""The server's end of robot.proto: answer first, then pass the step on."""

from __future__ import annotations

import os
import re
import socket
import time
from dataclasses import replace
from typing import Any

import numpy as np

from robolearn.core.clock import Every
from robolearn.core.compatibility import (
    accepting,
    check_experience,
    check_peer,
    check_policy,
    resized,
    within,
)
from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown, settle
from robolearn.core.spec import MAX_MESSAGE_BYTES, MAX_ROBOTS, Spec
from robolearn.core.step import Source, Step
from robolearn.serve.hot_loading import Loaded, PolicySlot
from robolearn.serve.learner_link import Forward, LearnerLink
from robolearn.serve.progress import Progress, Session
from robolearn.wire import codec
from robolearn.wire.sockets import Envelope, Router
from robolearn.wire.v1 import robot_pb2 as pb

_TURN = 0.005  # seconds of reading before those who have asked get their answers
_FAREWELL = 0.3  # seconds for robots that are ending with us to send their last steps
_UNSEEN = 32
_LONGEST_STEP = MAX_MESSAGE_BYTES - 2**15  # so that its record is within the limit too


class Server:
    def __init__(
        self,
        router: Router,
        slot: PolicySlot,
        uplink: LearnerLink | None,
        progress: Progress,
        run_id: str,
        seed: int | None,
        trained_on: Spec | None = None,
    ) -> None:
        """`trained_on` is the run's spec, if that is known before the learner is heard."""
        self._trained_on = trained_on
        self._router, self._slot, self._uplink = router, slot, uplink
        self._progress, self._run_id = progress, run_id
        self._rng = np.random.default_rng(seed) if uplink else None
        self._asking: dict[int, Session] = {}
        self._specs: dict[int, Spec] = {}
        self._to_forward: list[Forward] = []
        self._to_count: list[tuple[Session, Step]] = []
        self._message_limit = MAX_MESSAGE_BYTES
        self._warning = Every(10)
        self.sessions: dict[int, Session] = {}
        if uplink:
            uplink.weights.on_weights = router.wake

    @property
    def steps(self) -> int:
        """Transitions that the run has seen, counting those before this server's time."""
        earlier = self._uplink.earlier_steps if self._uplink else self._progress.earlier_steps
        return earlier + self._progress.transitions

    def listed_sessions(self) -> list[Session]:
        """Safe to call from any thread. The live ones come first."""
        listed = [session for session in self.sessions.copy().values() if session.is_listed]
        return sorted(listed, key=lambda session: (not session.is_live, _in_order(session.name)))

    def run(self, shutdown: Shutdown) -> None:
        while not shutdown.requested:
            self.turn(0.1)
        farewell = time.monotonic() + _FAREWELL
        while self.sessions and time.monotonic() < farewell:
            self.turn(0.01)

    def turn(self, timeout: float) -> None:
        """Read all that has come, and answer the robots that asked in one batch."""
        envelope = self._router.receive(timeout)
        enough = time.monotonic() + _TURN
        while envelope is not None:
            self._read(envelope)
            envelope = self._router.receive(0) if time.monotonic() < enough else None
        if self._asking and not self._must_wait_for_learner():
            with self._slot.lock:
                assert self._slot.current is not None, "no robot is admitted without a policy"
                self._answer(self._slot.current, list(self._asking.values()))
            self._asking.clear()
            self._slot.answered.set()
        self._count_steps()
        if self._uplink and self._to_forward:
            self._uplink.forward(
                self._to_forward, urgent=bool(self._asking) or self._uplink.is_inline
            )
        self._to_forward.clear()

    def _count_steps(self) -> None:
        """Update the statistics. No answer depends on them, so they wait until it has left."""
        for session, step in self._to_count:
            session.count(step, self._progress.count(session.id, step, self.steps))
        self._to_count.clear()

    def _must_wait_for_learner(self) -> bool:
        uplink = self._uplink
        if not (uplink and (uplink.is_inline or any(s.lockstep for s in self._asking.values()))):
            return False
        return (
            self.steps + sum(s.is_transition for _, s in self._to_count)
            >= uplink.weights.valid_until
        )

    def _answer(self, loaded: Loaded, sessions: list[Session]) -> None:
        began, trained_on = time.monotonic(), loaded.policy.spec
        for session in sessions:
            for step in session.unseen:
                session.memory = loaded.policy.observe(session.memory, resized(step, trained_on))
        prepared = time.monotonic()
        decisions = loaded.policy.act([session.memory for session in sessions], self._rng)
        shared = {"prepare": prepared - began, "network": time.monotonic() - prepared}
        # A pinned policy of another kind draws in a way that the learner would misread.
        comparable = loaded.kind == (self._slot.newest or loaded).kind
        for session, decision in zip(sessions, decisions, strict=True):
            step, action, space = (
                session.unseen[-1],
                decision.action,
                self._specs[session.id].action,
            )
            if space != trained_on.action:
                action = within(action, space)
            session.answer = pb.Action(
                episode=step.episode,
                index=step.index,
                action=codec.encode_tensor(action),
                policy_version=loaded.manifest.policy_version,
                timing=pb.Timing(decode=session.decoding, **shared),
            )
            self._send(session.peer, session.id, action=session.answer)
            session.unseen, session.behaviour = [], decision.behaviour if comparable else None
        if len(self.sessions) == 1:  # on a shared core, let the answer leave before we go on
            os.sched_yield()
        if self._rng:
            loaded.policy.draw_ahead([session.memory for session in sessions], self._rng)

    def _send(self, peer: bytes, session: int, **body: Any) -> None:
        self._router.send(peer, pb.ToRobot(session=session, **body))

    def _read(self, envelope: Envelope) -> None:
        number, code, now = 0, pb.Refusal.CODE_MALFORMED, time.monotonic()
        try:
            message = codec.parse(pb.ToServer, envelope.open(self._message_limit))
            number, kind = message.session, message.WhichOneof("body")
            if not number or kind is None:
                raise InputError("A message has no session or no body", "See robot.proto")
            if kind == "hello":
                code = pb.Refusal.CODE_INCOMPATIBLE
                self._on_hello(envelope.peer, number, message.hello)
            elif session := self.sessions.get(number):
                session.peer, session.heard = envelope.peer, now
                self._on_message(session, message)
            elif kind != "goodbye":
                code = pb.Refusal.CODE_UNKNOWN_SESSION
                raise InputError("The server does not know this session", "Say Hello")
        except InputError as error:
            self._progress.refused += 1
            self._send(envelope.peer, number, refusal=codec.encode_refusal(code, error))
            if code == pb.Refusal.CODE_MALFORMED and self._warning.due():
                self._progress.warn(f"refused a message: {error.cause[:200]}")

    def _on_message(self, session: Session, message: pb.ToServer) -> None:
        if message.HasField("step"):
            self._on_step(session, message.step)
        elif message.idle.cuts_episode:
            last = session.last
            if last and last.is_transition and not last.is_last:
                session.last = replace(last, truncated=True, end_reason=message.idle.reason[:200])
                self._count_steps()
                self._progress.note_cut(session.id, session.last)
        elif message.HasField("idle"):
            session.state = message.idle.reason[:200]
        else:
            self._forget(session)

    def _on_step(self, session: Session, message: pb.Step) -> None:
        last = session.last
        if last and (message.episode, message.index) <= (last.episode, last.index):
            self._on_repeat(session, last, message)
            return
        assert self._slot.robot_spec is not None, "set when the first robot is admitted"
        step = codec.decode_step(self._slot.robot_spec, message)
        if newest := self._slot.newest:  # its kind of features, which then travel with the step
            step = newest.policy.with_features(resized(step, newest.policy.spec))
        follows = step.follows(last)
        answer = session.answer if follows and step.source is Source.POLICY else None
        version, behaviour = (answer.policy_version, session.behaviour) if answer else (0, None)
        self._to_forward.append(Forward(session.id, message, version, behaviour, step.features))
        self._to_count.append((session, step))

        if not follows:
            session.unseen, session.memory = [], None
        session.last, session.answer, session.state = step, None, "running"
        session.unseen = [*session.unseen[-_UNSEEN:], step]
        if step.is_last:
            self._asking.pop(session.id, None)
        else:
            self._asking[session.id] = session
        session.decoding = time.monotonic() - session.heard

    def _on_repeat(self, session: Session, last: Step, message: pb.Step) -> None:
        if (message.episode, message.index) != (last.episode, last.index):
            raise InputError(
                f"Step {message.index} of episode {message.episode} came after "
                f"step {last.index} of episode {last.episode}",
                "Number steps and episodes upwards",
            )
        if session.answer:
            self._send(session.peer, session.id, action=session.answer)
        elif self._uplink and session.id in self._asking:
            reason = self._uplink.waiting_for or "the learner to catch up"
            self._send(session.peer, session.id, wait=pb.Wait(reason=reason))

    def _on_hello(self, peer: bytes, number: int, hello: pb.Hello) -> None:
        codec.check_version(hello.protocol_version)
        spec = codec.decode_spec(hello.spec)
        known, reason = self.sessions.get(number), None
        if known and known.peer != peer and known.is_live:
            reason = "another connection with the same session number to end"
        elif not known or self._specs[number] != spec:
            reason = self._admit(spec, hello.lockstep, number)
        if reason:
            self._send(peer, number, wait=pb.Wait(reason=reason))
            return
        self._specs[number] = spec
        if number not in self.sessions or self.sessions[number].peer != peer:
            pid = hello.pid if hello.host == socket.gethostname() else 0
            self._asking.pop(number, None)
            self.sessions[number] = Session(number, peer, hello.name[:200], pid, hello.lockstep)
        self.sessions[number].heard = time.monotonic()
        self._send(peer, number, welcome=pb.Welcome(run_id=self._run_id))

    def _admit(self, spec: Spec, lockstep: bool, number: int) -> str | None:
        """Return what the robot must wait for, if anything. Raise if it can never join."""
        others = [session for session in self.sessions.values() if session.id != number]
        if any(session.is_live and session.lockstep != lockstep for session in others):
            raise InputError("Other robots here run at another pace", "Give all the same --pace")
        if len(others) >= MAX_ROBOTS:
            quietest = min(others, key=lambda session: session.heard)
            if quietest.is_live:
                raise InputError(f"A server takes at most {MAX_ROBOTS} robots", "Start another")
            self._forget(quietest)
        with self._slot.lock:
            current, newest, before = self._slot.current, self._slot.newest, self._slot.robot_spec
            if has_peers := any(session.is_live for session in others):
                spec = accepting(spec, "joints")  # it cannot be the same arm
            if current:
                trouble = "This robot is not the one that the policy was trained on"
                check_policy(spec, current.policy.spec, trouble)
            if before and has_peers:
                self._join(spec, before)
                return None
            if self._uplink:
                if run := newest.policy.spec if newest else self._trained_on:
                    trouble = "This robot is not the one that the run learns from"
                    check_experience(spec, run, trouble)
                if reason := self._await_learner(self._uplink, spec, lockstep):
                    return reason
            self._slot.robot_spec = spec
        if before is None:
            settle()
        elif spec != before:
            for session in list(self.sessions.values()):  # any that wakes must say Hello again
                self._forget(session)
        return None

    def _join(self, spec: Spec, others: Spec) -> None:
        """With no learner nothing is stored, so only the policy and the frames' sizes must fit."""
        if self._uplink is None:
            spec = accepting(spec, "cameras", "reward")
            others = replace(others, period=spec.period)
        check_peer(spec, others, "This robot is unlike the others of this server")
        if not spec.simulated and others.simulated:  # hardware holds later policies to its period
            self._slot.robot_spec = replace(others, simulated=False)
            if self._uplink:
                self._uplink.note_hardware()

    def _await_learner(self, uplink: LearnerLink, spec: Spec, lockstep: bool) -> str | None:
        if self._to_forward:
            return "the last robot's steps to be passed on"
        if reason := uplink.propose(spec, lockstep):
            return reason
        if self._slot.current is None:
            return uplink.waiting_for or "the learner's first policy"
        uplink.commit(spec)
        return None

    def _forget(self, session: Session) -> None:
        del self.sessions[session.id], self._specs[session.id]
        self._asking.pop(session.id, None)


def _in_order(name: str) -> str:
    """So that "arm 10" comes after "arm 9"."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(4), name)
