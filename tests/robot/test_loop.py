"""The control loop, on a fake clock."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import robots
from rigs import FakeClock, FakeClockRig, during

from robolearn.core.clock import Ticker
from robolearn.core.errors import Fault, InputError, RobolearnError
from robolearn.core.step import Source

PERIOD = robots.Counter.spec.period


def test_sleeping_late_does_not_add_up():
    clock = FakeClock(overshoot=0.001)
    ticker = Ticker(0.04, 0.8, clock)
    assert sum(ticker.wait() for _ in range(1000)) == 0
    assert clock.now == pytest.approx(40.001)


def test_every_step_is_sent_once_and_the_last_is_marked():
    rig = FakeClockRig()
    steps = rig.run(steps=60)
    assert [step.observation["count"][0] for step in steps] == list(range(1, 61))
    ends = [(step.index, step.partial) for step in steps if step.truncated]
    assert ends == [(25, False), (25, False), (10, True)]
    assert not any(step.terminated for step in steps)
    assert rig.loop.returns == [25, 25]
    assert np.diff([when for when, _ in rig.applied]) == pytest.approx(PERIOD)  # resets are free


def test_seconds_count_from_the_first_tick():
    rig = FakeClockRig(robots.Hardware())
    rig.on_idle = lambda: rig.clock.now > 5 and rig.loop.command("arm")
    assert len(rig.run(seconds=0.99)) == 50


@pytest.mark.parametrize("delay", [None, 0.9 * PERIOD], ids=["missing", "late"])
def test_the_fallback_is_applied_within_the_period(delay):
    rig = FakeClockRig(delay=lambda step: delay if step.index == 3 else 0.001)
    steps = rig.run(steps=10)
    assert [step.index for step in steps if step.source is Source.FALLBACK] == [4]
    assert (steps[3].applied, rig.loop.missed_deadlines) == ([0.0], 1)
    when, action = rig.applied[3]
    assert action == 0 and when < 4 * PERIOD


def test_a_stall_is_counted_and_not_followed_by_a_burst():
    rig = FakeClockRig()
    apply = rig.robot.apply

    def stalling(action):
        applied = apply(action)
        rig.clock.sleep(3.5 * PERIOD if rig.robot.count == 5 else 0)
        return applied

    rig.robot.apply = stalling
    steps = rig.run(steps=10)
    assert [step.skipped_ticks for step in steps] == [0, 0, 0, 0, 3, 0, 0, 0, 0, 0]
    assert rig.loop.missed_deadlines == 3
    assert np.diff([when for when, _ in rig.applied]).min() == pytest.approx(PERIOD)


def test_learning_gets_what_was_applied_not_what_was_asked():
    rig = FakeClockRig(max_change=0.2)
    apply = rig.robot.apply
    rig.robot.apply = lambda action: apply(action) / 2
    assert [step.applied[0] for step in rig.run(steps=4)] == pytest.approx([0.1, 0.2, 0.25, 0.25])


def test_lockstep_waits_for_slow_answers_and_never_sleeps():
    answers = itertools.cycle([None] * 50 + [0.0])
    rig = FakeClockRig(delay=lambda step: next(answers), pace="lockstep")
    assert {step.source for step in rig.run(steps=5)} == {Source.POLICY}
    quick = FakeClockRig(delay=lambda step: 0.0, pace="lockstep")
    assert len(quick.run(steps=100)) == 100 and quick.clock.now == 0


def test_hardware_does_not_even_reset_until_armed():
    rig = FakeClockRig(robots.Hardware())
    calls_when_armed = []

    def arm_later():
        if rig.clock.now > 1:
            calls_when_armed.append(list(rig.robot.calls))
            rig.loop.command("arm")

    rig.on_idle = arm_later
    assert len(rig.run(steps=3)) == 3
    assert calls_when_armed == [[]]


def test_hardware_cannot_be_armed_without_a_server():
    rig = FakeClockRig(robots.Hardware())
    rig.connected = False
    with pytest.raises(RobolearnError, match="no policy server"):
        rig.loop.command("arm")


@pytest.mark.parametrize("kind", [robots.Counter, robots.Hardware])
def test_the_watchdog_stops_the_robot_and_only_a_simulator_goes_on(kind):
    rig = FakeClockRig(
        kind(), delay=lambda step: None if step.episode == 1 else 0.001, watchdog=0.2
    )
    rig.loop.command("arm")
    steps = rig.run(seconds=2)
    first = [step for step in steps if step.episode == 1]
    assert len(first) == 11 and first[-1].partial
    assert rig.robot.calls[12] == "stop"
    assert (len(steps) > len(first)) == kind.spec.simulated
    assert set(rig.idled) == (
        set() if kind.spec.simulated else {"stopped: the policy server does not answer"}
    )


@pytest.mark.parametrize("episode_steps", [1, 4, 10])
def test_the_watchdog_counts_on_through_short_episodes(episode_steps):
    robot = robots.Hardware()
    robot.episode_steps = episode_steps
    rig = FakeClockRig(robot, delay=lambda step: None, watchdog=0.2)
    rig.loop.command("arm")
    assert len(rig.run(seconds=2)) == 11
    assert set(rig.idled) == {"stopped: the policy server does not answer"}


@pytest.mark.parametrize(("verb", "resets"), [("pause", 1), ("stop", 2), ("estop", 2)])
def test_a_hold_lasts_until_armed_even_for_a_simulator(verb, resets):
    def hold_at_five(step):
        if (step.episode, step.index) == (1, 5):
            rig.loop.command(verb)
        return 0.001

    rig = FakeClockRig(delay=hold_at_five)
    rig.on_idle = lambda: rig.clock.now > 3 and rig.loop.command("arm")
    assert len(rig.run(steps=10)) == 10
    assert [when > 3 for when, _ in rig.applied] == [False] * 5 + [True] * 5
    assert rig.robot.calls.count("reset") == resets
    assert ("estop" in rig.robot.calls) == (verb == "estop")


def test_a_pause_does_not_soften_a_stop():
    rig = FakeClockRig()
    rig.loop.command("estop")
    assert rig.loop.command("pause") == "emergency stop"


def test_a_stale_reading_stops_the_robot_and_is_not_sent():
    rig = FakeClockRig(robots.Hardware())
    read = rig.robot.read
    rig.robot.read = lambda: replace(read(), age=2.0 if rig.robot.count >= 4 else 0.0)
    rig.loop.command("arm")
    assert [step.index for step in rig.run(seconds=2)] == [1, 2, 3]
    assert rig.robot.calls[:6] == ["reset", *["apply"] * 4, "stop"] and len(rig.applied) == 4
    assert "2.00 s old" in rig.idled[0]


@pytest.mark.parametrize(
    ("kind", "error", "message"),
    [
        (robots.Raises, RobolearnError, r"apply\(\) raised OSError: the cable fell out.*robots.py"),
        (robots.GoesNan, InputError, "'count' holds NaN"),
    ],
)
def test_a_fault_in_the_robots_code_stops_it(kind, error, message):
    rig = FakeClockRig(kind())
    with pytest.raises(error, match=message):
        rig.run(steps=100)
    assert rig.robot.calls[-1] == "stop"


def fail():
    raise Fault("The elbow is too hot", "Let it cool")


def armed_rig(kind, **settings):
    """Return a rig that is armed again whenever it is held."""
    rig = FakeClockRig(kind(), **settings)
    rig.on_idle = lambda: rig.loop.command("arm")
    return rig


@pytest.mark.parametrize("kind", [robots.Counter, robots.Hardware])
@pytest.mark.parametrize("fault_at", [3, 8])
def test_a_fault_brings_a_reset_whatever_pause_came_before(kind, fault_at):
    rig = armed_rig(kind)
    during(rig, "apply", lambda: rig.loop.command("pause"), lambda: rig.robot.count == 2)
    during(rig, "read", fail, lambda: rig.robot.count == fault_at)
    rig.run(steps=12)
    assert rig.robot.calls.count("reset") == 2


@pytest.mark.parametrize(
    ("verbs", "resets"), [("stop arm pause", 2), ("estop arm", 2), ("pause arm pause arm", 1)]
)
def test_a_hold_counts_even_if_it_is_lifted_before_the_loop_looks(verbs, resets):
    rig = armed_rig(robots.Hardware)
    commands = map(rig.loop.command, verbs.split())
    during(rig, "read", lambda: list(commands), lambda: rig.robot.count == 3)
    assert [step.index for step in rig.run(steps=5)] == [1, 2, 3, 1, 2]
    assert rig.robot.calls.count("reset") == resets


def test_a_second_pause_before_the_robot_has_gone_on_brings_no_reset():
    rig = armed_rig(robots.Hardware)
    during(rig, "read", lambda: rig.loop.command("pause"), lambda: rig.robot.count == 3)
    verbs = ["arm", "pause", "arm"]
    rig.on_idle = lambda: [rig.loop.command(verb) for verb in verbs]
    rig.run(steps=5)
    assert rig.robot.calls.count("reset") == 1


@pytest.mark.parametrize("verb", ["pause", "stop", "estop"])
def test_a_hold_while_the_motors_come_on_puts_off_the_reset(verb):
    rig = FakeClockRig(robots.Hardware())
    rig.loop.command("arm")
    during(rig, "engage", lambda: rig.loop.command(verb))
    rig.on_idle = lambda: (rig.robot.note("armed"), rig.loop.command("arm"))
    rig.run(steps=1)
    moves = [call for call in rig.robot.calls if "stop" not in call]
    assert moves == ["armed", "reset", "apply"]


def test_an_action_that_an_emergency_stop_may_have_preceded_is_not_stored():
    rig = armed_rig(robots.Hardware)
    during(rig, "apply", lambda: rig.loop.command("estop"), lambda: rig.robot.count == 3)
    assert [step.observation["count"][0] for step in rig.run(steps=5)] == [1, 2, 3, 5, 6]
    assert rig.robot.calls[4:8] == ["estop", "apply", "stop", "reset"]


def test_an_action_that_a_pause_came_into_gets_its_whole_period():
    rig, stops = armed_rig(robots.Hardware), []
    during(rig, "apply", lambda: rig.loop.command("pause"))
    during(rig, "stop", lambda: stops.append(rig.clock.now))
    [step] = rig.run(steps=1)
    assert stops == [step.capture_time] and step.capture_time > step.applied_time


def test_a_fault_does_not_hide_an_emergency_stop():
    rig = FakeClockRig(robots.Hardware())
    rig.loop.command("arm")
    during(rig, "read", lambda: rig.loop.command("estop") and fail(), lambda: rig.robot.count)
    rig.run(seconds=1)
    assert set(rig.idled) == {"emergency stop"}


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ({"truncated": True, "success": True}, "time limit"),
        ({"terminated": True, "success": True}, "success"),
        ({"terminated": True, "success": False}, "failure"),
        ({"terminated": True}, "terminated"),
    ],
)
def test_a_last_step_says_how_the_robot_ended_its_episode(ending, reason):
    rig = FakeClockRig()
    read = rig.robot.read
    rig.robot.read = lambda: replace(read(), **(ending if rig.robot.index == 2 else {}))
    reasons = [step.end_reason for step in rig.run(steps=3)]
    assert reasons == ["", reason, "end of the run"]


@pytest.mark.parametrize(
    ("cut", "reason"),
    [
        (lambda rig: rig.loop.command("pause"), "paused"),
        (lambda rig: rig.loop.command("stop") and rig.loop.command("arm"), "stopped by the user"),
        (lambda rig: rig.loop.command("estop"), "emergency stop"),
        (lambda rig: rig.shutdown.request(), "shutdown"),
        (lambda rig: setattr(rig, "connected", False), "the policy server does not answer"),
    ],
)
def test_a_cut_episode_is_closed_with_its_last_transition_and_the_reason(cut, reason):
    rig = armed_rig(robots.Hardware)
    during(rig, "read", lambda: cut(rig), lambda: rig.robot.count == 3)
    last = rig.run(steps=5)[2]
    assert (last.index, last.truncated, last.partial, last.end_reason) == (3, True, True, reason)
