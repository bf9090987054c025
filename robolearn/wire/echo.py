"""A bare ZeroMQ echo server in its own process, as a baseline for the server's latency."""

from __future__ import annotations

import subprocess
import sys
from contextlib import suppress

import zmq

_IDLE_TIMEOUT_MS = 120_000  # then the echo ends, in case whoever started it was killed


class Echo:
    def __init__(self, endpoint: str) -> None:
        self._process = subprocess.Popen([sys.executable, "-P", "-m", __name__, endpoint])
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.rcvtimeo = _IDLE_TIMEOUT_MS
        self._socket.connect(endpoint)

    def bounce(self, data: bytes) -> None:
        self._socket.send(data)
        self._socket.recv()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._context.destroy(0)


def _serve(endpoint: str) -> None:
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.rcvtimeo, socket.linger = _IDLE_TIMEOUT_MS, 0
        socket.bind(endpoint)
        with suppress(zmq.Again, KeyboardInterrupt):
            while True:
                socket.send_multipart(socket.recv_multipart())


if __name__ == "__main__":
    _serve(sys.argv[1])
