"""Cameras through OpenCV. Each is read all the time, or it would hand out old frames."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field

from robolearn.core import plugins
from robolearn.core.errors import Fault, InputError, SettingsError, describe
from robolearn.core.plugins import suggestion
from robolearn.core.redaction import redact
from robolearn.core.settings import (
    REPEATED,
    Assignments,
    Count,
    Settings,
    as_list,
    plain_key,
    read_assignments,
)
from robolearn.core.spec import MAX_CAMERAS, Array, Crop, Image

_NAMED = re.compile(r"([\w-]+)=(.+)")


def _as_sources(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [f"{name}={source}" for name, source in value.items()]
    return [str(source) for source in as_list(value)]


class CameraSettings(Settings):
    camera: Annotated[list[str], BeforeValidator(_as_sources), REPEATED] = Field([])
    """A camera, as NAME=SOURCE: a device, its number, a video file or a URL. Repeat it for more."""
    camera_crop: Assignments = Field([])
    """The part of a camera's frame to keep, as NAME=[left,top,width,height] in its pixels."""
    camera_size: Annotated[list[Count], Field(min_length=2, max_length=2)] | None = None
    """The width and height that frames are sent at. The default is 160 wide, in their own shape."""
    camera_repeats: bool = False
    """Take a frame that is exactly the last one for new, and not for a sign of freezing."""

    @property
    def sources(self) -> dict[str, str]:
        """Each camera's source by its name. One that was given none is called "camera"."""
        sources: dict[str, str] = {}
        for text in self.camera:
            named = _NAMED.fullmatch(text)
            name, source = (plain_key(named[1]), named[2]) if named else ("camera", text)
            if name in sources:
                raise SettingsError(f"Two cameras are named '{name}'", "Give each as NAME=SOURCE")
            sources[name] = source
        return sources


_OPEN_MS, _READ_MS = 3000, 1000
_USUAL_RATE = 30.0
BAD_FRAMES = 3  # in a row, before a source counts as lost


def opencv() -> Any:
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")  # we say what went wrong, and only once
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_VIDEOIO_V4L_SELECT_TIMEOUT", "2")
    cv2 = plugins.extra("cv2", "cameras", "A camera", "opencv-python-headless")
    cv2.setNumThreads(0)
    return cv2


class Capture:
    """A file plays at its own rate, over and over, as a camera would show it."""

    def __init__(self, name: str, where: str) -> None:
        self._cv2, self._name, self._is_stream = opencv(), name, "://" in where
        if redact(where) != where:  # OpenCV's and FFmpeg's messages would quote the password
            getattr(self._cv2.utils, "logging", self._cv2).setLogLevel(0)  # it has moved since 4.8
            os.environ["OPENCV_FFMPEG_LOGLEVEL"] = "-8"
        where = f"/dev/video{where}" if where.isdecimal() else where
        self._where = where if self._is_stream else str(Path(where).expanduser().absolute())
        self.is_file = not self._is_stream and Path(self._where).is_file()
        self._capture: Any = None
        self._due = 0.0
        self.claimed_rate: float | None = None

    def open(self) -> Array:
        """Return its first frame."""
        self.close()
        with suppress(self._cv2.error):
            self._connect()
            patience = time.monotonic() + _READ_MS / 1000
            for _ in range(BAD_FRAMES):  # a camera's first frames are the likeliest to be bad
                if (frame := self.read()) is not None:
                    return frame
                if time.monotonic() > patience:
                    break
        self.close()
        raise self._refusal()

    def _connect(self) -> None:
        cv2 = self._cv2
        if self._is_stream or self.is_file:
            options = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, _OPEN_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC]
            options += [_READ_MS, cv2.CAP_PROP_N_THREADS, 1]  # each thread holds a frame back
            self._capture = cv2.VideoCapture(self._where, cv2.CAP_FFMPEG, options)
        else:
            self._capture = cv2.VideoCapture(self._where, cv2.CAP_V4L2)
            # Two cameras that do not compress are more than one USB 2 hub can carry.
            self._capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.claimed_rate = rate if 0 < rate < 1000 and not self._is_stream else None

    def read(self) -> Array | None:
        """Wait for the next frame, which is BGR. Return None if it is bad, or does not come."""
        frame = self._decode()
        if self.is_file:
            if frame is None and self._capture.open(self._where, self._cv2.CAP_FFMPEG):
                frame = self._decode()
            self._due = max(self._due + 1 / (self.claimed_rate or _USUAL_RATE), time.monotonic())
            time.sleep(max(0.0, self._due - time.monotonic()))
        return frame

    def _decode(self) -> Array | None:
        try:
            frame = self._capture.read()[1]
        except self._cv2.error:  # as it does for an empty MJPEG frame
            return None
        return frame if frame is not None and frame.ndim == 3 and frame.size else None

    def close(self) -> None:
        if self._capture is not None:
            self._capture.release()

    def _refusal(self) -> InputError:
        cause = f"The camera '{self._name}' gives no picture from {self._where}"
        if self._is_stream:
            return InputError(cause, "Check the address, and that the stream is running")
        if not Path(self._where).exists():
            return InputError(cause, "There is no such file; `robolearn init` lists the cameras")
        if self.is_file:
            return InputError(cause, "Give a video that you may read, such as an .mp4 or .avi")
        if not os.access(self._where, os.R_OK | os.W_OK):
            return InputError(cause, "Run `sudo usermod -aG video $USER`, then log out and in")
        return InputError(cause, "End any other program that uses it, or try the next number")


