"""A run's curves and episodes, read in a process of their own so that no stop waits.

Each request is a line with a method's name and a number. Each reply is a line of JSON, after a
character that says whether it is a result or an error.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
import time
from array import array
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.spec import Array
from robolearn.data import experience
from robolearn.data.episodes import EpisodeId, dropped_episodes, outcome, stored_spec
from robolearn.data.run import Run
from robolearn.data.status import disk_usage, last_report
from robolearn.telemetry.dashboard import views
from robolearn.telemetry.dashboard.episode_index import EpisodeIndex, IndexedEpisode
from robolearn.telemetry.events import Event, Tail, curves, cut_reasons, parse_events
from robolearn.telemetry.metrics import end_reason, is_unassisted_success, moving_mean

Chart = dict[str, list[float | None]]  # "steps", and each line's values at those

_POINTS, _LISTED = 400, 200
_RATE_SPAN = 10  # update events, over which updates for each step are counted
_SECONDS_AT_ONCE, _BYTES_AT_ONCE = 5.0, 2**20


class History:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._first_event = b""
        self._start_over()

    def _start_over(self) -> None:
        self._tail = Tail(self._run.events)
        self._index = EpisodeIndex(self._run.experience)
        self._cuts: dict[EpisodeId, str] = {}
        self._recent: deque[Event] = deque(maxlen=_LISTED)
        self._episodes, self._tells_success = array("d"), False  # rows of four
        self._figures: dict[str, array[float]] = defaultdict(lambda: array("d"))  # rows of two

    def report(self, up_to: int = 0) -> dict[str, Any]:
        """List the episodes up to that number, or the newest. A long history takes a few calls."""
        is_complete = self._catch_up()
        if stored := self._index.episodes:
            count, dropped = len(stored), dropped_episodes(self._run)
            last = min(up_to or count, count)
            numbers = range(max(0, last - _LISTED) + 1, last + 1)
            listed = [self._describe(number, dropped) for number in numbers]
        else:
            count = len(self._episodes) // 4
            listed = list(
                map(_unstored, range(count - len(self._recent) + 1, count + 1), self._recent)
            )
        return {
            "charts": self._episode_charts() | self._figure_charts(),
            "episodes": listed,
            "count": count,
            "is_complete": is_complete,
            "disk": disk_usage(self._run),
        }

    def playback(self, number: int) -> dict[str, Any]:
        self._catch_up()
        if 0 < number <= len(self._index.episodes):
            episode, spec = self._index.episodes[number - 1], stored_spec(self._run)
            decode = experience.Decoder(self._run.experience, spec)
            with suppress(FileNotFoundError):  # deleted just now
                steps = (decode(path, record) for path, record in episode.records())
                film = views.playback(spec, steps, episode.length)
                return film | {"episode": self._describe(number, dropped_episodes(self._run))}
        raise InputError(
            f"Episode {number} is not in this run's experience",
            "Steps are kept on the learner's machine, so watch the run there",
        )

    def _describe(self, number: int, dropped: set[EpisodeId]) -> dict[str, Any]:
        episode = self._index.episodes[number - 1]
        last = episode.last
        return {
            "number": number,
            "key": "{}-{}-{}".format(*episode.id, episode.last_index - episode.length),
            "return": sum(part.reward for part in episode.parts),
            "length": episode.length,
            "assisted_steps": sum(part.assisted_steps for part in episode.parts),
            "success": last.success if last else None,
            "outcome": outcome(last) if last else "open" if self._may_go_on(episode) else "cut",
            "end_reason": end_reason(last) if last else self._cuts.get(episode.id, "unfinished"),
            "dropped": episode.id in dropped,
            "stored": True,
        }

    def _may_go_on(self, episode: IndexedEpisode) -> bool:
        if not self._index.is_newest_of_its_robot(episode):
            return False
        if self._run.lock("serve").holder() is None:
            return False
        robots, own = last_report(self._run, "serve").get("robots", []), str(episode.id[0])
        return any(
            each["state"] == "running" and each.get("session", own) == own for each in robots
        )

    def _catch_up(self) -> bool:
        first_event = b""
        with suppress(FileNotFoundError), self._run.events.open("rb") as file:
            first_event = file.readline()
        if not first_event.startswith(self._first_event):  # another run has taken the folder
            self._start_over()
        self._first_event, deadline = first_event, time.monotonic() + _SECONDS_AT_ONCE
        while lines := self._tail.lines(_BYTES_AT_ONCE):
            for event in parse_events(lines):
                self._add(event)
            if time.monotonic() > deadline:
                return False
        return self._index.catch_up(deadline)

    def _add(self, event: Event) -> None:
        if event["kind"] == "episode":
            won, alone = bool(event.get("success")), is_unassisted_success(event)
            self._episodes.extend((event["steps"], event["return"], won, alone))
            self._tells_success |= event.get("success") is not None
            self._recent.append(event)
        elif event["kind"] == "cut":
            self._cuts |= cut_reasons([event])
        else:
            for name, value in curves(event).items():
                self._figures[name].extend((event["steps"], value))

    def _episode_charts(self) -> dict[str, Chart]:
        steps, returns, won, alone = _columns(self._episodes, 4)
        charts = {"return": _chart(steps, {"mean of ten": _mean_of_ten(returns), "each": returns})}
        if self._tells_success:
            lines = {
                "unassisted": 100 * _mean_of_ten(alone),
                "with help too": 100 * _mean_of_ten(won),
            }
            charts["success, % of ten"] = _chart(steps, lines)
        return charts

    def _figure_charts(self) -> dict[str, Chart]:
        charts = {}
        for name, points in sorted(self._figures.items()):
            steps, values = _columns(points, 2)
            if name == "updates":
                earlier = np.maximum(0, np.arange(len(steps)) - _RATE_SPAN)
                taken = steps - steps[earlier]
                values = (values - values[earlier])[taken > 0] / taken[taken > 0]
                name, steps = "updates per step", steps[taken > 0]
            charts[name.replace("_", " ")] = _chart(steps, {"value": values})
        return charts


def _unstored(number: int, event: Event) -> dict[str, Any]:
    """An episode as its event tells it, on a machine that does not keep the log."""
    shown = ("return", "length", "success", "assisted_steps", "end_reason")
    return {key: event.get(key) for key in shown} | {
        "number": number,
        "key": str(number),
        "outcome": {True: "success", False: "failure", None: "unmarked"}[event.get("success")],
        "dropped": False,
        "stored": False,
    }


def _columns(rows: array[float], width: int) -> Array:
    """In the order of the first, which is the step."""
    table = np.array(rows).reshape(-1, width)
    return table[np.argsort(table[:, 0], kind="stable")].T


def _mean_of_ten(values: Array) -> Array:
    return np.array(moving_mean(values.tolist()))


def _chart(steps: Array, lines: dict[str, Array]) -> Chart:
    kept = np.unique(np.linspace(0, len(steps) - 1, min(len(steps), _POINTS)).round()).astype(int)
    chart: Chart = {"steps": steps[kept].tolist()}
    for name, line in lines.items():
        chart[name] = [float(f"{each:.5g}") if np.isfinite(each) else None for each in line[kept]]
    return chart


_RESULT, _ERROR = b"=", b"!"
_NICENESS = 5


class HistoryWorker:
    """The process starts when a page first asks, and ends when its input does."""

    def __init__(self, run: Run) -> None:
        self._run, self._run_id, self._lock = run, "", threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, method: Literal["report", "playback"], number: int) -> bytes:
        """Return what that method of History does, as JSON."""
        with self._lock:
            process, reply = self._started(), b""
            assert process.stdin and process.stdout
            with suppress(OSError):
                os.write(process.stdin.fileno(), f"{method} {number}\n".encode())
                reply = process.stdout.readline()
        if not reply.endswith(b"\n"):
            raise RobolearnError("The run's history could not be read", "Try again")
        if reply.startswith(_ERROR):
            raise RobolearnError(*json.loads(reply[1:]))
        return reply[1:]

    def close(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()

    def _started(self) -> subprocess.Popen[bytes]:
        if self._process and self._process.poll() is None and self._run_id == self._run.id:
            return self._process
        self.close()
        self._run_id = self._run.id
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self._run)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # a page still asks for the last curves after Ctrl-C
        )
        return self._process


def _answer(run: Run) -> None:
    os.nice(_NICENESS)
    history = History(run)
    methods = {"report": history.report, "playback": history.playback}
    for line in sys.stdin:
        method, number = line.split()
        try:
            reply = _RESULT + json.dumps(methods[method](int(number))).encode()
        except RobolearnError as error:
            reply = _ERROR + json.dumps([error.cause, error.remedy]).encode()
        except OSError as error:
            cause = f"Cannot read {error.filename}: {error.strerror}"
            reply = _ERROR + json.dumps([cause, "Watch as the user who owns the run"]).encode()
        sys.stdout.buffer.write(reply + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the dashboard was killed
    _answer(Run(sys.argv[1]))
