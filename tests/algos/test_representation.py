from dataclasses import replace

import numpy as np
import pytest
import torch
from agents import ACTION, STATE, agent_for, fresh, tensors

from robolearn import Image, Spec
from robolearn.data.preprocessing import Inputs
from robolearn.nets.pooling import LandmarkPool

SIDE, ROWS = 24, 32
RED = (220, 30, 30)


def scenes(rng, clutter):
    """Return frames with a red square among others, and its y and x from -1 to 1."""
    frames = np.full((ROWS, 1, SIDE, SIDE, 3), 170, np.uint8)
    corners = rng.integers(1, SIDE - 4, (ROWS, 1 + clutter, 2))
    for frame, squares in zip(frames, corners, strict=True):
        for top, left in squares[1:]:
            frame[0, top : top + 4, left : left + 4] = rng.integers(0, (90, 256, 256))
        top, left = squares[0]
        frame[0, top : top + 4, left : left + 4] = RED
    return torch.from_numpy(frames), torch.tensor((corners[:, 0] + 2) / SIDE * 2 - 1).float()


def trained(state, clutter, reward, updates):
    spec = Spec({"eye": Image(SIDE, SIDE), **state}, ACTION, 0.1)
    agent = agent_for(spec, channels=12, batch_size=ROWS, frame_stack=1, n_step=1, encoder_tau=0.5)
    rng, batch = np.random.default_rng(0), tensors(agent, 0)
    frames, places = scenes(rng, clutter)
    seen = Inputs((frames,), batch.after.state)
    agent.observe(replace(fresh(agent), readings=seen, rewards=reward(places)))
    for _ in range(updates):
        frames, places = scenes(rng, clutter)
        after = Inputs((frames,), torch.zeros_like(seen.state))
        batch = replace(batch, after=after, later_reward=reward(places), later_state=after.state)
        agent._update_representation(batch)
    return agent, *scenes(rng, clutter)


def maps_of(agent, frames):
    inputs = Inputs((frames,), torch.zeros(ROWS, agent.policy.preprocessor.state_size))
    [picture], _ = agent.policy.normaliser(inputs, augment=False)
    [camera] = agent.policy.encoder.cameras
    return camera, *camera.maps(picture)


def share_found(found, places):
    """Return how often the best of the maps lies near the square."""
    return ((found - places[:, None]).norm(dim=2) < 0.35).float().mean(0).max()


@pytest.fixture(scope="module")
def rewarded():
    return trained({"q": STATE}, 3, lambda places: -places.norm(dim=1), updates=300)


@pytest.mark.parametrize("light", [(1, 1, 1), (0.6, 0.6, 0.6), (0.8, 1.0, 1.15)])
def test_a_reward_map_finds_what_earns_the_reward_in_new_scenes_and_new_light(rewarded, light):
    agent, frames, places = rewarded
    camera, maps, _ = maps_of(agent, (frames * torch.tensor(light)).clamp(max=255).byte())
    assert share_found(camera.pool(maps)[..., :2], places) > 0.8


@pytest.mark.parametrize(("updates", "finds"), [(0, False), (100, True)])
def test_a_landmark_follows_an_object_with_no_reward(updates, finds):
    agent, frames, places = trained({}, 0, lambda places: 0 * places[:, 0], updates)
    camera, _, maps = maps_of(agent, frames)
    assert (share_found(camera.landmark_pool.positions(maps), places) > 0.8) == finds


def test_a_peak_moves_with_the_picture_and_does_not_jump_from_cell_to_cell(rewarded):
    agent, frames, places = rewarded
    camera, maps, _ = maps_of(agent, frames)
    found = camera.pool(maps)[..., :2]
    best = (found - places[:, None]).norm(dim=2).median(0).values.argmin()
    for pixels in (1, 2):
        shifted = camera.pool(maps_of(agent, frames.roll(pixels, 3))[1])[..., :2]
        moved = (shifted - found)[:, best, 1] / camera.pixel_size[1]
        assert (moved - pixels).abs().median() < 0.4


@pytest.mark.parametrize(
    ("state", "trained"),
    [({"q": STATE}, [True, False]), ({}, [True, True])],
    ids=["joints", "none"],
)
def test_only_a_fixed_camera_trains_landmarks_if_there_are_joint_readings(state, trained):
    spec = Spec({"desk": Image(SIDE, SIDE), "wrist": Image(SIDE, SIDE), **state}, ACTION, 0.1)
    agent, heir, data = agent_for(spec), agent_for(spec), fresh(agent_for(spec))
    data.cut[::3, 1] = True
    agent.observe(data)
    heir.load_state_dict(agent.state_dict())
    for each in (agent, heir):
        each.update(tensors(each, 0))
        mixtures = each.representation.mixtures
        assert [bool(mixture.colours.any()) for mixture in mixtures] == trained


@pytest.mark.parametrize(("state", "reward_maps"), [({"q": STATE}, 1), ({}, 0)])
def test_landmarks_earn_trust_and_then_replace_reward_maps_only_without_a_state(state, reward_maps):
    agent = agent_for(Spec({"eye": Image(SIDE, SIDE), **state}, ACTION, 0.1))
    [camera], [mixture] = agent.policy.encoder.cameras, agent.representation.mixtures
    assert not camera.landmark_pool.trust.any() and camera.pool.trust == 1
    mixture.log_spread.detach()[:4] = -3
    agent.representation.pull(agent.policy.encoder.cameras, 1.0)
    assert camera.landmark_pool.trust.sum() == 4 and camera.pool.trust == reward_maps


def test_a_landmark_that_has_found_nothing_changes_no_feature_and_draws_no_attention():
    pool, maps = LandmarkPool(5, 5, 1, landmarks=3), 5 * torch.randn(2, 3, 25)
    pool.trust.zero_()
    assert not pool(maps).any() and not pool.attention(maps).any()
    pool.trust[:2] = 1
    maps[1, :2] = maps[0, :2]
    first, second = pool(maps)
    torch.testing.assert_close(first, second)
    torch.testing.assert_close(first[0] + first[1:3], pool.positions(maps)[0, :2])


def test_camera_use_is_zero_for_a_blind_policy_and_one_without_a_state():
    agent = agent_for(Spec({"eye": Image(SIDE, SIDE), "q": STATE}, ACTION, 0.1))
    seen = tensors(agent, 0).before
    agent.observe(fresh(agent))
    blind = Inputs((torch.zeros_like(seen.frames[0]),), seen.state)
    assert agent.policy.camera_use(blind) == pytest.approx(0, abs=1e-3)
    assert agent.policy.camera_use(Inputs(seen.frames, 0 * seen.state)) == pytest.approx(1, 1e-3)
