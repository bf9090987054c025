"""Minari datasets, through Minari's own storage."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from robolearn.core import plugins
from robolearn.core.spec import Array, Box, Image, Space, Spec
from robolearn.data.episodes import Episode
from robolearn.datasets import table
from robolearn.datasets.frames import sized
from robolearn.telemetry.pictures import as_image

METADATA = "data/metadata.json"
_OUR_SPEC, _SEEN = "robolearn_spec", "observations"
_ROLES = {
    table.ACTION: "actions",
    table.REWARD: "rewards",
    table.TERMINATED: "terminations",
    table.SOURCE: "infos.source",
    table.SUCCESS: "infos.success",
}


def _library(module: str = "minari") -> Any:
    plugins.extra("h5py", "minari", "A Minari dataset")
    return plugins.extra(module, "minari", "A Minari dataset", "minari")


def open_minari(folder: Path) -> table.Dataset:
    # Its storage, and not its dataset class, which may make the environment that the file names.
    described = json.loads((folder / METADATA).read_text("utf-8-sig"))
    if not {"observation_space", "action_space"} <= described.keys():
        raise ValueError("its metadata.json does not give the spaces")
    storage = _library("minari.dataset.minari_storage").MinariStorage.read(folder / "data")

    def episodes(wanted: Mapping[str, Image | None]) -> Iterator[dict[str, Array]]:
        for episode in storage.get_episodes(range(storage.total_episodes)):
            found, steps = dict(_leaves("", episode)), len(episode["rewards"])
            for name in found:
                if name.startswith("infos."):  # the first is the reset's
                    found[name] = found[name][-steps:]
            yield {name: _values(found[name], size) for name, size in wanted.items()}

    first = dict(_leaves("", next(iter(storage.get_episodes([0])))))
    columns = {name: table.Column(values.shape[1:] or (1,)) for name, values in first.items()}
    spec = table.spec_in(described[_OUR_SPEC]) if _OUR_SPEC in described else None
    rate = 1 / spec.period if spec else None
    return table.Dataset(
        columns, episodes, _ROLES, lambda name: [f"{_SEEN}.{name}", _SEEN], True, rate, spec
    )


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(value, Mapping | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}.{key}".lstrip("."), part)
    elif (array := np.asarray(value)).ndim and array.dtype.kind in "biuf":
        yield name, array


def _values(rows: Array, size: Image | None) -> Array:
    if size is None:
        return rows.reshape(len(rows), -1).astype(float)
    return np.array([sized(as_image(np.atleast_3d(frame)), size) for frame in rows])


def write_minari(folder: Path, spec: Spec, episodes: Iterable[Episode], name: str) -> None:
    minari, buffers = _library(), _library("minari.data_collector.episode_buffer")
    folder.mkdir()
    seen = spaces.Dict({key: _space(space) for key, space in spec.observations.items()})
    storage = _library("minari.dataset.minari_storage").MinariStorage.new(
        folder / "data", seen, _space(spec.action), jpeg_encoding=False
    )
    described = {"dataset_id": name, "minari_version": minari.__version__}
    storage.update_metadata(described | {_OUR_SPEC: table.note_of(spec)})
    for episode in episodes:
        outcomes = table.outcomes(episode)
        ended = outcomes[table.TERMINATED]
        buffer = buffers.EpisodeBuffer(
            observations={key: [step.observation[key] for step in episode] for key in seen},
            actions=outcomes[table.ACTION],
            rewards=outcomes[table.REWARD],
            terminations=ended,
            truncations=np.append(np.zeros(len(ended) - 1, bool), not ended[-1]),
            infos={
                role: np.append(table.UNKNOWN, outcomes[role])
                for role in (table.SOURCE, table.SUCCESS)
            },
        )
        storage.update_episodes([buffer])


def _space(space: Space) -> spaces.Space[Any]:
    if isinstance(space, Image):
        return spaces.Box(0, 255, space.shape, np.uint8)
    if isinstance(space, Box):
        return spaces.Box(np.array(space.low, np.float32), np.array(space.high, np.float32))
    return spaces.MultiDiscrete(list(space.counts))
