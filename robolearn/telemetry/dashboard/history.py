"""A run's learning curves and stored episodes, for the dashboard.

They are read in a worker process, so that a long history never delays a stop. Each request is a
line with a method's name and a number. Each reply is a line of JSON, after one character that marks
it as a result or an error.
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
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.interfaces import Policy
from robolearn.core.spec import Array
from robolearn.core.step import Step
from robolearn.data import experience, journal
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.episodes import EpisodeId, dropped_episodes, outcome, stored_spec
from robolearn.data.run import Run
from robolearn.data.status import disk_usage, last_report
from robolearn.telemetry.dashboard import views
from robolearn.telemetry.events import Event, Tail, curves, cut_reasons, parse_events
from robolearn.telemetry.metrics import end_reason, is_unassisted_success, moving_mean
from robolearn.wire.v1.learner_pb2 import Record
from robolearn.wire.v1.robot_pb2 import SOURCE_HUMAN

Chart = dict[str, list[float | None]]  # "steps", and each line's values at those

_MAX_POINTS, _MAX_LISTED = 400, 200
_RATE_SPAN = 10  # update events over which the update-to-data ratio is averaged
_SECONDS_AT_ONCE, _BYTES_AT_ONCE = 5.0, 2**20
_RESULT, _ERROR = b"=", b"!"
_NICENESS = 5


@dataclass(slots=True)
class _Segment:
    """The records of one episode in one file of the experience log."""

    path: Path
    starts: tuple[int, ...] = ()  # the offsets of its first two records
    records: int = 0
    reward: float = 0.0
    assisted_steps: int = 0


@dataclass(slots=True)
class IndexedEpisode:
    """The location of consecutive steps of one episode, whether complete or cut."""

    id: EpisodeId
    last_index: int
    segments: list[_Segment] = field(default_factory=list)
    last: Step | None = None  # without its observation, if the log holds a last step

    @property
    def length(self) -> int:
        return sum(segment.records for segment in self.segments) - 1

    def records(self) -> Iterator[tuple[Path, Record]]:
        for segment in self.segments:
            left = segment.records
            for _, record in _read(segment.path, segment.starts[0]):
                if (record.session, record.step.episode) == self.id:
                    yield segment.path, record
                    if not (left := left - 1):
                        break


class EpisodeIndex:
    """Numbers episodes as `robolearn data list` does, reading each record only once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read_to: dict[Path, int] = {}
        self._sizes: dict[Path, int] = {}  # of the files that have been read completely
        self._open: dict[int, IndexedEpisode] = {}
        self.episodes: list[IndexedEpisode] = []

    def catch_up(self, deadline: float) -> bool:
        """Index new records until the deadline. Return whether the log's end was reached."""
        files = journal.files_in(self._folder)
        if deleted := self._read_to.keys() - files:
            self._forget(deleted)
        for path in files:
            with suppress(FileNotFoundError):  # deleted just now
                if (size := path.stat().st_size) == self._sizes.get(path):
                    continue
                for end, record in _read(path, self._read_to.setdefault(path, 0)):
                    self._add(path, record)
                    self._read_to[path] = end
                    if time.monotonic() > deadline:
                        return False
                self._sizes[path] = size
        return True

    def is_newest_of_its_robot(self, episode: IndexedEpisode) -> bool:
        return self._open.get(episode.id[0]) is episode

    def _add(self, path: Path, record: Record) -> None:
        step, session = record.step, record.session
        episode, name = self._open.pop(session, None), (session, step.episode)
        if episode is None or (episode.id, episode.last_index + 1) != (name, step.index):
            episode = IndexedEpisode(name, step.index)
        elif episode.length == 0:
            self.episodes.append(episode)
        if not episode.segments or episode.segments[-1].path != path:
            episode.segments.append(_Segment(path))
        segment, episode.last_index = episode.segments[-1], step.index
        if segment.records < 2:
            segment.starts += (self._read_to[path],)
        segment.records += 1
        segment.reward += step.reward
        segment.assisted_steps += step.source == SOURCE_HUMAN
        if step.terminated or step.truncated:
            episode.last = Step(
                *(step.episode, step.index, {}),
                terminated=step.terminated,
                truncated=step.truncated,
                partial=step.partial,
                success=step.success if step.HasField("success") else None,
                end_reason=step.end_reason,
            )
        else:
            self._open[session] = episode

    def _forget(self, deleted: set[Path]) -> None:
        for path in deleted:
            del self._read_to[path]
            self._sizes.pop(path, None)
        for episode in (*self.episodes, *self._open.values()):
            episode.segments = [each for each in episode.segments if each.path not in deleted]
        left = (episode for episode in self.episodes if episode.length > 0)
        self.episodes = sorted(left, key=_first_transition)


