"""Reads a LeRobot v3 dataset with pyarrow and PyAV. LeRobot's own package would cap torch."""

from __future__ import annotations

import io
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from robolearn.core import plugins
from robolearn.core.errors import InputError
from robolearn.core.spec import Array, Image
from robolearn.datasets import table
from robolearn.datasets.frames import sized

INFO, OUR_SPEC = "meta/info.json", "meta/robolearn.json"
ROLES = {
    table.ACTION: "action",
    table.REWARD: "next.reward",
    table.TERMINATED: "next.done",
    table.SOURCE: "complementary_info.source",
    table.SUCCESS: "complementary_info.success",
}
STATE = "observation.state"


def column_of(name: str, is_camera: bool) -> str:
    return f"observation.{'images.' * is_camera}{name.replace('/', '_')}"


def library(module: str) -> Any:
    return plugins.extra(module, "lerobot", "A LeRobot dataset", module.partition(".")[0])


def open_lerobot(folder: Path) -> table.Dataset:
    info = json.loads((folder / INFO).read_text("utf-8-sig"))
    if not str(version := info["codebase_version"]).startswith("v3."):
        cause = f"{folder} has the codebase_version {version}, and robolearn reads v3"
        raise InputError(cause, "Convert it with LeRobot's convert_dataset_v21_to_v30")
    ours = folder / OUR_SPEC
    return table.Dataset(
        {name: _column(feature) for name, feature in info["features"].items()},
        _Reader(folder, info).episodes,
        ROLES,
        lambda name: [column_of(name, False), column_of(name, True), *[STATE] * (name == "joints")],
        False,
        float(info["fps"]),
        table.spec_in(ours.read_text()) if ours.exists() else None,
    )


def _column(feature: Mapping[str, Any]) -> table.Column:
    shape, names = tuple(feature["shape"]), feature.get("names") or []
    if len(shape) == 3:
        is_channels_first = bool(names) and str(next(iter(names))).startswith("channel")
        return table.Column((*shape[1:], shape[0]) if is_channels_first else shape)
    if isinstance(names, Mapping):  # as in {"motors": [...]}
        names = next(iter(names.values()))
    is_named = isinstance(names, list) and len(names) == math.prod(shape)
    return table.Column(
        shape, [str(name).removesuffix(".pos") for name in names] if is_named else ()
    )


class _Reader:
    def __init__(self, folder: Path, info: Mapping[str, Any]) -> None:
        self._folder, self._info, self._parquet = folder, info, library("pyarrow.parquet")

    def episodes(self, wanted: Mapping[str, Image | None]) -> Iterator[dict[str, Array]]:
        features = self._info["features"]
        stored = [name for name in wanted if features[name]["dtype"] != "video"]
        for listing in sorted((self._folder / "meta/episodes").glob("*/*.parquet")):
            kept = [
                n for n in self._parquet.read_schema(listing).names if not n.startswith("stats/")
            ]
            for episode in self._parquet.read_table(listing, columns=kept).to_pylist():
                own = [("episode_index", "==", episode["episode_index"])]
                path = self._path("data_path", episode, "data")
                rows = self._parquet.read_table(path, columns=stored, filters=own)
                yield {
                    name: self._values(rows[name].to_pylist(), size)
                    if name in stored
                    else self._video(name, episode, size)
                    for name, size in wanted.items()
                }

    def _path(self, template: str, episode: Mapping[str, Any], prefix: str, key: str = "") -> Path:
        numbers = {part: episode[f"{prefix}/{part}"] for part in ("chunk_index", "file_index")}
        return self._folder / self._info[template].format(video_key=key, **numbers)

    def _values(self, rows: list[Any], size: Image | None) -> Array:
        if size is None:
            return np.array(rows, float).reshape(len(rows), -1)
        return np.array([sized(PIL.Image.open(io.BytesIO(row["bytes"])), size) for row in rows])

    def _video(self, name: str, episode: Mapping[str, Any], size: Image | None) -> Array:
        assert size is not None, "a video is only ever read as a camera"
        path = self._path("video_path", episode, f"videos/{name}", name)
        start, frames = episode[f"videos/{name}/from_timestamp"], list[Array]()
        with library("av").open(str(path.absolute())) as container:
            stream = container.streams.video[0]
            container.seek(int(start / stream.time_base), stream=stream)
            for frame in container.decode(stream):
                if frame.time > start - 0.5 / self._info["fps"]:
                    frames.append(sized(frame.to_image(), size))
                if len(frames) == episode["length"]:
                    return np.array(frames)
        raise ValueError(f"{path.name} of {name} ends within episode {episode['episode_index']}")
