"""The commands that measure: `eval` for a policy, and `bench` for this machine."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import redirect_stdout

from robolearn.cli.control import hotkeys
from robolearn.cli.flags import Parser, table
from robolearn.core.errors import SettingsError
from robolearn.core.process import Shutdown, settle
from robolearn.data.policy_store import REF_HELP, resolve
from robolearn.data.run import Run
from robolearn.policy.loading import read_policy
from robolearn.robot.settings import EvalSettings
from robolearn.tools.bench import BenchSettings, SkillBench, measure_latency, measure_skill
from robolearn.tools.evaluate import CONFIDENCE, Result, evaluate, follow, with_recorded_settings


def evaluate_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("ref", metavar="REF", help=REF_HELP)
    parser.add_json()
    parser.add_settings(EvalSettings)
    parsed = parser.parse_args(arguments)
    values = parser.values(parsed)
    if not parser.is_supervised:
        values = with_recorded_settings(parsed.ref, values)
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


def bench_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_json()
    model = SkillBench if parser.command == "bench skill" else BenchSettings
    parsed, values = parser.parse_with_algorithm(model, arguments)
    if parser.command == "bench skill":
        figures = measure_skill(values)
    elif parser.command == "bench latency":
        figures = measure_latency(values.pop("seconds", 60), values)
    else:
        from robolearn.tools.learning_cost import measure_updates

        figures = measure_updates(values.pop("seconds", 10), values)
    rows = ((_plain(name), _plain(value)) for name, value in figures.items())
    print(json.dumps(figures) if parsed.json else table(rows))


def _plain(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{_plain(name)} {_plain(each)}" for name, each in value.items())
    return "-" if value is None else str(value).replace("_", " ")
