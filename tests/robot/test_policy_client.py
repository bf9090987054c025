"""The robot's policy client, against a scripted server."""

from contextlib import closing

import numpy as np
import pytest
from robots import Counter, Hardware
from support import make_step, wait_for

from robolearn.core.clock import Every
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.process import Shutdown
from robolearn.robot.policy_client import RemoteClient
from robolearn.robot.service import run_robot
from robolearn.robot.settings import RobotSettings
from robolearn.wire import codec, control
from robolearn.wire.auth import Keys
from robolearn.wire.endpoint import Endpoint, ListenerSettings
from robolearn.wire.sockets import Dealer, Router, listen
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


@pytest.mark.parametrize("host", ["0.0.0.0", "*", "[::]", "lo"])
def test_listening_beyond_loopback_needs_keys_or_saying_insecure(host):
    with pytest.raises(InputError, match=r"--keys.*--insecure"):
        listen(f"tcp://{host}:0", ListenerSettings())


def test_an_address_in_use_is_refused_and_a_file_is_not_deleted(private_sockets):
    for address in (ANY_PORT, f"ipc://{private_sockets}/taken"):
        with closing(listen(address, ListenerSettings())) as first:  # noqa: SIM117
            with pytest.raises(InputError, match="already in use"):
                Router(first.endpoint)
    (notes := private_sockets / "notes").write_text("precious")
    with pytest.raises(InputError, match="not a socket"):
        Router(Endpoint.local(notes))
    assert notes.read_text() == "precious"


@pytest.fixture
def keys(tmp_path, cli):
    assert cli("keys", tmp_path / "keys")[0] == 0
    return lambda name: Keys(tmp_path / "keys" / name)


def gets_in(router, keys):
    """Wait until a message has either arrived or been turned away."""
    with closing(Dealer(router.endpoint, keys)) as dealer:

        def outcome():
            dealer.send(pb.Goodbye())
            return "in" if router.receive(0.01) else "out" if dealer.handshake_failed() else None

        result = wait_for(outcome)
    while router.receive(0.05):
        pass
    return result == "in"


def test_only_listed_keys_get_in_and_the_list_is_live(keys, tmp_path, cli):
    with closing(Router(Endpoint.parse(ANY_PORT), keys("serve"))) as server:
        assert gets_in(server, keys("robot"))
        assert not gets_in(server, None)
        assert cli("keys", tmp_path / "keys", "--add-robot", "left")[0] == 0
        assert gets_in(server, keys("left"))
        (keys("serve").folder / "allowed" / "left.key").unlink()
        assert not gets_in(server, keys("left")) and server.refused_keys


def test_a_robots_key_can_neither_reach_the_learner_nor_pose_as_it(keys):
    (keys("robot").folder / "upstream.key").write_bytes(keys("learn").public)
    with closing(Router(Endpoint.parse(ANY_PORT), keys("learn"))) as learner:
        assert gets_in(learner, keys("serve"))
        assert not gets_in(learner, keys("robot"))
    (keys("robot").folder / "allowed").mkdir()
    (keys("robot").folder / "allowed" / "serve.key").write_bytes(keys("serve").public)
    with closing(Router(Endpoint.parse(ANY_PORT), keys("robot"))) as impostor:
        assert not gets_in(impostor, keys("serve"))


def test_keys_are_private_never_overwritten_and_survive_an_editor(keys, tmp_path, cli):
    path, secret = keys("serve").folder / "secret.key", keys("serve").secret
    assert path.stat().st_mode & 0o777 == 0o600
    assert cli("keys", tmp_path / "keys")[0] == 2
    assert cli("keys", tmp_path / "keys", "--add-robot", "../up")[0] == 2
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert keys("serve").secret == secret
