"""Control a running process, with `arm`, `pause`, `stop`, `estop`, `mark`, `set` or a key."""

from __future__ import annotations

import os
import select
import sys
import termios
import threading
import tty
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from robolearn.cli.flags import Parser
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.settings import read_settings
from robolearn.data.run import Run
from robolearn.wire import control

_MARKS = ("success", "failure")
_VERBS = {b"a": "arm", b" ": "pause", b"e": "estop", b"s": "success", b"f": "failure"}
_VERBS |= {b"r": "redo", b"t": "takeover"}
_HINT = "keys: a arms, space pauses, e is the emergency stop, s and f mark success and failure"
_TERMINAL = 0
_MOST_REPLIES = 512


def safety_command(parser: Parser, arguments: list[str]) -> None:
    if parser.command == "mark":
        parser.add_argument(
            "verb", type=str.lower, choices=_MARKS, metavar="|".join(_MARKS), help="The outcome."
        )
    parser.set_defaults(verb=parser.command)
    about = "Only this run's robots. The default is all of yours on this machine."
    parser.add_argument("directory", nargs="?", metavar="RUN", help=about)
    try:
        parsed = parser.parse_args(arguments)
        run_id = Run(parsed.directory).id if parsed.directory else ""
    except (InputError, OSError, RuntimeError) as error:  # the last for an unknown ~user
        if parser.command not in control.STOPS:
            raise
        print(f"the run is unclear, so all of yours are told to {parser.command}: {error}")
        print(*control.tell_robots(parser.command, ""), sep="\n")
        return
    count = len(control.robot_sockets())
    if parsed.verb not in control.STOPS and not run_id and count > 1:
        remedy = f"Name the run whose robots to {parser.command}"
        raise InputError(f"{count} robots are running here", remedy)
    print(*control.tell_robots(parsed.verb, run_id), sep="\n")


def set_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The learner's run directory.")
    about = "Such as actor_rate=1e-4, freeze_critic=true or updates_per_step=0.5."
    parser.add_argument("changes", nargs="+", metavar="KEY=VALUE", help=about)
    parsed = parser.parse_args(arguments)
    from robolearn.cluster.train import tune  # here, so that `estop` does not wait for it

    print(tune(Run(parsed.directory), read_settings(parsed.changes)))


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
