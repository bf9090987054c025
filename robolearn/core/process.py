"""A service as a process: its share of the machine, its heartbeat, and how it ends.

Each beat is a time on the machine's monotonic clock, so one that is read late proves nothing.
"""

from __future__ import annotations

import gc
import os
import signal
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from queue import SimpleQueue

from robolearn.core import platform

SUPERVISOR_VARIABLE = "ROBOLEARN_SUPERVISOR"
SETTINGS_VARIABLE = "ROBOLEARN_SETTINGS"


class Shutdown:
    """Asks the threads of a service to end, and carries the first failure to the main one."""

    def __init__(self) -> None:
        self.requested = False  # a plain flag, because a signal handler must not take a lock
        self._failure: BaseException | None = None
        self.heartbeat: HeartbeatReceiver | None = None  # the supervisor's, if it sends one

    def request(self, *_: object) -> None:
        self.requested = True

    def on_signals(self) -> Shutdown:
        """End on Ctrl-C, SIGTERM or SIGHUP, and when the supervisor that started us is gone."""
        signal.signal(signal.SIGINT, self.request)
        signal.signal(signal.SIGTERM, self.request)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, self.request)
        if supervisor := os.environ.pop(SUPERVISOR_VARIABLE, None):
            self.spawn(self._watch_supervisor, int(supervisor))
        if pipe := os.environ.pop(HEARTBEAT_VARIABLE, None):
            self.heartbeat = HeartbeatReceiver(int(pipe))
        return self

    def _watch_supervisor(self, pid: int) -> None:
        while os.getppid() == pid:
            time.sleep(0.05)
        self.request()

    def spawn(self, work: Callable[..., object], *args: object) -> threading.Thread:
        """Run `work` in a thread. If it raises, the service ends and `check` raises the same."""

        def run() -> None:
            try:
                work(*args)
            except BaseException as error:
                self._failure = self._failure or error
                self.request()

        thread = threading.Thread(target=run, name=work.__qualname__, daemon=True)
        thread.start()
        return thread

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def handling(number: int, handler: Callable[..., None]) -> Iterator[None]:
    """Handle a signal for the duration, in the main thread, unless it is ignored or a library's."""
    before = signal.getsignal(number)
    if not is_main_thread() or before in (signal.SIG_IGN, None):
        yield
        return
    signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextmanager
def on_ctrl_z(
    prepared: Callable[[], AbstractContextManager[object]], shutdown: Shutdown
) -> Iterator[None]:
    """Have Ctrl-Z suspend this process only inside `prepared()`.

    That is entered in another thread, because the signal may find this one halfway through
    anything, and holding any lock.
    """
    asked, resumed = SimpleQueue[bool](), SimpleQueue[None]()
    is_preparing = is_prepared = False

    def handle(*_: object) -> None:
        nonlocal is_preparing, is_prepared
        if is_prepared:
            is_prepared = False
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
            is_preparing = False
            signal.signal(signal.SIGTSTP, handle)
            resumed.put(None)
        elif not is_preparing:
            is_preparing = True
            asked.put(True)

    def prepare() -> None:
        nonlocal is_prepared
        while asked.get():
            with prepared():
                is_prepared = True
                while is_prepared and resumed.empty():
                    # Again if need be: one that comes just before a blocking call wakes nobody.
                    os.kill(os.getpid(), signal.SIGTSTP)
                    time.sleep(0.05)
                resumed.get()

    shutdown.spawn(prepare)
    try:
        with handling(signal.SIGTSTP, handle):
            yield
    finally:
        asked.put(False)
        resumed.put(None)


def settle() -> None:
    """Call once start-up is over, in a process with deadlines.

    A full garbage collection over everything imported takes over 100 ms with torch loaded, and by
    default a busy thread may keep the interpreter for 5 ms, at each of an answer's system calls.
    """
    gc.freeze()
    sys.setswitchinterval(0.0001)


def give_way(leave_a_core: bool) -> None:
    """Leave the processor to those with deadlines. Call before starting threads, which inherit it.

    Priority is not enough: Linux may put all three services on one core while another idles.
    """
    os.nice(10)
    if leave_a_core:
        platform.leave_first_core()


HEARTBEAT_VARIABLE = "ROBOLEARN_HEARTBEAT"
SUSPENDED = 0.0  # the beat of a supervisor that is about to be

_BEAT = struct.Struct("d")


class HeartbeatSender:
    def __init__(self) -> None:
        """Give `childs_end` to the child, and then close it."""
        self.childs_end, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        weakref.finalize(self, os.close, self._pipe)

    def beat(self, until: float) -> None:
        with suppress(BlockingIOError, BrokenPipeError):  # it does not listen, or has ended
            os.write(self._pipe, _BEAT.pack(until))


class HeartbeatReceiver:
    def __init__(self, pipe: int) -> None:
        self._pipe, self._until = pipe, SUSPENDED
        os.set_blocking(pipe, False)
        os.set_inheritable(pipe, False)

    def until(self) -> float:
        """Return the newest beat. A suspension is returned once even if it is already over."""
        beats = []
        with suppress(BlockingIOError):
            beats = [beat for (beat,) in _BEAT.iter_unpack(os.read(self._pipe, 2**16))]
        self._until = beats[-1] if beats else self._until
        return SUSPENDED if SUSPENDED in beats else self._until
