"""Reads LeRobot v2 and v3 datasets, and writes v3.

It uses pyarrow and PyAV directly, because LeRobot's own package would limit the torch version.
"""

from __future__ import annotations

import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from robolearn.core import plugins
from robolearn.core.errors import InputError
from robolearn.core.spec import Array, Image, Spec
from robolearn.core.step import Source, Step
from robolearn.data.episodes import Episode
from robolearn.telemetry.diagnostics import action_names
from robolearn.telemetry.plots import as_image
from robolearn.tools.datasets import table
from robolearn.tools.datasets.resample import FrameTransform

INFO, V1_INFO = "meta/info.json", "meta_data/info.json"
_METADATA, _FINAL_OBSERVATIONS = "meta/robolearn.json", "meta/robolearn.parquet"
_STATE = "observation.state"
# An export uses the first name of each role. The others come from LeRobot's evaluation, its
# HIL-SERL learner, its DAgger rollouts and its ports of RLDS datasets.
_ROLES = {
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
_CHUNK = 1000  # files in a folder
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA, _VIDEO = f"data/{_FILE}.parquet", f"videos/{{video_key}}/{_FILE}.mp4"
_QUANTILES = (1, 10, 50, 90, 99)
_PIXELS_SAMPLED = 2000  # of each episode, for the statistics


def _column_name(name: str, is_camera: bool) -> str:
    return f"observation.{'images.' * is_camera}{name.replace('/', '_')}"


def _library(module: str) -> Any:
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
    roles, ours = dict(_ROLES), folder / _METADATA
    if _ROLES[table.SOURCE][0] in columns and _ROLES[table.TRUNCATED][0] not in columns:
        roles[table.TERMINATED] = _ROLES[table.DONE]  # an export in our format 1
    return table.Dataset(
        columns,
        _Reader(folder, info).episodes,
        roles,
        _observed,
        float(info["fps"]),
        table.Metadata.loads(ours.read_text("utf-8-sig")) if ours.exists() else None,
        is_lerobot=True,
    )


def _observed(name: str) -> list[str]:
    return [_column_name(name, False), _column_name(name, True), *[_STATE] * (name == "joints")]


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


class _EpisodeFiles(NamedTuple):
    """Where an episode is stored. Each video is a file and the episode's start time in it."""

    number: int
    length: int
    data: str
    videos: Mapping[str, tuple[str, float]]


class _Reader:
    def __init__(self, folder: Path, info: Mapping[str, Any]) -> None:
        self._folder, self._info, self._parquet = folder, info, _library("pyarrow.parquet")
        self._fps = float(info["fps"])

    def episodes(self, wanted: Mapping[str, FrameTransform | None]) -> Iterator[table.Rows]:
        features, last = self._info["features"], self._final_observations(wanted)
        self._refuse_depth(wanted)
        videos = [name for name in wanted if features[name]["dtype"] == "video"]
        is_v2 = self._info["codebase_version"].startswith("v2.")
        for episode in self._list_v2(videos) if is_v2 else self._list_v3(videos):
            rows, found = self._rows(episode, [n for n in wanted if n not in videos]), {}
            for name, transform in wanted.items():
                if transform and name in videos:
                    found[name] = self._video(name, episode, transform)
                else:
                    found[name] = _values(rows[name].to_pylist(), transform)
                if name in (final := last.get(episode.number, {})):
                    found[name] = np.concatenate([found[name], _values([final[name]], transform)])
            yield found

    def _refuse_depth(self, wanted: Mapping[str, FrameTransform | None]) -> None:
        for name in wanted:
            details = self._info["features"][name].get("info") or {}
            if details.get("is_depth_map") or details.get("video.is_depth_map"):
                cause = f"The field '{name}' is a depth map, which cannot be imported"
                raise InputError(cause, "Leave that camera out, or choose another with --field")

    def _final_observations(
        self, wanted: Mapping[str, FrameTransform | None]
    ) -> dict[int, dict[str, Any]]:
        if not (path := self._folder / _FINAL_OBSERVATIONS).exists():
            return {}
        kept = [n for n in self._parquet.read_schema(path).names if n in wanted]
        return dict(enumerate(self._parquet.read_table(path, columns=kept).to_pylist()))

    def _list_v2(self, videos: list[str]) -> Iterator[_EpisodeFiles]:
        lines = (self._folder / "meta/episodes.jsonl").read_text("utf-8-sig").split("\n")
        for entry in map(json.loads, filter(str.strip, lines)):
            number = entry["episode_index"]
            place = {"episode_index": number, "episode_chunk": number // self._info["chunks_size"]}
            files = {n: (self._info["video_path"].format(video_key=n, **place), 0) for n in videos}
            yield _EpisodeFiles(
                number, entry["length"], self._info["data_path"].format(**place), files
            )

    def _list_v3(self, videos: list[str]) -> Iterator[_EpisodeFiles]:
        def path(template: str, entry: Mapping[str, Any], prefix: str, key: str = "") -> str:
            place = {part: entry[f"{prefix}/{part}"] for part in ("chunk_index", "file_index")}
            return str(self._info[template].format(video_key=key, **place))

        if not (listings := sorted((self._folder / "meta/episodes").glob("*/*.parquet"))):
            raise ValueError("meta/episodes lists no episodes")
        for listing in listings:
            names = self._parquet.read_schema(listing).names
            kept = [name for name in names if not name.startswith("stats/")]
            for entry in self._parquet.read_table(listing, columns=kept).to_pylist():
                files = {}
                for name in videos:
                    file = path("video_path", entry, f"videos/{name}", name)
                    files[name] = file, entry[f"videos/{name}/from_timestamp"]
                data = path("data_path", entry, "data")
                yield _EpisodeFiles(entry["episode_index"], entry["length"], data, files)

    def _rows(self, episode: _EpisodeFiles, names: list[str]) -> Any:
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

    def _video(self, name: str, episode: _EpisodeFiles, transform: FrameTransform) -> Array:
        (file, start), frames = episode.videos[name], list[Array]()
        with _library("av").open(str((self._folder / file).absolute())) as container:
            stream = container.streams.video[0]
            container.seek(int(start / stream.time_base), stream=stream)
            for frame in container.decode(stream):
                if frame.time > start - 0.5 / self._fps:
                    frames.append(transform.apply(frame.to_image()))
                if len(frames) == episode.length:
                    return np.array(frames)
        raise ValueError(f"{file} ends within episode {episode.number}")


def _values(rows: list[Any], transform: FrameTransform | None) -> Array:
    if transform is None:
        return np.array(rows, float).reshape(len(rows), -1)
    return np.array([transform.apply(PIL.Image.open(io.BytesIO(row["bytes"]))) for row in rows])


def write_lerobot(folder: Path, spec: Spec, episodes: Iterable[Episode], task: str) -> None:
    """Write one data file, and one video for each camera, for every episode.

    A LeRobot row holds an observation and the action taken from it. An episode's final observation
    has no row, so those go into an extra file.
    """
    rate = Fraction(1 / spec.period).limit_denominator(1000)
    listing, samples, first = [], dict[str, list[Array]](), 0
    final_observations, end_reasons = [], []
    for number, episode in enumerate(episodes):
        final_observations.append(_observation_row(spec, episode[-1]))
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
            name, frames = _column_name(camera, True), _stacked(episode[:-1], camera)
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
    _save(folder / _FINAL_OBSERVATIONS, _library("pyarrow").Table.from_pylist(final_observations))
    (folder / _METADATA).write_text(table.Metadata(spec, end_reasons).dumps())


def _stacked(steps: Episode, name: str) -> Array:
    return np.array([step.observation[name] for step in steps])


def _observation_row(spec: Spec, step: Step) -> dict[str, Any]:
    row = {name: values[0].tolist() for name, values in _state_columns(spec, [step]).items()}
    for name in spec.cameras:
        as_image(step.observation[name]).save(file := io.BytesIO(), "PNG")
        row[_column_name(name, True)] = {"bytes": file.getvalue()}
    return row


def _state_columns(spec: Spec, steps: Episode) -> dict[str, Array]:
    columns = {_column_name(name, False): _stacked(steps, name) for name in _vectors(spec)}
    if columns:  # LeRobot's policies read only observation.state
        columns.setdefault(_STATE, np.concatenate(list(columns.values()), 1).astype(np.float32))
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
    columns = _state_columns(spec, episode[:-1])
    columns |= {_ROLES[role][0]: values for role, values in outcomes.items()}
    # LeRobot counts a success in any row, and robolearn only in the last.
    columns["next.success"] = (outcomes[table.SUCCESS] > 0) & bool(episode[-1].success)
    columns |= {"timestamp": (frames / rate).astype(np.float32), "frame_index": frames}
    columns |= {"episode_index": 0 * frames + number, "index": first + frames}
    columns["task_index"] = 0 * frames
    return {name: values.reshape(len(frames), -1) for name, values in columns.items()}


def _write_table(path: Path, columns: Mapping[str, Array]) -> None:
    arrow = _library("pyarrow")
    arrays = {
        name: values[:, 0]
        if values.shape[1] == 1
        else arrow.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        for name, values in columns.items()
    }
    _save(path, arrow.table(arrays))


def _save(path: Path, rows: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    _library("pyarrow.parquet").write_table(rows, path)


def _pixel_format(height: int, width: int) -> str:
    return "yuv444p" if height % 2 or width % 2 else "yuv420p"


def _write_video(path: Path, frames: Array, rate: Fraction) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    av = _library("av")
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
    arrow, frames = _library("pyarrow"), len(columns["index"])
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
    features |= {
        _column_name(name, True): _video_feature(image, fps) for name, image in spec.cameras.items()
    }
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
    names, state = {_ROLES[table.ACTION][0]: action_names(spec)}, list[str]()
    for name in _vectors(spec):
        space = spec.observations[name]
        assert not isinstance(space, Image)
        if space.names:
            names[_column_name(name, False)] = list(space.names)
        state += [f"{name}.{part}" for part in space.names or range(space.shape[0])]
    return names if "state" in spec.observations else names | {_STATE: state}


def _video_feature(image: Image, fps: float) -> dict[str, Any]:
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
