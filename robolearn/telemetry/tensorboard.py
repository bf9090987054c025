"""Converts a run's events to TensorBoard's format. It needs the `tensorboard` extra."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image

from robolearn.core.files import writing
from robolearn.core.plugins import extra
from robolearn.telemetry.events import Event, Tail, curves

_BYTES_AT_ONCE = 2**16  # so that a long history does not hold up the supervisor


def check_installed() -> ModuleType:
    return extra("tensorboardX", "tensorboard", "TensorBoard output")


class TensorBoard:
    """Rewrites `folder` from the first event on, so that no event is missing or duplicated."""

    def __init__(self, events: Path, images: Path, folder: Path) -> None:
        library = check_installed()
        self._tail, self._images, self._steps = Tail(events), images, 0
        with writing(folder):
            for earlier in folder.glob("events.out.tfevents.*"):
                earlier.unlink()
            self._writer = library.SummaryWriter(str(folder), flush_secs=5)

    def catch_up(self) -> None:
        self._write(self._tail.events(_BYTES_AT_ONCE))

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
