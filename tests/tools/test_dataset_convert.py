"""Imported steps match the dataset's episode endings, rate, units and layout."""

import json
import shutil
from dataclasses import replace
from itertools import chain

import gymnasium as gym
import numpy as np
import pytest
from dataset_files import (
    CALIBRATION,
    DEGREES,
    JOINTS,
    at_end,
    imported,
    minari_set,
    normalised,
    outcome,
    recording,
    turning,
    wandering,
    write,
)

from robolearn import Box, Discrete, Image, Spec
from robolearn.core.spec import Provenance
from robolearn.core.step import Source
from robolearn.data.episodes import is_imitated, stored_spec
from robolearn.data.run import Run

PLAIN = Spec({"state": Box([-99], [99])}, Box([-99], [99]), 1 / 30)
ARM = Box([-170] * 6, [170] * 6, "deg", JOINTS)
FOLLOWER = Spec({"joints": ARM}, ARM, 1 / 30)
SUCCESS_ALONE = {"key_reward": "true", "success_reward": "1.0"}


@pytest.fixture
def lerobot(cli, tmp_path):
    """Write a dataset and import it. Return the episodes, or else the refusal."""

    def run(episodes, *flags, spec=PLAIN, **info):
        shutil.rmtree(tmp_path / "set", ignore_errors=True)
        return imported(
            cli, tmp_path, spec, *flags, source=write(tmp_path / "set", episodes, **info)
        )

    return run


def plain(rows, **columns):
    values = np.arange(rows, dtype=float)[:, None]
    return recording(values, values, **({"next_reward": np.full(rows, -0.5)} | columns))


def endings(episodes):
    assert all(not step.is_last and not step.end_reason for each in episodes for step in each[:-1])
    assert all(steps[-1].is_last and not steps[-1].partial for steps in episodes)
    return [(steps[-1].terminated, steps[-1].success, steps[-1].end_reason) for steps in episodes]


@pytest.mark.parametrize("flags", [[], ["--assume-success"]])
def test_a_time_out_is_not_terminal_and_a_failure_is_not_imitated(lerobot, flags):
    episodes = [
        plain(9, next_done=at_end(9), next_success=at_end(9, won), next_reward=at_end(9, 5.0 * won))
        for won in (True, False, True, False)
    ]
    found = lerobot(episodes, *flags)
    assert endings(found) == [(False, True, "time limit"), (False, False, "time limit")] * 2
    assert [is_imitated(steps[-1]) for steps in found] == [True, False] * 2
    assert [steps[-1].reward for steps in found] == [5, 0] * 2


def test_an_episode_that_is_done_before_the_time_limit_has_terminated(lerobot):
    lengths = [(40, False), (39, False), (12, True), (20, False)]
    episodes = [plain(n, next_done=at_end(n), next_success=at_end(n, won)) for n, won in lengths]
    found = lerobot([*episodes, plain(7, next_done=[False] * 7, next_success=[False] * 7)])
    assert endings(found) == [
        *[(False, False, "time limit")] * 2,
        *[(True, True, "success"), (True, False, "failure")],
        (False, False, "end of the recording"),
    ]
    assert {step.reward for steps in found for step in steps[1:]} == {-0.5}


def test_a_flag_for_time_outs_counts_over_the_lengths(lerobot):
    episodes = [plain(n, next_done=at_end(n), next_truncated=at_end(n, n < 9)) for n in (5, 9)]
    assert endings(lerobot(episodes)) == [(False, None, "time limit"), (True, None, "terminated")]


def test_hil_serl_tells_success_by_its_reward_and_interventions_by_a_flag(lerobot):
    episodes = [
        plain(n, next_done=at_end(n), next_reward=at_end(n, float(n < 9)))
        | {"complementary_info.is_intervention": np.arange(n) == 1}
        for n in (4, 9)
    ]
    found = lerobot(episodes)
    assert endings(found) == [(True, True, "success"), (False, False, "time limit")]
    assert [step.source is Source.HUMAN for step in found[0][1:]] == [False, True, False, False]
    alive = [plain(n, next_done=at_end(n), next_reward=np.ones(n)) for n in (4, 9)]
    assert [steps[-1].success for steps in lerobot(alive)] == [None, None]


