"""Dealer and router sockets that never block past a time-out, and that reconnect."""

from __future__ import annotations

import errno
import logging
import os
import select
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import zmq
from google.protobuf.message import Message

from robolearn.core import platform
from robolearn.core.errors import InputError, SettingsError
from robolearn.core.files import Lock
from robolearn.core.spec import MAX_MESSAGE_BYTES
from robolearn.wire.auth import (
    KeyAuthenticator,
    Keys,
    UserAuthenticator,
    trusted_users,
    untrusted_user_at,
)
from robolearn.wire.endpoint import Endpoint, ListenerSettings

log = logging.getLogger(__name__)

_LINGER_MS = 500
_SELECTABLE_DESCRIPTORS = 1024  # Linux allows a process this many by default, and macOS only 256
_REPORT_AFTER, _RECONNECT_AFTER = 0.5, 5.0  # seconds of silence
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
# Plain integers, because arithmetic on pyzmq's enums is slow enough to show in a robot's latency.
_POLLIN, _POLLOUT, _NOBLOCK, _MORE = map(int, (zmq.POLLIN, zmq.POLLOUT, zmq.NOBLOCK, zmq.SNDMORE))


def _events(socket: zmq.Socket[bytes]) -> int:
    return cast(int, socket.get(zmq.EVENTS))


class _WakeupPipe:
    """A pipe through which another thread ends a socket's wait early."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        """`weakref.finalize` will not do: its exit hook fails during a garbage collection."""
        close(self._reader)
        close(self._writer)

    def write(self) -> None:
        with suppress(BlockingIOError):  # the pipe is full, so the reader wakes anyway
            os.write(self._writer, b"!")

    def drain(self) -> None:
        os.read(self._reader, 2**16)

    def fileno(self) -> int:
        return self._reader


class _Socket:
    def __init__(self, kind: int, endpoint: Endpoint) -> None:
        platform.allow_descriptors(_SELECTABLE_DESCRIPTORS)
        self.endpoint = endpoint
        self._context = zmq.Context()
        self._socket = self._context.socket(kind)
        self._socket.linger = _LINGER_MS
        self._socket.ipv6 = endpoint.host.startswith("[")
        # ZeroMQ silently disconnects above this size. The margin lets us explain our own limit.
        self._socket.maxmsgsize = 2 * MAX_MESSAGE_BYTES
        self._descriptor, self._wakeup = self._socket.fileno(), _WakeupPipe()

    def wake(self) -> None:
        """End the wait in `receive`, from another thread."""
        self._wakeup.write()

    def _receive(self, timeout: float) -> list[bytes] | None:
        """Wait with select, because ZeroMQ's own time-outs are whole milliseconds."""
        deadline, wakeup = time.monotonic() + timeout, self._wakeup.fileno()
        while not _events(self._socket) & _POLLIN:
            left = deadline - time.monotonic()
            if left <= 0:
                return None
            if wakeup in select.select([self._descriptor, wakeup], [], [], left)[0]:
                self._wakeup.drain()
                return None
            with suppress(zmq.Again):  # it is nearly always a message, so do not ask first
                return self._socket.recv_multipart(_NOBLOCK)
        return self._socket.recv_multipart()

    def close(self) -> None:
        self._context.destroy()


