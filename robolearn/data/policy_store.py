"""The store of named policies, and `resolve`, which finds the policy that a command's REF names."""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import unicodedata
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from robolearn.core.errors import InputError, NewerFormatError
from robolearn.core.files import PARTIAL, sync, write_atomically, writing
from robolearn.core.plugins import suggestion
from robolearn.data.checkpoint import SUFFIX, Checkpoint
from robolearn.data.run import Run

FORMAT = 1
STORE_VARIABLE = "ROBOLEARN_POLICIES"

_NAME = re.compile(r"\w([\w .+-]{0,58}\w)?")
_WEIGHTS, _LABEL = f"policy{SUFFIX}", "label.json"
REF_HELP = (
    "A checkpoint's or an export's path, a run, RUN@STEP, RUN@best or a stored policy's name."
)


@dataclass(frozen=True)
class Label:
    """A stored policy's metadata."""

    id: str  # stays the same through renaming
    name: str
    description: str
    source: str
    saved: str


class PolicyStore:
    """Names are case-insensitive on every file system.

    Writers share one lock, and a policy is added or removed by a single rename.
    """

    def __init__(self) -> None:
        data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
        folder = os.environ.get(STORE_VARIABLE) or Path(data, "robolearn", "policies")
        self.folder = Path(folder).expanduser().absolute()

    def names(self) -> list[str]:
        found = (path.parent.name for path in self.folder.glob(f"*/{_WEIGHTS}"))
        return sorted(name for name in found if _is_valid(name))

    def __contains__(self, name: str) -> bool:
        return _is_valid(name) and (self._folder_of(name) / _WEIGHTS).is_file()

    def path(self, name: str) -> Path:
        if name not in self:
            raise InputError(
                f"There is no stored policy '{name}'{suggestion(name, self.names())}",
                "See `robolearn policy list`",
            )
        return self._folder_of(name) / _WEIGHTS

    def label(self, name: str) -> Label:
        path = self.path(name).with_name(_LABEL)
        try:
            fields = json.loads(path.read_text("utf-8-sig"))
            if (found := fields.pop("format")) != FORMAT:
                raise NewerFormatError(path, found, FORMAT)
            label = Label(**{key: str(value) for key, value in fields.items()})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            remedy = f"Its weights may be intact: save {path.with_name(_WEIGHTS)} again"
            raise InputError(f"{path} is unreadable", remedy) from error
        is_current = _key(label.name) == path.parent.name  # not after a rename that was cut short
        return label if is_current else replace(label, name=path.parent.name)

    def save(self, name: str, policy: Checkpoint, source: str, description: str = "") -> Label:
        folder, saved = self._folder_of(name), datetime.now(UTC).isoformat(timespec="seconds")
        label = Label(str(uuid.uuid4()), name, description, source, saved)
        with self._locked() as scratch:
            self._check_free(name)
            policy.save(scratch / _WEIGHTS)
            _write_label(scratch, label)
            scratch.rename(folder)
        return label

    def rename(self, name: str, new_name: str) -> None:
        with self._locked():
            label, folder = self.label(name), self._folder_of(new_name)
            if folder != self._folder_of(name):
                self._check_free(new_name)
                self._folder_of(name).rename(folder)
            _write_label(folder, replace(label, name=new_name))

    def describe(self, name: str, description: str) -> None:
        with self._locked():
            _write_label(self._folder_of(name), replace(self.label(name), description=description))

    def remove(self, name: str) -> None:
        with self._locked() as scratch:
            removed = self.path(name).parent
            scratch.mkdir()
            removed.rename(scratch / removed.name)

    def _folder_of(self, name: str) -> Path:
        if not _is_valid(name):
            raise InputError(
                f"A policy cannot be named {name!r}",
                "Use up to 60 letters and digits, with spaces and . _ + - between them",
            )
        return self.folder / _key(name)

    def _check_free(self, name: str) -> None:
        if os.path.lexists(self._folder_of(name)):
            raise InputError(
                f"There is a policy named '{name}' already",
                "Choose another name, or rename or remove that one first",
            )

    @contextmanager
    def _locked(self) -> Iterator[Path]:
        """Hold the lock, and yield a scratch path that is deleted afterwards."""
        scratch = self.folder / f".scratch{PARTIAL}"
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / ".lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                shutil.rmtree(scratch, ignore_errors=True)  # of a writer that was killed
                try:
                    yield scratch
                    sync(self.folder)
                finally:
                    shutil.rmtree(scratch, ignore_errors=True)


def _key(name: str) -> str:
    """Lower-casing "İ" leaves a combining dot, which would make the name invalid."""
    return unicodedata.normalize("NFC", name.lower().replace("\N{COMBINING DOT ABOVE}", ""))


def _is_valid(name: str) -> bool:
    return bool(_NAME.fullmatch(_key(name)))


def _write_label(folder: Path, label: Label) -> None:
    text = json.dumps({"format": FORMAT, **asdict(label)}, indent=2) + "\n"
    write_atomically(folder / _LABEL, text.encode())


def resolve(ref: str) -> Path:
    """Return the file that a REF names: a path, a run, RUN@WHICH, or else a stored policy."""
    path, store = Path(ref).expanduser().absolute(), PolicyStore()
    if path.is_file():
        return path
    if ref in store and not Run(path).has_data:
        return store.path(ref)
    if path.is_dir():
        return Run(path).find_checkpoint("")
    if path.exists():
        return path
    run, _, which = ref.rpartition("@")
    if run and Run(run).path.is_dir():
        return Run(run).find_checkpoint(which)
    raise InputError(
        f"There is no checkpoint or run at {path}, and no stored policy of that name"
        + suggestion(ref, store.names()),
        "Give a checkpoint's path, a run, RUN@STEP, RUN@best or a name in `robolearn policy list`",
    )