def _first_transition(episode: IndexedEpisode) -> tuple[str, int]:
    return [(each.path.name, start) for each in episode.segments[:2] for start in each.starts][1]


def _read(path: Path, start: int) -> Iterator[tuple[int, Record]]:
    """Yield each record from that offset on, with the offset of its end."""
    reader = journal.Reader(path)
    reader.end = max(reader.end, start)
    return ((reader.end, record) for record in experience.records(reader))


class History:
    """Follows a run's events and experience log as they grow."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._first_event = b""
        self._reset()

    def _reset(self) -> None:
        self._tail = Tail(self._run.events)
        self._index = EpisodeIndex(self._run.experience)
        self._cuts: dict[EpisodeId, str] = {}
        self._recent: deque[Event] = deque(maxlen=_MAX_LISTED)
        self._episodes = array("d")  # rows of steps, return, success and unassisted success
        self._has_success = False
        self._scalars: dict[str, array[float]] = defaultdict(lambda: array("d"))  # step, value

    def report(self, up_to: int = 0) -> dict[str, Any]:
        """Return the charts, and the episodes up to number `up_to` or else the newest.

        A long history takes several calls, until `is_complete` is true.
        """
        is_complete = self._catch_up()
        if stored := self._index.episodes:
            count, dropped = len(stored), dropped_episodes(self._run)
            last = min(up_to or count, count)
            numbers = range(max(0, last - _MAX_LISTED) + 1, last + 1)
            listed = [self._describe(number, dropped) for number in numbers]
        else:
            count = len(self._episodes) // 4
            numbered = enumerate(self._recent, count - len(self._recent) + 1)
            listed = [_describe_event(*each) for each in numbered]
        return {
            "charts": self._episode_charts() | self._scalar_charts(),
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
                playback = views.playback(spec, steps, episode.length, self._newest_policy())
                return playback | {"episode": self._describe(number, dropped_episodes(self._run))}
        raise InputError(
            f"Episode {number} is not in this run's experience",
            "Steps are kept on the learner's machine, so watch the run there",
        )

    def _newest_policy(self) -> Policy | None:
        """Return the newest checkpoint's policy, if it has a graph to run without torch."""
        from robolearn.policy.loading import load_policy  # here, because few pages play episodes

        with suppress(InputError):  # an episode still plays beside a damaged checkpoint
            if path := self._run.newest_checkpoint():
                checkpoint = Checkpoint.load(path).policy_alone()
                if checkpoint.manifest.spec.cameras and "policy" in checkpoint.graphs:
                    return load_policy(checkpoint, str(path))
        return None

    def _describe(self, number: int, dropped: set[EpisodeId]) -> dict[str, Any]:
        episode = self._index.episodes[number - 1]
        last = episode.last
        return {
            "number": number,
            "key": "{}-{}-{}".format(*episode.id, episode.last_index - episode.length),
            "return": sum(segment.reward for segment in episode.segments),
            "length": episode.length,
            "assisted_steps": sum(segment.assisted_steps for segment in episode.segments),
            "success": last.success if last else None,
            "outcome": outcome(last) if last else "open" if self._is_running(episode) else "cut",
            "end_reason": end_reason(last) if last else self._cuts.get(episode.id, "unfinished"),
            "dropped": episode.id in dropped,
            "stored": True,
        }

    def _is_running(self, episode: IndexedEpisode) -> bool:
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
            self._reset()
        self._first_event, deadline = first_event, time.monotonic() + _SECONDS_AT_ONCE
        while lines := self._tail.lines(_BYTES_AT_ONCE):
            for event in parse_events(lines):
                self._add(event)
            if time.monotonic() > deadline:
                return False
        return self._index.catch_up(deadline)

    def _add(self, event: Event) -> None:
        if event["kind"] == "episode":
            success, unassisted = bool(event.get("success")), is_unassisted_success(event)
            self._episodes.extend((event["steps"], event["return"], success, unassisted))
            self._has_success |= event.get("success") is not None
            self._recent.append(event)
        elif event["kind"] == "cut":
            self._cuts |= cut_reasons([event])
        else:
            for name, value in curves(event).items():
                self._scalars[name].extend((event["steps"], value))

    def _episode_charts(self) -> dict[str, Chart]:
        steps, returns, success, unassisted = _columns(self._episodes, 4)
        charts = {"return": _chart(steps, {"mean of ten": _mean_of_ten(returns), "each": returns})}
        if self._has_success:
            lines = {
                "unassisted": 100 * _mean_of_ten(unassisted),
                "with interventions": 100 * _mean_of_ten(success),
            }
            charts["success, % of ten"] = _chart(steps, lines)
        return charts

    def _scalar_charts(self) -> dict[str, Chart]:
        charts = {}
        for name, points in sorted(self._scalars.items()):
            steps, values = _columns(points, 2)
            if name == "updates":
                earlier = np.maximum(0, np.arange(len(steps)) - _RATE_SPAN)
                taken = steps - steps[earlier]
                values = (values - values[earlier])[taken > 0] / taken[taken > 0]
                name, steps = "updates per step", steps[taken > 0]
            charts[name.replace("_", " ")] = _chart(steps, {"value": values})
        return charts


