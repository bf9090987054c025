"""The result of one check, as `check` and `doctor` print it."""

from __future__ import annotations

from typing import Literal, NamedTuple

from robolearn.core.errors import RobolearnError


class Finding(NamedTuple):
    level: Literal["ok", "note", "wrong"]
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.level:7}{self.text}" + (f"\n{'':7}{self.remedy}" if self.remedy else "")


def expect(holds: object, good: str, bad: str, remedy: str) -> Finding:
    return Finding("ok", good) if holds else Finding("wrong", bad, remedy)


def failure(error: RobolearnError) -> Finding:
    return Finding("wrong", error.cause, error.remedy)
