"""`robolearn doctor`: times the bus, the cameras and the policy, without moving the robot."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import numpy as np

from robolearn.core import platform
from robolearn.core.clock import Ticker
from robolearn.core.errors import RobolearnError
from robolearn.core.files import output_path
from robolearn.core.interfaces import Reading
from robolearn.core.rewards import ColourGoal
from robolearn.core.settings import Positive
from robolearn.core.spec import Observation
from robolearn.learn.settings import LearningSettings
from robolearn.robot.cameras import Camera
from robolearn.robot.driver import Driver
from robolearn.robot.guard import Guard
from robolearn.robot.settings import DriverSettings
from robolearn.robot.teleoperators import LeaderArm
from robolearn.telemetry.diagnostics import Finding, expect, failure
from robolearn.telemetry.plots import draw_grid

_RATES = (50, 40, 30, 25, 20, 15, 10, 5, 2, 1)  # Hz
_DEFAULT_POLICY_MS = {"median": 2, "p99": 4}
_NOISY = 0.01  # retries for each request


class DoctorSettings(LearningSettings, DriverSettings):
    seconds: Positive = 3.0
    """How long to measure for."""
    picture: str | None = None
    """Save what the cameras see, and what counts as --colour, into this PNG file."""


class Doctor:
    """Yields findings, and collects the measurements behind them in `figures`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._settings = DoctorSettings.parse_own(values)
        self._tuning = DoctorSettings.others(values)
        if self._settings.picture:
            output_path(self._settings.picture, ".png")
        self.figures: dict[str, Any] = {"cameras": {}}

    def findings(self) -> Iterator[Finding]:
        with closing(Driver.open(self._settings)) as robot:
            Guard(robot.spec, robot.limits)
            if self._settings.teleop == "leader":  # opening it checks its calibration
                LeaderArm(robot, self._settings).close()
            cameras = robot.task.cameras if robot.task else []
            if self._settings.port and (timer := platform.latency_timer(self._settings.port)):
                yield _timer_finding(*timer)
            try:
                began = [camera.newest for camera in cameras]
                reading, finding = self._time_reads(robot)
            except RobolearnError as error:
                yield failure(error)
                return
            rates = [
                (c.newest.number - f.number) / f.age for c, f in zip(cameras, began, strict=True)
            ]
            yield finding
            yield from map(self._camera, cameras, rates)
            yield from self._view(robot, cast(Observation, reading.observation))
        yield from self._learning(robot)
        yield self._rate(robot.spec.period, rates)

    def _time_reads(self, robot: Driver) -> tuple[Reading, Finding]:
        line = robot.hardware.line if robot.hardware else None
        requests, retries = (line.requests, line.retries) if line else (0, 0)
        reading = robot.reset(0) if robot.spec.simulated else robot.read()
        ticker, seconds = Ticker(min(robot.spec.period, 0.02), 1.0), list[float]()
        end = time.monotonic() + self._settings.seconds
        while not seconds or time.monotonic() < end:
            ticker.wait()
            began = time.monotonic()
            reading = reading if robot.spec.simulated else robot.read()
            seconds.append(time.monotonic() - began)
        text = f"A reading takes {self._note_times('read_ms', seconds)}"
        if line is None:
            return reading, Finding("ok", text)
        share = (line.retries - retries) / max(1, line.requests - requests)
        self.figures["retry_share"] = round(share, 4)
        text += f", and {share:.1%} of requests are retried"
        remedy = "Reseat the cables, keep them from the motors' leads, and check the power supply"
        return reading, _finding(share <= _NOISY, text, remedy)

    def _note_times(self, key: str, seconds: list[float]) -> str:
        median, high = (round(1000 * each, 2) for each in np.percentile(seconds, [50, 99]).tolist())
        self.figures[key] = {"median": median, "p99": high}
        return f"{median:g} ms, p99 {high:g}"

    def _camera(self, camera: Camera, rate: float) -> Finding:
        claimed = camera.capture.claimed_rate
        self.figures["cameras"][camera.name] = {"rate": round(rate, 1), "claimed_rate": claimed}
        text = f"The camera '{camera.name}' gives {rate:.0f} new frames a second"
        if claimed and rate < 0.85 * claimed:
            remedy = "Add light, which shortens its exposure, or give it a USB port of its own"
            return Finding("note", f"{text}, and claims {claimed:.0f}", remedy)
        return Finding("ok", text)

    def _view(self, robot: Driver, seen: Observation) -> Iterator[Finding]:
        frames = [seen[name] for name in robot.spec.cameras]
        for goal in robot.task.reward.goals if robot.task else ():
            if isinstance(goal, ColourGoal):
                mask = goal.mask(seen[goal.camera])
                frames.append(seen[goal.camera] * mask[..., None])
                earned = goal(seen).reward
                text = f"The colour fills {mask.mean():.1%} of the picture, and earns {earned:.2f}"
                remedy = "With the target in view, see --picture, and set --colour as it is there"
                yield _finding(0 < mask.mean() < 0.5, text, remedy)
        if self._settings.picture and frames:
            height, width, _ = np.max([frame.shape for frame in frames], 0)
            sheet = np.zeros((1, len(frames), height, width, 3), np.uint8)
            for cell, frame in zip(sheet[0], frames, strict=True):
                cell[: frame.shape[0], : frame.shape[1]] = frame
            draw_grid(Path(self._settings.picture), sheet)

    def _learning(self, robot: Driver) -> Iterator[Finding]:
        try:
            from robolearn.tools.learning_cost import measure_policy
        except ModuleNotFoundError:
            yield Finding(
                "note", "Without torch there is no policy to time", "A small one is assumed"
            )
            return
        seconds, replay, memory = measure_policy(robot.spec, self._settings, self._tuning)
        yield Finding("ok", f"The policy answers in {self._note_times('policy_ms', seconds)}")
        replay_mb, memory_mb = round(replay / 1e6), round(memory / 1e6)
        self.figures |= {"replay_mb": replay_mb, "memory_mb": memory_mb}
        text = f"A full replay buffer takes {replay_mb:,} MB of this computer's {memory_mb:,}"
        yield _finding(replay < 0.75 * memory, text, "Lower --replay-size")

    def _rate(self, period: float, camera_rates: list[float]) -> Finding:
        """Recommend a rate that fits a slow tick and a typical one, to leave room for learning."""
        parts = self.figures["read_ms"], self.figures.get("policy_ms", _DEFAULT_POLICY_MS)
        fastest = 1000 * self._settings.deadline / sum(sum(part.values()) for part in parts)
        most = min([fastest, *(1.05 * rate for rate in camera_rates)])
        best = self.figures["recommended_rate"] = next((r for r in _RATES if r <= most), _RATES[-1])
        limit = "the bus and the policy" if most == fastest else "a camera"
        return expect(
            1 / period <= most,
            f"{1 / period:.3g} Hz is fine. Go no faster than {best} Hz",
            f"{1 / period:.3g} Hz is more than {limit} can keep up with",
            f"Set period = {1 / best:.3g}, for {best} Hz",
        )


def _timer_finding(path: Path, milliseconds: int) -> Finding:
    text = f"The USB adapter holds replies back for {milliseconds} ms"
    remedy = f"Run `echo 1 | sudo tee {path}`, or install services/99-robolearn.rules"
    return _finding(milliseconds <= 1, text, remedy)


def _finding(is_fine: object, text: str, remedy: str) -> Finding:
    return Finding("ok", text) if is_fine else Finding("note", text, remedy)
