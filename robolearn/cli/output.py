"""How the commands print tables and findings."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from robolearn.core.errors import RobolearnError
from robolearn.testing.findings import Finding


def table(rows: Iterable[tuple[str, object]]) -> str:
    rows = list(rows)
    width = 2 + max(len(name) for name, _ in rows)
    return "\n".join(f"{name:{width}}{value}" for name, value in rows)


def report(findings: Iterable[Finding], as_json: bool, figures: Mapping[str, Any] = {}) -> None:
    """Print each as it comes, and fail if any is wrong."""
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
