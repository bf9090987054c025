"""A REF: the one way in which every command names a policy."""

from __future__ import annotations

from pathlib import Path

from robolearn.core.errors import InputError
from robolearn.core.plugins import suggestion
from robolearn.data.run import Run
from robolearn.data.store import Store

REF_HELP = (
    "A checkpoint's or an export's path, a run, RUN@STEP, RUN@best or a stored policy's name."
)


def resolve(ref: str) -> Path:
    """Return the file that a REF names: a path, a run, RUN@WHICH, or else a stored policy."""
    path, store = Path(ref).expanduser().absolute(), Store()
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
