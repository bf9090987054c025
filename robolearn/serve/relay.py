"""Receives the learner's weights, and passes them on to other servers.

Relays use the Fetch, Ack and WeightsPart of learner.proto, in the thread of the `LearnerLink`.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from robolearn.core.errors import InputError
from robolearn.data.checkpoint import Checkpoint
from robolearn.serve.hot_loading import PolicySlot
from robolearn.wire import codec
from robolearn.wire.auth import Keys
from robolearn.wire.sockets import ReconnectingDealer, Router
from robolearn.wire.v1 import learner_pb2 as pb
from robolearn.wire.weights import Fetcher, PartLost, Subscription, Weights

_NAME = "the learner's policy"
_LOST_AFTER = 2.0  # seconds of silence
_MAX_MESSAGES = 64  # read in one turn


class WeightReceiver:
    """Hot-loads the weights that arrive. Other threads may read it and replace `weights_from`."""

    def __init__(
        self, slot: PolicySlot, relay: Relay | None, weights_from: str | None, keys: Keys | None
    ) -> None:
        self._slot, self._relay, self._keys = slot, relay, keys
        self.weights_from = self._linked_to = weights_from
        self._link = RelayLink(weights_from, keys) if weights_from else None
        self.valid_until, self.binds_realtime = 0, False
        self.on_weights: Callable[[], None] = lambda: None

    @property
    def version(self) -> int:
        newest = self._slot.newest
        return newest.manifest.policy_version if newest else 0

    @property
    def is_relayed(self) -> bool:
        return bool((link := self._link) and link.is_alive)

    def turn(self, has_learner: bool, lockstep: bool) -> None:
        if (wanted := self.weights_from) != self._linked_to:
            self.close()
            self._link, self._linked_to = RelayLink(wanted, self._keys) if wanted else None, wanted
        if has_learner and self._link and (weights := self._link.turn(lockstep)):
            self.take(weights, lockstep)
        if self._relay:
            self._relay.turn(has_learner)

    def take(self, weights: Weights, lockstep: bool) -> None:
        policy = Checkpoint.from_bytes(weights.data, _NAME)
        if policy.manifest.policy_version < self.version:  # a newer one came by another route
            return
        is_awaited = lockstep or weights.binds_realtime
        build = self._slot.build if is_awaited else self._slot.build_in_a_lull
        self._slot.offer(build(policy, _NAME, weights.data))
        self.valid_until, self.binds_realtime = weights.valid_until, weights.binds_realtime
        self.on_weights()
        if self._relay:
            self._relay.newest = self.version, weights

    def close(self) -> None:
        if self._link:
            self._link.close()


@dataclass
class _Follower(Subscription):
    peer: bytes = b""
    heard: float = 0.0


class Relay:
    """Sends this server's newest weights to the servers that follow it."""

    def __init__(self, router: Router) -> None:
        self._router, self._followers = router, dict[int, _Follower]()
        self.newest: tuple[int, Weights] | None = None  # with their version

    def turn(self, has_learner: bool) -> None:
        """Answer the followers. Without a learner, stay silent so that they fetch elsewhere."""
        now = time.monotonic()
        for _ in range(_MAX_MESSAGES):
            if (envelope := self._router.receive(0)) is None:
                break
            with suppress(InputError):
                message = codec.parse(pb.ToLearner, envelope.open())
                if has_learner and message.HasField("fetch"):
                    follower = self._followers.setdefault(message.connection, _Follower())
                    follower.peer, follower.heard = envelope.peer, now
                    follower.requested = message.fetch.request
                    alive = pb.FromLearner(connection=message.connection, ack=pb.Ack())
                    self._router.send(envelope.peer, alive)
        self._followers = {n: f for n, f in self._followers.items() if now - f.heard < _LOST_AFTER}
        for number, follower in self._followers.items():
            if self.newest and follower.takes(self.newest[0]):
                for part in self.newest[1].parts():
                    self._router.send(
                        follower.peer, pb.FromLearner(connection=number, weights=part)
                    )


class RelayLink:
    """Fetches weights from another server's relay."""

    def __init__(self, endpoint: str, keys: Keys | None) -> None:
        self._dealer = ReconnectingDealer("a relay", endpoint, keys)
        self.close, self.is_alive = self._dealer.close, False
        self._reset_connection()

    def _reset_connection(self) -> None:
        self._connection, self._fetcher = secrets.randbits(64), Fetcher()

    def turn(self, lockstep: bool) -> Weights | None:
        if request := self._fetcher.due():
            fetch = pb.Fetch(request=request)
            self._dealer.send(pb.ToLearner(connection=self._connection, fetch=fetch))
        while (data := self._dealer.receive(0)) is not None:
            try:
                message = codec.parse(pb.FromLearner, data)
                self.is_alive = True
                is_ours = message.connection == self._connection and message.HasField("weights")
                if is_ours and (weights := self._fetcher.take(message.weights, lockstep)):
                    return weights
            except (InputError, PartLost):
                self._reset_connection()
        if self.is_alive and self._dealer.silence > _LOST_AFTER:
            self.is_alive = False
            self._reset_connection()
        self._dealer.check_silence()
        return None
