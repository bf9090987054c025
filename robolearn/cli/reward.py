from __future__ import annotations

import json
import shlex
from typing import Any

from robolearn.cli.flags import Parser
from robolearn.cli.table import table
from robolearn.data.run import Run
from robolearn.teach.reward import fit_reward
from robolearn.teach.settings import FitSettings


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("verb", choices=["fit"], metavar="fit", help="The only verb.")
    parser.add_argument("directories", nargs="+", metavar="RUN", help="Runs with marked episodes.")
    parser.add_json()
    parser.add_settings(FitSettings)
    parsed = parser.parse_args(arguments)
    settings = FitSettings.parse(parser.values(parsed))
    result = fit_reward(list(map(Run, parsed.directories)), settings)
    print(json.dumps(result) if parsed.json else _summary(result, settings.output))


def _summary(result: dict[str, Any], output: str) -> str:
    rows = {
        "episodes": "{fitted_episodes} fitted, {held_out_episodes} held out",
        "threshold": "{threshold:.4%}",
        "false positives": "{false_positives} of {negative_frames} held-out frames with no success",
        "successes seen": "{recognised_successes} of {held_out_successes} held out",
        "picture": "{picture}",
    }
    found = [(name, text.format_map(result)) for name, text in rows.items()]
    lines = [table(found + [("would end wrongly", where) for where in result["wrongly_ended"]])]
    if result["false_positives"]:
        lines.append("\nA policy will find those. Record failures like them, and fit again.")
    return "\n".join([*lines, f"\nUse it with: --classifier {shlex.quote(output)}"])
