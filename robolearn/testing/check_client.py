"""`robolearn check`: a policy server that misbehaves, to see if a client follows robot.proto."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.spec import Array, Box
from robolearn.core.step import Source, Step
from robolearn.testing.findings import Finding, expect, failure
from robolearn.wire import codec
from robolearn.wire.sockets import Router
from robolearn.wire.v1 import robot_pb2 as pb

_STEPS, _WRONG_ANSWERS = 40, 3
_TIMEOUT = 3.0  # seconds, beyond three periods
_RESET_TIMEOUT = 60.0
_GENTLE = 0.05  # of an action's range, either side of its middle
_SEE = "See the comments in robot.proto"


class ClientCheck:
    def __init__(self, router: Router, may_move: bool) -> None:
        self._router, self._may_move = router, may_move
        self._peer, self._session, self._period = b"", 0, 0.0
        self._step: Step | None = None  # the newest
        self._rng = np.random.default_rng(0)

    def findings(self, seconds: float) -> Iterator[Finding]:
        """Wait up to `seconds` for a client, and yield the result of each check."""
        try:
            yield from self._handshake(seconds)
            if self._spec.simulated or self._may_move:
                self._send(welcome=pb.Welcome(run_id="check"))
                yield from self._steady_steps()
                yield from self._wrong_answers()
                yield self._restart()
            else:
                yield Finding("note", "The rest would move it", "Clear its way, and add --move")
        except RobolearnError as error:
            yield failure(error)
        self._refuse(pb.Refusal.CODE_INCOMPATIBLE, "The check is over", "See its findings")

    def _handshake(self, seconds: float) -> Iterator[Finding]:
        hello = self._next("hello", seconds, "No client said Hello").hello
        codec.check_version(hello.protocol_version)
        self._spec, self._is_lockstep = codec.decode_spec(hello.spec), hello.lockstep
        self._period = self._spec.period
        yield Finding("ok", "Its Hello and its spec are sound")
        for _ in range(2):
            self._send(wait=pb.Wait(reason="the check to begin"))
            self._next("hello", _TIMEOUT, "After a Wait, it did not say Hello again")
        yield Finding("ok", "It waits until it is welcome")

    def _steady_steps(self) -> Iterator[Finding]:
        step, gaps, followed = self._unanswered_step(), [], 0
        for _ in range(_STEPS):
            began, action = time.monotonic(), self._answer(step)
            outcome = self._next_step()
            if outcome.follows(step):
                gaps.append(time.monotonic() - began)
                followed += outcome.source is Source.POLICY and _is_near(outcome.applied, action)
            step = self._unanswered_step() if outcome.is_last else outcome
        yield Finding("ok", "Its steps fit the spec and are numbered in order")
        yield expect(
            followed,
            "It applies the answers, and says so",
            "Its `applied` was never the action that it was sent, from SOURCE_POLICY",
            "Wait for each answer until the deadline, and report it in the next step",
        )
        if gaps and not self._is_lockstep:
            pace = f"Steps come every {np.median(gaps):.4f} s, and its period is {self._period:g} s"
            is_even = abs(np.median(gaps) / self._period - 1) < 0.15
            yield expect(is_even, pace, pace, "Tick on absolute deadlines, one period apart")

    def _wrong_answers(self) -> Iterator[Finding]:
        cases: dict[str, dict[str, int] | None] = {
            "no answer": None,
            "an answer to another step": {"index": 1000},
            "an answer to another episode": {"episode": 1000},
            "an answer to another session": {"session": 2},
        }
        for what, shift in cases.items():
            is_right = all(self._survives(shift) for _ in range(_WRONG_ANSWERS))
            expected = "send the step again" if self._is_lockstep else "fall back, and report that"
            remedy = "Use only an answer with its own session, episode and index. Never wait long"
            yield expect(
                is_right, f"It copes with {what}", f"Given {what}, it does not {expected}", remedy
            )

    def _survives(self, shift: dict[str, int] | None) -> bool:
        step = self._unanswered_step()
        if shift is not None:
            self._answer(step, **shift)
        outcome = self._next_step(may_repeat=self._is_lockstep)
        is_right = outcome is step if self._is_lockstep else outcome.source is Source.FALLBACK
        for _ in range(2):  # or its watchdog might stop it, and rightly
            self._answer(self._unanswered_step())
            self._next_step()
        return is_right

    def _restart(self) -> Finding:
        self._unanswered_step()
        self._refuse(pb.Refusal.CODE_UNKNOWN_SESSION, "The server has restarted", "Say Hello")
        silence = "Told that its session is unknown, it did not say Hello"
        self._next("hello", _TIMEOUT + 3 * self._period, silence, ignoring="step")
        self._send(welcome=pb.Welcome(run_id="check"))
        self._step = None
        self._next_step()
        return Finding("ok", "It starts anew when the server has restarted")

    def _unanswered_step(self) -> Step:
        while self._step is None or self._step.is_last:
            self._next_step()
        return self._step

    def _next_step(self, may_repeat: bool = False) -> Step:
        last = self._step
        is_resetting = last is None or last.is_last
        seconds = _RESET_TIMEOUT if is_resetting else _TIMEOUT + 3 * self._period
        silence = "No step came" if is_resetting else "It stopped stepping when an answer was due"
        step = codec.decode_step(self._spec, self._next("step", seconds, silence, "hello").step)
        if last and self._is_lockstep and (step.episode, step.index) == (last.episode, last.index):
            return last if may_repeat else self._next_step()
        starts = step.index == 0 and (last is None or step.episode > last.episode)
        if not (starts or step.follows(last)):
            before = f"step {last.index} of episode {last.episode}" if last else "a Welcome"
            cause = f"Step {step.index} of episode {step.episode} came after {before}"
            raise InputError(cause, "Count steps from 0 in each episode, and episodes upwards")
        self._step = step
        return step

    def _answer(self, step: Step, session: int = 0, episode: int = 0, index: int = 0) -> Array:
        """Send a gentle action. The three numbers are offsets that address it wrongly."""
        if isinstance(space := self._spec.action, Box):
            share = 0.5 + self._rng.uniform(-_GENTLE, _GENTLE, space.shape)
            action = (space.low + share * np.subtract(space.high, space.low)).astype(space.dtype)
        else:
            action = self._rng.integers(space.counts)
        tensor = codec.encode_tensor(action)
        answer = pb.Action(episode=step.episode + episode, index=step.index + index, action=tensor)
        self._send(session, action=answer)
        return action

    def _next(self, kind: str, seconds: float, silence: str, ignoring: str = "") -> pb.ToServer:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and (
            received := self._router.receive(left)
        ):
            message = codec.parse(pb.ToServer, received.open())
            if message.session == 0 or self._session not in (0, message.session):
                remedy = "Pick one random number that is not 0, and put it in every message"
                raise InputError(f"A message has the session {message.session}", remedy)
            self._peer, self._session = received.peer, message.session
            if (found := message.WhichOneof("body")) == kind:
                return message
            if found == "goodbye":
                raise RobolearnError("It left before the check was over", "Let it run for longer")
            if found not in (ignoring, "idle"):
                raise InputError(f"It sent a {found} where a {kind} was due", _SEE)
        raise RobolearnError(f"{silence} within {seconds:.0f} s", _SEE)

    def _send(self, shift: int = 0, **body: Any) -> None:
        self._router.send(self._peer, pb.ToRobot(session=self._session ^ shift, **body))

    def _refuse(self, code: pb.Refusal.Code, cause: str, remedy: str) -> None:
        self._send(refusal=pb.Refusal(code=code, cause=cause, remedy=remedy))


def _is_near(applied: Array | None, action: Array) -> bool:
    """Return whether some value was applied as sent. A client's limits may change the others."""
    return applied is not None and bool(np.isclose(applied, action, 1e-3).any())
