"""The commands that show a run: `status`, `watch` and `plot`."""

from __future__ import annotations

import json
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from rich import filesize

from robolearn.cli.flags import Parser, table
from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown
from robolearn.data.run import Run
from robolearn.data.status import SERVICE_NAMES, Status, dashboard_link, read_status
from robolearn.telemetry.dashboard.server import DashboardSettings, dashboard
from robolearn.telemetry.events import TensorBoard

_UNCONNECTED = "{name}: {state}, not connected to the run's server"


def status_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The run directory.")
    parser.add_json()
    parsed = parser.parse_args(arguments)
    run = Run(parsed.directory).require()
    status = read_status(run)
    if parsed.json:
        print(json.dumps(status))
    else:
        print(summary(status | {"dashboard": dashboard_link(run) or status["dashboard"]}))


def summary(status: Status) -> str:
    running, latency = status["running"], status["latency_ms"]
    rows = [
        ("state", status["state"]),
        ("steps", _steps(status)),
        ("updates", f"{status['updates']:,}"),
        ("missed deadlines", f"{status['missed_deadlines']:,}"),
        ("policy", f"version {status['policy_version']}"),
        ("checkpoint", status["checkpoint"] or "none"),
    ]
    if status["log_bytes"] is not None:
        size = filesize.decimal(status["log_bytes"])
        rows.insert(2, ("on disk", f"{status['steps_on_disk']:,} steps in {size}"))
    if status["pinned"]:
        rows.append(("pinned", status["policy"]))
    if status["mean_return"] is not None:
        rows.append(("return", f"{status['mean_return']:.1f} over the last episodes, up to ten"))
    if status["unassisted_success"] is not None:
        rows.append(("success", f"{status['unassisted_success']:.0%} of those, with no takeover"))
    if reasons := status["end_reasons"]:
        counts = ", ".join(f"{reason} ({n})" for reason, n in Counter[str](reasons).most_common())
        rows.append(("episode endings", f"{counts}; the last: {reasons[-1]}"))
    if status["lag"] is not None:
        dropped = f"{status['dropped_share']:.1%} of steps dropped"
        rows.append(("policy lag", f"{status['lag']:.1f} updates, with {dropped}"))
    if latency:
        rows.append(("latency", f"{latency['median']} ms median, {latency['p99']} ms p99"))
    if running and status["waiting_for"]:
        rows.append(("waiting for", status["waiting_for"]))
    for role, name in SERVICE_NAMES.items():
        if status["services"][role] == "not responding":
            rows.append((name, "not responding, so its figures are from before it stopped"))
    rows += [(part["name"], f"{part['state']} on {part['node']}") for part in status["parts"]]
    rows += [("robot", _robot(robot)) for robot in status["robots"]]
    rows += [("robot", _UNCONNECTED.format_map(robot)) for robot in status["unconnected_robots"]]
    if status["dashboard"]:
        rows.append(("dashboard", status["dashboard"]))
    rows += [("finding", finding["text"]) for finding in status["findings"]]
    return table(rows)


def _steps(status: Status) -> str:
    text = f"{status['steps']:,}, of which {status['stored_steps']:,}"
    if deleted := status["deleted_steps"]:
        return f"{text} were stored, and {deleted:,} of those have been deleted or damaged since"
    return f"{text} are stored"


def _robot(robot: Status) -> str:
    text = "{name}: {state}, {steps:,} steps, {missed_deadlines:,} missed"
    text += ", last return {last_return:.4g}" * (robot["last_return"] is not None)
    return text.format_map(robot)


class WatchSettings(DashboardSettings):
    quiet: bool = False
    """Do not print the link, which holds the token. `robolearn status` tells it."""


def watch_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The run directory.")
    parsed, settings = parser.parse_settings(WatchSettings, arguments)
    shutdown = Shutdown().on_signals()
    with dashboard(Run(parsed.directory).require(), settings) as link:
        if link is None:
            raise InputError("With the dashboard off there is nothing to do", "Give it a port")
        if not settings.quiet:
            print(link, flush=True)
        while not shutdown.requested:
            time.sleep(0.1)


def plot_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directories", nargs="+", metavar="RUN", help="The runs to compare.")
    about = "return (the default), evaluation, or a figure of the updates, such as entropy."
    parser.add_argument("--metric", default="return", help=about)
    about = "The x axis: steps (the default) or seconds."
    parser.add_argument("--against", choices=["steps", "seconds"], default="steps", help=about)
    parser.add_argument("--goal", type=float, metavar="X", help="Draw a line at this level.")
    about = "The picture. Default: curves.png."
    parser.add_argument("--output", type=Path, default="curves.png", metavar="FILE", help=about)
    about = "Write RUN/tensorboard, and no picture."
    parser.add_argument("--tensorboard", action="store_true", help=about)
    parsed = parser.parse_args(arguments)
    runs = {name: Run(name).require() for name in parsed.directories}
    if parsed.tensorboard:
        for run in runs.values():
            with closing(TensorBoard(run.events, run.images, run.tensorboard)):
                print(f"wrote {run.tensorboard}")
        return
    from robolearn.tools.plot import plot_runs  # here, because `train` imports this module too

    plot_runs(runs, parsed.output, parsed.metric, parsed.goal, parsed.against)
    print(f"wrote {parsed.output}")
