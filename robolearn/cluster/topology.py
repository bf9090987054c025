"""The plan behind `robolearn up`: a topology file, and this machine's part of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from robolearn.cluster.supervisor import Plan
from robolearn.core.errors import InputError
from robolearn.core.plugins import suggestion
from robolearn.core.settings import Settings
from robolearn.data.run import Run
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


class Topology:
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
                raise self.fault(role, "There are two of these on one machine", "Keep one")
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
            raise self.fault(role, error.cause, error.remedy) from error

    def fault(self, role: str, cause: str, remedy: str) -> InputError:
        return InputError(f"{self.name}, [{role}]: {cause}", remedy)
