"""A topology for Ray, cut into parts. Each part is a topology of its own, for one node."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from robolearn.cluster.topology import Topology
from robolearn.core.errors import InputError
from robolearn.core.settings import Count, Settings, Weight
from robolearn.data.run import Run

_RAYS_CHOICE = (
    *("machine", "run", "server", "listen", "learner", "relay", "weights_from"),
    *("keys", "insecure", "team_size", "team_rank", "team_folder"),
)
_SEEDS_APART = 1000  # so that no two robots of a fleet share one


class RaySettings(Settings):
    address: str = "local"
    """local starts a cluster here. auto finds one that this machine is in. Or give HOST:PORT."""


class Placement(Settings):
    replicas: Count = 1
    """How many of this table to run."""
    resources: dict[str, Weight] = Field({})
    """What each needs of its node: CPU, GPU, or a name that you gave to `ray start`."""


@dataclass(frozen=True)
class Part:
    """A learner, or a station: one table's robots with their policy server."""

    name: str
    run: Run
    shard: int
    tables: Mapping[str, Any]
    resources: Mapping[str, float]

    @property
    def is_learner(self) -> bool:
        return "learn" in self.tables


def lay_out(topology: Topology) -> tuple[RaySettings, list[Part]]:
    """Stations are dealt to the learners in turn. The first learner keeps the run itself."""
    run, tables = topology.run, topology.tables
    for role, services in tables.items():
        for key in (key for values in services for key in _RAYS_CHOICE if key in values):
            raise topology.fault(role, f"On Ray, '{key}' is chosen for you", "Leave it out")
        if role != "robot" and len(services) > 1:
            raise topology.fault(role, "There are two of these", "Keep one; see `replicas`")
    if not tables["robot"]:
        raise topology.fault("ray", "There is no robot to place", "Add a [[robot]] table")
    ray, serve, learn = (next(iter(tables[role]), {}) for role in ("ray", "serve", "learn"))
    topology.check("serve", serve)
    learners = _learners(topology, learn)
    stations: list[Part] = []
    for table in tables["robot"]:
        placement, robot = _split(topology, "robot", table)
        for _ in range(placement.replicas):
            index = len(stations)
            own = {"robot": _reseeded(robot, index), "serve": _reseeded(serve, index)}
            place, shard = Run(run.path / "stations" / str(index + 1)), index % len(learners)
            stations.append(Part(f"station {index + 1}", place, shard, own, _needs(placement)))
    if len(stations) < len(learners):
        cause = f"{len(learners)} learners would share {len(stations)} servers"
        raise topology.fault("learn", cause, "Lower `replicas` here, or raise it under [[robot]]")
    with topology.reading("ray"):
        return RaySettings.parse(ray), learners + stations


def _learners(topology: Topology, table: Mapping[str, Any]) -> list[Part]:
    run, (placement, learn) = topology.run, _split(topology, "learn", table)
    count, shards = placement.replicas, run.path / "shards"
    if run.has_data and (before := 1 + len(list(shards.glob("*")))) != count:
        raise InputError(
            f"The experience of {run} is divided among {before} learners, not {count}",
            f"Set `replicas = {before}` under [learn], or start a new run",
        )
    needs = {"GPU": 1.0} if str(learn.get("device")).lower() == "cuda" else {}
    team = {"team_size": count, "team_folder": str(run.live / "team"), "insecure": True}
    parts = []
    for rank in range(count):
        own = {"learn": _reseeded(learn, rank) | (team | {"team_rank": rank} if count > 1 else {})}
        for evaluator in topology.tables["eval"] * (rank == 0):
            topology.check("eval", evaluator)
            own["eval"] = evaluator
        place = Run(shards / str(rank + 1)) if rank else run
        parts.append(Part(f"learner {rank + 1}", place, rank, own, needs | _needs(placement)))
    return parts


def _split(
    topology: Topology, role: str, table: Mapping[str, Any]
) -> tuple[Placement, dict[str, Any]]:
    topology.check(role, values := Placement.others(table))
    with topology.reading(role):
        return Placement.parse(Placement.pick(table)), values


def _needs(placement: Placement) -> dict[str, float]:
    given = placement.resources.items()
    return {name.upper() if name.upper() in ("CPU", "GPU") else name: n for name, n in given}


def _reseeded(values: Mapping[str, Any], index: int) -> dict[str, Any]:
    seeded = {"seed": int(values["seed"]) + _SEEDS_APART * index} if "seed" in values else {}
    return {**values, **seeded}