def test_no_step_leads_across_an_ending(lerobot):
    """The second episode has its last reading in a copied row, as LeRobot's evaluation has."""
    first, second = lerobot([plain(9, next_done=np.isin(range(9), (2, 7, 8)))])
    assert [step.applied[0] for step in first[1:]] == [0, 1, 2] and first[-1].terminated
    assert [step.observation["state"][0] for step in second] == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(("rows", "ending"), [(31, []), (34, ["--assume-success"])])
def test_a_steady_move_stays_steady_at_another_rate(lerobot, rows, ending):
    spec, places = replace(PLAIN, period=0.04), np.arange(rows, dtype=float)[:, None]
    kinds = {"last": places + 1, "mean": 0 * places + 30, "sum": 0 * places + 1}
    for merge, actions in kinds.items():
        episode = recording(places, actions, next_reward=at_end(rows, 2.0) + (places[:, 0] == 14))
        [steps] = lerobot([episode], "--resample", "--resample-actions", merge, *ending, spec=spec)
        seen = np.array([step.observation["state"][0] for step in steps])
        assert np.diff(seen) == pytest.approx(1.2, abs=1e-5) and seen[0] < 1.2
        expected = {"last": seen[1:], "mean": 30, "sum": 1.2}[merge]
        assert np.ravel([step.applied for step in steps[1:]]) == pytest.approx(expected)
        assert [step.reward for step in steps if step.reward] == [1, 2]


def test_resampling_shares_a_steady_reward_and_invents_no_values(lerobot):
    spec = Spec({"state": Box([-180], [180])}, Discrete([9]), 0.04)
    angles = (170 + np.arange(31.0)[:, None] + 180) % 360 - 180
    episode = recording(angles, 8 * (np.arange(31)[:, None] % 2), next_reward=np.full(31, -1.0))
    [steps] = lerobot([episode], "--resample", spec=spec)
    assert [step.reward for step in steps[1:]] == pytest.approx([-1.2] * 25)
    assert min(abs(step.observation["state"][0]) for step in steps) >= 160
    assert {step.applied[0] for step in steps[1:]} == {0, 8}


def test_an_action_is_not_cut_to_fit(lerobot):
    moves = np.ones((40, 1)) + 2 * (np.arange(40) == 7)[:, None]
    episode = recording(moves.cumsum(0), moves, next_reward=np.zeros(40))
    assert "from 1 to 3" in lerobot([episode], spec=replace(PLAIN, action=Box([-2.4], [2.4])))


def assert_is_at(episodes, poses):
    [steps] = episodes
    assert np.array([s.observation["joints"] for s in steps[:-1]]) == pytest.approx(poses, abs=1e-3)
    assert np.array([step.applied for step in steps[1:]]) == pytest.approx(poses, abs=1e-3)


def test_units_that_may_be_either_are_a_question(lerobot):
    ticks, poses = wandering()
    blur = np.random.default_rng(1).uniform(-0.5, 0.5, ticks.shape)
    episodes, poses = [normalised(ticks + blur)], poses + np.c_[blur * 360 / 4095, 0 * blur[:, 0]]
    for flags in ([], ["--calibration", CALIBRATION]):
        question = lerobot(episodes, "--assume-success", *flags, spec=FOLLOWER)
        assert "--units degrees" in question and "--dataset-calibration" in question
    round_numbers = [recording(turning(20, 120))]
    assert "--units degrees" in lerobot(round_numbers, "--assume-success", spec=FOLLOWER)
    flags = ("--assume-success", "--units", "normalised")
    assert "--dataset-calibration" in lerobot(episodes, *flags, spec=FOLLOWER)
    flags = ("--assume-success", "--dataset-calibration", CALIBRATION)
    assert_is_at(lerobot(episodes, *flags, spec=FOLLOWER), poses)
    assert_is_at(lerobot([recording(poses)], *DEGREES, spec=FOLLOWER), poses)


