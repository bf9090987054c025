"""A small web server, on loopback unless it is given another host."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer

from robolearn.core.errors import InputError

LOOPBACK = "127.0.0.1"


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # skips HTTPServer's DNS lookup, which is slow offline


class LocalSite:
    """An HTTP server that calls `answer` for every GET and POST, each in its own thread."""

    def __init__(
        self,
        port: int,
        answer: Callable[[BaseHTTPRequestHandler], None],
        port_flag: str,
        host: str = LOOPBACK,
    ) -> None:
        class Handler(BaseHTTPRequestHandler):
            timeout, disable_nagle_algorithm = 5, True

            def handle(self) -> None:
                with suppress(OSError):  # the client has disconnected
                    super().handle()

            def do_GET(self) -> None:
                answer(self)

            def do_POST(self) -> None:
                answer(self)

            def log_message(self, *_: object) -> None:
                pass

        try:
            self._server = _Server((host, port), Handler)
        except OSError as error:
            cause = f"Cannot listen on port {port} of {host}: {error.strerror}"
            raise InputError(cause, f"Choose another with {port_flag}") from error
        self.port: int = self._server.server_address[1]
        self.url = f"http://{host}:{self.port}/"
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def respond(
    request: BaseHTTPRequestHandler,
    kind: str,
    body: bytes = b"",
    code: int = 200,
    headers: Mapping[str, str] = {},
) -> None:
    request.send_response(code)
    for name, value in {"Content-Type": kind, "Cache-Control": "no-store", **headers}.items():
        request.send_header(name, value)
    request.end_headers()
    request.wfile.write(body)
