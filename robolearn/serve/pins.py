"""Carries out `robolearn policy`, and keeps the pin on disk for the next server of the run."""

from __future__ import annotations

import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

from pydantic import BaseModel, Field

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.files import write_atomically
from robolearn.core.interfaces import Policy
from robolearn.data.checkpoint import SUFFIX
from robolearn.data.run import Run
from robolearn.policy import exported
from robolearn.policy.loading import read_policy
from robolearn.serve.hot_loading import Loaded, PolicySlot
from robolearn.serve.settings import ServeSettings
from robolearn.telemetry.events import EventWriter

log = logging.getLogger(__name__)

_FILE = "pin.json"
_SECONDS_TO_START = 10.0


class Pin(BaseModel):
    """What one server leaves to the next, in `live/`, beside copies of the policies."""

    format: Literal[1] = 1
    checkpoint: str | None  # the setting that it was started with
    policies: list[tuple[str, str]] = []  # name and file: those to roll back to, then the pinned
    commanded: bool = False  # whether anything has come after the checkpoint
    changed: float = Field(default_factory=time.time)
    ended_under: str | None = None  # after a clean end: the supervisor, or "" for none

    @classmethod
    def left_for(cls, run: Run, settings: ServeSettings) -> Pin | None:
        """Return the last server's pin if this one is its restart, and not a new beginning."""
        try:
            pin = cls.model_validate_json((run.live / _FILE).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            raise _damaged(run) from error
        is_restart = pin.ended_under in (None, _supervisor(run) or None)
        is_kept = settings.keep_pin and pin.commanded
        return pin if (is_restart or is_kept) and pin.checkpoint == settings.checkpoint else None


class PolicyCommands:
    """A command returns once its pin is on disk. Safe to use from any thread."""

    def __init__(self, run: Run, pin: Pin, slot: PolicySlot, events: EventWriter) -> None:
        self._run, self._pin, self._slot, self._events = run, pin, slot, events
        self._supervisor = _supervisor(run)
        self._files: WeakKeyDictionary[Policy, str] = WeakKeyDictionary()
        self._lock = threading.Lock()
        self.report_now: Callable[[], None] = lambda: None

    def __call__(self, verb: str, argument: str) -> str:
        if verb == "load":
            self._await_first_policy()
            return self.load(Path(argument))
        slot = self._slot
        changes = {"pin": slot.pin, "rollback": slot.rollback, "follow": slot.follow}
        if verb not in changes:
            raise InputError(f"A server cannot '{verb}'", "Use load, pin, rollback or follow")
        return self._change(verb, changes[verb])

    def start(self, checkpoint: Path | None) -> None:
        """Call before any robot or learner is heard."""
        if checkpoint:
            self.load(checkpoint)
            self._save(commanded=False)
            return
        for name, file in self._pin.policies:
            try:
                path = self._run.live / file
                loaded = self._slot.build(read_policy(path), name, path.read_bytes())
            except InputError as error:
                raise _damaged(self._run) from error
            self._files[loaded.policy] = file
            self._slot.load(loaded)
        if pinned := self._slot.current:
            log.info("still pinned: %s, version %d", pinned.name, pinned.manifest.policy_version)
        self._save(ended_under=None)

    def end(self) -> None:
        """Call after a clean end. One that a supervisor's death brought about is none."""
        if _supervisor(self._run) == self._supervisor:
            with self._lock, suppress(RobolearnError):  # on a full disk the pin stays
                self._save(ended_under=self._supervisor)

    def load(self, path: Path) -> str:
        saved = read_policy(path)
        try:
            data = path.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}", "Check the path") from error
        spare = self._slot.build_in_a_lull(saved, str(path), data)
        return self._change("load", lambda: self._slot.load(spare))

    def _await_first_policy(self) -> None:
        """While a run is starting, nothing tells yet whether a checkpoint is of its robot."""
        deadline = time.monotonic() + _SECONDS_TO_START
        while self._slot.current is None and time.monotonic() < deadline:
            time.sleep(0.05)

    def _change(self, verb: str, change: Callable[[], Loaded]) -> str:
        with self._lock:
            loaded = change()
            version = loaded.manifest.policy_version
            self._events.emit("policy", verb=verb, name=loaded.name, policy_version=version)
            news = f"{'pinned' if self._slot.pinned else 'following'} {loaded.name}"
            try:
                self._record(loaded)
            except RobolearnError as error:
                cause = f"The server has {news} only until it restarts. {error.cause}"
                raise RobolearnError(cause, "Mend that, and give the command again") from error
        self.report_now()
        log.info("%s", news := f"{news}, version {version}")
        return news

    def _record(self, driving: Loaded) -> None:
        pinned = [*self._slot.history, driving] if self._slot.pinned else []
        for each in pinned:
            if each.policy not in self._files:
                self._copy(each)
        policies = [(each.name, self._files[each.policy]) for each in pinned]
        self._save(policies=policies, commanded=True, changed=time.time())

    def _copy(self, loaded: Loaded) -> None:
        """The original may be pruned or replaced, and the learner's policy has none."""
        suffix = exported.SUFFIX if isinstance(loaded.policy, exported.ExportedPolicy) else SUFFIX
        path = self._run.live / f"pin-{hashlib.sha256(loaded.data).hexdigest()[:16]}{suffix}"
        write_atomically(path, loaded.data)
        self._files[loaded.policy] = path.name

    def _save(self, **changes: Any) -> None:
        self._pin = self._pin.model_copy(update=changes)
        write_atomically(self._run.live / _FILE, json.dumps(self._pin.model_dump()).encode())
        needed = set(self._files.values())
        for path in self._run.live.glob("pin-*"):
            if path.name not in needed:
                path.unlink(missing_ok=True)


def _supervisor(run: Run) -> str:
    """Tell one `train` or `up` from the next, even if both are in one process."""
    lock = run.lock("train")
    return "" if lock.holder() is None else str(lock.path.stat().st_mtime_ns)


def _damaged(run: Run) -> InputError:
    return InputError(
        f"The policy that was pinned in {run} cannot be restored",
        f"Delete {run.live / _FILE} to start without it, and then load a policy again",
    )
