"""Reads a LeRobot v2 or v3 dataset with pyarrow and PyAV. LeRobot's own package would cap torch."""

from __future__ import annotations

import io
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from robolearn.core import plugins
from robolearn.core.errors import InputError
from robolearn.core.spec import Array
from robolearn.tools.datasets import table
from robolearn.tools.datasets.resample import Framing

INFO, V1_INFO = "meta/info.json", "meta_data/info.json"
OUR_NOTE, LAST_READINGS = "meta/robolearn.json", "meta/robolearn.parquet"
STATE = "observation.state"
# An export has the first of each. The others are from LeRobot's evaluation, its HIL-SERL learner,
# its DAgger rollouts and its ports of RLDS datasets.
ROLES = {
    table.ACTION: ["action"],
    table.REWARD: ["next.reward", "reward"],
    table.DONE: ["next.done", "done"],
    table.TRUNCATED: ["next.truncated", "truncated"],
    table.TERMINATED: ["next.terminated", "terminated", "is_terminal"],
    table.SUCCESS: [
        *("complementary_info.success", "next.success", "is_episode_successful"),
        *("success", "is_success", "complementary_info.succeed"),
    ],
    table.SOURCE: ["complementary_info.source"],
    table.INTERVENED: ["complementary_info.is_intervention", "intervention", "is_intervention"],
    table.HUMAN_ACTION: ["complementary_info.teleop_action", "complementary_info.intervene_action"],
    table.PARTIAL: ["complementary_info.partial"],
    table.SKIPPED: ["complementary_info.skipped_ticks"],
}
_LEGACY_ROBOTS = ("so100", "so101", "koch", "koch_bimanual", "moss")  # later, each is a *_follower
_LEGACY_PREFIX, _POSITION_SUFFIX = "main_", ".pos"


def column_of(name: str, is_camera: bool) -> str:
    return f"observation.{'images.' * is_camera}{name.replace('/', '_')}"


def library(module: str) -> Any:
    return plugins.extra(module, "lerobot", "A LeRobot dataset", module.partition(".")[0])


def unknown_layout(folder: Path, version: object) -> InputError:
    cause = f"{folder} has LeRobot's layout {version}, and robolearn reads v2.0, v2.1 and v3"
    is_older = str(version).startswith("v1")
    convert = "Convert it with convert_dataset_v1_to_v2, which LeRobot has up to 0.3.3"
    return InputError(cause, convert if is_older else "Upgrade robolearn")


def open_lerobot(folder: Path) -> table.Dataset:
    info = json.loads((folder / INFO).read_text("utf-8-sig"))
    if not str(version := info["codebase_version"]).startswith(("v2.", "v3.")):
        raise unknown_layout(folder, version)
    if not 0 < float(info["fps"]) < math.inf:
        raise ValueError(f"its fps is {info['fps']}")
    is_old_robot = info.get("robot_type") in _LEGACY_ROBOTS
    columns = {name: _column(each, is_old_robot) for name, each in info["features"].items()}
    roles, ours = dict(ROLES), folder / OUR_NOTE
    if ROLES[table.SOURCE][0] in columns and ROLES[table.TRUNCATED][0] not in columns:
        roles[table.TERMINATED] = ROLES[table.DONE]  # an export in our format 1
    return table.Dataset(
        columns,
        _Reader(folder, info).episodes,
        roles,
        lambda name: [column_of(name, False), column_of(name, True), *[STATE] * (name == "joints")],
        float(info["fps"]),
        table.Note.loads(ours.read_text("utf-8-sig")) if ours.exists() else None,
        is_lerobot=True,
    )


def _column(feature: Mapping[str, Any], is_old_robot: bool) -> table.Column:
    shape, names = tuple(feature["shape"]), feature.get("names") or []
    if len(shape) == 3:
        is_channels_first = shape[0] <= 4 < shape[2]  # its names are often wrong
        return table.Column((*shape[1:], shape[0]) if is_channels_first else shape)
    if isinstance(names, Mapping):  # as in {"motors": [...]}
        names = next(iter(names.values()))
    is_named = isinstance(names, list) and len(names) == math.prod(shape)
    names = list(map(str, names)) if is_named else []
    is_current = is_named and all(name.endswith(_POSITION_SUFFIX) for name in names)
    is_main = is_named and all(name.startswith(_LEGACY_PREFIX) for name in names)
    return table.Column(
        shape,
        [name.removesuffix(_POSITION_SUFFIX).removeprefix(_LEGACY_PREFIX) for name in names],
        holds_positions=is_current or is_main,
        is_legacy=(is_main or is_old_robot) and not is_current,
    )


class _Stored(NamedTuple):
    """Where an episode is. Each video is a file, and the time in it at which the episode starts."""

    number: int
    length: int
    data: str
    videos: Mapping[str, tuple[str, float]]


