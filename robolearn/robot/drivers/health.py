"""Tells when a servo must not be driven on."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from robolearn.core.errors import Fault

MAX_LOAD = 0.6
_STALL_SECONDS, _STILL = 0.5, 1.0  # and degrees that it may creep meanwhile
_CONFIRMATIONS = 3  # readings in a row: a weak checksum lets one in 256 bad packets pass


class Vitals(NamedTuple):
    ticks: int
    load: float  # from 0 to 1
    temperature: float
    alarms: int


class Health:
    def __init__(
        self,
        names: Sequence[str],
        alarms: Mapping[int, str],
        max_load: float,
        max_temperature: float,
        may_stall: Sequence[str] = (),
    ) -> None:
        self._names, self._alarms, self._may_stall = names, alarms, may_stall
        self._max_load, self._max_temperature = max_load, max_temperature
        self.forget()

    def forget(self) -> None:
        self._bad = [0] * len(self._names)
        self._strained: dict[str, tuple[float, float]] = {}  # since when, and where

    def check(self, vitals: Sequence[Vitals], pose: Sequence[float], stuck: Sequence[bool]) -> None:
        """`stuck` says which joints are as far behind their goals as they may be."""
        now = time.monotonic()
        for index, (name, each) in enumerate(zip(self._names, vitals, strict=True)):
            is_bad = each.alarms or each.temperature >= self._max_temperature
            self._bad[index] = self._bad[index] + 1 if is_bad else 0
            if self._bad[index] >= _CONFIRMATIONS:
                raise self._fault(name, each)
            if name in self._may_stall or not (each.load >= self._max_load or stuck[index]):
                self._strained.pop(name, None)
                continue
            since, where = self._strained.setdefault(name, (now, pose[index]))
            if abs(pose[index] - where) > _STILL:
                self._strained[name] = now, pose[index]
            elif now - since > _STALL_SECONDS:
                raise Fault(
                    f"The joint {name} has stalled, at {each.load:.0%} load",
                    "Clear its way, or keep it from there with limits or a workspace",
                )

    def _fault(self, name: str, vitals: Vitals) -> Fault:
        if vitals.temperature >= self._max_temperature:
            remedy = "Support the arm, and switch its power off until it has cooled"
            return Fault(f"The joint {name} is overheated, at {vitals.temperature:g} °C", remedy)
        troubles = [text for mask, text in self._alarms.items() if vitals.alarms & mask]
        trouble = " and ".join(troubles) or f"reports the error {vitals.alarms:#04x}"
        return Fault(f"The joint {name} {trouble}", "Check its load and its power supply")
