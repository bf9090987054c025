"""One stream of events for every view of a run: a JSON Lines file that the services append to."""

from __future__ import annotations

import json
import math
import queue
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, SupportsFloat

Event = dict[str, Any]

_QUEUE_SIZE = 4096


class EventWriter:
    """The output queue: `emit` never blocks, and a thread of its own does the writing.

    A value may be a tensor on a GPU. It is read in that thread, so the caller never waits for it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._queue: queue.Queue[Event | None] = queue.Queue(_QUEUE_SIZE)
        self._thread = threading.Thread(target=self._write, name="events", daemon=True)
        self._thread.start()
        self.dropped = 0

    def emit(self, kind: str, **fields: Any) -> None:
        try:
            self._queue.put_nowait({"kind": kind, "time": round(time.time(), 3), **fields})
        except queue.Full:
            self.dropped += 1

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _write(self) -> None:
        while (event := self._queue.get()) is not None:
            line = json.dumps(event, default=_number) + "\n"
            try:
                with self._path.open("ab", buffering=0) as file:  # one write: lines do not mix
                    file.write(line.encode())
            except OSError:
                self.dropped += 1


def _number(value: SupportsFloat) -> float | None:
    number = float(value)
    return number if math.isfinite(number) else None


def curves(event: Event) -> dict[str, float]:
    """Return the figures in an event that make sense over a run's steps, by name."""
    match event["kind"]:
        case "episode":
            found = {"return": event["return"], "length": event["length"]}
        case "evaluation":
            found = {"evaluation": event["mean_return"], "success_rate": event["success_rate"]}
        case "update":
            found = {key: event[key] for key in event.keys() - {"kind", "time", "steps"}}
        case _:
            found = {}
    return {name: value for name, value in found.items() if isinstance(value, int | float)}


class Tail:
    """Reads the whole lines that have been added to a file since the last look."""

    def __init__(self, path: Path, from_start: bool = True) -> None:
        self._path = path
        self._offset = 0 if from_start or not path.exists() else path.stat().st_size

    def lines(self) -> list[str]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            return []
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        return data.decode(errors="replace").splitlines()

    def events(self) -> list[Event]:
        events = []
        for line in self.lines():
            with suppress(ValueError, TypeError):  # torn by a crash or a full disk
                if "kind" in (event := json.loads(line)):
                    events.append(event)
        return events

    def episodes(self) -> list[Event]:
        return [event for event in self.events() if event["kind"] == "episode"]
