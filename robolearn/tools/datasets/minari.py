"""Reads and writes Minari datasets, using Minari's own storage classes."""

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
from robolearn.robot.gym_spaces import observation_parts
from robolearn.telemetry.plots import as_image
from robolearn.tools.datasets import table
from robolearn.tools.datasets.resample import FrameTransform

METADATA = "data/metadata.json"
_METADATA_KEY = "robolearn_spec"
_OBSERVATIONS, _ACTIONS, _INFOS = "observations", "actions", "infos"
_IN_INFOS = (table.SOURCE, table.SUCCESS, table.PARTIAL, table.SKIPPED)
_ROLES = {role: [f"{_INFOS}.{role}"] for role in _IN_INFOS} | {
    table.ACTION: [_ACTIONS],
    table.REWARD: ["rewards"],
    table.TERMINATED: ["terminations"],
    table.TRUNCATED: ["truncations"],
    table.SUCCESS: ["infos.success", "infos.is_success", "infos.succeed", "infos.next.success"],
    table.INTERVENED: ["infos.is_intervention", "infos.intervene_flag"],
    table.HUMAN_ACTION: [
        "infos.intervene_action",
        "infos.teleop_action",
        "infos.action_intervention",
    ],
}


def _library(module: str = "minari") -> Any:
    plugins.extra("h5py", "minari", "A Minari dataset")
    return plugins.extra(module, "minari", "A Minari dataset", "minari")


def open_minari(folder: Path) -> table.Dataset:
    # Use the storage class, because the dataset class may create the environment that it names.
    described = json.loads((folder / METADATA).read_text("utf-8-sig"))
    if not {"observation_space", "action_space"} <= described.keys():
        raise ValueError("its metadata.json does not give the spaces")
    storage = _library("minari.dataset.minari_storage").MinariStorage.read(folder / "data")
    stored = described.get(_METADATA_KEY)
    metadata = None if stored is None else table.Metadata.loads(stored)
    declared = dict(_leaves(_OBSERVATIONS, storage.observation_space))
    declared |= _leaves(_ACTIONS, storage.action_space)
    cameras = {
        f"{name}{part.name.removeprefix('observation')}": (name, part)
        for name, space in declared.items()
        if isinstance(space, spaces.Box) and not metadata
        for part in observation_parts(space)
        if isinstance(part.space, Image)
    }

    def arrays(episode: Mapping[str, Any]) -> table.Rows:
        found = {name: np.asarray(values) for name, values in _leaves("", episode)}
        return {name: v for name, v in found.items() if v.ndim and v.dtype.kind in "biuf"}

    def episodes(wanted: Mapping[str, FrameTransform | None]) -> Iterator[table.Rows]:
        for episode in storage.get_episodes(range(storage.total_episodes)):
            found, steps, rows = arrays(episode), len(episode["rewards"]), {}
            for name, transform in wanted.items():
                if name in cameras:  # as the robot would take them from that environment
                    leaf, part = cameras[name]
                    values = np.array(list(map(part.take, found[leaf])))
                    if part.scale:
                        part.scale.end_episode()
                else:  # discrete values count from 0, and the first info belongs to the reset
                    values = found[name] - getattr(declared.get(name), "start", 0)
                    values = values[-steps:] if name.startswith(_INFOS) else values
                rows[name] = _values(values, transform)
            yield rows

    columns = {
        name: _column(values, declared.get(name))
        for name, values in arrays(next(iter(storage.get_episodes([0])))).items()
    }
    columns |= {name: table.Column(part.space.shape) for name, (_, part) in cameras.items()}
    if metadata:
        ours = {
            f"{_OBSERVATIONS}.{name}": space for name, space in metadata.spec.observations.items()
        }
        for name, space in (ours | {_ACTIONS: metadata.spec.action}).items():
            columns[name] = table.Column(space.shape, getattr(space, "names", ()))
    rate = 1 / metadata.spec.period if metadata else None
    return table.Dataset(columns, episodes, _ROLES, _observed, rate, metadata)


def _observed(name: str) -> list[str]:
    suffixes = f".{name}", name.removeprefix("observation"), ""
    return [_OBSERVATIONS + suffix for suffix in suffixes]


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | tuple | spaces.Tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}.{key}".lstrip("."), part)
    else:
        yield name, value


def _column(rows: Array, space: spaces.Space[Any] | None) -> table.Column:
    bounds = (space.low.ravel(), space.high.ravel()) if isinstance(space, spaces.Box) else None
    is_image = rows.ndim > 2 and rows.dtype == np.uint8
    return table.Column(rows.shape[1:] if is_image else (rows[0].size,), bounds=bounds)


def _values(rows: Array, transform: FrameTransform | None) -> Array:
    if transform is None:
        return rows.reshape(len(rows), -1).astype(float)
    return np.array([transform.apply(as_image(np.atleast_3d(frame))) for frame in rows])


def write_minari(folder: Path, spec: Spec, episodes: Iterable[Episode], name: str) -> None:
    minari, buffers = _library(), _library("minari.data_collector.episode_buffer")
    folder.mkdir()
    observation_space = spaces.Dict(
        {key: _space(space) for key, space in spec.observations.items()}
    )
    storage = _library("minari.dataset.minari_storage").MinariStorage.new(
        folder / "data", observation_space, _space(spec.action), jpeg_encoding=False
    )
    end_reasons = []
    for episode in episodes:
        outcomes = table.outcomes(episode)
        end_reasons.append(episode[-1].end_reason)
        buffer = buffers.EpisodeBuffer(
            observations={
                key: [step.observation[key] for step in episode] for key in observation_space
            },
            actions=outcomes[table.ACTION],
            rewards=outcomes[table.REWARD],
            terminations=outcomes[table.TERMINATED],
            truncations=outcomes[table.TRUNCATED],
            infos={role: np.append(table.UNKNOWN, outcomes[role]) for role in _IN_INFOS},
        )
        storage.update_episodes([buffer])
    described = {"dataset_id": name, "minari_version": minari.__version__}
    storage.update_metadata(described | {_METADATA_KEY: table.Metadata(spec, end_reasons).dumps()})


def _space(space: Space) -> spaces.Space[Any]:
    if isinstance(space, Image):
        return spaces.Box(0, 255, space.shape, np.uint8)
    if isinstance(space, Box):
        return spaces.Box(np.array(space.low, np.float32), np.array(space.high, np.float32))
    return spaces.MultiDiscrete(list(space.counts))
