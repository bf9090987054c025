"""Many robots on one server and one learner.

python benchmarks/fleet.py robots [--seconds 60]     16 without a camera at 20 Hz, and 4 with at 25
python benchmarks/fleet.py clients [--seconds 10]    1 to 256 light clients in one process
python benchmarks/fleet.py costs [--seconds 20]      what one camera step takes, raw and as JPEG
"""

from __future__ import annotations

import argparse
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import zmq
from bench import REACH, report, scratch, support

from robolearn import Box, Spec
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.run import Run
from robolearn.data.status import last_report
from robolearn.wire import codec
from robolearn.wire.v1 import robot_pb2 as pb

LIGHT = Spec({"q": Box([-1] * 12, [1] * 12)}, Box([-1] * 6, [1] * 6), 0.05, simulated=True)
EPISODE = 100  # steps
IDLE = ("--warmup-steps", 50_000)  # so that the learner only takes steps in


def robots(seconds: float) -> None:
    for robot, count, period in [("gym:Pendulum-v1", 16, 0.05), (REACH, 4, 0.04)]:
        with scratch() as (folder, processes):
            flags = ("--robot", robot, "--robots", count, "--period", period, "--seed", 0)
            train = processes.start("train", "run", *flags, "--seconds", seconds)
            said, status = train.finish(seconds=seconds + 120), support.status(folder / "run")
            report(
                robot=robot,
                robots=count,
                taken=sum(map(int, re.findall(r"stopped after (\d+)", said))),
                stored=sum(step.index > 0 for step in support.stored_steps(folder / "run")),
                **{key: status[key] for key in ("missed_deadlines", "latency_ms", "updates")},
            )


class Client:
    """A robot that computes nothing and sends a step every period, answered or not."""

    def __init__(self, endpoint: str, session: int) -> None:
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger = 0
        self.socket.connect(endpoint)
        self._session, self._count, self.sent = session, 0, 0.0
        self._step = codec.encode_step(support.make_step(LIGHT, index=1))
        self._first = codec.encode_step(support.make_step(LIGHT))

    def greet(self) -> bool:
        self._send(hello=pb.Hello(protocol_version=1, spec=codec.encode_spec(LIGHT)))
        return pb.ToRobot.FromString(self.socket.recv()).HasField("welcome")

    def step(self) -> None:
        episode, self._index = divmod(self._count, EPISODE)
        step = self._step if self._index else self._first
        step.episode, step.index, self._count = episode + 1, self._index, self._count + 1
        self.sent = time.monotonic()
        self._send(step=step)

    def is_answered(self) -> bool:
        reply = pb.ToRobot.FromString(self.socket.recv())
        return reply.HasField("action") and reply.action.index == self._index

    def _send(self, **body: object) -> None:
        self.socket.send(pb.ToServer(session=self._session, **body).SerializeToString())


def drive(clients: list[Client], seconds: float) -> tuple[int, list[float]]:
    """Ticks are spread evenly over the period, as those of separate robots would be."""
    poller, owners = zmq.Poller(), {client.socket: client for client in clients}
    for socket in owners:
        poller.register(socket, zmq.POLLIN)
    began, gap, sent, latencies = time.monotonic(), LIGHT.period / len(clients), 0, []
    while (now := time.monotonic()) < began + seconds:
        while began + sent * gap <= now:
            clients[sent % len(clients)].step()
            sent += 1
        for socket, _ in poller.poll(1):
            if owners[socket].is_answered():
                latencies.append(time.monotonic() - owners[socket].sent)
    return sent, latencies


def usage(run: Path, work: Callable[[], object]) -> dict[str, float]:
    """Return what the services used during `work`."""
    pids = {role: support.status(run)["pids"][role][0] for role in ("serve", "learn")}
    pids["clients"] = os.getpid()

    def used(pid: int) -> float:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    before, began = {role: used(pid) for role, pid in pids.items()}, time.monotonic()
    stored = support.status(run)["stored_steps"]
    work()
    seconds = time.monotonic() - began
    figures = {"stored_per_second": (support.status(run)["stored_steps"] - stored) / seconds}
    for role, pid in pids.items():
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        figures[f"{role}_cores"] = (used(pid) - before[role]) / seconds
        figures[f"{role}_mb"] = pages * os.sysconf("SC_PAGE_SIZE") / 1e6
    return {name: round(value, 3) for name, value in figures.items()}


def services(processes: support.Processes, serve: tuple = (), learn: tuple = ()) -> str:
    server, learner = support.free_endpoint(), support.free_endpoint()
    processes.start("learn", "run", "--listen", learner, *learn)
    processes.start("serve", "run", "--listen", server, "--learner", learner, *serve)
    return server


def clients(seconds: float) -> None:
    with scratch() as (folder, processes):
        server, joined, results = services(processes), list[Client](), []
        for count in (1, 4, 16, 64, 128, 192, 256):
            while len(joined) < count:
                joined.append(Client(server, len(joined) + 1))
                support.wait_for(joined[-1].greet)
            drive(joined, 2 if count > 1 else 12)  # the first sees the warm-up out
            used = usage(folder / "run", lambda: results.append(drive(joined, seconds)))
            sent, latencies = results[-1]
            timely = sum(each <= 0.8 * LIGHT.period for each in latencies)
            report(
                clients=count,
                median_and_p99_ms=latencies
                and (np.percentile(latencies, [50, 99]) * 1000).round(2).tolist(),
                missed_share=round(max(0, 1 - timely / sent), 4),
                updates_per_second=support.status(folder / "run")["updates_per_second"],
                **used,
            )


def costs(seconds: float) -> None:
    for jpeg in [(), ("--jpeg", 90)]:
        with scratch() as (folder, processes):
            run, server = Run(folder / "run"), services(processes, jpeg, IDLE)
            for _ in range(4):
                processes.start("robot", "--robot", REACH, "--server", server)
            support.wait_for(lambda run=run: support.status(run.path)["stored_steps"] > 300)
            used = usage(run.path, lambda: time.sleep(seconds))
            size = sum(path.stat().st_size for path in run.experience.iterdir())
            policy = Checkpoint.load(run.newest_checkpoint()).policy_alone()
            report(
                jpeg=bool(jpeg),
                bytes_a_step=size // last_report(run, "learn")["stored_steps"],
                **{
                    f"{role}_ms_a_step": round(
                        1000 * used[f"{role}_cores"] / used["stored_per_second"], 2
                    )
                    for role in ("serve", "learn")
                },
                policy_bytes=len(policy.to_bytes()),
                serve_mb=used["serve_mb"],
            )


def main() -> None:
    usual = {"robots": (robots, 60), "clients": (clients, 10), "costs": (costs, 20)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=usual)
    parser.add_argument("--seconds", type=float)
    args = parser.parse_args()
    measure, seconds = usual[args.what]
    measure(args.seconds or seconds)


if __name__ == "__main__":
    main()
