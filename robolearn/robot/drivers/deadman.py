"""A watchdog process that stops a device with no time-out of its own if ours hangs or dies.

This file is also the script of that process, so it imports only the standard library.
"""

from __future__ import annotations

import os
import select
import subprocess
import sys
from contextlib import suppress


class Deadman:
    def __init__(self, port: int, stop: bytes, seconds: float) -> None:
        """Write `stop` to the descriptor `port` after `seconds` without `feed`, or when we exit."""
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, stop.hex(), str(seconds)],
            stdin=subprocess.PIPE,
            stdout=port,
            bufsize=0,
            start_new_session=True,  # out of reach of Ctrl-C and Ctrl-Z
        )
        assert self._process.stdin is not None
        self._pipe = self._process.stdin
        os.set_blocking(self._pipe.fileno(), False)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def feed(self) -> None:
        with suppress(BrokenPipeError):
            self._pipe.write(b".")

    def close(self) -> None:
        self._pipe.close()
        self._process.wait()


def _watch(stop: bytes, seconds: float) -> None:
    while os.read(0, 4096):
        while select.select([0], [], [], seconds)[0] and os.read(0, 4096):
            pass
        with suppress(OSError):
            os.write(1, stop)


if __name__ == "__main__":
    _watch(bytes.fromhex(sys.argv[1]), float(sys.argv[2]))
