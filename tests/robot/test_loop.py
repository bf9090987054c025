"""The control loop, on a fake clock."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import robots
from harness import FakeClock, FakeClockHarness, during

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
    harness = FakeClockHarness()
    steps = harness.run(steps=60)
    assert [step.observation["count"][0] for step in steps] == list(range(1, 61))
    ends = [(step.index, step.partial) for step in steps if step.truncated]
    assert ends == [(25, False), (25, False), (10, True)]
    assert not any(step.terminated for step in steps)
    assert harness.loop.returns == [25, 25]
    assert np.diff([when for when, _ in harness.applied]) == pytest.approx(
        PERIOD
    )  # resets are free


def test_seconds_count_from_the_first_tick():
    harness = FakeClockHarness(robots.Hardware())
    harness.on_idle = lambda: harness.clock.now > 5 and harness.loop.command("arm")
    assert len(harness.run(seconds=0.99)) == 50


@pytest.mark.parametrize("delay", [None, 0.9 * PERIOD], ids=["missing", "late"])
def test_the_fallback_is_applied_within_the_period(delay):
    harness = FakeClockHarness(delay=lambda step: delay if step.index == 3 else 0.001)
    steps = harness.run(steps=10)
    assert [step.index for step in steps if step.source is Source.FALLBACK] == [4]
    assert (steps[3].applied, harness.loop.missed_deadlines) == ([0.0], 1)
    when, action = harness.applied[3]
    assert action == 0 and when < 4 * PERIOD


def test_a_stall_is_counted_and_not_followed_by_a_burst():
    harness = FakeClockHarness()
    apply = harness.robot.apply

    def stalling(action):
        applied = apply(action)
        harness.clock.sleep(3.5 * PERIOD if harness.robot.count == 5 else 0)
        return applied

    harness.robot.apply = stalling
    steps = harness.run(steps=10)
    assert [step.skipped_ticks for step in steps] == [0, 0, 0, 0, 3, 0, 0, 0, 0, 0]
    assert harness.loop.missed_deadlines == 3
    assert np.diff([when for when, _ in harness.applied]).min() == pytest.approx(PERIOD)


def test_learning_gets_what_was_applied_not_what_was_asked():
    harness = FakeClockHarness(max_change=0.2)
    apply = harness.robot.apply
    harness.robot.apply = lambda action: apply(action) / 2
    assert [step.applied[0] for step in harness.run(steps=4)] == pytest.approx(
        [0.1, 0.2, 0.25, 0.25]
    )


def test_lockstep_waits_for_slow_answers_and_never_sleeps():
    answers = itertools.cycle([None] * 50 + [0.0])
    harness = FakeClockHarness(delay=lambda step: next(answers), pace="lockstep")
    assert {step.source for step in harness.run(steps=5)} == {Source.POLICY}
    quick = FakeClockHarness(delay=lambda step: 0.0, pace="lockstep")
    assert len(quick.run(steps=100)) == 100 and quick.clock.now == 0


def test_hardware_does_not_even_reset_until_armed():
    harness = FakeClockHarness(robots.Hardware())
    calls_when_armed = []

    def arm_later():
        if harness.clock.now > 1:
            calls_when_armed.append(list(harness.robot.calls))
            harness.loop.command("arm")

    harness.on_idle = arm_later
    assert len(harness.run(steps=3)) == 3
    assert calls_when_armed == [[]]


def test_hardware_cannot_be_armed_without_a_server():
    harness = FakeClockHarness(robots.Hardware())
    harness.connected = False
    with pytest.raises(RobolearnError, match="no policy server"):
        harness.loop.command("arm")


@pytest.mark.parametrize("kind", [robots.Counter, robots.Hardware])
def test_the_watchdog_stops_the_robot_and_only_a_simulator_goes_on(kind):
    harness = FakeClockHarness(
        kind(), delay=lambda step: None if step.episode == 1 else 0.001, watchdog=0.2
    )
    harness.loop.command("arm")
    steps = harness.run(seconds=2)
    first = [step for step in steps if step.episode == 1]
    assert len(first) == 11 and first[-1].partial
    assert harness.robot.calls[12] == "stop"
    assert (len(steps) > len(first)) == kind.spec.simulated
    assert set(harness.idled) == (
        set() if kind.spec.simulated else {"stopped: the policy server does not answer"}
    )


@pytest.mark.parametrize("episode_steps", [1, 4, 10])
def test_the_watchdog_counts_on_through_short_episodes(episode_steps):
    robot = robots.Hardware()
    robot.episode_steps = episode_steps
    harness = FakeClockHarness(robot, delay=lambda step: None, watchdog=0.2)
    harness.loop.command("arm")
    assert len(harness.run(seconds=2)) == 11
    assert set(harness.idled) == {"stopped: the policy server does not answer"}


@pytest.mark.parametrize(("verb", "resets"), [("pause", 1), ("stop", 2), ("estop", 2)])
def test_a_hold_lasts_until_armed_even_for_a_simulator(verb, resets):
    def hold_at_five(step):
        if (step.episode, step.index) == (1, 5):
            harness.loop.command(verb)
        return 0.001

    harness = FakeClockHarness(delay=hold_at_five)
    harness.on_idle = lambda: harness.clock.now > 3 and harness.loop.command("arm")
    assert len(harness.run(steps=10)) == 10
    assert [when > 3 for when, _ in harness.applied] == [False] * 5 + [True] * 5
    assert harness.robot.calls.count("reset") == resets
    assert ("estop" in harness.robot.calls) == (verb == "estop")


def test_a_pause_does_not_soften_a_stop():
    harness = FakeClockHarness()
    harness.loop.command("estop")
    assert harness.loop.command("pause") == "emergency stop"


def test_a_stale_reading_stops_the_robot_and_is_not_sent():
    harness = FakeClockHarness(robots.Hardware())
    read = harness.robot.read
    harness.robot.read = lambda: replace(read(), age=2.0 if harness.robot.count >= 4 else 0.0)
    harness.loop.command("arm")
    assert [step.index for step in harness.run(seconds=2)] == [1, 2, 3]
    assert (
        harness.robot.calls[:6] == ["reset", *["apply"] * 4, "stop"] and len(harness.applied) == 4
    )
    assert "2.00 s old" in harness.idled[0]


@pytest.mark.parametrize(
    ("kind", "error", "message"),
    [
        (robots.Raises, RobolearnError, r"apply\(\) raised OSError: the cable fell out.*robots.py"),
        (robots.GoesNan, InputError, "'count' holds NaN"),
    ],
)
def test_a_fault_in_the_robots_code_stops_it(kind, error, message):
    harness = FakeClockHarness(kind())
    with pytest.raises(error, match=message):
        harness.run(steps=100)
    assert harness.robot.calls[-1] == "stop"


def fail():
    raise Fault("The elbow is too hot", "Let it cool")


def armed_harness(kind, **settings):
    """Return a harness that is armed again whenever it is held."""
    harness = FakeClockHarness(kind(), **settings)
    harness.on_idle = lambda: harness.loop.command("arm")
    return harness


@pytest.mark.parametrize("kind", [robots.Counter, robots.Hardware])
@pytest.mark.parametrize("fault_at", [3, 8])
def test_a_fault_brings_a_reset_whatever_pause_came_before(kind, fault_at):
    harness = armed_harness(kind)
    during(
        harness, "apply", lambda: harness.loop.command("pause"), lambda: harness.robot.count == 2
    )
    during(harness, "read", fail, lambda: harness.robot.count == fault_at)
    harness.run(steps=12)
    assert harness.robot.calls.count("reset") == 2


@pytest.mark.parametrize(
    ("verbs", "resets"), [("stop arm pause", 2), ("estop arm", 2), ("pause arm pause arm", 1)]
)
def test_a_hold_counts_even_if_it_is_lifted_before_the_loop_looks(verbs, resets):
    harness = armed_harness(robots.Hardware)
    commands = map(harness.loop.command, verbs.split())
    during(harness, "read", lambda: list(commands), lambda: harness.robot.count == 3)
    assert [step.index for step in harness.run(steps=5)] == [1, 2, 3, 1, 2]
    assert harness.robot.calls.count("reset") == resets


def test_a_second_pause_before_the_robot_has_gone_on_brings_no_reset():
    harness = armed_harness(robots.Hardware)
    during(harness, "read", lambda: harness.loop.command("pause"), lambda: harness.robot.count == 3)
    verbs = ["arm", "pause", "arm"]
    harness.on_idle = lambda: [harness.loop.command(verb) for verb in verbs]
    harness.run(steps=5)
    assert harness.robot.calls.count("reset") == 1


@pytest.mark.parametrize("verb", ["pause", "stop", "estop"])
def test_a_hold_while_the_motors_come_on_puts_off_the_reset(verb):
    harness = FakeClockHarness(robots.Hardware())
    harness.loop.command("arm")
    during(harness, "engage", lambda: harness.loop.command(verb))
    harness.on_idle = lambda: (harness.robot.note("armed"), harness.loop.command("arm"))
    harness.run(steps=1)
    moves = [call for call in harness.robot.calls if "stop" not in call]
    assert moves == ["armed", "reset", "apply"]


def test_an_action_that_an_emergency_stop_may_have_preceded_is_not_stored():
    harness = armed_harness(robots.Hardware)
    during(
        harness, "apply", lambda: harness.loop.command("estop"), lambda: harness.robot.count == 3
    )
    assert [step.observation["count"][0] for step in harness.run(steps=5)] == [1, 2, 3, 5, 6]
    assert harness.robot.calls[4:8] == ["estop", "apply", "stop", "reset"]


def test_an_action_that_a_pause_came_into_gets_its_whole_period():
    harness, stops = armed_harness(robots.Hardware), []
    during(harness, "apply", lambda: harness.loop.command("pause"))
    during(harness, "stop", lambda: stops.append(harness.clock.now))
    [step] = harness.run(steps=1)
    assert stops == [step.capture_time] and step.capture_time > step.applied_time


def test_a_fault_does_not_hide_an_emergency_stop():
    harness = FakeClockHarness(robots.Hardware())
    harness.loop.command("arm")
    during(
        harness,
        "read",
        lambda: harness.loop.command("estop") and fail(),
        lambda: harness.robot.count,
    )
    harness.run(seconds=1)
    assert set(harness.idled) == {"emergency stop"}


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
    harness = FakeClockHarness()
    read = harness.robot.read
    harness.robot.read = lambda: replace(read(), **(ending if harness.robot.index == 2 else {}))
    reasons = [step.end_reason for step in harness.run(steps=3)]
    assert reasons == ["", reason, "end of the run"]


@pytest.mark.parametrize(
    ("cut", "reason"),
    [
        (lambda harness: harness.loop.command("pause"), "paused"),
        (
            lambda harness: harness.loop.command("stop") and harness.loop.command("arm"),
            "stopped by the user",
        ),
        (lambda harness: harness.loop.command("estop"), "emergency stop"),
        (lambda harness: harness.shutdown.request(), "shutdown"),
        (lambda harness: setattr(harness, "connected", False), "the policy server does not answer"),
    ],
)
def test_a_cut_episode_is_closed_with_its_last_transition_and_the_reason(cut, reason):
    harness = armed_harness(robots.Hardware)
    during(harness, "read", lambda: cut(harness), lambda: harness.robot.count == 3)
    last = harness.run(steps=5)[2]
    assert (last.index, last.truncated, last.partial, last.end_reason) == (3, True, True, reason)
