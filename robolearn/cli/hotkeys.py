"""Single keys in the terminal for arming, stopping and marking."""

from __future__ import annotations

import os
import select
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from robolearn.core.errors import RobolearnError
from robolearn.wire import control
from robolearn.wire.endpoint import Endpoint

_VERBS = {b"a": "arm", b" ": "pause", b"e": "estop", b"s": "success", b"f": "failure"}
_VERBS |= {b"r": "redo", b"t": "takeover"}
_HINT = "keys: a arms, space pauses, e is the emergency stop, s and f mark success and failure"
_TERMINAL = 0


@contextmanager
def hotkeys(
    robots: Callable[[], Sequence[Endpoint]] = lambda: [control.robot_socket()],
    run_id: Callable[[], str] = str,
    say: Callable[[str], None] = lambda line: print(line, file=sys.stderr),
    more: str = "",
) -> Iterator[None]:
    """By default they reach this process's robot. With no terminal to read, this does nothing."""
    if not _has_terminal():
        yield
        return
    ended, mode = threading.Event(), termios.tcgetattr(_TERMINAL)

    def listen() -> None:
        while not ended.is_set():
            if verb := _next_verb(ended):
                for reply in filter(None, control.ask(robots(), verb, run_id(), 2.0)):
                    say(reply.cause if isinstance(reply, RobolearnError) else reply)

    tty.setcbreak(_TERMINAL)  # which also drops what was typed before
    say(", ".join(filter(None, (_HINT, more))))
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    try:
        yield
    finally:
        ended.set()
        listener.join()
        with suppress(termios.error):
            if _has_terminal():
                termios.tcsetattr(_TERMINAL, termios.TCSAFLUSH, mode)


def _next_verb(ended: threading.Event) -> str | None:
    """Only a key that comes alone arms: pasted text and arrow keys hold an "a" too."""
    with suppress(OSError, termios.error):
        if _has_terminal():
            tty.setcbreak(_TERMINAL, termios.TCSANOW)  # again, after Ctrl-Z and `fg`
            if not select.select([_TERMINAL], [], [], 0.1)[0]:
                return None
            typed = os.read(_TERMINAL, 4096).lower()
            stops = (_VERBS[key] for key in (b"e", b" ") if key in typed)
            return next(stops, _VERBS.get(typed))
    ended.wait(0.1)
    return None


def _has_terminal() -> bool:
    """A job in the background would be suspended for touching it."""
    with suppress(OSError):
        return os.tcgetpgrp(_TERMINAL) == os.getpgrp()
    return False
