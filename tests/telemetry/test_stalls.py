import numpy as np
import pytest

from robolearn.core.step import Step
from robolearn.telemetry.metrics import Returns
from robolearn.telemetry.stalls import StallDetector


def verdicts(rewards_of, episodes=80, terminated=False, success=None):
    """Return what the detector says after each episode."""
    detector, returns, said = StallDetector(), Returns(), []
    for episode in range(episodes):
        rewards = rewards_of(episode)
        for index, reward in enumerate([0.0, *rewards]):
            is_last = index == len(rewards)
            step = Step(
                *(episode, index, {}, np.zeros(1) if index else None),
                reward=reward,
                terminated=is_last and terminated,
                truncated=is_last and not terminated,
                success=success if is_last else None,
            )
            detector.add(0, step, returns.add(0, step))
        said.append(detector.stalled_return())
    return said


def noisy(level, episode):
    return level + np.random.default_rng(episode).normal(0, 0.05, 100)


def test_a_plateau_far_below_the_best_moments_is_a_stall():
    def rewards(episode):
        steady = noisy(0.1 if episode < 3 else 0.6, episode)
        return np.where((episode == 7) & (np.arange(100) > 70), 4, steady)

    said = verdicts(rewards)
    assert said[:49] == [None] * 49 and said[-1] == pytest.approx(60, abs=1)


def test_a_run_that_never_beats_its_first_episodes_is_a_stall():
    assert verdicts(lambda episode: noisy(0.1, episode))[-1] == pytest.approx(10, abs=1)


@pytest.mark.parametrize(
    ("rewards", "ending"),
    [
        (lambda episode: noisy(min(episode / 15, 1) * np.linspace(0, 4, 100), episode), {}),
        (lambda episode: noisy(episode / 200, episode) + 4 * (np.arange(100) < 10), {}),
        (lambda episode: np.eye(80)[-1] * (episode > 5), {"terminated": True}),
        (lambda episode: np.eye(80)[-1], {"terminated": True, "success": True}),
    ],
    ids=["skilled", "slowly-improving", "sparse", "successful-from-the-start"],
)
def test_a_run_that_goes_well_is_never_called_stalled(rewards, ending):
    assert set(verdicts(rewards, **ending)) == {None}
