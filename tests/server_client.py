"""A policy server in a thread, and a client for it written from robot.proto."""

from contextlib import closing, contextmanager

import numpy as np
import zmq
from support import free_endpoint, make_checkpoint, make_step

from robolearn import Box, Image, Spec
from robolearn.core.process import Shutdown
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.run import Run
from robolearn.policy.loading import load_policy
from robolearn.serve.service import run_server
from robolearn.serve.settings import ServeSettings
from robolearn.wire import codec
from robolearn.wire.v1 import robot_pb2 as pb

SPEC = Spec({"eye": Image(12, 12), "q": Box([0], [1])}, Box([-1], [1]), 0.04)


def save(folder, version, spec=SPEC, **tuning):
    path = folder / f"v{version}.safetensors"
    make_checkpoint(spec, seed=version, version=version, **tuning).save(path)
    return path


def action_of(path, fill=1):
    policy = load_policy(Checkpoint.load(path), "")
    return policy.act([policy.observe(None, make_step(SPEC, fill=fill))], None)[0].action[0]


class Client:
    def __init__(self, endpoint, session=1):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, 20_000
        self.socket.connect(endpoint)
        self.session, self.index, self.close = session, 0, self.socket.close

    def send(self, **body):
        self.socket.send(pb.ToServer(session=self.session, **body).SerializeToString())

    def receive(self):
        return pb.ToRobot.FromString(self.socket.recv())

    def ask(self, **body):
        self.send(**body)
        return self.receive()

    def hello(self, spec=SPEC, version=1):
        return self.ask(hello=pb.Hello(protocol_version=version, spec=codec.encode_spec(spec)))

    def send_step(self, fill=1, episode=1):
        self.send(step=codec.encode_step(make_step(SPEC, episode, self.index, fill)))
        self.index += 1

    def act(self, **step):
        self.send_step(**step)
        answer = self.receive().action
        assert answer.index == self.index - 1
        return answer.policy_version, np.frombuffer(answer.action.data, "<f4")[0]


@contextmanager
def serving(folder, checkpoint, spec=SPEC, **settings):
    endpoint, shutdown = free_endpoint(), Shutdown()
    settings = ServeSettings(listen=endpoint, checkpoint=str(checkpoint), **settings)
    thread = shutdown.spawn(run_server, Run(folder / "run"), settings, shutdown)
    try:
        with closing(Client(endpoint)) as client:
            assert client.hello(spec).HasField("welcome")
            client.endpoint = endpoint
            yield client
    finally:
        shutdown.request()
        thread.join()
    shutdown.check()
