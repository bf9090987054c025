"""Decides who may connect: the holders of allowed keys or, without keys, only this user.

Each service has a folder of CURVE keys:

    secret.key       its identity, which never leaves its machine
    public.key
    upstream.key     the public key of the service that it connects to
    allowed/*.key    the public keys of those that may connect to it

A link without keys stays on this machine, where any user can connect to a loopback port or listen
on a free one. So the owner of the socket at the other end is looked up, which only Linux allows.
This user and root are trusted.
"""

from __future__ import annotations

import logging
import os
import re
import socket
import struct
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import zmq

from robolearn.core.clock import Every
from robolearn.core.errors import InputError, SettingsError
from robolearn.core.files import writing
from robolearn.core.platform import parse_host, tcp_sockets_on
from robolearn.wire.endpoint import Endpoint

log = logging.getLogger(__name__)

_KEY = re.compile(rb"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")  # 32 bytes in Z85
_ZAP = "inproc://zeromq.zap.01"  # where ZeroMQ asks whether to complete a handshake: its RFC 27


@dataclass(frozen=True)
class Keys:
    folder: Path
    among_peers: bool = False  # for a link to another holder of this same identity

    @classmethod
    def at(cls, folder: str | None, among_peers: bool = False) -> Keys | None:
        return cls(Path(folder).expanduser(), among_peers) if folder else None

    @property
    def secret(self) -> bytes:
        return _read_key(self.folder / "secret.key")

    @property
    def public(self) -> bytes:
        return _read_key(self.folder / "public.key")

    @property
    def upstream(self) -> bytes:
        return self.public if self.among_peers else _read_key(self.folder / "upstream.key")

    def allows(self, key: bytes) -> bool:
        """Read the allowed keys each time, so that adding or deleting a file needs no restart."""
        if self.among_peers:
            return key == self.public
        for path in self.folder.glob("allowed/*.key"):
            try:
                if _read_key(path) == key:
                    return True
            except InputError:
                continue  # one damaged entry must not lock the others out
        return False

    @classmethod
    def create(cls, folder: Path, upstream: Keys | None = None) -> Keys:
        """Make a new identity, and have it and `upstream` trust each other."""
        if folder.exists():
            raise InputError(
                f"{folder} already exists", "Keys are never overwritten: pick a new name"
            )
        public, secret = zmq.curve_keypair()
        files = {folder / "secret.key": secret, folder / "public.key": public}
        if upstream is not None:
            files[folder / "upstream.key"] = upstream.public
            files[upstream.folder / "allowed" / f"{folder.name}.key"] = public
        for path, key in files.items():
            with writing(path):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with open(path, "wb", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                    file.write(key + b"\n")
        return cls(folder)


def _read_key(path: Path) -> bytes:
    remedy = "Give --keys one service's folder as `robolearn keys` made it, such as keys/serve"
    try:
        key = path.read_text("utf-8-sig", "replace").strip().encode()
    except OSError as error:
        raise SettingsError(f"Cannot read the key {path}: {error.strerror}", remedy) from error
    if not _KEY.fullmatch(key):
        raise SettingsError(f"{path} does not hold a key", remedy)
    return key


class KeyAuthenticator:
    """Admits only listed keys. Without it, CURVE lets in anyone who knows our public key."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], keys: Keys) -> None:
        from zmq.auth.thread import ThreadAuthenticator  # imports asyncio, which is slow

        self.refused = 0
        self._keys = keys
        self._warning = Every(10)
        authenticator = ThreadAuthenticator(context)
        authenticator.start()
        authenticator.configure_curve_callback("*", self)
        self.stop = authenticator.stop

    def callback(self, domain: str, key: bytes) -> bool:
        if self._keys.allows(key):
            return True
        self.refused += 1
        if self._warning.due():
            log.warning("refused a key that is not in %s", self._keys.folder / "allowed")
        return False


def trusted_users() -> set[int]:
    return {os.geteuid(), 0}


def untrusted_user_at(endpoint: Endpoint) -> int | None:
    """Return the untrusted user who listens at a local endpoint, if one does."""
    owners = set()
    if endpoint.path:
        with suppress(OSError):
            owners = {endpoint.path.stat().st_uid}
    else:
        host = parse_host(endpoint.host.strip("[]"))
        sockets = tcp_sockets_on(endpoint.port)
        owners = {each.owner for each in sockets if each.host == host or each.host.is_unspecified}
    return min(owners - trusted_users(), default=None)


class UserAuthenticator:
    """Hangs up on other users' connections to a listener, before their handshakes end.

    ZeroMQ's request to complete a handshake does not say which connection it is for. So none is
    granted while a connection that is not known to be a trusted user's is still open.
    """

    def __init__(self, listener: zmq.Socket[bytes]) -> None:
        self._listener, self._warning = listener, Every(10)
        self._untrusted: set[int] = set()
        self._requests = listener.context.socket(zmq.ROUTER)
        self._requests.bind(_ZAP)
        listener.zap_domain = b"users"  # without one, ZeroMQ does not ask
        self._monitor = listener.get_monitor_socket(
            zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_MONITOR_STOPPED
        )
        self._thread = threading.Thread(target=self._run, name="users", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        if not self._listener.closed:
            self._listener.disable_monitor()
        self._thread.join()

    def _run(self) -> None:
        with closing(self._requests), closing(self._monitor):
            while True:
                watched = [self._monitor] if self._untrusted else [self._monitor, self._requests]
                zmq.select(watched, [], [])
                # In this order: a connection is always reported before its request.
                has_request = self._requests.poll(0)
                if not self._check_new_connections():
                    return
                if has_request and not self._untrusted:
                    peer, _, version, number, *_ = self._requests.recv_multipart()
                    granted = [peer, b"", version, number, b"200", b"OK", b"", b""]
                    self._requests.send_multipart(granted)

    def _check_new_connections(self) -> bool:
        """Return False once the listener is closing."""
        fresh: dict[int, socket.socket] = {}
        while self._monitor.poll(0):
            event, descriptor = struct.unpack("=HI", self._monitor.recv_multipart()[0])
            if event == zmq.EVENT_ACCEPTED:
                self._untrusted.add(descriptor)
                with suppress(OSError):
                    fresh[descriptor] = socket.fromfd(
                        descriptor, socket.AF_INET6, socket.SOCK_STREAM
                    )
            elif event == zmq.EVENT_DISCONNECTED:  # the number may be another file's by now
                self._untrusted.discard(descriptor)
                if gone := fresh.pop(descriptor, None):
                    gone.close()
            else:
                return False
        for descriptor, connection in fresh.items():
            with connection, suppress(OSError):  # it has hung up itself
                if self._is_trusted(connection):
                    self._untrusted.discard(descriptor)
                else:
                    connection.shutdown(socket.SHUT_RDWR)
        return True

    def _is_trusted(self, connection: socket.socket) -> bool:
        names = connection.getsockname(), connection.getpeername()
        ours, (host, port) = ((parse_host(name[0]), name[1]) for name in names)
        sockets = tcp_sockets_on(port)
        owner = next((s.owner for s in sockets if (s.host, s.peer) == (host, ours)), None)
        if owner is not None and owner not in trusted_users() and self._warning.due():
            log.warning("refused a process of the user %d: it needs --keys or --insecure", owner)
        return owner in trusted_users()