def test_real_readings_show_their_units_and_their_calibration(lerobot, tmp_path):
    ticks, poses = wandering()

    def run(episodes, *flags):
        return lerobot(episodes, "--assume-success", *flags, spec=FOLLOWER)

    assert_is_at(run([recording(poses)]), poses)
    assert "--dataset-calibration" in run([normalised(ticks)])
    assert_is_at(run([normalised(ticks)], "--calibration", CALIBRATION), poses)
    assert_is_at(run([normalised(ticks)], "--units", "normalised"), poses)
    assert "not in --units degrees" in run([normalised(ticks)], "--units", "degrees")
    assert "In episode 2" in run([recording(poses), normalised(ticks)], "--units", "degrees")
    other = tmp_path / "other arm.json"
    other.write_text(CALIBRATION.read_text().replace("3151", "3351"))
    assert "--dataset-calibration" in run([normalised(ticks)], "--calibration", other)
    assert "elbow_flex come from" in run([normalised(ticks)], "--dataset-calibration", other)


def test_values_beyond_100_are_degrees(lerobot):
    poses = turning(20, 200, joint=4)
    assert_is_at(lerobot([recording(poses)], "--assume-success", spec=FOLLOWER), poses)
    flags = ("--assume-success", "--units", "normalised", "--dataset-calibration", CALIBRATION)
    assert "not in --units normalised" in lerobot([recording(poses)], *flags, spec=FOLLOWER)


def test_the_old_calibration_format_is_named_and_converted_on_request(lerobot):
    poses = turning(20)
    old = {"version": "v2.1", "robot_type": "so100", "names": [f"main_{name}" for name in JOINTS]}
    episodes = [recording(poses * [1, -1, 1, 1, 1, 1] + [0, 90, 90, 0, 0, 0])]
    for flags in (DEGREES, DEGREES[:1]):
        assert "old calibration format" in lerobot(episodes, *flags, spec=FOLLOWER, **old)
    flags = ("--assume-success", "--units", "legacy")
    assert_is_at(lerobot(episodes, *flags, spec=FOLLOWER, **old), poses)
    dug_in = [recording(poses * [1, 0, 0, 0, 0, 1] + [0, 30, 120, 0, 0, 0])]
    assert "under the table" in lerobot(dug_in, *flags, spec=FOLLOWER, **old)


def test_goals_that_the_joints_do_not_follow_are_refused(lerobot):
    episodes = [recording(turning(20), turning(20) + 17 * np.eye(6)[2])]
    assert "elbow_flex 17 deg" in lerobot(episodes, *DEGREES, spec=FOLLOWER)
    speeds = replace(FOLLOWER, action=replace(ARM, units="deg/s"))
    assert "holds positions" in lerobot(episodes, *DEGREES, spec=speeds)


def test_every_layout_gives_the_same_steps(lerobot, tmp_path):
    meaning = Provenance({"gripper": (1, 2)}, {"top": (0, 0, 1, 1)}, {"colour": '"red"'})
    spec = Spec({"joints": ARM, "top": Image(8, 8)}, ARM, 0.04, provenance=meaning)
    film = np.full((11, 16, 16, 3), 9 * np.arange(11)[:, None, None, None], np.uint8)
    episodes = [recording(turning(n)) | {"observation.images.top": film[:n]} for n in (8, 11, 7)]
    found = {}
    for version in ("v3.0", "v2.1", "v2.0"):
        steps = [*chain(*lerobot(episodes, *DEGREES, "--resample", spec=spec, version=version))]
        found[version] = [(outcome(s), [v.tolist() for v in s.observation.values()]) for s in steps]
        rows = [step.observation["joints"][0].round() for step in steps]
        assert [s.observation["top"].mean() / 9 for s in steps] == pytest.approx(rows, abs=0.3)
    assert found["v3.0"] == found["v2.1"] == found["v2.0"] and len(steps) == 6 + 9 + 6
    assert stored_spec(Run(tmp_path / "new")).provenance == Provenance(
        meaning.joints, {}, SUCCESS_ALONE
    )


