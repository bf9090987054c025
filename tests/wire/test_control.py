from contextlib import closing

import pytest
from support import wait_for

from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown
from robolearn.wire import control
from robolearn.wire.endpoint import Endpoint
from robolearn.wire.sockets import Dealer, Router
from robolearn.wire.v1.control_pb2 import Command, Outcome


def test_estop_reaches_a_robot_of_the_first_release(private_sockets):
    """That robot listens under this name, and understands these bytes."""
    said = []
    with closing(Router(Endpoint.local(private_sockets / "robot-77.control"))) as robot:
        stop = Shutdown().spawn(lambda: said.extend(control.tell_robots("estop", "abc")))
        envelope = robot.receive(20)
        assert envelope.open() == b"\x0a\x05estop\x12\x04abc "
        robot.send(envelope.peer, Outcome.FromString(b"\x12\x07stopped"))
        stop.join()
    assert said == ["stopped"]


def test_text_data_a_refusal_and_silence_all_come_as_outcomes():
    def handle(verb, argument):
        if verb == "load":
            raise InputError("why", "how")
        return Outcome(data=b"picture") if verb == control.PREVIEW else f"{verb} {argument}"

    socket = control.server_socket("abc")
    with control.listening(socket, handle, Shutdown()):
        assert control.ask([socket], "pin", "now", 20) == [Outcome(text="pin now")]
        assert control.fetch(socket, "0", 20) == b"picture"
        with pytest.raises(InputError, match=r"why\. how"):
            control.ask_one(socket, "load", "", 20)
    [silence] = control.ask([socket], "pin", "", 0.01)
    assert silence.exit_code == 1 and "did not answer" in silence.text
    assert control.fetch(socket, "0", 20) == b""


def test_combined_outcomes_name_every_failure_and_what_the_others_did():
    done = [Outcome(text="a: stopped"), Outcome(), Outcome(text="b: stopped")]
    failed = [Outcome(exit_code=1, text=f"{name} is away", remedy="Look") for name in "cd"]
    assert control.combine(done) == Outcome(text="a: stopped\nb: stopped")
    text = "c is away. d is away (a: stopped; b: stopped)"
    assert control.combine(done + failed) == Outcome(exit_code=1, text=text, remedy="Look")


def test_a_reply_can_still_be_read_when_the_service_ends_at_once():
    endpoint, ended = control.server_socket("abc"), Shutdown()

    def serve():
        with control.listening(endpoint, lambda verb, _: ended.request() or verb, Shutdown()):
            wait_for(lambda: ended.requested)

    thread = Shutdown().spawn(serve)
    with closing(Dealer(endpoint)) as dealer:
        wait_for(lambda: dealer.send(Command(verb="success")))
        wait_for(lambda: ended.requested)
        thread.join(0.1)  # as if the asker were slow to be scheduled
        assert Outcome.FromString(dealer.receive(5)).text == "success"
    thread.join()
