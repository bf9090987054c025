"""The commands that run on several machines: `up` and `sweep`."""

from __future__ import annotations

import json
import logging
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from robolearn.cli.console import hotkeys
from robolearn.cli.flags import Parser, supervisor_settings
from robolearn.cli.monitor import summary
from robolearn.cluster.ray_cluster import connected
from robolearn.cluster.supervisor import Supervisor
from robolearn.cluster.sweep import SweepSettings, Trial, plan_trials, run_trials
from robolearn.cluster.topology import Topology, open_backend
from robolearn.cluster.train import TrainSettings
from robolearn.core.errors import RobolearnError
from robolearn.core.process import Shutdown
from robolearn.core.settings import read_toml
from robolearn.data.run import Run
from robolearn.data.status import Status, read_status
from robolearn.telemetry.dashboard.server import DashboardSettings, dashboard
from robolearn.telemetry.events import Event
from robolearn.telemetry.plots import draw_curves
from robolearn.telemetry.terminal import Display

log = logging.getLogger(__name__)


def up_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="A topology, as in launch/.")
    parser.add_argument(
        "--machine",
        default=socket.gethostname(),
        help="Which of the file's machines this is. The default is the host name.",
    )
    about = DashboardSettings.model_fields["dashboard"].description
    parser.add_argument("--dashboard", help=about)
    parsed = parser.parse_args(arguments)
    topology = Topology(str(parsed.file), supervisor_settings() or read_toml(parsed.file))
    watching = DashboardSettings.parse({"dashboard": parsed.dashboard})
    with (
        closing(Display(parsed.file.name, topology.run.events)) as display,
        open_backend(topology, parsed.machine) as backend,
        _watched(topology.run, watching, display),
        # On Ray the keys go to this process's own socket, which reaches the whole fleet.
        hotkeys(None if topology.tables["ray"] else lambda: topology.run.id, display.say),
    ):
        Supervisor(topology.run, backend, display, Shutdown().on_signals()).run()
    print(summary(read_status(topology.run)))


@contextmanager
def _watched(run: Run, settings: DashboardSettings, display: Display) -> Iterator[None]:
    with dashboard(run, settings) as link:
        if link:
            display.say(f"dashboard at {link}")
        yield


def sweep_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="Where to keep the runs.")
    parser.add_json()
    parser.add_settings(SweepSettings)
    parsed = parser.parse_algorithm_flags(TrainSettings, arguments)
    values = parser.values(parsed, takes_algorithm=True)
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
    """Draw one curve for each setting over all its seeds, or for each seed if nothing varies."""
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
