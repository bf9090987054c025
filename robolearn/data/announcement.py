"""How other processes find a run's dashboard."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from robolearn.core.errors import RobolearnError
from robolearn.core.files import write_atomically
from robolearn.data.run import Run
from robolearn.wire.endpoint import runtime_folder


@contextmanager
def announcing(run: Run, url: str, token: str) -> Iterator[str]:
    """Tell where the run's dashboard is, unless another one does. Yield the link with its token.

    That link is kept with the user's sockets, and not in the run, which others may read.
    """
    link, lock = f"{url}#token={token}", run.lock("watch")
    with ExitStack() as stack:
        with suppress(OSError, RobolearnError):  # a run that is read-only can be watched too
            run.live.mkdir(exist_ok=True)
            if lock.acquire():
                stack.callback(lock.release)
                for path, text in ((_url_file(run), url), (_link_file(run), link)):
                    write_atomically(path, text.encode(), durable=False)
                    stack.callback(path.unlink, missing_ok=True)
        yield link


def dashboard_url(run: Run) -> str | None:
    return _announced(run, _url_file(run))


def dashboard_link(run: Run) -> str | None:
    return _announced(run, _link_file(run))


def _url_file(run: Run) -> Path:
    return run.live / "watch.url"


def _link_file(run: Run) -> Path:
    return runtime_folder() / f"dashboard-{run.id}.link"


def _announced(run: Run, path: Path) -> str | None:
    with suppress(OSError):
        if run.lock("watch").holder() is not None:
            return path.read_text()
    return None
