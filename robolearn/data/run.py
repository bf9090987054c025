"""A run directory: its layout, its locks, its recorded settings and its checkpoints."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import socket
import sys
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from robolearn.core.errors import InputError, NewerFormatError
from robolearn.core.files import PRIVATE, Folder, Lock, remove_partials, write_atomically, writing
from robolearn.core.process import Shutdown
from robolearn.core.redaction import is_redacted, redact, redact_values
from robolearn.core.settings import as_list, flag
from robolearn.data import journal
from robolearn.data.checkpoint import SUFFIX, read_manifest

log = logging.getLogger(__name__)

FORMAT = 1
ROLES = ("train", "serve", "learn")
TELEOP_KEYS = ("teleop", "gamepad_axes", "leader_port", "leader_calibration")

_NUMBERED = re.compile(rf"step-([0-9]+){re.escape(SUFFIX)}")
# These lift a guard or open a port. They hold for one command, whatever a run.json says.
# Stored runs may have recorded these settings, which no longer exist.
_RETIRED = {"bold_updates", "encoder_delay", "forecast_width", "wary_actor"}
_NEVER_REUSED = ("accept_changes", "dashboard", "insecure", "resume")
_PLUG_INS = ("robot", "teleop", "algo", "encoder", "actor", "critic")  # and every *_function


class Run:
    """Its paths follow the folder through a rename, for as long as this object is kept."""

    def __init__(self, path: Path | str) -> None:
        self._folder = Folder(Path(os.fspath(path)).expanduser().absolute())
        self.path = self._folder.path
        self.experience = self.path / "experience"
        self.outbox = self.path / "outbox"
        self.events = self.path / "events.jsonl"
        self.images = self.path / "images"
        self.tensorboard = self.path / "tensorboard"
        self.logs = self.path / "logs"
        self.live = self.path / "live"
        self._checkpoints = self.path / "checkpoints"
        self._description = self.path / "run.json"
        self._secrets = self.path / "secrets.json"

    def __del__(self) -> None:
        with suppress(AttributeError):  # it was never made
            self._folder.close()

    def __str__(self) -> str:
        return str(self.path)

    @property
    def id(self) -> str:
        """A short name that survives a rename, and differs between copies and between machines.

        It changes when the folder is made.
        """
        where = socket.gethostname().encode() + self._folder.identity()
        return hashlib.sha256(where).hexdigest()[:12]

    def adopt(self, path: str) -> Path:
        """Return a path from the settings, which moves with the run if it is inside."""
        return self._folder.adopt(Path(path))

    @property
    def has_experience(self) -> bool:
        return bool(journal.files_in(self.experience) or journal.files_in(self.outbox))

    @property
    def has_data(self) -> bool:
        return self.has_experience or bool(self.checkpoints())

    def require(self) -> Run:
        if not (self._description.exists() or self.has_data):
            raise InputError(f"There is no run in {self}", "Check the path")
        return self

    def lock(self, role: str) -> Lock:
        return Lock(self.live / f"{role}.lock")

    def check_free(self, *roles: str) -> None:
        for role in roles:
            if (pid := self.lock(role).holder()) is not None:
                raise InputError(
                    f"The run {self} is in use by `robolearn {role}` (process {pid})",
                    "Stop that one, or choose another directory",
                )

    @contextmanager
    def claim(self, role: str) -> Iterator[None]:
        """Create the run if need be, and be its only `role` for the duration."""
        lock = self.lock(role)
        try:
            self.live.mkdir(parents=True, exist_ok=True)
            while not lock.acquire():
                self.check_free(role)
        except OSError as error:
            raise InputError(
                f"Cannot use {self} as a run directory: {error.strerror}",
                "Choose a folder that you can write to",
            ) from error
        try:
            with self._folder.in_use(f"{self.live.name}/{lock.path.name}"):
                self._make_private()
                yield
        except Exception:
            self._folder.check()  # the true cause, if so
            raise
        finally:
            lock.release()
        self._folder.check()

    @contextmanager
    def ending_if_deleted(self, shutdown: Shutdown) -> Iterator[None]:
        """Have a service end when its folder is gone. Its `claim` then says why."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.1):
                if self._folder.is_deleted:
                    shutdown.request()

        shutdown.spawn(watch)
        try:
            yield
        finally:
            done.set()

    def _make_private(self) -> None:
        """Hide the images and passwords that an older version left readable to other users."""
        stored = self._read_settings(self._description)  # refuses a later format
        pictures = (self.experience, self.outbox, self.images, self.tensorboard)
        for folder in (*pictures, self.logs, self.live):
            with suppress(OSError):  # there is none, or the disk has no permissions
                folder.chmod(PRIVATE)
        if redact_values(stored) != stored:
            for path in self.logs.glob("*.log"):
                with writing(path):
                    text = path.read_text(errors="replace")
                    if (hidden := redact(text)) != text:
                        path.write_text(hidden)
        elif self._description.exists():
            return
        self.save_settings(self.settings())

    def settings(self) -> dict[str, Any]:
        """Return the settings that `train` recorded. To act on them, use `reuse_settings`."""
        settings = self._read_settings(self._description)
        for key, whole in self._read_settings(self._secrets).items():
            if settings.get(key) == redact_values(whole):  # or run.json has been edited since
                settings[key] = whole
        return {key: value for key, value in settings.items() if key not in _RETIRED}

    def reuse_settings(
        self, given: Mapping[str, Any], keys: Collection[str] | None = None
    ) -> dict[str, Any]:
        """Return `given` on top of the recorded settings, or on top of those among `keys`."""
        recorded = {
            key: value
            for key, value in self.settings().items()
            if key not in given and key not in _NEVER_REUSED and (keys is None or key in keys)
        }
        self.check_secrets(recorded)
        for key, value in recorded.items():
            if module := _module_named(key, value):
                self._check_import(key, value, module)
                log.warning("importing %r, as the run recorded %s %r", module, flag(key), value)
        return recorded | dict(given)

    def _check_import(self, key: str, value: str, module: str) -> None:
        """Refuse code that someone else chose or supplied, since importing it would run it."""
        if self._description.stat().st_uid != os.getuid():
            reason = "the run belongs to another user"
        elif _is_found_inside(module, Path(os.fspath(self.path)).resolve()):
            reason = "that code is inside the run's folder"
        else:
            return
        raise InputError(
            f"The run {self} would import {module!r}, but {reason}",
            f"If you trust that code, name it yourself: {flag(key)} {value!r}",
        )

    def check_secrets(self, settings: Mapping[str, Any]) -> None:
        """Refuse a setting whose password has been replaced by ***."""
        for key, value in settings.items():
            if any(is_redacted(str(item)) for item in as_list(value)):
                raise InputError(
                    f"The password in the setting '{key}' is not in {self._secrets}",
                    f"Bring that file along with the run, or give {flag(key)} again in full",
                )

    def save_settings(self, settings: Mapping[str, Any]) -> None:
        """Record the settings. Passwords go into a file that only this user can read."""
        shown = redact_values(dict(settings))
        if secrets := {key: value for key, value in settings.items() if value != shown[key]}:
            write_atomically(self._secrets, _encode(secrets), mode=0o600)
        write_atomically(self._description, _encode(shown))
        if not secrets:
            self._secrets.unlink(missing_ok=True)

    def _read_settings(self, path: Path) -> dict[str, Any]:
        remedy = "Delete that file and give the settings again; checkpoints and experience stay"
        try:
            described = json.loads(path.read_text("utf-8-sig"))
            found, settings = described["format"], dict(described["settings"])
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is unreadable", remedy) from error
        if found != FORMAT:
            raise NewerFormatError(f"The run {self}", found, FORMAT)
        return settings

    def checkpoint_path(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:09d}{SUFFIX}"

    def checkpoints(self) -> dict[int, Path]:
        """Return the numbered checkpoints by step, oldest first."""
        matches = ((_NUMBERED.fullmatch(path.name), path) for path in self._checkpoints.glob("*"))
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def newest_checkpoint(self) -> Path | None:
        return next(reversed(self.checkpoints().values()), None)

    def save_evaluation(self, checkpoint: Path, updates: int, mean_return: float) -> None:
        noted = {"format": FORMAT, "updates": updates, "mean_return": mean_return}
        write_atomically(checkpoint.with_suffix(".json"), json.dumps(noted).encode())

    def evaluation(self, checkpoint: Path) -> float | None:
        """Return its mean return without noise, unless it has been written anew since."""
        with suppress(OSError, ValueError, KeyError, TypeError, InputError):
            noted = json.loads(checkpoint.with_suffix(".json").read_bytes())
            if noted["updates"] == read_manifest(checkpoint).updates:
                return float(noted["mean_return"])
        return None

    def best_checkpoint(self) -> Path | None:
        """Rank by evaluation if there is any, else by training return. The newest wins a tie."""
        paths = list(reversed(self.checkpoints().values()))
        for rate in (self.evaluation, _training_return):
            if scores := {path: score for path in paths if (score := rate(path)) is not None}:
                return max(scores, key=scores.__getitem__)
        return None

    def prune_checkpoints(self, keep: int) -> None:
        """Keep the newest few and the best. Files under any other name are never touched."""
        remove_partials(self._checkpoints, SUFFIX)
        best = self.best_checkpoint()
        for path in list(self.checkpoints().values())[:-keep]:
            if path != best:
                path.unlink(missing_ok=True)
                path.with_suffix(".json").unlink(missing_ok=True)

    def find_checkpoint(self, which: str) -> Path:
        """Return the checkpoint for a step, for "best", for a name, or for "" the newest."""
        named = self._checkpoints / f"{which}{SUFFIX}"
        if which.isdecimal():
            found = self.checkpoints().get(int(which))
        elif which.lower() == "best":
            found = self.best_checkpoint() or self.newest_checkpoint()
        elif which:
            found = named if named.is_file() else None
        else:
            found = self.newest_checkpoint()
        if found is None:
            steps = ", ".join(map(str, self.checkpoints()))
            raise InputError(
                f"The run {self} has no checkpoint {which}".rstrip(),
                f"It has those of steps {steps}" if steps else "Train it first",
            )
        return found