_USUAL_WIDTH = 160
_LEAST_PATIENCE, _MISSED_FRAMES = 0.12, 3  # a frame is stale once it is older than both
_REOPEN_AFTER, _RETRY = 1.0, 0.25  # seconds


class Frame(NamedTuple):
    pixels: Array
    time: float
    number: int

    @property
    def age(self) -> float:
        return time.monotonic() - self.time


class Camera:
    def __init__(self, name: str, where: str, crop: Any, settings: CameraSettings) -> None:
        self.name, self.capture, self._cv2 = name, Capture(name, where), opencv()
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
        usual = min(_USUAL_WIDTH, width)
        width, height = settings.camera_size or (usual, max(1, round(height * usual / width)))
        self.space = Image(height, width)
        self.newest = Frame(self._prepare(self._raw), time.monotonic(), 0)
        self._interval, self._trouble = 0.0, "is frozen"
        self._news, self._closed = threading.Condition(), threading.Event()
        self._thread = threading.Thread(target=self._capture, name=name, daemon=True)
        self._thread.start()

    def is_fresh(self) -> bool:
        return self.newest.age <= max(_LEAST_PATIENCE, _MISSED_FRAMES * self._interval)

    def await_fresh(self, seconds: float) -> None:
        with self._news:
            if not self._news.wait_for(self.is_fresh, seconds):
                remedy = "Check its cable. If its frames can be identical, give --camera-repeats"
                raise Fault(f"The camera '{self.name}' {self._trouble}", remedy)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.capture.close()

    def _capture(self) -> None:
        """Nothing may end this thread: lasting trouble shows as frames that have grown old."""
        opened, bad_frames = time.monotonic(), 0
        while not self._closed.is_set():
            bad_frames = 0 if self._read() else bad_frames + 1
            is_stale = min(self.newest.age, time.monotonic() - opened) > _REOPEN_AFTER
            if bad_frames >= BAD_FRAMES or is_stale:
                with suppress(Exception):
                    if not self._closed.wait(_RETRY):
                        self.capture.open()
                opened, bad_frames = time.monotonic(), 0

    def _read(self) -> bool:
        try:
            if (raw := self.capture.read()) is not None:
                self._take(raw)
                return True
            self._trouble = "is lost"
        except Exception as error:
            self._trouble = f"gives frames that cannot be read ({describe(error)[:200]})"
        return False

    def _take(self, raw: Array) -> None:
        if raw.shape != self._raw.shape:
            self._trouble = f"has changed to {raw.shape[1]}x{raw.shape[0]} pixels"
        elif self._may_repeat or not np.array_equal(raw, self._raw):  # a live sensor has noise
            gap = min(self.newest.age, _LEAST_PATIENCE)
            self._interval += 0.1 * (gap - self._interval)
            frame = Frame(self._prepare(raw), time.monotonic(), self.newest.number + 1)
            with self._news:
                self._raw, self.newest, self._trouble = raw, frame, "is frozen"
                self._news.notify_all()

    def _prepare(self, raw: Array) -> Array:
        cv2, size = self._cv2, (self.space.width, self.space.height)
        shrunk = cv2.resize(raw[self._window], size, interpolation=cv2.INTER_AREA)
        return cv2.cvtColor(shrunk, cv2.COLOR_BGR2RGB)


def open_cameras(settings: CameraSettings) -> list[Camera]:
    sources, cameras = settings.sources, []
    crops = {plain_key(name): box for name, box in read_assignments(settings.camera_crop).items()}
    if len(sources) > MAX_CAMERAS:
        raise SettingsError(
            f"{len(sources)} cameras are over the limit of {MAX_CAMERAS}", "Use fewer"
        )
    for name in crops.keys() - sources.keys():
        cause = f"There is no camera '{name}' to crop{suggestion(name, sources)}"
        raise SettingsError(cause, "Use the NAME of a --camera NAME=SOURCE")
    try:
        for name, where in sources.items():
            cameras.append(Camera(name, where, crops.get(name), settings))
    except InputError:
        for camera in cameras:
            camera.close()
        raise
    return cameras


def _window(name: str, crop: Any, frame: Array) -> tuple[slice, slice]:
    rows, columns, _ = frame.shape
    match [0, 0, columns, rows] if crop is None else crop:
        case [int(left), int(top), int(width), int(height)] if (
            0 <= left < left + width <= columns and 0 <= top < top + height <= rows
        ):
            return slice(top, top + height), slice(left, left + width)
    remedy = f"Give [left, top, width, height] inside its {columns}x{rows} pixels"
    raise InputError(f"The camera '{name}' cannot be cropped to {crop}", remedy)
