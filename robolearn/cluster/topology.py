"""The plan behind `robolearn up`: this machine's part of a topology file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from robolearn.cluster.supervisor import Plan
from robolearn.core.errors import InputError
from robolearn.core.plugins import suggestion
from robolearn.core.settings import Settings, read_toml
from robolearn.data.run import Run
from robolearn.learn.settings import LearnSettings, validated
from robolearn.robot.settings import RobotSettings
from robolearn.serve.settings import ServeSettings

_MODELS: dict[str, type[Settings]] = {
    "robot": RobotSettings,
    "serve": ServeSettings,
    "learn": LearnSettings,
}
_SHAPE = 'Give `run = "DIRECTORY"`, then tables named [robot] or [[robot]], [serve] and [learn]'


def read_topology(path: Path, machine: str) -> tuple[Run, Plan]:
    """Check every service in the file, and return those with no `machine` or with this one."""
    tables = read_toml(path)
    run = tables.pop("run", None)
    if not isinstance(run, str) or not run:
        raise InputError(f"{path} names no run directory", _SHAPE)
    here: dict[str, list[dict[str, Any]]] = {role: [] for role in _MODELS}
    machines = set()
    for role, table in tables.items():
        services = table if isinstance(table, list) else [table]
        if role not in _MODELS or not all(isinstance(service, dict) for service in services):
            raise InputError(f"{path} has a stray '{role}'{suggestion(role, _MODELS)}", _SHAPE)
        for values in services:
            machines.add(place := str(values.pop("machine", machine)).lower())
            is_here = place == machine.lower()
            try:
                _check(role, values, is_here)
            except InputError as error:
                raise InputError(f"{path}, [{role}]: {error.cause}", error.remedy) from error
            if is_here:
                here[role].append(values)
    if not any(here.values()):
        raise InputError(
            f"{path} has nothing for the machine '{machine}'",
            f"Pass --machine with one of: {', '.join(sorted(machines))}" if machines else _SHAPE,
        )
    if len(here["serve"]) > 1 or len(here["learn"]) > 1:
        raise InputError(f"{path} puts two servers or learners on one machine", "Keep one of each")
    serve, learn = (next(iter(here[role]), None) for role in ("serve", "learn"))
    return Run(run), Plan(here["robot"], serve, learn)


def _check(role: str, values: dict[str, Any], is_here: bool) -> None:
    if role != "learn":
        _MODELS[role].parse(values)
    elif is_here:  # elsewhere there may be no torch to ask the algorithm about its settings
        validated(LearnSettings, values)
