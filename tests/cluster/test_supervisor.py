"""The restart policy and the shutdown order, which every backend shares."""

import itertools
import time
from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from robolearn.cluster import supervisor
from robolearn.cluster.supervisor import Backend, Service, Supervisor
from robolearn.core.errors import RobolearnError
from robolearn.core.process import Shutdown
from robolearn.data.run import Run

_TICKS = itertools.count()


class FakeService(Service):
    """Its successive starts end at once with `exits`, and the next one runs until it is ended."""

    exit_code, gave_up, seconds_to_end = None, False, 60.0

    def __init__(self, role, *exits, is_hung=False):
        self.role, self._exits, self._is_hung = role, iter(exits), is_hung
        self.starts, self.asked_at = 0, None
        self.restart()

    def restart(self):
        self.starts, self.exit_code = self.starts + 1, next(self._exits, None)

    def failure(self):
        return RobolearnError(f"{self.role} ended with {self.exit_code}", "See its log")

    def new_output(self):
        return []

    def ask_to_end(self, save=True):
        if not self.was_asked_to_end:
            self.was_asked_to_end, self.asked_at = True, next(_TICKS)
        if self.exit_code is None and not self._is_hung:
            self.exit_code = 0

    def kill(self):
        self.exit_code = -9


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_POLL", 0.001)

    def run(*services, report=dict, until=lambda: False):
        backend = Mock(Backend, services=services, is_lockstep=True)
        backend.serving.return_value = nullcontext()
        backend.last_report = lambda service: {"time": time.time(), **report()}
        Supervisor(Run(tmp_path), backend, Mock(), Shutdown()).run(until)

    return run


@pytest.mark.parametrize("roles", [("robot", "serve", "learn", "eval"), ("station", "learn")])
def test_robots_end_first_and_the_learner_after_the_server(supervise, roles):
    services = [FakeService(role) for role in reversed(roles)]
    supervise(*services, until=lambda: True)
    assert tuple(each.role for each in sorted(services, key=lambda s: s.asked_at)) == roles


@pytest.mark.parametrize("role", ["station", "serve", "learn"])
def test_a_service_that_keeps_crashing_is_restarted_ten_times(supervise, role):
    service = FakeService(role, *[-9] * 20)
    with pytest.raises(RobolearnError, match=f"{role} ended with -9"):
        supervise(service)
    assert service.starts == 11


def test_many_stations_that_are_lost_together_all_come_back(supervise):
    stations = [FakeService("station", -9, 0) for _ in range(16)]
    supervise(*stations)
    assert {station.starts for station in stations} == {2}


def test_a_robot_is_never_restarted_and_neither_is_a_service_that_gave_up(supervise):
    robot, learner = FakeService("robot", -9), FakeService("learn", 2)
    learner.gave_up = True
    for service in (robot, learner):
        with pytest.raises(RobolearnError, match=service.role):
            supervise(service)
        assert service.starts == 1


def test_a_service_that_does_not_end_in_time_is_killed(supervise):
    server, learner = FakeService("serve", is_hung=True), FakeService("learn")
    server.seconds_to_end = 0.0
    with pytest.raises(RobolearnError, match="serve ended with -9"):
        supervise(server, learner, until=lambda: True)
    assert learner.exit_code == 0


@pytest.mark.parametrize("pending", [{"unstored": 3}, {"caught_up": False}])
def test_the_learner_gets_the_last_steps_and_their_updates_before_it_ends(supervise, pending):
    reports = iter([pending] * 50)
    services = FakeService("robot", 0), FakeService("serve"), FakeService("learn")
    supervise(*services, report=lambda: next(reports, {}))
    assert next(reports, None) is None