class _Reader:
    def __init__(self, folder: Path, info: Mapping[str, Any]) -> None:
        self._folder, self._info, self._parquet = folder, info, library("pyarrow.parquet")
        self._fps = float(info["fps"])

    def episodes(self, wanted: Mapping[str, Framing | None]) -> Iterator[table.Rows]:
        features, last = self._info["features"], self._last_readings(wanted)
        self._refuse_depth(wanted)
        videos = [name for name in wanted if features[name]["dtype"] == "video"]
        is_v2 = self._info["codebase_version"].startswith("v2.")
        for episode in self._list_v2(videos) if is_v2 else self._list_v3(videos):
            rows, found = self._rows(episode, [n for n in wanted if n not in videos]), {}
            for name, framing in wanted.items():
                if framing and name in videos:
                    found[name] = self._video(name, episode, framing)
                else:
                    found[name] = _values(rows[name].to_pylist(), framing)
                if name in (reading := last.get(episode.number, {})):
                    found[name] = np.concatenate([found[name], _values([reading[name]], framing)])
            yield found

    def _refuse_depth(self, wanted: Mapping[str, Framing | None]) -> None:
        for name in wanted:
            details = self._info["features"][name].get("info") or {}
            if details.get("is_depth_map") or details.get("video.is_depth_map"):
                cause = f"The field '{name}' is a depth map, which cannot be imported"
                raise InputError(cause, "Leave that camera out, or choose another with --field")

    def _last_readings(self, wanted: Mapping[str, Framing | None]) -> dict[int, dict[str, Any]]:
        if not (path := self._folder / LAST_READINGS).exists():
            return {}
        kept = [n for n in self._parquet.read_schema(path).names if n in wanted]
        return dict(enumerate(self._parquet.read_table(path, columns=kept).to_pylist()))

    def _list_v2(self, videos: list[str]) -> Iterator[_Stored]:
        lines = (self._folder / "meta/episodes.jsonl").read_text("utf-8-sig").split("\n")
        for entry in map(json.loads, filter(str.strip, lines)):
            number = entry["episode_index"]
            place = {"episode_index": number, "episode_chunk": number // self._info["chunks_size"]}
            files = {n: (self._info["video_path"].format(video_key=n, **place), 0) for n in videos}
            yield _Stored(number, entry["length"], self._info["data_path"].format(**place), files)

    def _list_v3(self, videos: list[str]) -> Iterator[_Stored]:
        def path(template: str, entry: Mapping[str, Any], prefix: str, key: str = "") -> str:
            place = {part: entry[f"{prefix}/{part}"] for part in ("chunk_index", "file_index")}
            return str(self._info[template].format(video_key=key, **place))

        if not (listings := sorted((self._folder / "meta/episodes").glob("*/*.parquet"))):
            raise ValueError("meta/episodes lists no episodes")
        for listing in listings:
            names = self._parquet.read_schema(listing).names
            kept = [name for name in names if not name.startswith("stats/")]
            for entry in self._parquet.read_table(listing, columns=kept).to_pylist():
                files = {
                    n: (
                        path("video_path", entry, f"videos/{n}", n),
                        entry[f"videos/{n}/from_timestamp"],
                    )
                    for n in videos
                }
                data = path("data_path", entry, "data")
                yield _Stored(entry["episode_index"], entry["length"], data, files)

    def _rows(self, episode: _Stored, names: list[str]) -> Any:
        clock = ["timestamp"] * ("timestamp" in self._info["features"])
        own = [("episode_index", "==", episode.number)]
        columns = list(dict.fromkeys([*names, *clock]))
        rows = self._parquet.read_table(self._folder / episode.data, columns=columns, filters=own)
        if len(rows) != episode.length:
            found = f"{len(rows)} rows of episode {episode.number}, and not {episode.length}"
            raise ValueError(f"{episode.data} has {found}")
        if clock and len(rows):
            gaps = np.diff(_values(rows["timestamp"].to_pylist(), None)[:, 0])
            for row in np.flatnonzero(~(abs(gaps * self._fps - 1) < 0.5)):
                raise InputError(
                    f"In episode {episode.number}, {gaps[row]:.3g} s pass after frame {row}, and "
                    f"the dataset's fps is {self._fps:g}",
                    f"Correct the fps in {INFO}, or delete that episode if it has lost frames",
                )
        return rows

    def _video(self, name: str, episode: _Stored, framing: Framing) -> Array:
        (file, start), frames = episode.videos[name], list[Array]()
        with library("av").open(str((self._folder / file).absolute())) as container:
            stream = container.streams.video[0]
            container.seek(int(start / stream.time_base), stream=stream)
            for frame in container.decode(stream):
                if frame.time > start - 0.5 / self._fps:
                    frames.append(framing.frame(frame.to_image()))
                if len(frames) == episode.length:
                    return np.array(frames)
        raise ValueError(f"{file} ends within episode {episode.number}")


def _values(rows: list[Any], framing: Framing | None) -> Array:
    if framing is None:
        return np.array(rows, float).reshape(len(rows), -1)
    return np.array([framing.frame(PIL.Image.open(io.BytesIO(row["bytes"]))) for row in rows])
