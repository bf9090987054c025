import numpy as np
import pytest
import robots
from hypothesis import given
from hypothesis import strategies as st

from robolearn import Box, Discrete, Limits, Spec
from robolearn.core.errors import InputError
from robolearn.core.step import Source
from robolearn.robot.driver import Driver
from robolearn.robot.guard import Guard
from robolearn.robot.settings import DriverSettings

PERIOD, SLACK = 0.05, 1e-5  # the slack is float32 rounding
SPEC = Spec({"q": Box([-9] * 4, [9] * 4)}, Box([-2, -0.5], [2, 1.5]), PERIOD)

value = st.floats(-3, 3) | st.floats() | st.sampled_from([1e30, -1e30])
command = st.none() | st.lists(value, min_size=2, max_size=2) | st.lists(value, max_size=3)
commands = st.lists(st.tuples(command, st.integers(1, 40)), max_size=12)  # each held for a while
limit = st.floats(0.01, 3)


@given(
    st.sampled_from(["velocity", "position", "delta"]),
    *(limit, limit, st.none() | limit, st.none() | limit),
    commands,
)
def test_no_sequence_of_commands_gets_past(control, below, above, speed, change, sequence):
    guard = Guard(SPEC, Limits(control, "q", -below, above, speed, change))
    position, last = np.zeros(2), np.zeros(2)
    for asked in (asked for asked, ticks in sequence for _ in range(ticks)):
        action, _ = guard.filter(asked, {"q": np.float32([*position, 0, 0])})
        move = {"velocity": action * PERIOD, "delta": action, "position": action - position}[
            control
        ]
        position = position + move
        assert action.dtype == np.float32 and action.shape == (2,)
        assert (action >= SPEC.action.low).all() and (action <= SPEC.action.high).all()
        assert (position >= -below - SLACK).all() and (position <= above + SLACK).all()
        assert (abs(move) <= (speed or np.inf) * PERIOD + SLACK).all()
        assert (abs(action - last) <= (change or np.inf) + 10 * SLACK).all()
        last = action


def test_a_joint_brakes_so_as_to_just_reach_its_limit():
    guard = Guard(SPEC, Limits("velocity", "q", -1, 1, max_change=0.1))
    position, speeds = np.zeros(4, np.float32), []
    for _ in range(60):
        speeds.append(guard.filter([2, 0], {"q": position})[0][0])
        position[0] += speeds[-1] * PERIOD
    assert position[0] == pytest.approx(1, abs=SLACK)
    assert max(speeds) == pytest.approx(1.4, abs=0.05)


def test_a_joint_outside_its_range_can_only_come_back():
    guard, seen = Guard(SPEC, Limits("velocity", "q", -1, 1)), {"q": np.float32([1.5, -1.5, 0, 0])}
    assert guard.filter([1, -0.5], seen)[0].tolist() == [0, 0]
    assert guard.filter([-1, 0.5], seen)[0].tolist() == [-1, 0.5]


def test_a_position_robot_falls_back_to_where_it_is_and_starts_without_a_jump():
    guard = Guard(SPEC, Limits("position", "q", max_speed=1.0))
    seen = {"q": np.float32([1.0, 0.25, 0, 0])}
    assert guard.filter(None, seen)[0].tolist() == [1.0, 0.25]
    assert guard.filter([-2, 1.5], seen)[0] == pytest.approx([0.95, 0.30])
    assert guard.filter([np.nan, 0], seen) == (pytest.approx([0.95, 0.30]), Source.FALLBACK)


@pytest.mark.parametrize(("asked", "applied"), [([2], 2), ([3], 0), ([-1], 0), ([np.nan], 0)])
def test_an_impossible_choice_falls_back(asked, applied):
    guard = Guard(Spec(SPEC.observations, Discrete([3]), PERIOD), Limits())
    assert guard.filter(asked, {})[0].tolist() == [applied]


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (Limits(max_position=1), "needs 2 joint positions"),
        (Limits("position"), "needs 2 joint positions"),
        (Limits(max_speed=[1, 2, 3]), "max_speed.*2 actions"),
        (Limits(max_change=0), "not positive"),
        (Limits(max_speed=np.nan), "max_speed"),
        (Limits(positions="q", min_position=1, max_position=0), "above"),
        (Limits("torque"), "control is 'torque'"),
    ],
)
def test_limits_that_cannot_be_kept_are_refused(limits, message):
    with pytest.raises(InputError, match=message):
        Guard(SPEC, limits)


def test_settings_narrow_a_robots_limits_but_never_widen_them():
    robot = robots.Counter()
    robot.limits = Limits(positions="count", min_position=-1, max_position=1, max_speed=0.5)
    settings = DriverSettings(robot="x", min_position=-5, max_position=0.2, max_speed=9)
    limits = Driver(robot, settings).limits
    assert (limits.min_position, limits.max_position, limits.max_speed) == ([-1], [0.2], [0.5])
