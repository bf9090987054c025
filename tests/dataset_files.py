"""Writes small LeRobot and Minari datasets without robolearn's code, and imports them."""

import json
import shutil

import av
import numpy as np
import pyarrow
import pyarrow.parquet
from lerobot_side import JOINTS
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from stored_runs import write_run
from support import GOLDEN, make_step

from robolearn.data.episodes import read_episodes
from robolearn.data.run import Run

STATE = "observation.state"
POSITIONS = [f"{joint}.pos" for joint in JOINTS]
REST = np.array([0.0, -30, 10, 85, 0, 10])
LEROBOT = GOLDEN / "lerobot-3"
CALIBRATION = GOLDEN / "calibration-1.json"
SPANS = np.array([2504, 2276, 2208, 2162, 3640])  # of its joints but the gripper, in ticks
DEGREES = ("--assume-success", "--units", "degrees")

_V2 = "chunk-{episode_chunk:03d}/%sepisode_{episode_index:06d}"
_V3 = "chunk-{chunk_index:03d}/file-{file_index:03d}"


def recording(poses, goals=None, **more):
    """Return an episode of an arm. Keywords are columns: next_done is next.done."""
    poses = np.float32(poses)
    columns = {STATE: poses, "action": poses if goals is None else np.float32(goals)}
    return columns | {name.replace("next_", "next."): values for name, values in more.items()}


def turning(rows, speed=30.0, joint=0):
    """Return the poses, at 30 Hz, of an arm that turns one joint steadily."""
    return REST + np.outer(np.arange(rows) * speed / 30, np.eye(6)[joint])


def at_end(rows, value=True):
    return np.array([type(value)()] * (rows - 1) + [value])


def write(folder, episodes, version="v3.0", names=POSITIONS, **info):
    """Each episode maps names to arrays. Those of four dimensions become videos."""
    episodes = [{name: np.asarray(rows) for name, rows in each.items()} for each in episodes]
    features = {name: _feature(rows, names) for name, rows in episodes[0].items()}
    features.setdefault("timestamp", {"dtype": "float32", "shape": [1], "names": None})
    videos = [name for name in features if features[name]["dtype"] == "video"]
    tables = [_table(number, each, videos) for number, each in enumerate(episodes)]
    listing = [{"episode_index": n, "length": len(rows)} for n, rows in enumerate(tables)]
    (folder / "meta").mkdir(parents=True)
    if version.startswith("v2"):
        data, video = f"data/{_V2 % ''}.parquet", f"videos/{_V2 % '{video_key}/'}.mp4"
        for number, each in enumerate(episodes):
            place = {"episode_chunk": number // 2, "episode_index": number}
            _save(folder / data.format(**place), tables[number])
            for name in videos:
                _film(folder / video.format(video_key=name, **place), each[name])
        (folder / "meta/episodes.jsonl").write_text("".join(f"{json.dumps(e)}\n" for e in listing))
    else:
        data, video = f"data/{_V3}.parquet", f"videos/{{video_key}}/{_V3}.mp4"
        place, start = {"chunk_index": 0, "file_index": 0}, 0
        _save(folder / data.format(**place), pyarrow.concat_tables(tables))
        for name in videos:
            frames = np.concatenate([each[name] for each in episodes])
            _film(folder / video.format(video_key=name, **place), frames)
        for entry in listing:
            for prefix in ("data", *(f"videos/{name}" for name in videos)):
                entry |= {f"{prefix}/{key}": value for key, value in place.items()}
            entry |= {f"videos/{name}/from_timestamp": start / 30 for name in videos}
            start += entry["length"]
        listed = folder / f"meta/episodes/{_V3.format(**place)}.parquet"
        _save(listed, pyarrow.Table.from_pylist(listing))
    usual = {"codebase_version": version, "robot_type": "so101_follower", "fps": 30}
    paths = {"chunks_size": 2, "data_path": data, "video_path": video}
    described = usual | paths | {"features": features} | info
    (folder / "meta/info.json").write_text(json.dumps(described, indent=4))
    return folder


def _feature(rows, names):
    shape = rows.shape[1:] or (1,)
    dtype = "video" if rows.ndim == 4 else str(rows.dtype)
    return {"dtype": dtype, "shape": shape, "names": names if shape == (len(names),) else None}


def _table(number, episode, videos):
    count = len(episode["action"])
    own = {"episode_index": np.full(count, number), "timestamp": np.arange(count) / 30}
    return pyarrow.table({n: v.tolist() for n, v in (own | episode).items() if n not in videos})


def _save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(rows, path)


def _film(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", 30, options={"qp": "0", "g": "2"})
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def imported(cli, tmp_path, spec, *flags, source=LEROBOT):
    """Import `source` for a robot with that spec. Return the episodes, or else the error text."""
    for earlier in (tmp_path / "like", tmp_path / "new"):
        shutil.rmtree(earlier, ignore_errors=True)
    like = write_run(tmp_path / "like", [make_step(spec)], spec=spec)
    code, _, error = cli("data", "import", source, tmp_path / "new", "--like", like, *flags)
    assert code in (0, 2) and (tmp_path / "new").exists() == (code == 0)
    assert not list(tmp_path.glob(".*"))
    return error if code else list(read_episodes(Run(tmp_path / "new")))


def outcome(step):
    applied = None if step.applied is None else step.applied.tolist()
    return step.index, applied, step.source, step.reward, step.terminated, step.success


def wandering(rows=40):
    """Return a servo's whole ticks from the low end of each range, and those in degrees."""
    ticks = SPANS // 2 + 300 + np.random.default_rng(0).integers(-9, 10, (rows, 5)).cumsum(0)
    return ticks, np.c_[(ticks - SPANS / 2) * 360 / 4095, np.full(rows, 20)]


def normalised(ticks):
    return recording(np.c_[200 * ticks / SPANS - 100, np.full(len(ticks), 20)])


def minari_set(folder, seen, action, *episodes):
    folder.mkdir()
    storage = MinariStorage.new(folder / "data", seen, action, jpeg_encoding=False)
    for episode in episodes:
        count = len(episode["actions"])
        usual = {"terminations": [False] * count, "truncations": at_end(count)}
        usual |= {"observations": np.zeros((count + 1, 1), "f4"), "rewards": -np.ones(count)}
        storage.update_episodes([EpisodeBuffer(**usual | episode)])
    return folder