def test_frames_get_the_robots_crop_and_are_not_stretched_unasked(lerobot):
    film = np.zeros((3, 16, 32, 3), np.uint8)
    film[:, 8:, 16:] = 200

    def run(crop, *flags):
        seen, provenance = (
            {**PLAIN.observations, "top": Image(4, 4)},
            Provenance(cameras={"top": crop}),
        )
        spec = replace(PLAIN, observations=seen, provenance=provenance)
        found = lerobot([plain(3) | {"observation.images.top": film}], *flags, spec=spec)
        return found if isinstance(found, str) else found[0][0].observation["top"].mean()

    assert run((1, 0.5, 0.5, 0.5)) == pytest.approx(200, abs=3)
    assert "are 32x16" in run((1, 0.5, 1, 0.5))  # they may have been cropped already
    assert run((1, 0.5, 1, 0.5), "--camera-crop", "top=[16,8,16,8]") == pytest.approx(200, abs=3)
    assert run((0, 0, 2, 1)) == pytest.approx(50, abs=3)
    assert "are 32x16" in run((0, 0, 4 / 3, 1))
    assert run((0, 0, 4 / 3, 1), "--accept-changes", "cameras") == pytest.approx(50, abs=3)


def test_what_cannot_be_read_is_named(cli, lerobot, tmp_path):
    assert "layout v4.0" in lerobot([plain(5)], version="v4.0")
    assert "fps is 0" in lerobot([plain(5)], fps=0)
    assert "0.1 s pass after frame 2" in lerobot([plain(5, timestamp=np.r_[0:3, 5:7] / 30)])
    source = write(tmp_path / "v2", [plain(5)], "v2.1")
    (source / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 0, "length": 6}))
    assert "has 5 rows of episode 0, and not 6" in imported(cli, tmp_path, PLAIN, source=source)
    (source / "meta").rename(source / "meta_data")
    assert "layout v1" in imported(cli, tmp_path, PLAIN, source=source)


def test_minari_tells_successes_and_interventions_in_its_infos(cli, tmp_path):
    space, took_over = gym.spaces.Box(-99, 99, (1,)), np.arange(4) == 2
    infos = {"is_intervention": took_over, "intervene_action": 7.0 * took_over[:, None]}
    episodes = [
        {"actions": np.ones((3, 1), "f4"), "infos": infos | {"is_success": at_end(4, won)}}
        for won in (True, False)
    ]
    found = imported(
        cli, tmp_path, PLAIN, source=minari_set(tmp_path / "set", space, space, *episodes)
    )
    assert endings(found) == [(False, True, "time limit"), (False, False, "time limit")]
    applied = [(step.applied[0], step.source) for step in found[0][1:]]
    assert applied == [(1, Source.POLICY), (7, Source.HUMAN), (1, Source.POLICY)]


def test_minari_declares_its_scales(cli, tmp_path):
    unit, episode = gym.spaces.Box(-1, 1, (1,)), {"actions": np.full((3, 1), 0.5, "f4")}
    source = minari_set(tmp_path / "moves", gym.spaces.Box(-99, 99, (1,)), unit, episode)
    assert "declared from -1 to 1" in imported(cli, tmp_path, PLAIN, source=source)
    [steps] = imported(cli, tmp_path, PLAIN, "--scale", "action=99", source=source)
    assert steps[1].applied == 49.5

    episode = {"observations": np.full((3, 3, 8, 8), 0.2, "f4"), "actions": np.array([-1, 1])}
    spaces = gym.spaces.Box(0, 1, (3, 8, 8)), gym.spaces.Discrete(3, start=-1)
    source = minari_set(tmp_path / "pictures", *spaces, episode)
    spec = Spec({"observation": Image(8, 8)}, Discrete([3]), 0.1)
    [steps] = imported(cli, tmp_path, spec, source=source)
    assert [step.applied[0] for step in steps[1:]] == [0, 2]
    assert (steps[0].observation["observation"] == 51).all()

    episode["observations"] = np.random.default_rng(0).random((3, 3, 8, 8), "f4")
    source = minari_set(tmp_path / "dim", gym.spaces.Box(0, 255, (3, 8, 8)), spaces[1], episode)
    assert "from 0 to 255" in imported(cli, tmp_path, spec, source=source)