class Dealer(_Socket):
    """The connecting side. While the peer is away it refuses messages instead of queueing them.

    Without keys it does not talk to another user of this machine, unless told to be insecure.
    """

    def __init__(
        self, endpoint: Endpoint, keys: Keys | None = None, insecure: bool = False
    ) -> None:
        if endpoint.host == "*":
            raise SettingsError(f"Cannot connect to {endpoint}", "Name the host in place of *")
        secured = keys is not None and endpoint.path is None
        identity = (keys.secret, keys.public, keys.upstream) if keys and secured else None
        super().__init__(zmq.DEALER, endpoint)
        if identity:
            socket = self._socket
            socket.curve_secretkey, socket.curve_publickey, socket.curve_serverkey = identity
        self._socket.immediate = True
        self._checks_user = endpoint.is_local and not (secured or insecure)
        self._is_untrusted = self._handshake_failed = False
        self._monitor = self._socket.get_monitor_socket(_HANDSHAKE_FAILED | zmq.EVENT_CONNECTED)
        self._socket.connect(str(endpoint))

    def send(self, message: Message) -> bool:
        # In this order: a connection is always reported before it can be written to.
        is_connected = _events(self._socket) & _POLLOUT
        self._read_monitor()
        if self._is_untrusted or not is_connected:
            return False
        try:
            self._socket.send(message.SerializeToString(), _NOBLOCK)
        except zmq.Again:
            return False
        return True

    def receive(self, timeout: float) -> bytes | None:
        frames = self._receive(timeout)
        self._read_monitor()
        return None if frames is None or self._is_untrusted else frames[0]

    def handshake_failed(self) -> bool:
        """Whether the peer has turned a connection away since the last call."""
        self._read_monitor()
        failed, self._handshake_failed = self._handshake_failed, False
        return failed

    def _read_monitor(self) -> None:
        is_new = False
        while _events(self._monitor) & _POLLIN:
            [event] = struct.unpack_from("=H", self._monitor.recv_multipart()[0])
            is_new |= event == zmq.EVENT_CONNECTED
            self._handshake_failed |= event != zmq.EVENT_CONNECTED
        if is_new and self._checks_user:
            user = untrusted_user_at(self.endpoint)
            if user is not None and not self._is_untrusted:
                warning = "%s belongs to the user %d: give both sides --keys or --insecure"
                log.warning(warning, self.endpoint, user)
            self._is_untrusted = user is not None

    def close(self, flush: bool = True) -> None:
        self._socket.disable_monitor()
        self._context.destroy(None if flush else 0)


class Envelope(NamedTuple):
    """A message as a router receives it, with the identity of the peer that sent it."""

    peer: bytes
    frames: list[bytes]

    def open(self, limit: int = MAX_MESSAGE_BYTES) -> bytes:
        """Return the one frame, if it is short enough to parse. Parsing can swell it 40 times."""
        if len(self.frames) != 1:
            raise InputError(
                f"A message came in {len(self.frames)} frames",
                "Send one frame from a DEALER socket, with no empty delimiter",
            )
        size, limit = len(self.frames[0]), min(limit, MAX_MESSAGE_BYTES)
        if size > limit:
            raise InputError(
                f"A message has {size:,} bytes, but the limit is 16 MiB, and {limit:,} bytes here",
                "Send only the observations that the spec declares",
            )
        return self.frames[0]


