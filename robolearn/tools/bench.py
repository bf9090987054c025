"""`robolearn bench`: measure latency, and time to skill, by running the real services.

`bench update` is in `learning_cost.py`, because it imports torch and the process that plays the
robot here should not. Each benchmark also takes the algorithm's settings.
"""

from __future__ import annotations

import itertools
import logging
import math
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from robolearn.cluster.local import Child
from robolearn.core.clock import Ticker
from robolearn.core.files import output_path
from robolearn.core.process import settle
from robolearn.core.settings import Count, Positive, Seed
from robolearn.core.step import Step
from robolearn.data.run import Run
from robolearn.data.status import read_status
from robolearn.learn.settings import ComputeSettings, LearningSettings
from robolearn.robot.policy_client import RemoteClient
from robolearn.robot.settings import DriverSettings, RobotSettings
from robolearn.robot.simulators import Reach
from robolearn.telemetry.events import Event, Tail
from robolearn.telemetry.metrics import first_skilled
from robolearn.telemetry.plots import draw_curves
from robolearn.wire import codec
from robolearn.wire.echo import Echo

log = logging.getLogger(__name__)

_SATURATED = {"warmup_steps": 25, "updates_per_step": 1000, "replay_size": 10_000}
_REPLY_TIMEOUT = 1.0  # seconds; a slower reply is counted as taking this long
_STATUS_KEYS = ("steps", "updates", "mean_return", "missed_deadlines", "latency_ms")


class BenchSettings(ComputeSettings):
    seconds: Positive | None = None
    """How many seconds to measure for. Default: 10 for update, and 60 for latency."""


class SkillBench(LearningSettings, DriverSettings):
    robot: str = "sim-reach"
    """The robot, as for train."""
    robots: Count = 1
    """How many copies of the robot to run."""
    goal: float = 200.0
    """The return that ten episodes in a row must average."""
    seeds: Annotated[list[Seed], Field(min_length=1)] = Field([0])
    """Train one run with each of these seeds."""
    seconds: Positive = 600.0
    """Give up on a run after this many seconds."""
    picture: str | None = None
    """Draw the learning curves into this PNG file."""


def measure_latency(seconds: float, values: Mapping[str, Any]) -> dict[str, Any]:
    """Time each stage from observation to action, while the learner is saturated.

    This process is the robot. Halfway between two steps it sends the same bytes to a bare echo
    server, so that both run at the same rate under the same load. `values` holds the user's
    settings for the learner.
    """
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="robolearn-", dir="/tmp"))
        run = Run(Path(folder, "run"))
        server, learner, echo_at = (f"ipc://{folder}/{name}" for name in ("serve", "learn", "echo"))
        children = []
        for role, given in (
            ("serve", {"listen": server, "learner": learner}),
            ("learn", {**_SATURATED, **values, "listen": learner}),
        ):
            children.append(Child([role, str(run)], given, Path(folder, f"{role}.log")))
            stack.callback(children[-1].kill)
        echo = stack.enter_context(closing(Echo(echo_at)))
        client = RemoteClient(Reach.spec, RobotSettings(robot="sim-reach", server=server))
        stack.enter_context(closing(client))

        def check() -> None:
            for child in children:
                child.check()

        while not client.connected:
            check()
            client.connect(0.05)
        settle()
        round_trips = _round_trips(client, echo)
        while not client.answer.policy_version or not read_status(run, exact=False)["updates"]:
            check()
            for _ in range(25):
                next(round_trips)
        count = max(1, round(seconds / Reach.spec.period))
        stages = defaultdict(list)
        for trip in itertools.islice(round_trips, count):
            for stage, taken in trip.items():
                stages[f"{stage}_ms"].append(1000 * taken)
        check()
        rate = read_status(run, exact=False)["updates_per_second"]
    figures = {stage: np.percentile(times, [50, 99]) for stage, times in stages.items()}
    figures["times_the_echo"] = figures["total_ms"] / figures["echo_ms"]
    return {"steps": count, "updates_per_second": rate} | {
        name: {"median": round(median, 3), "p99": round(high, 3)}
        for name, (median, high) in figures.items()
    }


def _round_trips(client: RemoteClient, echo: Echo) -> Iterator[dict[str, float]]:
    """Run the simulated arm indefinitely, and yield each step's seconds by stage."""
    arm, ticker = Reach(), Ticker(Reach.spec.period / 2, answer_share=1)
    for episode in itertools.count():
        step = Step(episode, 0, Reach.spec.conform(arm.reset(episode).observation))
        while not step.is_last:
            ticker.wait()
            asked, worked = time.perf_counter(), time.thread_time()
            client.send(step)
            # Processor time, because the server may take over this core before `send` returns.
            sending = time.thread_time() - worked
            action = client.receive(_REPLY_TIMEOUT)
            total, timing = time.perf_counter() - asked, client.answer.timing
            applied = arm.apply(np.zeros(5, np.float32) if action is None else action)
            stages = {"send": sending, "decode": timing.decode, "prepare": timing.prepare}
            stages["network"] = timing.network
            stages["transport_and_reply"] = total - sum(stages.values())

            data = codec.encode_step(step).SerializeToString()
            ticker.wait()
            asked = time.perf_counter()
            echo.bounce(data)
            yield stages | {"total": total, "echo": time.perf_counter() - asked}
            reading = arm.read()
            observation = Reach.spec.conform(reading.observation)
            step = Step(episode, step.index + 1, observation, applied)
            step = replace(step, reward=reading.reward, truncated=reading.truncated)
        client.send(step)


def measure_skill(values: Mapping[str, Any]) -> dict[str, Any]:
    """Train once for each seed, and return how long each run took to reach the goal."""
    settings = SkillBench.parse_own(values)
    picture = output_path(settings.picture, ".png") if settings.picture else None
    shared = {key: values[key] for key in values.keys() - {"goal", "seeds", "picture"}}
    shared |= {"robot": settings.robot, "seconds": settings.seconds}
    trials = {}
    for seed in settings.seeds:
        log.info("seed %d: training for up to %g s", seed, settings.seconds)
        trials[f"seed {seed}"] = train_to_skill(shared | {"seed": seed}, settings.goal)
    if picture:
        title = f"{settings.robot.rpartition(':')[2]}: each episode's return, and the mean of ten"
        draw_curves(picture, title, {name: t.episodes for name, t in trials.items()}, settings.goal)
    median = statistics.median(t.figures["seconds_to_skill"] or math.inf for t in trials.values())
    summary = {"median_seconds_to_skill": median if median < math.inf else None}
    return summary | {name: trial.figures for name, trial in trials.items()}


class Trial(NamedTuple):
    figures: dict[str, Any]
    episodes: list[Event]


def train_to_skill(values: Mapping[str, Any], goal: float) -> Trial:
    """Train in a temporary run until ten episodes in a row average `goal` or the budget ends."""
    with tempfile.TemporaryDirectory(prefix="robolearn-") as folder:
        run = Run(Path(folder, "run"))
        tail, episodes, skilled, ended = Tail(run.events), [], None, False
        with closing(Child(["train", str(run)], values, Path(folder, "train.log"))) as train:
            while skilled is None and not ended:
                time.sleep(0.5)
                ended = train.exit_code is not None
                episodes += tail.episodes()
                skilled = first_skilled([episode["return"] for episode in episodes], goal)
            train.check()
        status = read_status(run)
    reached = {} if skilled is None else episodes[skilled]
    figures = {"seconds_to_skill": reached.get("seconds"), "steps_to_skill": reached.get("steps")}
    return Trial(figures | {key: status[key] for key in _STATUS_KEYS}, episodes)
