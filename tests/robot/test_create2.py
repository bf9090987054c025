"""A Create sees cliffs only in front, and has no time-out of its own."""

from types import SimpleNamespace

import numpy as np
import pytest
from harness import lapse
from support import wait_for

from robolearn.core.errors import Fault
from robolearn.core.step import Source
from robolearn.robot.drivers import create2
from robolearn.robot.settings import DriverSettings
from robolearn.testing.devices.create2 import PASSIVE, Create2
from robolearn.testing.emulator import EmulatorSettings


class Bench:
    """The driver wired straight to the emulated device, on a clock that only they advance."""

    path, descriptor, is_plugged = "bench", None, True

    def __init__(self, monkeypatch, stack, **settings):
        self.device, self._now, self._frames = Create2(EmulatorSettings()), 0.0, []
        deadman = SimpleNamespace(is_alive=True, feed=self.open, close=self.open)
        monkeypatch.setattr(create2, "time", self)
        monkeypatch.setattr(create2, "Port", lambda *_: self)
        monkeypatch.setattr(create2, "Deadman", lambda *_: deadman)
        monkeypatch.setattr(create2.Create2, "_keep_stopping", lambda _: None)
        self.robot = create2.Create2(DriverSettings.parse({"robot": "create2", **settings}))
        stack.callback(self.robot.close)
        self.robot.engage()

    def drive(self, wheels, seconds):
        for _ in range(round(seconds / self.robot.period)):
            applied = self.robot.apply(np.array(wheels, float))
            assert applied.tolist() == self.device.goals or self.device.mode == PASSIVE
            self.sleep(self.robot.period)
            self.robot.read()
        return applied.tolist()

    def monotonic(self):
        return self._now

    def sleep(self, seconds):
        for _ in range(round(seconds / self.device.tick)):
            self._now += self.device.tick
            self._frames += self.device.advance(self.device.tick)

    def send(self, data):
        self.device.receive(data)

    def receive(self, timeout):
        self.sleep(timeout)
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def discard(self):
        self._frames = []

    def open(self):
        pass

    close = open


@pytest.fixture
def bench(monkeypatch, stack):
    return lambda **settings: Bench(monkeypatch, stack, **settings)


@pytest.mark.parametrize(("speed", "falls"), [(-200, True), (200, False)])
def test_the_emulated_one_stops_at_an_edge_only_going_forwards(speed, falls):
    device = Create2(EmulatorSettings())
    device.edge, device.heading = 300, np.sign(-speed) + 0j
    device.receive(bytes([create2.START, create2.SAFE]) + create2.encode_wheels(speed, speed))
    for _ in range(400):
        device.advance(0.005)
    assert (device.mode, device.is_dropped) == (PASSIVE, falls)


@pytest.mark.parametrize("period", [0.04, 0.2])
def test_it_reverses_to_where_it_came_from_and_no_further(bench, period):
    create = bench(max_speed=500, period=period)
    assert create.drive((-500, -500), 0.4) == [0, 0]
    for _ in range(3):
        create.drive((300, 300), 1.2)
        assert create.drive((-100, -100), 0.4) == [-100, -100]
        assert create.drive((-500, -500), 6) == [0, 0]
        assert 0 <= create.device.place.real < 15


def test_floor_that_it_has_turned_its_back_from_does_not_count(bench):
    create = bench()
    create.drive((300, 300), 1)
    assert create.drive((-150, 150), 1.2) == [-150, 150]
    start = create.drive((0, 0), 0.2) and create.device.place
    create.drive((-300, -300), 2)
    assert abs(create.device.place - start) < 15


def test_nor_do_wheels_that_slip_against_a_wall(bench):
    create = bench(max_speed=500)
    create.device.place = 450 + 0j
    for _ in range(8):
        create.drive((500, 500), 0.8)
        create.drive((-500, -500), 2)
    assert 450 <= create.device.place.real < 520


@pytest.mark.parametrize("gap", ["none", "lifted", "held", "unwatched"])
def test_it_forgets_the_floor_if_it_may_have_been_moved(bench, gap):
    create = bench()
    create.drive((300, 300), 1)
    if gap == "lifted":
        create.device.is_dropped = True
        with pytest.raises(Fault, match="dropped"):
            create.drive((0, 0), 0.1)
        create.device.is_dropped = False
    create.robot.halted = lambda: gap == "held"
    create.robot.stop()
    create.robot.halted = lambda: False
    create.sleep(3 if gap == "unwatched" else 0.1)
    create.robot.engage()
    assert create.drive((-100, -100), 0.2) == [-100 * (gap == "none")] * 2


def test_unequal_limits_let_it_neither_push_nor_reverse(bench):
    create = bench(max_speed=[100, 300])
    assert sum(create.drive((100, -300), 0.2)) == 0
    create.device.place, create.device.heading = 600 + 0j, 1 + 0j
    create.drive((0, 0), 0.1)
    assert sum(create.drive((-100, 300), 0.04)) == 0


def test_no_driving_takes_it_over_an_edge(bench, cases=6):
    rng, reversed_ = np.random.default_rng(0), 0
    for _ in range(cases):
        create = bench(max_speed=int(rng.choice([300, 500])))
        create.device.edge, create.device.heading = 175, np.exp(1j * rng.uniform(-1.5, 1.5))
        for _ in range(30):
            speed, turn = rng.uniform(-500, 250), rng.choice([0, 30, 300]) * rng.uniform(-1, 1)
            try:
                reversed_ += sum(create.drive((speed - turn, speed + turn), 0.32)) < 0
            except Fault as fault:
                assert "at a cliff" in fault.cause
                break
        create.sleep(0.3)
        assert not create.device.is_dropped
    assert reversed_ > cases


@pytest.mark.slow
def test_neither_a_reset_nor_a_person_backs_it_off_a_stair(emulate, harness):
    emulator = emulate("create2")
    emulator.device.edge = 175
    running = harness(emulator, -300, reset="random").arm()
    running.until(
        lambda: running.loop.command("steer", "-1 -1") and running.steps[-1].source is Source.HUMAN
    )
    assert abs(emulator.device.place) < 2
    assert not np.any([step.applied for step in running.steps if step.index])


@pytest.mark.slow
@pytest.mark.parametrize("end", ["computer's", "Create's"])
def test_it_is_stopped_as_soon_as_its_cable_is_back(emulate, harness, end):
    emulator = emulate("create2")
    device, running = emulator.device, harness(emulator, (-100, 100)).arm()
    if end == "computer's":
        emulator.switch(unplugged=True)
    else:
        device.receive = lambda data: []
        emulator.switch(silent=1)
    running.held()
    lapse(emulator, 0.3)
    assert device.speeds == [-100, 100]
    vars(device).pop("receive", None)
    emulator.switch(unplugged=False, silent=[])
    wait_for(lambda: not any(device.speeds), 3)
    running.arm()