def run_named_by(ref: str) -> Run | None:
    """Return the run in RUN or RUN@WHICH. A file or a stored policy's name has none."""
    path = ref if Path(ref).expanduser().exists() else ref.rpartition("@")[0]
    if path and (run := Run(path)).path.is_dir() and run.has_data:
        return run
    return None


def with_recorded_robot(ref: str, given: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Return `given` on top of the robot's settings, `keys`, from the run that `ref` names.

    A different robot gets none of them, because its ports, limits and task would differ too.
    """
    run = run_named_by(ref)
    robot = run.settings().get("robot") if run else None
    if not (run and robot):
        return dict(given)
    if str(given.get("robot", robot)).lower() != str(robot).lower():
        log.info("using none of the run's settings, which are for %r", robot)
        return dict(given)
    values = run.reuse_settings(given, set(keys).difference(TELEOP_KEYS))
    if reused := [flag(key) for key in values if key not in given]:
        log.info("using the run's %s", ", ".join(reused))
    return values


def _module_named(key: str, value: object) -> str | None:
    """Return the module in a setting such as module:Class or gym:module:ID."""
    if not (isinstance(value, str) and (key in _PLUG_INS or key.endswith("_function"))):
        return None
    name = re.sub("(?i)^gym:", "", value) if key == "robot" else value
    return name.partition(":")[0] if ":" in name else None


def _is_found_inside(module: str, folder: Path) -> bool:
    """Tell whether the module, or a package above it, could be imported from within `folder`."""
    for place in map(Path, (".", *sys.path)):
        for name in module.split("."):
            files = (path for path in place.glob("*") if path.name.partition(".")[0] == name)
            if any(
                path.parent.resolve().is_relative_to(folder) or path.resolve() == folder
                for path in files
            ):
                return True
            place /= name
    return False


def _encode(settings: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, "settings": settings}, indent=2).encode() + b"\n"


def _training_return(checkpoint: Path) -> float | None:
    with suppress(InputError):
        return read_manifest(checkpoint).score
    return None
