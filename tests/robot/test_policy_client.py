"""The robot's policy client, against a scripted server."""

from contextlib import closing

import numpy as np
import pytest
from robots import Counter, Hardware
from support import make_step, wait_for

from robolearn.core.clock import Every
from robolearn.core.errors import RobolearnError
from robolearn.core.process import Shutdown
from robolearn.robot.policy_client import RemoteClient
from robolearn.robot.service import run_robot
from robolearn.robot.settings import RobotSettings
from robolearn.wire import codec, control
from robolearn.wire.endpoint import ListenerSettings
from robolearn.wire.sockets import listen
from robolearn.wire.v1 import robot_pb2 as pb

ANY_PORT = "tcp://127.0.0.1:0"


def test_late_foreign_and_unusable_answers_are_dropped_and_counted():
    with closing(listen(ANY_PORT, ListenerSettings())) as server:
        client = RemoteClient(Counter.spec, RobotSettings(robot="x", server=str(server.endpoint)))
        envelope = wait_for(lambda: client.connect(0) or server.receive(0))
        session = codec.parse(pb.ToServer, envelope.open()).session

        def answer(episode, index, value, session=session):
            action = pb.Action(
                episode=episode, index=index, action=codec.encode_tensor(np.float32([value]))
            )
            server.send(envelope.peer, pb.ToRobot(session=session, action=action))

        server.send(envelope.peer, pb.ToRobot(session=session, welcome={}))
        wait_for(lambda: client.connect(0.01) or client.connected)
        client.send(make_step(Counter.spec, episode=2, index=1))
        answer(2, 0, 0.1)  # the step before
        answer(1, 1, 0.2)  # the same step of the episode before
        answer(2, 1, 0.3, session=session ^ 2)
        answer(2, 1, np.nan)
        answer(2, 1, 0.5)
        assert (client.receive(20), client.dropped_answers) == ([0.5], 4)
        client.close()


class Server:
    """Answers a real hardware robot's service, which runs in a thread, until it is frozen."""

    def __init__(self):
        self.router, self.shutdown = listen(ANY_PORT, ListenerSettings()), Shutdown()
        self.states, self.freezes_at, self.is_frozen = [], lambda message: False, False
        where = str(self.router.endpoint)
        settings = RobotSettings(robot="robots:Hardware", server=where, episode_steps=3)
        self._threads = [
            self.shutdown.spawn(self._answer),
            self.shutdown.spawn(run_robot, settings, self.shutdown),
        ]

    def _answer(self):
        while not (self.shutdown.requested or self.is_frozen):
            if envelope := self.router.receive(0.01):
                message = codec.parse(pb.ToServer, envelope.open())
                reply = pb.ToRobot(session=message.session)
                if message.HasField("idle"):
                    self.states.append(message.idle.reason)
                elif message.HasField("hello"):
                    reply.welcome.SetInParent()
                    self.router.send(envelope.peer, reply)
                self.is_frozen = self.freezes_at(message)

    def close(self):
        self.shutdown.request()
        for thread in self._threads:
            thread.join()
        self.router.close()
        self.shutdown.check()


def tell(verb):
    return control.ask_one(control.robot_socket(), verb, "", 20).removeprefix("robots:Hardware: ")


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(Hardware, "note", lambda self, call, *_: made.append(call))
    made = []
    return made


@pytest.fixture
def server(calls):
    with closing(Server()) as started:
        wait_for(lambda: started.states)
        yield started


@pytest.mark.parametrize("is_killed", [True, False], ids=["killed", "frozen"])
def test_hardware_is_not_armed_a_moment_after_its_server_has_gone(server, calls, is_killed):
    server.freezes_at = lambda message: True  # which leaves its last Welcome unread
    wait_for(lambda: server.is_frozen)
    if is_killed:
        server.router.close()
    with pytest.raises(RobolearnError, match="policy server"):
        tell("arm")
    assert calls == [] and tell("state") != "running"


def test_hardware_is_not_reset_when_its_server_has_gone_between_episodes(server, calls):
    server.freezes_at = lambda message: message.step.truncated
    tell("arm")
    wait_for(lambda: tell("state") == "stopped: the policy server does not answer")
    assert calls.count("reset") == 1


def test_the_server_hears_of_each_new_state_without_waiting_for_a_heartbeat(calls, monkeypatch):
    def every(seconds, **options):
        return Every(seconds if seconds < 1 else 1000, **options)

    monkeypatch.setattr("robolearn.robot.policy_client.Every", every)
    with closing(Server()) as server:
        wait_for(lambda: server.states)
        for verb, state in [("stop", "stopped by the user"), ("estop", "emergency stop")]:
            tell(verb)
            wait_for(lambda state=state: server.states[-1] == state, 20)
        tell("arm")
        wait_for(lambda: "running" in server.states, 20)  # before any step: a reset can be long
