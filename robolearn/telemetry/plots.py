"""Images of a run: learning curves, sheets of camera frames, and videos."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from robolearn.core.errors import InputError
from robolearn.core.files import writing
from robolearn.core.plugins import extra
from robolearn.core.spec import Array
from robolearn.telemetry.events import Event, printable
from robolearn.telemetry.metrics import RECENT_EPISODES, moving_mean

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_X_LABELS = {"seconds": "seconds from the first step", "steps": "steps"}
_MAX_DOTS = 200  # for each run
_STYLE = {
    "text.parse_math": False,  # titles and run names may contain a dollar sign
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of that size in inches, and save it afterwards."""
    import matplotlib.style  # here, because the import takes most of a second
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((width, height), dpi=100, layout="constrained")
        yield figure
        with writing(path):
            figure.savefig(path)


def draw_curves(
    path: Path,
    title: str,
    runs: Mapping[str, Sequence[Event]],
    goal: float | None,
    x: str = "seconds",
    y: str = "return",
) -> None:
    """Plot each run's events as dots, and their moving mean as a line."""
    with _figure(path, 8, 4.5) as figure:
        axes, lines = figure.subplots(), []
        for events in runs.values():
            xs, ys = [event[x] for event in events], [event[y] for event in events]
            window = max(RECENT_EPISODES if y == "return" else 1, len(events) // 50)
            lines += axes.plot(xs, moving_mean(ys, window), linewidth=2, zorder=3)
            stride = 1 + len(events) // _MAX_DOTS
            axes.plot(xs[::stride], ys[::stride], ".", color=lines[-1].get_color(), alpha=0.35)
        labels = list(map(printable, runs))
        if goal is not None:
            lines.append(axes.axhline(goal, color="grey", linestyle="--", linewidth=1))
            labels.append("goal")
        axes.set(title=printable(title), xlabel=_X_LABELS[x], ylabel=y, xlim=(0, None))
        axes.xaxis.set_major_formatter("{x:,.10g}")
        axes.grid(axis="y", alpha=0.3)
        # The labels are set afterwards, or matplotlib leaves out those that start with "_".
        for text, label in zip(axes.legend(lines, " " * len(lines)).texts, labels, strict=True):
            text.set_text(label)


def draw_rows(path: Path, rows: Mapping[str, Sequence[tuple[Sequence[Array], str, bool]]]) -> None:
    """Draw a row of cells under each title. A cell is its frames, its caption, and whether red."""
    example = next(frames for cells in rows.values() for frames, _, _ in cells)
    aspects = [frame.shape[0] / frame.shape[1] for frame in example]
    columns = max(3, *map(len, rows.values()))
    with _figure(path, 2.1 * columns, len(rows) * (2 * sum(aspects) + 0.8)) as figure:
        strips = figure.subfigures(len(rows), squeeze=False)[:, 0]
        for strip, (title, cells) in zip(strips, rows.items(), strict=True):
            strip.suptitle(printable(title), x=0.005, horizontalalignment="left")
            grid = strip.add_gridspec(len(aspects), columns, height_ratios=aspects)
            for column, (frames, caption, is_red) in enumerate(cells):
                for row, frame in enumerate(frames):
                    axes = strip.add_subplot(grid[row, column], xticks=[], yticks=[], frameon=False)
                    axes.imshow(as_image(frame).convert("RGB"))
                wrapped = textwrap.fill(printable(caption), 28, max_lines=2)
                axes.set_xlabel(wrapped, color="red" if is_red else "black", size=8)


def draw_grid(path: Path, frames: Array) -> None:
    """Tile uint8 frames of shape (rows, columns, height, width, channels) at twice their size."""
    framed = np.pad(frames, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=128)
    sheet = np.concatenate(np.concatenate(framed, 1), 1).repeat(2, 0).repeat(2, 1)
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        as_image(sheet).save(path)


def as_image(frame: Array) -> Image.Image:
    return Image.fromarray(frame.squeeze(2) if frame.shape[2] == 1 else frame)


class Shot(NamedTuple):
    """A frame of an animation, and its episode's return up to that frame."""

    frame: Array
    episode_return: float


def draw_animation(path: Path, clips: Mapping[str, Sequence[Shot]], period: float) -> None:
    """Write a GIF of the clips side by side. A shorter clip stays on its last frame."""
    height, width = (2 * side for side in next(iter(clips.values()))[0].frame.shape[:2])
    font, gap, header = ImageFont.load_default(16), 8, 32
    gif = _Gif(path, 2 * period)
    for index in range(0, max(map(len, clips.values())), 2):
        page = Image.new("RGB", (len(clips) * (width + gap) + gap, height + header + gap), "white")
        draw = ImageDraw.Draw(page)
        for column, (name, clip) in enumerate(clips.items()):
            shot, left = clip[min(index, len(clip) - 1)], gap + column * (width + gap)
            page.paste(as_image(shot.frame).resize((width, height)), (left, header))
            draw.text((left, gap), f"{name}: return {shot.episode_return:.0f}", "black", font)
        gif.add(np.asarray(page))
    with writing(path):
        gif.close()


class Video:
    """A GIF or MP4 that plays in real time. Frames are skipped if the format cannot keep up."""

    def __init__(self, path: Path, period: float) -> None:
        kinds: dict[str, type[_Gif | _Mp4]] = {".gif": _Gif, ".mp4": _Mp4}
        if (kind := kinds.get(path.suffix.lower())) is None:
            raise InputError(f"Cannot film into {path}", "Name a .gif or an .mp4 file")
        stride = math.ceil(kind.min_period / period - 1e-6)
        self._path, self._file = path, kind(path, stride * period)
        self._wanted = itertools.cycle([True] + [False] * (stride - 1))

    def wants_next(self) -> bool:
        """Return whether the next step's frames should be added. Call it once for each step."""
        return next(self._wanted)

    def add(self, frames: Sequence[Array]) -> None:
        """Append one video frame that shows these camera frames side by side."""
        height, parts = self._file.height, []
        for frame in frames:
            image = Image.fromarray(np.broadcast_to(frame, (*frame.shape[:2], 3)))
            width = 2 * max(1, round(image.width * height / image.height / 2))  # even, for H.264
            resampling = Image.Resampling.NEAREST if image.height < height else Image.Resampling.BOX
            parts.append(np.asarray(image.resize((width, height), resampling)))
        with writing(self._path):
            self._file.add(np.concatenate(parts, 1))

    def close(self) -> None:
        with writing(self._path):
            self._file.close()


class _Gif:
    min_period, height = 0.04, 192

    def __init__(self, path: Path, period: float) -> None:
        self._path, self._period = path, period
        self._frames: list[Image.Image] = []

    def add(self, picture: Array) -> None:
        self._frames.append(Image.fromarray(picture).quantize(64, Image.Quantize.FASTOCTREE))

    def close(self) -> None:
        if self._frames:
            first, *rest = self._frames
            duration = min(1000 * self._period, 60_000)
            first.save(
                self._path, "GIF", save_all=True, append_images=rest, duration=duration, loop=0
            )


class _Mp4:
    min_period, height = 1 / 60, 384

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
