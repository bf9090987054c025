"""A robot that uses nothing of robolearn but the generated messages. Port it to any language.

    python examples/bare_client.py tcp://127.0.0.1:7541 [EPISODES]

It is a point on a line that earns more the nearer it is to zero.
"""

from __future__ import annotations

import random
import struct
import sys
import time
from contextlib import suppress

import zmq

from robolearn.wire.v1 import robot_pb2 as pb

PERIOD, EPISODE_STEPS = 0.04, 25
SESSION = random.getrandbits(64) | 1
RANGE = pb.Space(box=pb.Box(low=[-1], high=[1]))
SPEC = pb.Spec(observations={"x": RANGE}, action=RANGE, period=PERIOD, simulated=True)

socket = zmq.Context().socket(zmq.DEALER)


class Forgotten(Exception):
    """The server has restarted."""


def tensor(value: float) -> pb.Tensor:
    return pb.Tensor(dtype=pb.Tensor.DTYPE_FLOAT32, shape=[1], data=struct.pack("<f", value))


def send(message: pb.ToServer) -> None:
    message.session = SESSION
    if socket.poll(0, zmq.POLLOUT):  # never wait for a server that is away
        socket.send(message.SerializeToString())


def receive(deadline: float) -> pb.ToRobot | None:
    if not socket.poll(max(0, int(1000 * (deadline - time.monotonic())))):
        return None
    message = pb.ToRobot.FromString(socket.recv())
    if message.session != SESSION:
        return pb.ToRobot()
    if message.refusal.code == pb.Refusal.CODE_UNKNOWN_SESSION:
        raise Forgotten
    if message.HasField("refusal"):
        sys.exit(f"{message.refusal.cause}. {message.refusal.remedy}.")
    return message


def await_action(step: pb.Step, deadline: float) -> float | None:
    while message := receive(deadline):
        answer = message.action
        if (answer.episode, answer.index) == (step.episode, step.index):
            return struct.unpack("<f", answer.action.data)[0]
    return None


def run_episode(episode: int) -> None:
    x, tick = random.uniform(-1, 1), time.monotonic()
    step = pb.Step(episode=episode, observation={"x": tensor(x)})
    for index in range(1, EPISODE_STEPS + 1):
        send(pb.ToServer(step=step))
        answer = await_action(step, tick + 0.8 * PERIOD)
        speed = answer or 0.0
        x += speed * PERIOD
        tick = max(tick + PERIOD, time.monotonic())
        time.sleep(max(0, tick - time.monotonic()))
        step = pb.Step(
            episode=episode,
            index=index,
            observation={"x": tensor(x)},
            applied=tensor(speed),
            source=pb.SOURCE_FALLBACK if answer is None else pb.SOURCE_POLICY,
            reward=-abs(x),
            truncated=index == EPISODE_STEPS,
        )
    send(pb.ToServer(step=step))


def greet() -> None:
    while True:
        send(pb.ToServer(hello=pb.Hello(protocol_version=1, spec=SPEC, name="bare client")))
        again = time.monotonic() + 0.2
        with suppress(Forgotten):
            while reply := receive(again):
                if reply.HasField("welcome"):
                    return


def main(endpoint: str, episodes: str = "100") -> None:
    socket.immediate, socket.linger = True, 500
    socket.connect(endpoint)
    greet()
    for episode in range(1, int(episodes) + 1):
        try:
            run_episode(episode)
        except Forgotten:
            greet()
    send(pb.ToServer(goodbye=pb.Goodbye()))
    socket.context.destroy()


if __name__ == "__main__":
    main(*sys.argv[1:])
