"""From observation to action with the learner saturated, by stage, beside a bare echo.

This process is the robot. Halfway between two steps it sends the same bytes to the echo, so both
run at the same pace under the same load.
"""

from __future__ import annotations

import itertools
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from robolearn.cluster.child import Child
from robolearn.core.clock import Ticker
from robolearn.core.process import settle
from robolearn.core.step import Step
from robolearn.data.run import Run
from robolearn.data.status import read_status
from robolearn.robot.policy_client import RemoteClient
from robolearn.robot.settings import RobotSettings
from robolearn.robot.sim.reach import Reach
from robolearn.tools.bench.settings import LatencyBench
from robolearn.wire import codec
from robolearn.wire.echo import Echo

_SATURATED = {"warmup_steps": 25, "updates_per_step": 1000, "replay_size": 10_000}
_PATIENCE = 1.0  # seconds for an answer; one that takes longer counts as that long


def measure(settings: LatencyBench, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` holds the settings that the user gave for the learner."""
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
        link = RemoteClient(Reach.spec, RobotSettings(robot="sim-reach", server=server))
        stack.enter_context(closing(link))

        def check() -> None:
            for child in children:
                child.check()

        while not link.connected:
            check()
            link.connect(0.05)
        settle()
        trips = _trips(link, echo)
        while not link.answer.policy_version or not read_status(run, exact=False)["updates"]:
            check()
            for _ in range(25):
                next(trips)
        count = max(1, round(settings.seconds / Reach.spec.period))
        stages = defaultdict(list)
        for trip in itertools.islice(trips, count):
            for stage, seconds in trip.items():
                stages[stage].append(seconds)
        check()
        rate = read_status(run, exact=False)["updates_per_second"]
    figures = {stage: np.percentile(times, [50, 99]) * 1000 for stage, times in stages.items()}
    figures = {f"{stage}_ms": pair for stage, pair in figures.items()}
    figures["times_the_echo"] = figures["total_ms"] / figures["echo_ms"]
    return {"steps": count, "updates_per_second": rate} | {
        name: {"median": round(median, 3), "p99": round(high, 3)}
        for name, (median, high) in figures.items()
    }


def _trips(link: RemoteClient, echo: Echo) -> Iterator[dict[str, float]]:
    """Run the arm for ever, and yield the seconds that each step's stages took."""
    arm, ticker = Reach(), Ticker(Reach.spec.period / 2, answer_share=1)
    for episode in itertools.count():
        step = Step(episode, 0, Reach.spec.conform(arm.reset(episode).observation))
        while not step.is_last:
            ticker.wait()
            asked, worked = time.perf_counter(), time.thread_time()
            link.send(step)
            # Processor time, because the server may take over this core before `send` returns.
            sending = time.thread_time() - worked
            action = link.receive(_PATIENCE)
            total, timing = time.perf_counter() - asked, link.answer.timing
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
        link.send(step)
