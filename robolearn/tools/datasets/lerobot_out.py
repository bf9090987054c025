"""Writes a LeRobot v3 dataset, with a file of data and one of each video for every episode."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from robolearn.core.spec import Array, Image, Spec
from robolearn.core.step import Source, Step
from robolearn.data.episodes import Episode
from robolearn.telemetry.diagnostics import action_names
from robolearn.telemetry.plots import as_image
from robolearn.tools.datasets import table
from robolearn.tools.datasets.lerobot_in import (
    INFO,
    LAST_READINGS,
    OUR_NOTE,
    ROLES,
    STATE,
    column_of,
    library,
)

_CHUNK = 1000  # files in a folder
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA, _VIDEO = f"data/{_FILE}.parquet", f"videos/{{video_key}}/{_FILE}.mp4"
_QUANTILES = (1, 10, 50, 90, 99)
_PIXELS_SAMPLED = 2000  # of each episode, for the statistics


def write_lerobot(folder: Path, spec: Spec, episodes: Iterable[Episode], task: str) -> None:
    """A row is a reading and what followed it, so last readings go into a file of our own."""
    rate = Fraction(1 / spec.period).limit_denominator(1000)
    listing, samples, first = [], dict[str, list[Array]](), 0
    last_readings, end_reasons = [], []
    for number, episode in enumerate(episodes):
        last_readings.append(_reading(spec, episode[-1]))
        end_reasons.append(episode[-1].end_reason)
        place = dict(zip(("chunk_index", "file_index"), divmod(number, _CHUNK), strict=True))
        length = len(episode) - 1
        columns = _columns(spec, episode, number, first, float(rate))
        _write_table(folder / _DATA.format(**place), columns)
        entry = {"episode_index": number, "tasks": [task], "length": length}
        entry |= {"dataset_from_index": first, "dataset_to_index": (first := first + length)}
        entry |= {f"data/{key}": value for key, value in place.items()}
        entry |= {f"meta/episodes/{key}": 0 for key in place}
        for camera in spec.cameras:
            name, frames = column_of(camera, True), _stacked(episode[:-1], camera)
            frames = np.broadcast_to(frames, (*frames.shape[:3], 3))
            _write_video(folder / _VIDEO.format(video_key=name, **place), frames, rate)
            span = place | {"from_timestamp": 0.0, "to_timestamp": float(length / rate)}
            entry |= {f"videos/{name}/{key}": value for key, value in span.items()}
            pixels = frames.reshape(-1, 3)
            columns[name] = pixels[:: 1 + len(pixels) // _PIXELS_SAMPLED, :, None, None] / 255
        listing.append(entry)
        for name, values in columns.items():
            samples.setdefault(name, []).append(values)
    joined = {name: np.concatenate(parts) for name, parts in samples.items()}
    _write_meta(folder, spec, listing, joined, rate, task)
    _save(folder / LAST_READINGS, library("pyarrow").Table.from_pylist(last_readings))
    (folder / OUR_NOTE).write_text(table.Note(spec, end_reasons).dumps())


def _stacked(steps: Episode, name: str) -> Array:
    return np.array([step.observation[name] for step in steps])


def _reading(spec: Spec, step: Step) -> dict[str, Any]:
    row = {name: values[0].tolist() for name, values in _observed(spec, [step]).items()}
    for name in spec.cameras:
        as_image(step.observation[name]).save(file := io.BytesIO(), "PNG")
        row[column_of(name, True)] = {"bytes": file.getvalue()}
    return row


def _observed(spec: Spec, steps: Episode) -> dict[str, Array]:
    columns = {column_of(name, False): _stacked(steps, name) for name in _vectors(spec)}
    if columns:  # the one that LeRobot's policies read
        columns.setdefault(STATE, np.concatenate(list(columns.values()), 1).astype(np.float32))
    return columns


def _vectors(spec: Spec) -> list[str]:
    return [name for name in spec.observations if name not in spec.cameras]


def _columns(
    spec: Spec, episode: Episode, number: int, first: int, rate: float
) -> dict[str, Array]:
    outcomes, frames = table.outcomes(episode), np.arange(len(episode) - 1)
    outcomes[table.REWARD] = outcomes[table.REWARD].astype(np.float32)
    outcomes[table.DONE] = outcomes.pop(table.TERMINATED) | outcomes[table.TRUNCATED]
    outcomes[table.INTERVENED] = outcomes[table.SOURCE] == Source.HUMAN
    columns = _observed(spec, episode[:-1])
    columns |= {ROLES[role][0]: values for role, values in outcomes.items()}
    # LeRobot takes a success in any row for the episode's, and we take only the last one's.
    columns["next.success"] = (outcomes[table.SUCCESS] > 0) & bool(episode[-1].success)
    columns |= {"timestamp": (frames / rate).astype(np.float32), "frame_index": frames}
    columns |= {"episode_index": 0 * frames + number, "index": first + frames}
    columns["task_index"] = 0 * frames
    return {name: values.reshape(len(frames), -1) for name, values in columns.items()}


def _write_table(path: Path, columns: Mapping[str, Array]) -> None:
    arrow = library("pyarrow")
    arrays = {
        name: values[:, 0]
        if values.shape[1] == 1
        else arrow.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        for name, values in columns.items()
    }
    _save(path, arrow.table(arrays))


def _save(path: Path, rows: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    library("pyarrow.parquet").write_table(rows, path)


def _pixel_format(height: int, width: int) -> str:
    return "yuv444p" if height % 2 or width % 2 else "yuv420p"


def _write_video(path: Path, frames: Array, rate: Fraction) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    av = library("av")
    with av.open(str(path.absolute()), "w") as container:
        # Training reads frames at random, so every other one is a key frame.
        stream = container.add_stream("h264", rate, options={"crf": "16", "g": "2"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = _pixel_format(*frames.shape[1:3])
        for frame in frames:
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")
            container.mux(stream.encode(picture))
        container.mux(stream.encode())


def _write_meta(
    folder: Path,
    spec: Spec,
    listing: list[dict[str, Any]],
    columns: Mapping[str, Array],
    rate: Fraction,
    task: str,
) -> None:
    arrow, frames = library("pyarrow"), len(columns["index"])
    fps = int(rate) if rate.denominator == 1 else float(rate)
    _save(folder / "meta/episodes/chunk-000/file-000.parquet", arrow.Table.from_pylist(listing))
    # LeRobot reads the tasks with pandas, and expects their text as the index.
    index = {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object"}
    pandas = {
        "index_columns": ["task"],
        "column_indexes": [],
        "columns": [index | {"metadata": None}],
    }
    tasks = {"task_index": [0], "task": [task]}
    _save(
        folder / "meta/tasks.parquet", arrow.table(tasks, metadata={"pandas": json.dumps(pandas)})
    )

    names = _names(spec)
    features = {
        name: {"dtype": str(values.dtype), "shape": values.shape[1:], "names": names.get(name)}
        for name, values in columns.items()
    }
    features |= {column_of(name, True): _video(image, fps) for name, image in spec.cameras.items()}
    info: dict[str, object] = {
        "codebase_version": "v3.0",
        "robot_type": None,
        "fps": fps,
        "features": features,
        "total_episodes": len(listing),
        "total_frames": frames,
        "total_tasks": 1,
        "chunks_size": _CHUNK,
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 200,
        "splits": {"train": f"0:{len(listing)}"},
        "data_path": _DATA,
        "video_path": _VIDEO,
    }
    stats = {name: _statistics(values.astype(float), frames) for name, values in columns.items()}
    for name, content in ((INFO, info), ("meta/stats.json", stats)):
        (folder / name).write_text(json.dumps(content, indent=2))


def _names(spec: Spec) -> dict[str, list[str]]:
    names, state = {ROLES[table.ACTION][0]: action_names(spec)}, list[str]()
    for name in _vectors(spec):
        space = spec.observations[name]
        assert not isinstance(space, Image)
        if space.names:
            names[column_of(name, False)] = list(space.names)
        state += [f"{name}.{part}" for part in space.names or range(space.shape[0])]
    return names if "state" in spec.observations else names | {STATE: state}


def _video(image: Image, fps: float) -> dict[str, Any]:
    height, width, _ = image.shape
    video = {"height": height, "width": width, "channels": 3, "fps": fps, "codec": "h264"}
    video |= {"pix_fmt": _pixel_format(height, width), "is_depth_map": False}
    info = {f"video.{key}": value for key, value in video.items()} | {"has_audio": False}
    names = ["height", "width", "channels"]
    return {"dtype": "video", "shape": [height, width, 3], "names": names, "info": info}


def _statistics(values: Array, count: int) -> dict[str, Any]:
    found = {name: getattr(values, name)(0) for name in ("min", "max", "mean", "std")}
    found |= {f"q{share:02d}": np.percentile(values, share, 0) for share in _QUANTILES}
    return {name: each.tolist() for name, each in found.items()} | {"count": [count]}
