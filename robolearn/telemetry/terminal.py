"""Shows a run's progress in the terminal: a live panel, or plain lines when output is piped."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from robolearn.core.clock import Every
from robolearn.telemetry.events import Tail, printable
from robolearn.telemetry.metrics import Curve

_BLOCKS = " ▁▂▃▄▅▆▇█"
_CURVE_ROWS, _CURVE_POINTS = 8, 400
_PLAIN_INTERVAL = 5.0
_BYTES_AT_ONCE = 2**19  # of events, so that a long history does not hold up the stop keys


class Display:
    """Shows progress towards the `goal` return if there is one, or else through the budget."""

    def __init__(
        self,
        title: str,
        events: Path,
        goal: float | None = None,
        seconds: float | None = None,
        steps: int | None = None,
        quiet: bool = False,
    ) -> None:
        self._title, self._tail = title, Tail(events)
        self._goal, self._seconds, self._steps = goal, seconds, steps
        self._quiet = quiet
        self._console = Console(highlight=False)
        self._live: Live | None = None
        self._line = Every(_PLAIN_INTERVAL, at_once=False)
        self._status: Mapping[str, Any] = {}
        self._first_steps: int | None = None
        self._start_time: float | None = None
        self._curve = Curve(_CURVE_POINTS)
        self._reported_findings: set[str] = set()
        self.stored_steps = 0

    def say(self, line: str) -> None:
        with suppress(OSError):  # a closed terminal must not keep the run from ending safely
            if self._live:
                self._console.print(Text(line, "dim"))
            elif not self._quiet:
                print(line, file=sys.stderr, flush=True)

    def show(self, status: Mapping[str, Any]) -> None:
        self._status, self.stored_steps = status, status["stored_steps"]
        for finding in status["findings"]:
            if finding["kind"] not in self._reported_findings and status["steps_per_second"]:
                self._reported_findings.add(finding["kind"])
                self.say(finding["text"])
        if self._first_steps is None:
            self._first_steps = status["steps"]
        if self._start_time is None and status["steps"] > self._first_steps:
            self._start_time = time.monotonic()
        if self._start_time is None or self._quiet:
            return
        with suppress(OSError):
            if self._console.is_terminal and not self._console.is_dumb_terminal:
                if self._live is None:
                    self._live = Live(console=self._console, auto_refresh=False)
                    self._live.start()
                for episode in self._tail.episodes(_BYTES_AT_ONCE):
                    self._curve.add(episode["return"])
                self._live.update(self._panel(), refresh=True)
            elif self._line.due():
                metrics = (f"{name} {value}" for name, value in self._metrics().items())
                print(" | ".join(metrics), flush=True)

    def close(self) -> None:
        if self._live:
            with suppress(OSError):
                self._live.stop()

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - (self._start_time or time.monotonic())

    def _metrics(self) -> dict[str, str]:
        status = self._status
        latency, mean, age = status["latency_ms"], status["mean_return"], status["policy_age"]
        metrics = {
            "time": f"{self._elapsed:.0f} s",
            "steps": f"{status['steps']:,}",
            "return": "-" if mean is None else f"{mean:.1f}",
            "loop": f"{status['steps_per_second']:.1f} Hz",
            "latency": f"{latency['median']:.1f} ms, p99 {latency['p99']:.1f}" if latency else "-",
            "missed": f"{status['missed_deadlines']:,}",
            "updates": f"{status['updates']:,} at {status['updates_per_second']:.1f}/s",
            "policy age": "pinned" if status["pinned"] else "-" if age is None else f"{age:.1f} s",
        }
        if status["state"] != "running":
            metrics["state"] = printable(status["state"])
        return metrics

    def _progress(self) -> tuple[str, float] | None:
        if self._goal is not None:
            return f"skill (return {self._goal:g})", (self._status["mean_return"] or 0) / self._goal
        if self._steps:
            done = self._status["steps"] - (self._first_steps or 0)
            return f"{self._steps:,} steps", done / self._steps
        return (f"{self._seconds:g} s", self._elapsed / self._seconds) if self._seconds else None

    def _panel(self) -> RenderableType:
        width = min(self._console.width, 100)
        parts: list[RenderableType] = [_bars(self._curve.points, width - 4, self._goal), Text()]
        if progress := self._progress():
            share = min(max(progress[1], 0.0), 1.0)
            bar = Table.grid(padding=(0, 2), expand=True)
            bar.add_column(no_wrap=True)
            bar.add_column(ratio=1)
            bar.add_row(f"{share:4.0%} of {progress[0]}", ProgressBar(1.0, share))
            parts += [bar, Text()]
        cells = [
            cell
            for name, value in self._metrics().items()
            for cell in (Text(name, "dim"), Text(value, "bold"))
        ]
        table = Table.grid(padding=(0, 3))
        for start in range(0, len(cells), 4):
            table.add_row(*cells[start : start + 4])
        return Panel(Group(*parts, table), title=Text(self._title), width=width)


def _bars(points: list[float], width: int, goal: float | None) -> Text:
    """Draw the mean return of the last ten episodes as bars, oldest on the left."""
    if not points:
        return Text("\n" * (_CURVE_ROWS - 1) + "the curve starts after the first episode", "dim")
    means = np.array(points)
    columns = max(1, width - 10)
    if len(means) > columns:
        means = means[np.linspace(0, len(means) - 1, columns).round().astype(int)]
    low, high = means.min(), max(means.max(), means.max() if goal is None else goal)
    eighths = 1 + (means - low) / ((high - low) or 1) * (8 * _CURVE_ROWS - 1)
    labels = {0: f"{low:.4g}", _CURVE_ROWS // 2: "return", _CURVE_ROWS - 1: f"{high:.4g}"}
    rows = []
    for row in reversed(range(_CURVE_ROWS)):
        bars = "".join(_BLOCKS[int(level)] for level in np.clip(eighths - 8 * row, 0, 8))
        rows.append(Text.assemble((f"{labels.get(row, ''):>8} │", "dim"), (bars, "green")))
    return Text("\n").join(rows)
