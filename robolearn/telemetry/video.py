"""Frames into a video file: GIF with Pillow, or MP4 with the `video` extra."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from robolearn.core.errors import InputError
from robolearn.core.files import writing
from robolearn.core.plugins import extra
from robolearn.core.spec import Array


class Video:
    """Plays at the robot's own speed, leaving out frames beyond what the format can show."""

    def __init__(self, path: Path, period: float) -> None:
        kinds: dict[str, type[_Gif | _Mp4]] = {".gif": _Gif, ".mp4": _Mp4}
        if (kind := kinds.get(path.suffix.lower())) is None:
            raise InputError(f"Cannot film into {path}", "Name a .gif or an .mp4 file")
        every = math.ceil(kind.shortest / period - 1e-6)
        self._path, self._file = path, kind(path, every * period)
        self._wanted = itertools.cycle([True] + [False] * (every - 1))

    def wants_next(self) -> bool:
        return next(self._wanted)

    def add(self, frames: Sequence[Array]) -> None:
        """Add one picture, of these frames side by side."""
        height, parts = self._file.height, []
        for frame in frames:
            image = Image.fromarray(np.broadcast_to(frame, (*frame.shape[:2], 3)))
            width = 2 * max(1, round(image.width * height / image.height / 2))  # H.264 wants even
            how = Image.Resampling.NEAREST if image.height < height else Image.Resampling.BOX
            parts.append(np.asarray(image.resize((width, height), how)))
        with writing(self._path):
            self._file.add(np.concatenate(parts, 1))

    def close(self) -> None:
        with writing(self._path):
            self._file.close()


class _Gif:
    shortest, height = 0.04, 192

    def __init__(self, path: Path, period: float) -> None:
        self._path, self._period = path, period
        self._pages: list[Image.Image] = []

    def add(self, picture: Array) -> None:
        self._pages.append(Image.fromarray(picture).quantize(64, Image.Quantize.FASTOCTREE))

    def close(self) -> None:
        if self._pages:
            first, *rest = self._pages
            shown = min(1000 * self._period, 60_000)
            first.save(self._path, "GIF", save_all=True, append_images=rest, duration=shown, loop=0)


class _Mp4:
    shortest, height = 1 / 60, 384

    def __init__(self, path: Path, period: float) -> None:
        self._av = extra("av", "video", "An .mp4 video")
        self._container = self._av.open(str(path.absolute()), "w", format="mp4")
        rate = Fraction(1 / period).limit_denominator(10_000)
        self._stream, self._is_empty = self._container.add_stream("h264", rate), True

    def add(self, picture: Array) -> None:
        if self._is_empty:
            self._stream.height, self._stream.width = picture.shape[:2]
            self._is_empty = False
        self._container.mux(self._stream.encode(self._av.VideoFrame.from_ndarray(picture, "rgb24")))

    def close(self) -> None:
        if not self._is_empty:
            self._container.mux(self._stream.encode())
        self._container.close()
