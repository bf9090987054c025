from __future__ import annotations

import json
import logging
import math
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from robolearn.cli.flags import Parser, Values
from robolearn.cli.output import table
from robolearn.core.files import output_path
from robolearn.learn.settings import ComputeSettings
from robolearn.telemetry.plots import draw_curves
from robolearn.tools.bench.settings import LatencyBench, SkillBench, UpdateBench

log = logging.getLogger(__name__)

Figures = dict[str, Any]


def _update(values: Values) -> Figures:
    from robolearn.tools.bench.update import measure

    return measure(UpdateBench.parse(UpdateBench.pick(values)), UpdateBench.others(values))


def _latency(values: Values) -> Figures:
    from robolearn.tools.bench.latency import measure

    settings = LatencyBench.parse(LatencyBench.pick(values))
    return measure(settings, {key: value for key, value in values.items() if key != "seconds"})


def _skill(values: Values) -> Figures:
    from robolearn.tools.bench.skill import train_to_skill

    settings = SkillBench.parse(SkillBench.pick(values))
    picture = Path(settings.picture) if settings.picture else None
    if picture:
        output_path(picture, ".png")
    shared = {
        key: value for key, value in values.items() if key not in ("goal", "seeds", "picture")
    }
    shared |= {"robot": settings.robot, "seconds": settings.seconds}
    trials = {}
    for seed in settings.seeds:
        log.info("seed %d: training for up to %g s", seed, settings.seconds)
        trials[f"seed {seed}"] = train_to_skill(shared | {"seed": seed}, settings.goal)
    if picture:
        title = f"{settings.robot.rpartition(':')[2]}: each episode's return, and the mean of ten"
        draw_curves(picture, title, {name: t.episodes for name, t in trials.items()}, settings.goal)
    median = statistics.median(t.figures["seconds_to_skill"] or math.inf for t in trials.values())
    summary = {"median_seconds_to_skill": median if median < math.inf else None}
    return summary | {name: trial.figures for name, trial in trials.items()}


_BENCHMARKS: dict[str, tuple[type[ComputeSettings], Callable[[Values], Figures], str]] = {
    "update": (UpdateBench, _update, "Updates a second, on three stacked 160x90 frames"),
    "latency": (LatencyBench, _latency, "From observation to action, beside a bare echo"),
    "skill": (SkillBench, _skill, "Seconds until ten episodes in a row average a goal"),
}


def bench_command(parser: Parser, arguments: list[str]) -> None:
    about = " ".join(f"{name}: {text}." for name, (*_, text) in _BENCHMARKS.items())
    parser.add_argument("what", choices=_BENCHMARKS, metavar="|".join(_BENCHMARKS), help=about)
    model, measure, about = _BENCHMARKS[what := parser.parse_args(arguments[:1]).what]
    parser = Parser(f"bench {what}", about)
    parser.add_json()
    parsed, values = parser.parse_with_algorithm(model, arguments[1:])
    figures = measure(values)
    if parsed.json:
        print(json.dumps(figures))
    else:
        print(table((_plain(name), _plain(value)) for name, value in figures.items()))


def _plain(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{_plain(name)} {_plain(each)}" for name, each in value.items())
    return "-" if value is None else str(value).replace("_", " ")