class Router(_Socket):
    """The listening side. For other users or machines it needs keys, or to be insecure."""

    def __init__(
        self, endpoint: Endpoint, keys: Keys | None = None, insecure: bool = False
    ) -> None:
        if not (endpoint.is_local or keys or insecure):
            raise SettingsError(
                f"Listening on {endpoint} would let anyone on the network connect",
                "Make keys with `robolearn keys` and pass --keys, or pass --insecure",
            )
        super().__init__(zmq.ROUTER, endpoint)
        self._lock: Lock | None = None
        self._authenticator: KeyAuthenticator | UserAuthenticator | None = None
        self._socket.router_mandatory = True
        self._socket.rcvhwm = 16  # for each peer; the rest waits in the peer's own queue
        self._socket.tcp_keepalive = True
        try:
            if endpoint.path is not None:
                self._bind_path(endpoint.path, insecure)
            else:
                self._bind_port(keys, insecure)
        except InputError:
            self.close()
            raise

    def _bind_path(self, path: Path, insecure: bool) -> None:
        self._lock = _claim(path)
        for user in trusted_users() if platform.has_peer_credentials() and not insecure else ():
            self._socket.set(zmq.IPC_FILTER_UID, user)
        self._bind()
        if not (platform.has_peer_credentials() or insecure):
            path.chmod(0o600)  # connecting takes permission to write

    def _bind_port(self, keys: Keys | None, insecure: bool) -> None:
        if keys is not None:
            self._socket.curve_secretkey, self._socket.curve_server = keys.secret, True
            self._authenticator = KeyAuthenticator(self._context, keys)
        elif platform.lists_tcp_owners() and not insecure:
            self._authenticator = UserAuthenticator(self._socket)
        self._bind()
        bound = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)  # port 0 asks for any free one
        self.endpoint = replace(self.endpoint, port=int(bound.rpartition(":")[2]))
        if not (self._authenticator or insecure):
            warning = "other users can connect to %s on this system: give --keys, or use ipc://"
            log.warning(warning, self.endpoint)

    def _bind(self) -> None:
        try:
            self._socket.bind(str(self.endpoint))
        except zmq.ZMQError as error:
            if error.errno == errno.EADDRINUSE:
                raise _in_use(self.endpoint) from error
            raise InputError(
                f"Cannot listen on {self.endpoint}: {error.strerror}",
                "Give --listen a numeric address of this machine and a port above 1023",
            ) from error

    @property
    def refused_keys(self) -> int:
        return (
            self._authenticator.refused if isinstance(self._authenticator, KeyAuthenticator) else 0
        )

    def send(self, peer: bytes, message: Message) -> bool:
        try:
            data = message.SerializeToString()
            self._socket.send(peer, _NOBLOCK | _MORE)
            self._socket.send(data, _NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno not in (errno.EAGAIN, errno.EHOSTUNREACH):
                raise
            return False
        return True

    def receive(self, timeout: float) -> Envelope | None:
        frames = self._receive(timeout)
        return None if frames is None else Envelope(frames[0], frames[1:])

    def close(self) -> None:
        if self._authenticator:
            self._authenticator.stop()
        super().close()
        if self._lock and self.endpoint.path:
            self.endpoint.path.unlink(missing_ok=True)
            self._lock.path.unlink(missing_ok=True)
            self._lock.release()


def listen(endpoint: str, settings: ListenerSettings, among_peers: bool = False) -> Router:
    return Router(Endpoint.parse(endpoint), Keys.at(settings.keys, among_peers), settings.insecure)


def socket_lock(path: Path) -> Lock:
    """Return the lock that is held for as long as someone listens on `path`."""
    return Lock(path.with_name(path.name + ".lock"))


def _claim(path: Path) -> Lock:
    """Lock `path`, because ZeroMQ would delete a file there or take another listener's socket."""
    if path.exists() and not path.is_socket():
        raise InputError(f"{path} exists and is not a socket", "Choose another path")
    lock = socket_lock(path)
    try:
        if not lock.acquire():
            raise _in_use(Endpoint(path=path))
    except OSError as error:
        raise InputError(
            f"Cannot listen on {path}: {error.strerror}", "Check the folder"
        ) from error
    return lock


def _in_use(endpoint: Endpoint) -> InputError:
    return InputError(
        f"The address {endpoint} is already in use",
        "Stop the program that has it, or choose another with --listen",
    )


class ReconnectingDealer:
    """A dealer that is replaced after a long silence.

    ZeroMQ does not reconnect after a refused key or an oversized message, and after a network
    partition TCP may wait minutes before it tries again.
    """

    def __init__(self, peer: str, endpoint: str, keys: Keys | None, insecure: bool = False) -> None:
        self.endpoint = Endpoint.parse(endpoint)
        self._peer, self._keys, self._insecure = peer, keys, insecure
        self._dealer = Dealer(self.endpoint, keys, insecure)
        self._heard = self._connected_at = time.monotonic()
        self._was_refused = False

    def wake(self) -> None:
        """End the wait in `receive`, from another thread."""
        self._dealer.wake()

    def send(self, message: Message) -> bool:
        return self._dealer.send(message)

    def receive(self, timeout: float) -> bytes | None:
        data = self._dealer.receive(timeout)
        if data is not None:
            self._heard, self._was_refused = time.monotonic(), False
        return data

    @property
    def silence(self) -> float:
        return time.monotonic() - self._heard

    def check_silence(self) -> str | None:
        """Reconnect if a reply is long overdue, and return what to tell the user, if anything."""
        if self.silence < _REPORT_AFTER:
            return None
        self._was_refused |= self._dealer.handshake_failed()
        if min(self.silence, time.monotonic() - self._connected_at) > _RECONNECT_AFTER:
            self.connect(self.endpoint)
        hint = ", which turns the connection away: check --keys on both sides"
        return f"waiting for {self._peer} at {self.endpoint}{hint if self._was_refused else ''}"

    def connect(self, endpoint: Endpoint) -> None:
        self._dealer.close(flush=False)
        self.endpoint, self._dealer = endpoint, Dealer(endpoint, self._keys, self._insecure)
        self._connected_at = time.monotonic()

    def close(self) -> None:
        self._dealer.close()
