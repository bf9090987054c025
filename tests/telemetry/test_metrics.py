import numpy as np
import pytest

from robolearn.telemetry.metrics import Curve, first_skilled, moving_mean


def curve_of(returns, size):
    curve = Curve(size)
    for earned in returns:
        curve.add(earned)
    return curve.points


def test_a_short_curve_has_the_moving_mean_of_every_episode():
    returns = np.random.default_rng(0).normal(size=30).tolist()
    assert curve_of(returns, 40) == pytest.approx(moving_mean(returns))


@pytest.mark.parametrize("episodes", [41, 79, 80, 81, 10_000])
def test_a_long_curve_stays_small_and_even_and_ends_at_the_newest_episode(episodes):
    means = moving_mean(range(episodes))
    *settled, newest = curve_of(range(episodes), 40)
    assert 20 <= len(settled) < 40
    assert settled == means[: -1 : means.index(settled[1])]
    assert newest == means[-1]


def test_skill_takes_ten_episodes():
    assert first_skilled([300] * 9, 200) is None
    assert [first_skilled([25] * 12, goal) for goal in (25, 26)] == [9, None]
    assert first_skilled([0] * 5 + [250] * 10, 200) == 12
