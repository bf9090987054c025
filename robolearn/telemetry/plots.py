"""Learning curves, sheets of frames and a before-and-after animation, drawn with Pillow alone."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from robolearn.core.files import writing
from robolearn.core.spec import Array
from robolearn.telemetry.events import Event
from robolearn.telemetry.metrics import RECENT_EPISODES, moving_mean

_INK, _GRID, _GOAL = "#24292f", "#e6e8eb", "#cf222e"
_LINES = ("#0969da", "#1a7f37", "#bf8700", "#8250df", "#57606a", "#1b9aaa", "#d6409f", "#7d4e00")
_AXES = {"seconds": "seconds from the first tick", "steps": "steps"}
_DOTS = 200
_SIZE = (1600, 900)  # drawn at twice the size and halved, for smooth lines
_LEFT, _TOP, _RIGHT, _BOTTOM = 150, 110, 1540, 770


def draw_curves(
    path: Path,
    title: str,
    runs: Mapping[str, Sequence[Event]],
    goal: float | None,
    across: str = "seconds",
    up: str = "return",
) -> None:
    """Plot each run's events as dots, and their mean as a line. Many are thinned and smoothed."""
    events = [event for run in runs.values() for event in run]
    levels = [event[up] for event in events] + ([] if goal is None else [0.0, goal])
    xs = _ticks(0, max((event[across] for event in events), default=1))
    ys = _ticks(min(levels), max(levels))

    def at(x: float, y: float) -> tuple[float, float]:
        return (
            float(np.interp(x, (xs[0], xs[-1]), (_LEFT, _RIGHT))),
            float(np.interp(y, (ys[0], ys[-1]), (_BOTTOM, _TOP))),
        )

    image = Image.new("RGB", _SIZE, "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(28)
    draw.text((_LEFT, 35), title, _INK, ImageFont.load_default(38))
    draw.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 70), _AXES[across], _INK, font, "ma")
    for y in ys:
        draw.line([at(xs[0], y), at(xs[-1], y)], _GRID, 2)
        draw.text((_LEFT - 20, at(0, y)[1]), f"{y:g}", _INK, font, "rm")
    for x in xs:
        draw.text((at(x, 0)[0], _BOTTOM + 20), f"{x:,.10g}", _INK, font, "ma")
    if goal is not None:
        draw.line([at(xs[0], goal), at(xs[-1], goal)], _GOAL, 2)
        draw.text((_LEFT + 10, at(0, goal)[1] - 8), "skill", _GOAL, font, "ld")
    for index, (name, run) in enumerate(runs.items()):
        colour = _LINES[index % len(_LINES)]
        for x, y in (at(event[across], event[up]) for event in run[:: 1 + len(run) // _DOTS]):
            draw.ellipse((x - 5, y - 5, x + 5, y + 5), outline=colour, width=2)
        window = max(RECENT_EPISODES if up == "return" else 1, len(run) // 50)
        means = moving_mean([event[up] for event in run], window)
        line = [at(event[across], mean) for event, mean in zip(run, means, strict=True)]
        if len(line) > 1:
            draw.line(line, colour, 6, "curve")
        draw.text(
            (_RIGHT - 10, _BOTTOM - 15 - 40 * (len(runs) - 1 - index)), name, colour, font, "rd"
        )
    with writing(path):
        image.reduce(2).save(path)


def _ticks(low: float, high: float) -> list[float]:
    """Return round numbers that cover the range in about six steps."""
    if high - low < 1e-9 * max(1, abs(low)):
        low, high = low - (low != 0) * abs(low) / 10, high + (abs(high) / 10 or 1)
    rough = (high - low) / 7
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * i for i in range(math.floor(low / step), math.ceil(high / step) + 1)]


class Shot(NamedTuple):
    frame: Array
    earned: float  # so far in its episode


def draw_animation(path: Path, clips: Mapping[str, Sequence[Shot]], period: float) -> None:
    """Play the clips side by side under their names. A shorter one stays on its last frame."""
    height, width = (2 * side for side in next(iter(clips.values()))[0].frame.shape[:2])
    font, gap, header = ImageFont.load_default(16), 8, 32
    pages = []
    for index in range(0, max(map(len, clips.values())), 2):
        page = Image.new("RGB", (len(clips) * (width + gap) + gap, height + header + gap), "white")
        draw = ImageDraw.Draw(page)
        for column, (name, clip) in enumerate(clips.items()):
            shot, left = clip[min(index, len(clip) - 1)], gap + column * (width + gap)
            page.paste(Image.fromarray(shot.frame).resize((width, height)), (left, header))
            draw.text((left, gap), f"{name}: return {shot.earned:.0f}", _INK, font)
        pages.append(page.quantize(32, Image.Quantize.FASTOCTREE))
    with writing(path):
        pages[0].save(path, save_all=True, append_images=pages[1:], duration=2000 * period, loop=0)


def draw_grid(path: Path, frames: Array) -> None:
    """Lay out uint8 (rows, columns, height, width, channels), enlarged and with grey lines."""
    framed = np.pad(frames, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=128)
    sheet = np.concatenate(np.concatenate(framed, 1), 1).repeat(2, 0).repeat(2, 1)
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        as_image(sheet).save(path)


def draw_rows(path: Path, rows: Mapping[str, Sequence[tuple[Sequence[Array], str, bool]]]) -> None:
    """Under each title, draw cells of frames with a caption, in red if the cell's flag is set."""
    side, gap, line, font = 200, 10, 26, ImageFont.load_default(14)
    cells = [cell for row in rows.values() for cell in row]
    heights = [round(side * frame.shape[0] / frame.shape[1]) for frame in cells[0][0]]
    row_height = sum(heights) + 2 * line + gap
    columns = max(3, *map(len, rows.values()))
    sheet = Image.new("RGB", (columns * (side + gap) + gap, len(rows) * row_height), "white")
    draw = ImageDraw.Draw(sheet)
    for row, (title, cells_of_row) in enumerate(rows.items()):
        draw.text((gap, row * row_height + 6), title, _INK, ImageFont.load_default(16))
        for column, (frames, caption, is_flagged) in enumerate(cells_of_row):
            left, top = gap + column * (side + gap), row * row_height + line + 4
            for frame, height in zip(frames, heights, strict=True):
                sheet.paste(as_image(frame).resize((side, height)), (left, top))
                top += height
            draw.text((left, top + 4), caption[:30], _GOAL if is_flagged else _INK, font)
    with writing(path):
        sheet.save(path)


def as_image(frame: Array) -> Image.Image:
    return Image.fromarray(frame.squeeze(2) if frame.shape[2] == 1 else frame)
