"""Flood our own server with bad messages, and its learner with a tenth as many, during training.

python benchmarks/junk.py [--messages 100000]
"""

from __future__ import annotations

import argparse
import time
from contextlib import suppress

import zmq
from bench import fuzz, report, scratch, support

from robolearn.robot.simulators import Reach


def flood(context: zmq.Context[zmq.Socket[bytes]], endpoint: str, count: int) -> None:
    with context.socket(zmq.DEALER) as sender:
        sender.linger, sender.sndtimeo = 0, 10_000
        sender.connect(endpoint)
        for frames in fuzz.hostile_messages(Reach.spec, count, seed=0):
            sender.send_multipart(frames)
            with suppress(zmq.Again):
                sender.recv(zmq.NOBLOCK)
        time.sleep(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=100_000)
    args = parser.parse_args()
    with scratch() as (folder, processes), zmq.Context() as context:
        server, learner, run = support.free_endpoint(), support.free_endpoint(), folder / "run"
        services = [
            processes.start("robot", "--robot", "sim-reach", "--server", server),
            processes.start("serve", run, "--listen", server, "--learner", learner),
            processes.start("learn", run, "--listen", learner),
        ]
        support.wait_for(lambda: support.status(run)["steps"])
        began = time.monotonic()
        for endpoint, count in ((server, args.messages), (learner, args.messages // 10)):
            flood(context, endpoint, count)
        seconds = round(time.monotonic() - began)
        said = [service.interrupt() for service in services]
        refused = support.status(run)["refused_messages"]
        report(sent=args.messages, seconds=seconds, refused=refused, robot=said[0].splitlines()[-1])


if __name__ == "__main__":
    main()
