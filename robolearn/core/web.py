"""A small read-only web server on loopback."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from robolearn.core.errors import InputError

_HOST = "127.0.0.1"


class LocalSite:
    """`answer` is called for every GET, in a thread of its own."""

    def __init__(
        self, port: int, answer: Callable[[BaseHTTPRequestHandler], None], port_flag: str
    ) -> None:
        class Handler(BaseHTTPRequestHandler):
            timeout, disable_nagle_algorithm = 5, True

            def do_GET(self) -> None:
                with suppress(OSError):  # the visitor has left
                    answer(self)

            def log_message(self, *_: object) -> None:
                pass

        try:
            self._server = ThreadingHTTPServer((_HOST, port), Handler)
        except OSError as error:
            cause = f"Cannot listen on port {port}: {error.strerror}"
            raise InputError(cause, f"Choose another with {port_flag}") from error
        self.url = f"http://{_HOST}:{self._server.server_port}/"
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def respond(request: BaseHTTPRequestHandler, kind: str, body: bytes = b"") -> None:
    request.send_response(200)
    request.send_header("Content-Type", kind)
    request.send_header("Cache-Control", "no-store")
    request.end_headers()
    request.wfile.write(body)
