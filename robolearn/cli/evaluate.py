from __future__ import annotations

import itertools
import json
import statistics
import sys
from contextlib import closing, redirect_stdout

from robolearn.cli.flags import Parser
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.process import Shutdown, settle
from robolearn.core.settings import Count, Seed
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.run import resolve
from robolearn.nets.policy import use_one_thread
from robolearn.robot.driver import Driver
from robolearn.robot.local import LocalLink
from robolearn.robot.loop import Budget, ControlLoop
from robolearn.robot.service import taking_commands
from robolearn.robot.settings import DriverSettings
from robolearn.serve.slot import Loaded


class EvalSettings(DriverSettings):
    episodes: Count = 10
    """How many episodes to run."""
    seed: Seed = 0
    """The first episode's seed; each later one gets the next number."""


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("ref", metavar="REF", help="A checkpoint, a run, RUN@STEP or RUN@best.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_settings(EvalSettings)
    parsed = parser.parse_args(arguments)
    settings, path = EvalSettings.parse(parser.values(parsed)), resolve(parsed.ref)
    with redirect_stdout(sys.stderr):  # whatever the robot's code prints is not the result
        loop = _evaluate(Checkpoint.load(path), str(path), settings)
    returns = loop.returns
    if len(returns) < settings.episodes:
        raise RobolearnError(f"Interrupted after the returns {returns}", "Run it again")
    mean = statistics.fmean(returns)
    if parsed.json:
        result = {"mean_return": mean, "returns": returns, "checkpoint": str(path)}
        print(json.dumps(result | {"missed_deadlines": loop.missed_deadlines}))
    else:
        print("returns:", *(f"{earned:.1f}" for earned in returns))
        print(f"mean return {mean:.1f}, with {loop.missed_deadlines} missed deadlines")


def _evaluate(checkpoint: Checkpoint, name: str, settings: EvalSettings) -> ControlLoop:
    trained_on = checkpoint.manifest.spec
    with closing(Driver.open(settings, trained_on.period)) as robot:
        if difference := robot.spec.misfit(trained_on):
            raise InputError(
                f"{name} was trained on another robot: here, {difference}",
                "Give the --robot, --render and --period that it was trained with",
            )
        use_one_thread()
        shutdown = Shutdown().on_signals()
        with closing(LocalLink(Loaded.build(checkpoint, name).policy)) as link:
            loop = ControlLoop(robot, link, settings, shutdown)
            with taking_commands(loop, settings.robot, lambda: "", shutdown):
                settle()
                loop.run(Budget(episodes=settings.episodes), itertools.count(settings.seed))
    return loop
