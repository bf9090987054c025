"""Where a socket may listen, and whose keys it lets in."""

from contextlib import closing

import pytest
from support import wait_for

from robolearn.core.errors import InputError
from robolearn.wire.auth import Keys
from robolearn.wire.endpoint import Endpoint, ListenerSettings
from robolearn.wire.sockets import Dealer, Router, listen
from robolearn.wire.v1 import robot_pb2 as pb

ANY_PORT = "tcp://127.0.0.1:0"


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
