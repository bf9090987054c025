"""The commands `train` and `demo`."""

from __future__ import annotations

import argparse
import itertools
import shlex
import time
from collections import deque
from contextlib import closing
from pathlib import Path

from robolearn.cli.console import hotkeys
from robolearn.cli.flags import Parser, Values
from robolearn.cli.monitor import summary
from robolearn.cluster.train import TrainSettings, train
from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown
from robolearn.core.settings import Positive, Seed
from robolearn.data import experience
from robolearn.data.run import Run, run_named_by
from robolearn.data.status import read_status
from robolearn.robot.sim.reach import Reach
from robolearn.telemetry.dashboard.server import DashboardSettings
from robolearn.telemetry.events import Event, Tail
from robolearn.telemetry.metrics import RECENT_EPISODES, first_skilled
from robolearn.telemetry.plots import Shot, draw_animation, draw_curves
from robolearn.telemetry.terminal import Display
from robolearn.wire import codec

_ROBOT, _GOAL = "sim-reach", Reach.skilled_return
_EPISODES_SHOWN = 3


def train_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The directory to keep the run in.")
    parsed, values = parser.parse_with_algorithm(TrainSettings, arguments, _resumed)
    run, settings = Run(parsed.directory), TrainSettings.parse(TrainSettings.pick(values))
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
    parser.add_settings(DemoSettings)
    settings = DemoSettings.parse(parser.values(parser.parse_args(arguments)))
    path = _new_directory()
    run = Run(path)
    print(
        "A simulated arm is about to learn, from its wrist camera and in real time, to\n"
        f"close in on a red disc. It has the skill when {RECENT_EPISODES} episodes in a row\n"
        f"average a return of {_GOAL:g}, which takes about two minutes. Ctrl-C stops it.\n",
        flush=True,
    )
    tail, episodes = Tail(run.events), list[Event]()

    def skilled() -> Event | None:
        episodes.extend(tail.episodes())
        index = first_skilled([episode["return"] for episode in episodes], _GOAL)
        return None if index is None else episodes[index]

    values = {"robot": _ROBOT, **settings.model_dump()}
    with closing(Display("A camera arm learns to reach", run.events, goal=_GOAL)) as display:
        train(run, values, display, Shutdown().on_signals(), until=lambda: bool(skilled()))
    if episode := skilled():
        print(f"\nThe arm had the skill after {episode['seconds']:.0f} s.")
    else:
        print(f"\nStopped after {len(episodes)} episodes, before the arm had the skill.")
    _draw_pictures(run, path, episodes)
    _suggest_next_steps(shlex.quote(str(path)))


def _new_directory() -> Path:
    stem = time.strftime("demo-%Y%m%d-%H%M%S")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def _draw_pictures(run: Run, path: Path, episodes: list[Event]) -> None:
    first, last = _first_and_last_episodes(run)
    if not first:
        return
    curve, animation = path / "learning-curve.png", path / "before-and-after.gif"
    runs = {"mean of the last ten": episodes}
    draw_curves(curve, "The return of each episode while learning to reach", runs, _GOAL)
    draw_animation(animation, {"First episodes": first, "Last episodes": last}, Reach.spec.period)
    print(f"\n  learning curve     {curve}\n  before and after   {animation}")


def _first_and_last_episodes(run: Run) -> tuple[list[Shot], list[Shot]]:
    """Return what the camera really saw, from the experience log."""
    first: list[list[Shot]] = []
    last: deque[list[Shot]] = deque(maxlen=_EPISODES_SHOWN)
    shots: list[Shot] = []
    for _, record in experience.read(run.experience):
        step = codec.decode_step(Reach.spec, record.step)
        if not step.is_transition:
            shots = []
        earned = step.reward + (shots[-1].episode_return if shots else 0.0)
        shots.append(Shot(step.observation["image"], earned))
        if step.is_last and not step.partial:
            last.append(shots)
            first = [*first, shots][:_EPISODES_SHOWN]
    return list(itertools.chain(*first)) or shots, list(itertools.chain(*last)) or shots


def _suggest_next_steps(run: str) -> None:
    print(
        "\nTry next:\n"
        f"  robolearn eval {run} --pace lockstep\n"
        f"  robolearn train {run} --resume\n"
        "  robolearn train runs/track --robot sim-track\n"
        "and see docs/robots.md to connect a robot or simulator of your own."
    )
