"""The terminal: tables and findings going out, and keys that arm, stop and mark coming in."""

from __future__ import annotations

import json
import os
import select
import sys
import termios
import threading
import tty
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from robolearn.core.errors import RobolearnError
from robolearn.testing.findings import Finding
from robolearn.wire import control

_VERBS = {b"a": "arm", b" ": "pause", b"e": "estop", b"s": "success", b"f": "failure"}
_VERBS |= {b"r": "redo", b"t": "takeover"}
_HINT = "keys: a arms, space pauses, e is the emergency stop, s and f mark success and failure"
_TERMINAL = 0
_MOST_REPLIES = 512


def table(rows: Iterable[tuple[str, object]]) -> str:
    rows = list(rows)
    width = 2 + max(len(name) for name, _ in rows)
    return "\n".join(f"{name:{width}}{value}" for name, value in rows)


def report(findings: Iterable[Finding], as_json: bool, figures: Mapping[str, Any] = {}) -> None:
    """Print each finding as it comes, and fail if any is wrong."""
    found = []
    for finding in findings:
        found.append(finding)
        if not as_json:
            print(finding, flush=True)
    if as_json:
        print(json.dumps({**figures, "findings": [finding._asdict() for finding in found]}))
    for finding in found:
        if finding.level == "wrong":
            raise RobolearnError(finding.text, finding.remedy)


@contextmanager
def hotkeys(
    run_id: Callable[[], str] | None = None,
    say: Callable[[str], None] = lambda line: print(line, file=sys.stderr),
    more: str = "",
) -> Iterator[None]:
    """Send key presses to that run's robots, or else to this process's, if there is a terminal."""
    if not _has_terminal():
        yield
        return
    ended, mode = threading.Event(), termios.tcgetattr(_TERMINAL)
    replies = deque[str](maxlen=_MOST_REPLIES)

    def listen() -> None:
        while not ended.is_set():
            if verb := _next_verb(ended):
                replies.extend(_press(verb, run_id() if run_id else None))

    def show_replies() -> None:
        """Print from a second thread, so that keys still work while Ctrl-S blocks the output."""
        while not ended.wait(0.05) or replies:
            while replies:
                say(replies.popleft())

    tty.setcbreak(_TERMINAL)  # which also drops what was typed before
    say(", ".join(filter(None, (_HINT, more))))
    threads = [threading.Thread(target=work, daemon=True) for work in (listen, show_replies)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        ended.set()
        for thread in threads:
            thread.join()
        with suppress(termios.error):
            if _has_terminal():
                termios.tcsetattr(_TERMINAL, termios.TCSAFLUSH, mode)


def _press(verb: str, run_id: str | None) -> list[str]:
    try:
        if run_id is None:
            return [control.ask_one(control.robot_socket(), verb, "", 2.0)]
        return control.tell_robots(verb, run_id)
    except RobolearnError as error:
        return [error.cause]


def _next_verb(ended: threading.Event) -> str | None:
    """Read a key. It arms only if it comes alone, as pasted text and arrow keys hold an "a"."""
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
    """Tell whether this is the foreground job. Any other is suspended if it reads the terminal."""
    with suppress(OSError):
        return os.tcgetpgrp(_TERMINAL) == os.getpgrp()
    return False
