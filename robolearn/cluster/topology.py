"""`robolearn up`: reads a topology file, and plans what runs on this machine or on each node."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import Field

from robolearn.cluster.local import LocalBackend, Plan
from robolearn.cluster.ray_actor import Part
from robolearn.cluster.ray_backend import RayBackend
from robolearn.cluster.ray_cluster import RaySettings, connected
from robolearn.cluster.supervisor import Backend
from robolearn.core.errors import InputError
from robolearn.core.plugins import suggestion
from robolearn.core.settings import Count, Settings, Weight
from robolearn.data.run import ROLES, Run
from robolearn.learn.settings import LearnSettings, validated
from robolearn.robot.settings import EvalSettings, RobotSettings
from robolearn.serve.settings import ServeSettings

_MODELS: dict[str, type[Settings]] = {
    "robot": RobotSettings,
    "serve": ServeSettings,
    "eval": EvalSettings,
}
_SERVICES = ("robot", "serve", "learn", "eval")
_SHAPE = 'Give `run = "DIRECTORY"`, then tables named [robot] or [[robot]], [serve] and [learn]'
_CHOSEN_ON_RAY = (
    *("machine", "run", "server", "listen", "learner", "relay", "weights_from"),
    *("keys", "insecure", "team_size", "team_rank", "team_folder"),
)
_SEEDS_APART = 1000  # so that no two robots of a fleet share one


class Placement(Settings):
    """The keys that a [[robot]] or [learn] table has only on Ray."""

    replicas: Count = 1
    """How many of this table to run."""
    resources: dict[str, Weight] = Field({})
    """What each needs of its node: CPU, GPU, or a name that you gave to `ray start`."""


class Topology:
    """The tables of a topology file, by role."""

    def __init__(self, name: str, content: Mapping[str, Any]) -> None:
        self.name, run = name, content.get("run")
        if not isinstance(run, str) or not run:
            raise InputError(f"{name} names no run directory", _SHAPE)
        self.run = Run(run)
        self.tables: dict[str, list[dict[str, Any]]] = {role: [] for role in (*_SERVICES, "ray")}
        for role in content.keys() - {"run"}:
            tables = content[role] if isinstance(content[role], list) else [content[role]]
            if role not in self.tables or not all(isinstance(table, dict) for table in tables):
                cause = f"{name} has a stray '{role}'{suggestion(role, self.tables)}"
                raise InputError(cause, _SHAPE)
            self.tables[role] = tables

    def plan(self, machine: str) -> Plan:
        """Check every service, and return those with no `machine` or with this one."""
        here: dict[str, list[dict[str, Any]]] = {role: [] for role in _SERVICES}
        machines = set()
        services = [(role, table) for role in _SERVICES for table in self.tables[role]]
        for role, table in services:
            values = dict(table)
            machines.add(place := str(values.pop("machine", machine)).lower())
            is_here = place == machine.lower()
            if is_here or role != "learn":  # checking a learner may take torch
                self.check(role, values)
            if is_here:
                here[role].append(values)
        if not any(here.values()):
            raise InputError(
                f"{self.name} has nothing for the machine '{machine}'",
                f"Pass --machine with one of: {', '.join(sorted(machines))}"
                if machines
                else _SHAPE,
            )
        for role in _SERVICES[1:]:
            if len(here[role]) > 1:
                raise self.error(role, "There are two of these on one machine", "Keep one")
        serve, learn, evaluator = (next(iter(here[role]), None) for role in _SERVICES[1:])
        if evaluator is not None:
            evaluator = {"pace": "lockstep"} | evaluator | {"follow": True}
        return Plan(here["robot"], serve, learn, evaluator)

    def check(self, role: str, values: Mapping[str, Any]) -> None:
        with self.reading(role):
            if role == "learn":
                validated(LearnSettings, values)
            else:
                _MODELS[role].parse(values)

    @contextmanager
    def reading(self, role: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self.error(role, error.cause, error.remedy) from error

    def error(self, role: str, cause: str, remedy: str) -> InputError:
        return InputError(f"{self.name}, [{role}]: {cause}", remedy)


@contextmanager
def open_backend(topology: Topology, machine: str) -> Iterator[Backend]:
    """Claim the topology's run, and yield the backend for its supervisor."""
    run = topology.run
    if topology.tables["ray"]:
        settings, parts = lay_out(topology)
        run.check_free(*ROLES)
        with connected(settings.address) as ray:
            backend = RayBackend(ray, run, parts)
            with run.claim("serve"):  # the first learner's node claims "train"
                yield backend
    else:
        plan = topology.plan(machine)
        run.check_free("train", *(role for role in ROLES[1:] if getattr(plan, role) is not None))
        with run.claim("train"):
            yield LocalBackend(run, plan)


def lay_out(topology: Topology) -> tuple[RaySettings, list[Part]]:
    """Divide a topology into parts for Ray, assigning stations to the learners in turn."""
    run, tables = topology.run, topology.tables
    for role, services in tables.items():
        for key in (key for values in services for key in _CHOSEN_ON_RAY if key in values):
            raise topology.error(role, f"On Ray, '{key}' is chosen for you", "Leave it out")
        if role != "robot" and len(services) > 1:
            raise topology.error(role, "There are two of these", "Keep one; see `replicas`")
    if not tables["robot"]:
        raise topology.error("ray", "There is no robot to place", "Add a [[robot]] table")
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
        raise topology.error("learn", cause, "Lower `replicas` here, or raise it under [[robot]]")
    with topology.reading("ray"):
        return RaySettings.parse(ray), learners + stations


def _learners(topology: Topology, table: Mapping[str, Any]) -> list[Part]:
    """Return the learners. The first keeps its shard in the run, and the others in `shards/`."""
    run, (placement, learn) = topology.run, _split(topology, "learn", table)
    count, shards = placement.replicas, run.path / "shards"
    if run.has_data and (before := 1 + len(list(shards.glob("*")))) != count:
        raise InputError(
            f"The experience of {run} is divided among {before} learners, not {count}",
            f"Set `replicas = {before}` under [learn], or start a new run",
        )
    needs = {"GPU": 1.0} if str(learn.get("device")).lower() == "cuda" else {}
    group = {"team_size": count, "team_folder": str(run.live / "ranks"), "insecure": True}
    parts = []
    for rank in range(count):
        own = {"learn": _reseeded(learn, rank) | (group | {"team_rank": rank} if count > 1 else {})}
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
        return Placement.parse_own(table), values


def _needs(placement: Placement) -> dict[str, float]:
    given = placement.resources.items()
    return {name.upper() if name.upper() in ("CPU", "GPU") else name: n for name, n in given}


def _reseeded(values: Mapping[str, Any], index: int) -> dict[str, Any]:
    seeded = {"seed": int(values["seed"]) + _SEEDS_APART * index} if "seed" in values else {}
    return {**values, **seeded}
