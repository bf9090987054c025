"""A run's events: a JSON Lines file that the services append to and every viewer reads."""

from __future__ import annotations

import json
import math
import mmap
import queue
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, SupportsFloat

import numpy as np
from PIL import Image

from robolearn.core.files import writing
from robolearn.core.plugins import extra

Event = dict[str, Any]

_QUEUE_SIZE = 4096

_TENSORBOARD_BYTES = 2**16  # at once, so that a long history does not hold up the supervisor


class EventWriter:
    """Writes events from a bounded queue in a background thread, so `emit` never blocks.

    A value may be a tensor on a GPU. That thread reads it, so the caller never waits for the
    device.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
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
                with self.path.open("ab", buffering=0) as file:  # one write, so lines never mix
                    file.write(line.encode())
            except OSError:
                self.dropped += 1


def _number(value: SupportsFloat) -> float | None:
    number = float(value)
    return number if math.isfinite(number) else None


def printable(text: str) -> str:
    """Replace control characters, so that a robot's text cannot move the terminal's cursor."""
    return "".join(character if character.isprintable() else " " for character in text)


def cut_reasons(events: Iterable[Event]) -> dict[tuple[int, int], str]:
    """Return why each episode without a final step ended, by session and episode number."""
    cuts = (event for event in events if event["kind"] == "cut")
    return {(int(cut["session"]), cut["episode"]): cut["end_reason"] for cut in cuts}


def curves(event: Event) -> dict[str, float]:
    """Return an event's scalars that can be plotted against steps, by name."""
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
    """Reads the complete lines that have been appended to a file since the last call."""

    def __init__(self, path: Path, from_start: bool = True) -> None:
        self._path = path
        self._offset = 0 if from_start or not path.exists() else path.stat().st_size

    def lines(self, max_bytes: int = -1) -> list[str]:
        """Return the new lines, stopping after the one that reaches `max_bytes`."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                data = file.read(max_bytes) + file.readline()
        except FileNotFoundError:
            return []
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        return data.decode(errors="replace").splitlines()

    def events(self, max_bytes: int = -1) -> list[Event]:
        return parse_events(self.lines(max_bytes))

    def episodes(self, max_bytes: int = -1) -> list[Event]:
        return [event for event in self.events(max_bytes) if event["kind"] == "episode"]


def parse_events(lines: Iterable[str | bytes]) -> list[Event]:
    events = []
    for line in lines:
        try:
            if "kind" in (event := json.loads(line)):
                events.append(event)
        except (ValueError, TypeError):  # a crash or a full disk left half a line
            continue
    return events


def last_episodes(path: Path, count: int) -> list[Event]:
    """Return the newest `episode` events, oldest first, reading backwards from the file's end."""
    found: list[Event] = []
    with (
        suppress(FileNotFoundError, ValueError),  # an empty file cannot be mapped
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        end = data.rfind(b"\n")
        while len(found) < count and (start := data.rfind(b'{"kind": "episode"', 0, end)) >= 0:
            found[:0], end = parse_events([data[start : data.find(b"\n", start)]]), start
    return found


def require_tensorboard() -> ModuleType:
    return extra("tensorboardX", "tensorboard", "TensorBoard output")


class TensorBoard:
    """Converts events for TensorBoard, from the first on, so that none is missing or repeated."""

    def __init__(self, events: Path, images: Path, folder: Path) -> None:
        library = require_tensorboard()
        self._tail, self._images, self._steps = Tail(events), images, 0
        with writing(folder):
            for earlier in folder.glob("events.out.tfevents.*"):
                earlier.unlink()
            self._writer = library.SummaryWriter(str(folder), flush_secs=5)

    def catch_up(self) -> None:
        self._write(self._tail.events(_TENSORBOARD_BYTES))

    def _write(self, events: list[Event]) -> None:
        for event in events:
            self._steps = event.get("steps", self._steps)
            when = {"global_step": self._steps, "walltime": event["time"]}
            for name, value in curves(event).items():
                self._writer.add_scalar(f"{event['kind']}/{name}", value, **when)
            if event["kind"] == "set":
                self._writer.add_text("set", json.dumps(event["settings"]), **when)
            elif event["kind"] == "image":
                with suppress(OSError), Image.open(self._images / event["file"]) as image:
                    pixels = np.asarray(image.convert("RGB"))
                    self._writer.add_image("last_frames", pixels, dataformats="HWC", **when)

    def close(self) -> None:
        self._write(self._tail.events())
        self._writer.close()
