"""The commands that measure: `eval` for a policy, and `bench` for this machine."""

from __future__ import annotations

import json
import logging
import math
import statistics
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from robolearn.cli.console import hotkeys, table
from robolearn.cli.flags import Parser, Values
from robolearn.core.errors import SettingsError
from robolearn.core.files import output_path
from robolearn.core.process import Shutdown, settle
from robolearn.data.policy_store import REF_HELP, resolve
from robolearn.data.run import Run, with_recorded_robot
from robolearn.policy.loading import read_policy, with_recorded_networks
from robolearn.robot.settings import DriverSettings, EvalSettings
from robolearn.telemetry.plots import draw_curves
from robolearn.tools.bench import LatencyBench, SkillBench, UpdateBench
from robolearn.tools.evaluate import CONFIDENCE, Result, evaluate, follow

log = logging.getLogger(__name__)


def evaluate_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("ref", metavar="REF", help=REF_HELP)
    parser.add_json()
    parser.add_settings(EvalSettings)
    parsed = parser.parse_args(arguments)
    values = parser.values(parsed)
    if not parser.is_supervised:
        values = with_recorded_robot(parsed.ref, values, DriverSettings.model_fields)
        values = with_recorded_networks(parsed.ref, values)
    if "robot" not in values:
        resolve(parsed.ref)  # a wrong path is the likelier mistake
        raise SettingsError(
            f"{parsed.ref} does not say which robot it is for, as a run of `train` would",
            "Give --robot, or the --config that it was trained with",
        )
    settings = EvalSettings.parse(values)
    if settings.follow:
        follow(Run(parsed.ref).require(), settings, Shutdown().on_signals())
        return
    path = resolve(parsed.ref)
    saved = read_policy(path)
    settle()
    with hotkeys(), redirect_stdout(sys.stderr):  # what the robot's code prints is no result
        result = evaluate(saved, path, settings, Shutdown().on_signals())
    print(json.dumps(result) if parsed.json else _summary(result))


def _summary(result: Result) -> str:
    mean = f"{result['mean_return']:.1f}"
    if interval := result["confidence_interval"]:
        mean += f", from {interval[0]:.1f} to {interval[1]:.1f} with {CONFIDENCE:.0%} confidence"
    rows = {"returns": " ".join(f"{each:.1f}" for each in result["returns"]), "mean return": mean}
    if result["success_rate"] is not None:
        rows["success rate"] = f"{result['success_rate']:.0%}"
    endings = Counter[str](result["end_reasons"]).most_common()
    rows["ended by"] = ", ".join(f"{reason} ({count})" for reason, count in endings)
    if noises := result["parameter_noise"]:
        last = noises[-1]
        rows["parameter noise"] = f"{last['deviation']:.3g} moved actions by {last['distance']:.3g}"
    rows["missed deadlines"] = str(result["missed_deadlines"])
    return table(rows.items())


def bench_update_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_json()
    parsed, values = parser.parse_with_algorithm(UpdateBench, arguments)
    from robolearn.tools.bench_update import measure_updates

    settings = UpdateBench.parse(UpdateBench.pick(values))
    _print_figures(measure_updates(settings, UpdateBench.others(values)), parsed.json)


def bench_latency_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_json()
    parsed, values = parser.parse_with_algorithm(LatencyBench, arguments)
    from robolearn.tools.bench import measure_latency

    settings = LatencyBench.parse(LatencyBench.pick(values))
    training = {key: value for key, value in values.items() if key != "seconds"}
    _print_figures(measure_latency(settings, training), parsed.json)


def bench_skill_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_json()
    parsed, values = parser.parse_with_algorithm(SkillBench, arguments)
    _print_figures(_skill(values), parsed.json)


def _skill(values: Values) -> dict[str, Any]:
    from robolearn.tools.bench import train_to_skill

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


def _print_figures(figures: Mapping[str, Any], as_json: bool) -> None:
    rows = ((_plain(name), _plain(value)) for name, value in figures.items())
    print(json.dumps(figures) if as_json else table(rows))


def _plain(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{_plain(name)} {_plain(each)}" for name, each in value.items())
    return "-" if value is None else str(value).replace("_", " ")
