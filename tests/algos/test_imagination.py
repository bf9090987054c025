import pytest
import torch
from torch import nn

from robolearn.algos.feature_cache import Encoded, FeatureCache
from robolearn.algos.imagination import Imagination
from robolearn.algos.optim import Adam, minimise
from robolearn.nets.critics import LatentDynamics


def encoded(features, action, reward, discount, after):
    return Encoded(features, action, reward, discount, after, action, 0 * reward)


class Slide(nn.Module):
    """The action adds to the position, each step earns the position, and half of them terminate."""

    def forward(self, features, action):
        return features + action, features[:, 0], torch.zeros(len(features))


def test_a_rollout_sums_discounted_soft_rewards_and_passes_gradients_to_the_actor():
    action = torch.ones(1, 1, requires_grad=True)
    outlook, imagined = Imagination(Slide(), discount=0.5, n_step=2).roll_out(
        torch.tensor([[2.0]]),
        horizon=2,
        alpha=torch.tensor(0.1),
        policy=lambda features: (action, torch.tensor([-1.0])),
        critic=lambda features, action: 10 * features[:, 0],
    )
    # Two steps weigh 1.5, and the discount is 0.25 times the half that goes on.
    second = 1.5 * 3 + 0.125 * (10 * 4 + 0.1)
    first = 1.5 * 2 + 0.125 * (second + 0.1)
    assert imagined.features.flatten().tolist() == [3, 2]
    assert imagined.target.tolist() == pytest.approx([second, first])
    assert outlook.value.item() == pytest.approx(first + 0.1)
    [gradient] = torch.autograd.grad(outlook.value, action)
    assert gradient.item() == pytest.approx(0.125 * (1.5 + 0.125 * 10 * 2))


def test_the_model_learns_from_whole_transitions_and_ignores_those_cut_short():
    torch.manual_seed(0)
    imagination = Imagination(LatentDynamics(1, 1, 16), discount=0.5, n_step=2)
    optimiser = Adam(imagination.parameters(), 0.03)
    for _ in range(200):
        features, action = torch.rand(2, 64, 1) * 2 - 1
        is_cut = torch.arange(64) < 40
        discount = torch.where(is_cut, 0.5, 0.25 * (features[:, 0] < 0))
        after = features + action * ~is_cut[:, None]
        batch = encoded(features, action, 3.0 * ~is_cut, discount, after)
        minimise([imagination.loss(batch)], optimiser)
    after, reward, termination = imagination.dynamics(
        torch.tensor([[-0.5], [0.5]]), torch.full([2, 1], 0.4)
    )
    assert after.flatten().tolist() == pytest.approx([-0.1, 0.9], abs=0.1)
    assert reward.tolist() == pytest.approx([2, 2], abs=0.1)
    assert termination.sigmoid().tolist() == pytest.approx([0, 1], abs=0.1)


def rows(*values):
    column = torch.tensor(values).float()[:, None]
    return encoded(column, -column, 2 * column[:, 0], 3 * column[:, 0], 4 * column)


def test_the_cache_keeps_the_newest_rows_whole_and_samples_them_by_weight():
    torch.manual_seed(0)
    cache = FeatureCache(3, 1, 1)
    cache.add(rows(1, 2), torch.ones(2))
    assert set(cache.sample(200).features.flatten().tolist()) == {1, 2}
    cache.add(rows(3, 4), torch.tensor([1.0, 2.0]))
    drawn = cache.sample(4000)
    assert [(drawn.features == value).float().mean() for value in (1, 2, 3, 4)] == pytest.approx(
        [0, 0.25, 0.25, 0.5], abs=0.03
    )
    torch.testing.assert_close(drawn, rows(*drawn.features.flatten().tolist()))


def test_loading_weights_empties_the_cache_so_that_a_rollback_leaves_no_nan():
    learner = nn.ModuleList([cache := FeatureCache(8, 1, 1)])
    cache.add(rows(*[torch.nan] * 8), torch.ones(8))
    learner.load_state_dict(learner.state_dict())
    cache.add(rows(5), torch.ones(1))
    assert cache.sample(100).features.unique().tolist() == [5]
