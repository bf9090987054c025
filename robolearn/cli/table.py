"""The one layout of the commands' results."""

from __future__ import annotations

from collections.abc import Iterable


def table(rows: Iterable[tuple[str, object]]) -> str:
    rows = list(rows)
    width = 2 + max(len(name) for name, _ in rows)
    return "\n".join(f"{name:{width}}{value}" for name, value in rows)
