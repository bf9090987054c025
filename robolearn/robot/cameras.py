"""Cameras through OpenCV. A thread reads each continuously, so that no frame waits in a buffer."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from robolearn.core import platform, plugins
from robolearn.core.errors import Fault, InputError, SettingsError, describe
from robolearn.core.plugins import suggestion
from robolearn.core.redaction import redact
from robolearn.core.settings import (
    plain_key,
    read_assignments,
)
from robolearn.core.spec import MAX_CAMERAS, Array, Crop, Image
from robolearn.robot.settings import TaskSettings

_OPEN_MS, _READ_MS = 3000, 1000
_DEFAULT_RATE = 30.0
_MAX_BAD_FRAMES = 3  # in a row, before a source counts as lost
_DEFAULT_WIDTH = 160
_STALE_SECONDS, _STALE_FRAMES = 0.12, 3  # A frame is stale once it is older than both.
_REOPEN_AFTER, _RETRY = 1.0, 0.25  # seconds


def opencv() -> Any:
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")  # We report failures ourselves.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_VIDEOIO_V4L_SELECT_TIMEOUT", "2")
    cv2 = plugins.extra("cv2", "cameras", "A camera", "opencv-python-headless")
    cv2.setNumThreads(0)
    return cv2


class Capture:
    """An OpenCV device, stream or video file. A file loops at its own rate, like a camera."""

    def __init__(self, name: str, source: str) -> None:
        self._cv2, self._name, self._is_stream = opencv(), name, "://" in source
        if redact(source) != source:  # OpenCV's and FFmpeg's messages would quote the password.
            getattr(self._cv2.utils, "logging", self._cv2).setLogLevel(0)  # It moved after 4.8.
            os.environ["OPENCV_FFMPEG_LOGLEVEL"] = "-8"
        source = platform.camera_device(source) if source.isdecimal() else source
        is_path = not (self._is_stream or source.isdecimal())
        self._source = str(Path(source).expanduser().absolute()) if is_path else source
        self.is_file = is_path and Path(self._source).is_file()
        self._capture: Any = None
        self._due = 0.0
        self.claimed_rate: float | None = None

    def open(self) -> Array:
        """Open or reopen the source, and return its first frame."""
        self.close()
        with suppress(self._cv2.error):
            self._connect()
            deadline = time.monotonic() + _READ_MS / 1000
            for _ in range(_MAX_BAD_FRAMES):  # A camera's first frames are often bad.
                if (frame := self.read()) is not None:
                    return frame
                if time.monotonic() > deadline:
                    break
        self.close()
        raise self._open_error()

    def _connect(self) -> None:
        cv2 = self._cv2
        if self._is_stream or self.is_file:
            options = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, _OPEN_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC]
            options += [_READ_MS, cv2.CAP_PROP_N_THREADS, 1]  # Each thread delays a frame.
            self._capture = cv2.VideoCapture(self._source, cv2.CAP_FFMPEG, options)
        else:
            self._capture = platform.open_camera(cv2, self._source)
            # Two cameras that do not compress are more than one USB 2 hub can carry.
            self._capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.claimed_rate = rate if 0 < rate < 1000 and not self._is_stream else None

    def read(self) -> Array | None:
        """Wait for the next frame, which is BGR. Return None if it is bad, or does not come."""
        frame = self._decode()
        if self.is_file:
            if frame is None and self._capture.open(self._source, self._cv2.CAP_FFMPEG):
                frame = self._decode()
            self._due = max(self._due + 1 / (self.claimed_rate or _DEFAULT_RATE), time.monotonic())
            time.sleep(max(0.0, self._due - time.monotonic()))
        return frame

    def _decode(self) -> Array | None:
        try:
            frame = self._capture.read()[1]
        except self._cv2.error:  # OpenCV raises this for an empty MJPEG frame.
            return None
        return frame if frame is not None and frame.ndim == 3 and frame.size else None

    def close(self) -> None:
        if self._capture is not None:
            self._capture.release()

    def _open_error(self) -> InputError:
        cause = f"The camera '{self._name}' gives no picture from {self._source}"
        if self._is_stream:
            return InputError(cause, "Check the address, and that the stream is running")
        if self._source.isdecimal():
            return InputError(cause, "Allow your terminal to use cameras, or try another number")
        if not Path(self._source).exists():
            return InputError(cause, "There is no such file; `robolearn init` lists the cameras")
        if self.is_file:
            return InputError(cause, "Give a video that you may read, such as an .mp4 or .avi")
        if not os.access(self._source, os.R_OK | os.W_OK):
            return InputError(cause, "Run `sudo usermod -aG video $USER`, then log out and in")
        return InputError(cause, "End any other program that uses it, or try the next number")


class Frame(NamedTuple):
    pixels: Array
    time: float
    number: int

    @property
    def age(self) -> float:
        return time.monotonic() - self.time


class Camera:
    """Keeps the newest frame of a source, cropped, resized and in RGB."""

    def __init__(self, name: str, source: str, crop: Any, settings: TaskSettings) -> None:
        self.name, self.capture, self._cv2 = name, Capture(name, source), opencv()
        self._may_repeat = settings.camera_repeats or self.capture.is_file
        self._raw = self.capture.open()
        try:
            self._window = _window(name, crop, self._raw)
        except InputError:
            self.capture.close()
            raise
        height, width, _ = self._raw[self._window].shape
        top, left = (side.start for side in self._window)
        self.crop = Crop(*(pixels / len(self._raw) for pixels in (left, top, width, height)))
        default = min(_DEFAULT_WIDTH, width)
        width, height = settings.camera_size or (default, max(1, round(height * default / width)))
        self.space = Image(height, width)
        self.newest = Frame(self._prepare(self._raw), time.monotonic(), 0)
        self._interval, self._problem = 0.0, "is frozen"
        self._new_frame, self._closed = threading.Condition(), threading.Event()
        self._thread = threading.Thread(target=self._capture, name=name, daemon=True)
        self._thread.start()

    def is_fresh(self) -> bool:
        return self.newest.age <= max(_STALE_SECONDS, _STALE_FRAMES * self._interval)

    def await_fresh(self, seconds: float) -> None:
        with self._new_frame:
            if not self._new_frame.wait_for(self.is_fresh, seconds):
                remedy = "Check its cable. If its frames can be identical, give --camera-repeats"
                raise Fault(f"The camera '{self.name}' {self._problem}", remedy)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.capture.close()

    def _capture(self) -> None:
        """Read until closed. No error ends this thread; a lasting one shows as stale frames."""
        opened, bad_frames = time.monotonic(), 0
        while not self._closed.is_set():
            bad_frames = 0 if self._read() else bad_frames + 1
            is_stale = min(self.newest.age, time.monotonic() - opened) > _REOPEN_AFTER
            if bad_frames >= _MAX_BAD_FRAMES or is_stale:
                with suppress(Exception):
                    if not self._closed.wait(_RETRY):
                        self.capture.open()
                opened, bad_frames = time.monotonic(), 0

    def _read(self) -> bool:
        try:
            if (raw := self.capture.read()) is not None:
                self._store(raw)
                return True
            self._problem = "is lost"
        except Exception as error:
            self._problem = f"gives frames that cannot be read ({describe(error)[:200]})"
        return False

    def _store(self, raw: Array) -> None:
        if raw.shape != self._raw.shape:
            self._problem = f"has changed to {raw.shape[1]}x{raw.shape[0]} pixels"
        elif self._may_repeat or not np.array_equal(raw, self._raw):  # A live sensor has noise.
            gap = min(self.newest.age, _STALE_SECONDS)
            self._interval += 0.1 * (gap - self._interval)
            frame = Frame(self._prepare(raw), time.monotonic(), self.newest.number + 1)
            with self._new_frame:
                self._raw, self.newest, self._problem = raw, frame, "is frozen"
                self._new_frame.notify_all()

    def _prepare(self, raw: Array) -> Array:
        cv2, size = self._cv2, (self.space.width, self.space.height)
        shrunk = cv2.resize(raw[self._window], size, interpolation=cv2.INTER_AREA)
        return cv2.cvtColor(shrunk, cv2.COLOR_BGR2RGB)


def open_cameras(settings: TaskSettings) -> Iterator[Camera]:
    """Open one camera at a time, so that the caller can close those before one that fails."""
    sources = settings.sources
    crops = {plain_key(name): box for name, box in read_assignments(settings.camera_crop).items()}
    if len(sources) > MAX_CAMERAS:
        cause = f"{len(sources)} cameras are over the limit of {MAX_CAMERAS}"
        raise SettingsError(cause, "Use fewer")
    for name in crops.keys() - sources.keys():
        cause = f"There is no camera '{name}' to crop{suggestion(name, sources)}"
        raise SettingsError(cause, "Use the NAME of a --camera NAME=SOURCE")
    for name, source in sources.items():
        yield Camera(name, source, crops.get(name), settings)


def _window(name: str, crop: Any, frame: Array) -> tuple[slice, slice]:
    rows, columns, _ = frame.shape
    match [0, 0, columns, rows] if crop is None else crop:
        case [int(left), int(top), int(width), int(height)] if (
            0 <= left < left + width <= columns and 0 <= top < top + height <= rows
        ):
            return slice(top, top + height), slice(left, left + width)
    remedy = f"Give [left, top, width, height] inside its {columns}x{rows} pixels"
    raise InputError(f"The camera '{name}' cannot be cropped to {crop}", remedy)
