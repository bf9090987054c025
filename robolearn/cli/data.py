"""The commands for demonstrations and datasets: `data`, `record` and `reward`."""

from __future__ import annotations

import json
import shlex
from pathlib import Path
from typing import Any

from robolearn.cli.control import hotkeys
from robolearn.cli.flags import Parser, table
from robolearn.core.errors import RobolearnError
from robolearn.core.process import Shutdown
from robolearn.data.run import Run
from robolearn.tools.datasets import FORMATS, export_run, import_dataset
from robolearn.tools.datasets.fields import ImportSettings
from robolearn.tools.record import RecordSettings, dashboard_process, record
from robolearn.tools.review import check_data, drop_episodes, list_episodes
from robolearn.tools.reward_classifier import FitSettings, fit_reward


def check_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="A recording, or any run.")
    parser.add_json()
    parsed = parser.parse_args(arguments)
    found = check_data(Run(parsed.directory))
    print(json.dumps(found) if parsed.json else _summary(found))
    if found["problems"]:
        raise RobolearnError("This experience has problems", "See each of them above")


def _summary(found: dict[str, Any]) -> str:
    def listed(key: str, style: str) -> str:
        return ", ".join(f"{name} {value:{style}}" for name, value in found[key].items()) or "-"

    rows = [
        ("episodes", f"{found['episodes']:,}, of which {found['successes']:,} succeeded"),
        ("cut short", f"{found['cut']:,}"),
        ("steps", f"{found['steps']:,}: {listed('sources', ',')}"),
        ("gaps", f"{found['gaps']:,}"),
        ("repeated frames", listed("repeated_frames", ",")),
        ("at a limit", listed("saturated", ".0%")),
        *(("problem", problem) for problem in found["problems"]),
    ]
    return table(rows)


def list_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="A recording, or any run.")
    parser.add_json()
    parsed = parser.parse_args(arguments)
    episodes = list_episodes(Run(parsed.directory))
    print(json.dumps(episodes) if parsed.json else _listing(episodes))


def _listing(episodes: list[dict[str, Any]]) -> str:
    rows = [("number", "steps", "return", "outcome", "steered by", "use", "ended by")]
    for each in episodes:
        steered = ", ".join(f"{name} {count}" for name, count in each["sources"].items() if count)
        use = "dropped" if each["dropped"] else "imitated" if each["imitated"] else "kept"
        figures = each["number"], each["steps"], f"{each['return']:.4g}"
        rows.append((*figures, each["outcome"], steered, use, each["end_reason"] or "-"))
    return table(rows)


def drop_command(parser: Parser, arguments: list[str]) -> None:
    dropped = parser.command == "data drop"  # or else it is `data restore`
    parser.add_argument("directory", metavar="RUN", help="A recording, or any run.")
    about = "Episode numbers, from `data list`."
    parser.add_argument("numbers", type=int, nargs="+", metavar="N", help=about)
    parsed = parser.parse_args(arguments)
    run = Run(parsed.directory)
    numbers = drop_episodes(run, parsed.numbers, dropped)
    noun = "episodes" if len(numbers) > 1 else "episode"
    print(f"{'dropped' if dropped else 'restored'} {noun} {', '.join(map(str, numbers))}")
    if run.lock("learn").holder() is not None:
        print("A learner is running, and will apply this only once the run is resumed.")


def import_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("source", type=Path, metavar="FOLDER", help="A LeRobot or Minari dataset.")
    parser.add_argument("directory", metavar="RUN", help="A new directory, for --demos.")
    parsed, settings = parser.parse_settings(ImportSettings, arguments)
    episodes, steps = import_dataset(parsed.source.expanduser(), Run(parsed.directory), settings)
    print(f"imported {episodes:,} episodes of {steps:,} steps in all into {parsed.directory}")


def export_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="A recording, or any run.")
    parser.add_argument("output", type=Path, metavar="PATH", help="A new folder, or an .mcap file.")
    about, names = "Not needed for an .mcap file.", "|".join(FORMATS)
    parser.add_argument("--format", type=str.lower, choices=FORMATS, metavar=names, help=about)
    parser.add_argument("--task", help="What the robot does, for LeRobot. Default: the run's name.")
    parsed = parser.parse_args(arguments)
    export_run(Run(parsed.directory), parsed.output.expanduser(), parsed.format, parsed.task)
    print(f"wrote {parsed.output}")


def record_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The directory to add episodes to.")
    parsed, settings = parser.parse_settings(RecordSettings, arguments)
    run, shutdown = Run(parsed.directory), Shutdown().on_signals()
    with hotkeys(more="r redoes the episode"), run.ending_if_deleted(shutdown):
        record(run, settings, shutdown, dashboard_process(run, settings))
    print(f"Learn from it with: robolearn train RUN --demos {shlex.quote(parsed.directory)}")


def reward_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("verb", choices=["fit"], metavar="fit", help="Fit a classifier.")
    parser.add_argument("directories", nargs="+", metavar="RUN", help="Runs with marked episodes.")
    parser.add_json()
    parsed, settings = parser.parse_settings(FitSettings, arguments)
    result = fit_reward(list(map(Run, parsed.directories)), settings)
    print(json.dumps(result) if parsed.json else _fit_summary(result, settings.output))


def _fit_summary(result: dict[str, Any], output: str) -> str:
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