def _describe_event(number: int, event: Event) -> dict[str, Any]:
    """Describe an episode from its event, on a machine that does not hold the experience log."""
    shown = ("return", "length", "success", "assisted_steps", "end_reason")
    return {key: event.get(key) for key in shown} | {
        "number": number,
        "key": str(number),
        "outcome": {True: "success", False: "failure", None: "unmarked"}[event.get("success")],
        "dropped": False,
        "stored": False,
    }


def _columns(rows: array[float], width: int) -> Array:
    """Return the columns of a flat table, with its rows sorted by the first column."""
    table = np.array(rows).reshape(-1, width)
    return table[np.argsort(table[:, 0], kind="stable")].T


def _mean_of_ten(values: Array) -> Array:
    return np.array(moving_mean(values.tolist()))


def _chart(steps: Array, lines: dict[str, Array]) -> Chart:
    places = np.linspace(0, len(steps) - 1, min(len(steps), _MAX_POINTS))
    kept = np.unique(places.round().astype(int))
    chart: Chart = {"steps": steps[kept].tolist()}
    for name, line in lines.items():
        chart[name] = [float(f"{each:.5g}") if np.isfinite(each) else None for each in line[kept]]
    return chart


class HistoryWorker:
    """Runs `History` in a process that starts on the first request and ends with its input."""

    def __init__(self, run: Run) -> None:
        self._run, self._run_id, self._lock = run, "", threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, method: Literal["report", "playback"], number: int) -> bytes:
        """Call that method of `History`, and return its result as JSON."""
        with self._lock:
            process, reply = self._ensure_process(), b""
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

    def _ensure_process(self) -> subprocess.Popen[bytes]:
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


def _serve_requests(run: Run) -> None:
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
    _serve_requests(Run(sys.argv[1]))
