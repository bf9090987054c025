from __future__ import annotations

import json
import sys
from collections import Counter
from contextlib import redirect_stdout

from robolearn.cli.flags import Parser
from robolearn.cli.hotkeys import hotkeys
from robolearn.cli.output import table
from robolearn.core.process import Shutdown, settle
from robolearn.data.policy_store import REF_HELP, resolve
from robolearn.data.run import Run
from robolearn.policy.loading import read_policy
from robolearn.robot.eval_settings import EvalSettings
from robolearn.tools.evaluate import CONFIDENCE, Result, evaluate, follow


def evaluate_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("ref", metavar="REF", help=REF_HELP)
    parser.add_json()
    parser.add_settings(EvalSettings)
    parsed = parser.parse_args(arguments)
    settings = EvalSettings.parse(parser.values(parsed))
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
