"""With no keys, a link is closed to the other users of the machine."""

import os
import socket
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest
import zmq
from support import wait_for

from robolearn.wire.endpoint import Endpoint
from robolearn.wire.sockets import Dealer, Router
from robolearn.wire.v1.control_pb2 import Command

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

OTHER = 54321
MINE = Command(verb="mine")
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")
READY = b"\x04\x1c\x05READY\x0bSocket-Type\x00\x00\x00\x06DEALER"


@contextmanager
def as_other_user():
    """A socket belongs to whoever made it."""
    os.seteuid(OTHER)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.fixture(params=["tcp://127.0.0.1:0", "ipc"])
def endpoint(request):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o777)
        yield Endpoint.parse(request.param.replace("ipc", f"ipc://{folder}/socket"))


def connect_as_other_user(endpoint):
    theirs = socket.socket(socket.AF_UNIX if endpoint.path else socket.AF_INET)
    theirs.settimeout(20)
    if endpoint.path:
        endpoint.path.chmod(0o777)
        with as_other_user():
            theirs.connect(str(endpoint.path))
    else:  # or the listener, which is in this process, would accept as that user too
        os.fchown(theirs.fileno(), OTHER, -1)
        theirs.connect((endpoint.host, endpoint.port))
    return theirs


def visit(endpoint):
    """Speak ZeroMQ's protocol up to a first message."""
    theirs = connect_as_other_user(endpoint)
    heard = b""
    with suppress(BrokenPipeError, ConnectionResetError):
        theirs.sendall(GREETING + READY)
        while b"READY" not in heard and (more := theirs.recv(1000)):
            heard += more
        theirs.sendall(b"\x00\x06theirs")
    return theirs


@pytest.mark.parametrize("insecure", [False, True])
def test_a_listener_hears_another_user_only_if_insecure(endpoint, insecure):
    with ExitStack() as stack:
        router = stack.enter_context(closing(Router(endpoint, insecure=insecure)))
        dealer = stack.enter_context(closing(Dealer(router.endpoint)))
        stack.enter_context(visit(router.endpoint))
        wait_for(lambda: dealer.send(MINE))
        heard = {router.receive(20).open() for _ in range(1 + insecure)}
        assert router.receive(0.1) is None
    assert heard == {MINE.SerializeToString(), *[b"theirs"] * insecure}


def test_another_user_cannot_slip_in_beside_our_own_handshakes():
    with closing(Router(Endpoint.parse("tcp://127.0.0.1:0"))) as router:
        for _ in range(10):
            with closing(Dealer(router.endpoint)) as dealer:
                for delay in (0, 0.001):
                    with connect_as_other_user(router.endpoint) as theirs, suppress(OSError):
                        theirs.sendall(GREETING + READY)
                        time.sleep(delay)
                        theirs.sendall(b"\x00\x06theirs")
                wait_for(lambda dealer=dealer: dealer.send(MINE))
                assert router.receive(20).open() == MINE.SerializeToString()


@pytest.mark.parametrize("insecure", [False, True])
def test_a_robot_shows_nothing_to_another_users_server(endpoint, insecure, caplog):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as theirs:
        with as_other_user():
            theirs.bind(str(endpoint))
        endpoint = Endpoint.parse(theirs.last_endpoint.decode())
        with closing(Dealer(endpoint, insecure=insecure)) as dealer:
            wait_for(lambda: dealer.send(MINE) or f"belongs to the user {OTHER}" in caplog.text)
            assert bool(theirs.poll(20_000 if insecure else 100)) == dealer.send(MINE) == insecure
