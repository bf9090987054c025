from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

from robolearn.cli.flags import Parser
from robolearn.cluster.ray_cluster import connected
from robolearn.cluster.sweep import SweepSettings, Trial, plan_trials, run_trials
from robolearn.cluster.train import TrainSettings
from robolearn.core.errors import RobolearnError
from robolearn.core.process import Shutdown
from robolearn.data.status import Status
from robolearn.telemetry.events import Event
from robolearn.telemetry.pictures import draw_curves

log = logging.getLogger(__name__)


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="Where to keep the runs.")
    parser.add_json()
    parser.add_settings(SweepSettings)
    parsed = parser.parse_algorithms_flags(TrainSettings, arguments)
    values = parser.values(parsed)
    settings = SweepSettings.parse(SweepSettings.pick(values))
    trials = plan_trials(parsed.folder, settings, SweepSettings.others(values))
    results: dict[str, Status] = {}
    with connected(settings.address) as ray:
        for trial, result in run_trials(ray, trials, settings, Shutdown().on_signals()):
            results[str(trial.run)] = result
            log.info("%d of %d, %s", len(results), len(trials), _line(_row(trial, result)))
    ended = [(trial, results[str(trial.run)]) for trial in trials if str(trial.run) in results]
    rows, picture = [_row(*each) for each in ended], _draw(parsed.folder, ended)
    if parsed.json:
        print(json.dumps({"runs": rows, "picture": picture}))
    else:
        print(*map(_line, rows), f"wrote {picture}" if picture else "no episode to draw", sep="\n")
    if failed := [row for row in rows if row["failure"]]:
        cause = f"{len(failed)} of {len(trials)} runs failed. {failed[0]['failure'].rstrip('.')}"
        raise RobolearnError(cause, f"See {failed[0]['run']}/logs on its node")


def _row(trial: Trial, result: Status) -> dict[str, Any]:
    status = result.get("status", {})
    row = {"run": str(trial.run), "setting": trial.setting, "seed": trial.seed}
    figures = {key: status.get(key) for key in ("steps", "mean_return")}
    return row | figures | {"failure": result.get("failure")}


def _line(row: dict[str, Any]) -> str:
    mean = "no episode" if row["mean_return"] is None else f"return {row['mean_return']:.4g}"
    return f"{row['setting']} seed {row['seed']}: {'failed' if row['failure'] else mean}".strip()


def _draw(folder: Path, ended: list[tuple[Trial, Status]]) -> str | None:
    """One line for each setting, through all its seeds; or for each seed, if nothing varies."""
    lines: dict[str, list[Event]] = {}
    for trial, result in ended:
        for episode in result.get("episodes", []):
            lines.setdefault(trial.setting or f"seed {trial.seed}", []).append(episode)
    if not lines:
        return None
    folder.mkdir(parents=True, exist_ok=True)
    ordered = {name: sorted(line, key=lambda each: each["steps"]) for name, line in lines.items()}
    draw_curves(folder / "curves.png", "return", ordered, None, "steps")
    return str(folder / "curves.png")
