"""The commands that supervise runs: `train`, `demo`, `up` and `sweep`.

What only the last three need is imported inside them, so that `train` starts quickly.
"""

from __future__ import annotations

import argparse
import itertools
import json
import shlex
import socket
import time
from contextlib import ExitStack, closing
from pathlib import Path

from robolearn.cli.control import hotkeys
from robolearn.cli.flags import Parser, Values, supervisor_settings
from robolearn.cli.monitor import summary
from robolearn.cluster.supervisor import Supervisor
from robolearn.cluster.train import TrainSettings, train
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.process import Shutdown
from robolearn.core.settings import Positive, Seed, read_toml
from robolearn.data.run import Run, run_named_by
from robolearn.data.status import read_status
from robolearn.telemetry.dashboard.server import DashboardSettings, dashboard
from robolearn.telemetry.events import Event, Tail
from robolearn.telemetry.metrics import RECENT_EPISODES, first_skilled
from robolearn.telemetry.terminal import Display


def train_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The directory to keep the run in.")
    parsed, values = parser.parse_with_algorithm(TrainSettings, arguments, _resumed)
    run, settings = Run(parsed.directory), TrainSettings.parse_own(values)
    display = Display(settings.robot, run.events, seconds=settings.seconds, steps=settings.steps)
    with closing(display), hotkeys(lambda: run.id, display.say):
        train(run, values, display, Shutdown().on_signals())
    print(summary(read_status(run)))
    name = parsed.directory if Run(parsed.directory).id == run.id else str(run)  # if renamed
    print(f"\nEvaluate it with: robolearn eval {shlex.quote(name)}")
    print(f"Go on with: robolearn train {shlex.quote(name)} --resume")


def _resumed(parsed: argparse.Namespace, given: Values) -> Run | None:
    if not given.get("resume"):
        return None
    run = Run(parsed.directory)
    if not run.path.exists() and (named := run_named_by(parsed.directory)):
        raise InputError(
            "A run can only be resumed from its newest checkpoint",
            f"Run `robolearn train {shlex.quote(str(named))} --resume`",
        )
    return run


class DemoSettings(DashboardSettings):
    seconds: Positive = 900.0
    """Stop after this many seconds even if the arm has not learned yet."""
    seed: Seed | None = None
    """Seeds the simulator, exploration and learning."""


def demo_command(parser: Parser, arguments: list[str]) -> None:
    from robolearn.robot.simulators import Clutter
    from robolearn.tools.plot import draw_demo

    _, settings = parser.parse_settings(DemoSettings, arguments)
    path, goal = _new_directory(), Clutter.skilled_return
    run = Run(path)
    print(
        "A simulated arm is about to learn, from its wrist camera and in real time, to\n"
        "find a red disc among other things and close in on it. It has the skill when\n"
        f"{RECENT_EPISODES} episodes in a row average a return of {goal:g}, which takes two or\n"
        "three minutes. Ctrl-C stops it.\n",
        flush=True,
    )
    tail, episodes = Tail(run.events), list[Event]()

    def skilled() -> Event | None:
        episodes.extend(tail.episodes())
        index = first_skilled([episode["return"] for episode in episodes], goal)
        return None if index is None else episodes[index]

    values = {"robot": "sim-clutter", **settings.model_dump()}
    with closing(Display("A camera arm learns to reach", run.events, goal=goal)) as display:
        train(run, values, display, Shutdown().on_signals(), until=lambda: bool(skilled()))
    if episode := skilled():
        print(f"\nThe arm had the skill after {episode['seconds']:.0f} s.")
    else:
        print(f"\nStopped after {len(episodes)} episodes, before the arm had the skill.")
    if pictures := draw_demo(path, Clutter.spec, episodes, goal):
        print("", *(f"  {name:19}{file}" for name, file in pictures.items()), sep="\n")
    print(
        "\nTry next:\n"
        f"  robolearn eval {shlex.quote(str(path))} --pace lockstep\n"
        f"  robolearn train {shlex.quote(str(path))} --resume\n"
        "  robolearn train runs/marker --robot sim-marker\n"
        "and see docs/robots.md to connect a robot or simulator of your own."
    )


def _new_directory() -> Path:
    stem = time.strftime("demo-%Y%m%d-%H%M%S")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def up_command(parser: Parser, arguments: list[str]) -> None:
    from robolearn.cluster.topology import Topology, open_backend

    parser.add_argument("file", type=Path, metavar="FILE", help="A topology, as in launch/.")
    about = "Which of the file's machines this is. The default is the host name."
    parser.add_argument("--machine", default=socket.gethostname(), help=about)
    about = DashboardSettings.model_fields["dashboard"].description or ""
    parser.add_argument("--dashboard", help=about)
    parsed = parser.parse_args(arguments)
    topology = Topology(str(parsed.file), supervisor_settings() or read_toml(parsed.file))
    watching = DashboardSettings.parse({"dashboard": parsed.dashboard})
    with ExitStack() as stack:
        display = stack.enter_context(closing(Display(parsed.file.name, topology.run.events)))
        backend = stack.enter_context(open_backend(topology, parsed.machine))
        if link := stack.enter_context(dashboard(topology.run, watching)):
            display.say(f"dashboard at {link}")
        # On Ray the keys go to this process's own socket, which reaches the whole fleet.
        with hotkeys(None if topology.tables["ray"] else lambda: topology.run.id, display.say):
            Supervisor(topology.run, backend, display, Shutdown().on_signals()).run()
    print(summary(read_status(topology.run)))


def sweep_command(parser: Parser, arguments: list[str]) -> None:
    from robolearn.cluster.sweep import SweepSettings, describe, sweep

    parser.add_argument("folder", type=Path, metavar="FOLDER", help="Where to keep the runs.")
    parser.add_json()
    parser.add_settings(SweepSettings)
    parsed = parser.parse_algorithm_flags(TrainSettings, arguments)
    result = sweep(parsed.folder, parser.values(parsed, takes_algorithm=True))
    rows, picture = result["runs"], result["picture"]
    lines = [*map(describe, rows), f"wrote {picture}" if picture else "no episode to draw"]
    print(json.dumps(result) if parsed.json else "\n".join(lines))
    if failed := [row for row in rows if row["failure"]]:
        cause = f"{len(failed)} of {len(rows)} runs failed. {failed[0]['failure'].rstrip('.')}"
        raise RobolearnError(cause, f"See {failed[0]['run']}/logs on its node")
