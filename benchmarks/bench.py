"""What the benchmarks share. They drive the real commands with the tests' helpers."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from robolearn.core.platform import usable_cores
from robolearn.wire.endpoint import RUNTIME_VARIABLE

HERE = Path(__file__).resolve().parent
REACH = "gym:reach_task:YardstickReach-v0"
sys.path.append(str(HERE.parent / "tests"))

import fuzz  # noqa: E402
import support  # noqa: E402

__all__ = ["HERE", "REACH", "fuzz", "report", "scratch", "support"]


@contextmanager
def scratch() -> Iterator[tuple[Path, support.Processes]]:
    """Yield an empty folder, and a way to run commands in it that reaches no other robot."""
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp") as name:
        os.environ[RUNTIME_VARIABLE] = f"{name}/sockets"
        os.environ["PYTHONPATH"] = os.pathsep.join(
            [str(HERE), str(HERE.parent), str(HERE.parent / "tests")]
        )
        processes = support.Processes(Path(name))
        try:
            yield Path(name), processes
        finally:
            processes.kill_all()


def report(**figures: Any) -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "?")
    print(json.dumps(figures | {"machine": f"{cpu}, {usable_cores()} cores"}), flush=True)
