"""`data import --from-positions`: a LeRobot recording, for an arm with another action space."""

import json
import shutil
from contextlib import closing

import gymnasium as gym
import lerobot_side
import numpy as np
import pytest
from dataset_files import (
    CALIBRATION,
    DEGREES,
    LEROBOT,
    REST,
    minari_set,
    normalised,
    recording,
    turning,
    wandering,
    write,
)

from robolearn.data.episodes import read_episodes
from robolearn.data.run import Run
from robolearn.robot.driver import Driver
from robolearn.robot.drivers.kinematics import SO101
from robolearn.robot.settings import DriverSettings


def test_positions_become_the_arms_own_observations_and_moves(cli, emulate, tmp_path):
    arm = ("--robot", "so101", "--port", emulate("so101").port, "--period", 0.1)
    arm += ("--joints", "shoulder_lift", "shoulder_pan")
    command = ("data", "import", LEROBOT, tmp_path / "new", *arm, *DEGREES, "--resample")
    assert "--from-positions" in cli(*command, "--reorder")[2]
    assert "Raise --max-speed" in cli(*command, "--from-positions", "--max-speed", 10)[2]
    assert cli(*command, "--from-positions")[0] == 0
    step = next(read_episodes(Run(tmp_path / "new")))[2]
    assert step.applied.tolist() == [1.5, 3]
    assert step.observation["joints"].tolist() == [-26, 8]
    assert step.observation["speeds"].tolist() == [15, 30]
    assert step.observation["tip"] == pytest.approx(SO101.tip(np.radians(lerobot_side.pose(0, 8))))


@pytest.fixture
def import_for(cli, emulate, tmp_path):
    """Return what imports one episode for that arm, and gives its steps or else the refusal."""

    def start(name, *usual):
        arm = ("--robot", name, "--port", emulate(name).port, "--from-positions", "--resample")
        arm += usual

        def run(episode, *flags, **info):
            for earlier in (tmp_path / "set", tmp_path / "new"):
                shutil.rmtree(earlier, ignore_errors=True)
            source = write(tmp_path / "set", [episode], **info)
            code, _, error = cli("data", "import", source, tmp_path / "new", *arm, *flags)
            return error if code else next(read_episodes(Run(tmp_path / "new")))

        return run

    return start


def column(steps, name):
    return np.array([step.observation[name] for step in steps])


def applied(steps):
    return np.array([step.applied for step in steps[1:]])


def test_a_recording_with_no_reward_earns_the_robots_goal_when_it_is_used(cli, emulate, tmp_path):
    arm = {"robot": "so101", "port": str(emulate("so101").port), "tip_goal": [0.2, 0, 0.1]}
    (config := tmp_path / "arm.toml").write_text("\n".join(f"{k} = {v!r}" for k, v in arm.items()))
    rows = {k: v for k, v in recording(turning(30), turning(31)[1:]).items() if "next" not in k}
    how = ("--config", config, "--from-positions", "--resample", "--assume-success", *DEGREES)
    assert cli("data", "import", write(tmp_path / "set", [rows]), tmp_path / "new", *how)[0] == 0
    with closing(Driver.open(DriverSettings.parse(arm))) as robot:
        [steps], [goal] = read_episodes(Run(tmp_path / "new"), robot.spec), robot.task.reward.goals
    bonuses = [step.reward - goal(step.observation).reward for step in steps[1:]]
    assert bonuses == pytest.approx([0] * (len(steps) - 2) + [1])


def test_a_steady_30_degrees_a_second_is_1_2_in_every_step(import_for):
    run = import_for("so101")
    for rows in (30, 31, 34):
        steps = run(recording(turning(rows), turning(rows + 1)[1:]), *DEGREES)
        assert applied(steps)[:, 0] == pytest.approx(1.2) and len(steps) - 1 == (rows - 1) * 5 // 6
        assert [step.reward for step in steps if step.reward] == [1] and steps[-1].terminated


def teleoperated():
    """A leader starts 17 degrees away. Its follower lags, sags, is blocked, and grips something."""
    goals = REST + np.outer(np.arange(90), [0.5, 0.2, -0.3, -0.2, 0, 0]) + [17, 0, 0, 0, 0, 30]
    goals[50:, 5] = 0
    poses = [REST]
    for goal in goals[:-1]:
        pose = poses[-1] + np.clip(0.5 * (goal + 3 * np.eye(6)[1] - poses[-1]), -6, 6)
        poses.append(np.maximum(pose, [-99, -99, -5, -99, -99, 25 * (goal[5] == 0)]))
    return recording(poses, goals), poses[-1]


def test_every_action_is_a_move_that_the_follower_made(import_for):
    run, (episode, end) = import_for("so101"), teleoperated()
    made = {
        "delta": lambda joints: np.diff(joints, axis=0),
        "velocity": lambda joints: np.diff(joints, axis=0) / 0.04,
        "position": lambda joints: joints[1:],
    }
    for control, action in made.items():
        steps = run(episode, *DEGREES, "--control", control)
        joints = column(steps, "joints")
        assert applied(steps) == pytest.approx(action(joints), abs=1e-3)
        assert abs(np.diff(joints, axis=0)).max() == pytest.approx(2.4, abs=1e-4)
        assert joints[-1] == pytest.approx(end) and joints[0] == pytest.approx(REST, abs=2.4)
    steps = run(episode, *DEGREES, "--move-tip", "--workspace", -1, -1, -1, 1, 1, 1)
    assert applied(steps)[:, :3] == pytest.approx(np.diff(column(steps, "tip"), axis=0), abs=5e-5)


def test_motion_that_no_action_makes_is_refused(import_for):
    run = import_for("so101")
    refusal = run(recording(turning(30, joint=2)), *DEGREES, "--joints", "shoulder_pan")
    assert "elbow_flex moves by 29 deg" in refusal and "--joints shoulder_pan elbow_flex" in refusal
    flags = ("--control", "position", "--joints", "shoulder_pan", "--max-position", 15)
    assert "14 deg beyond" in run(recording(turning(30)), *DEGREES, *flags)


def test_minus_100_to_100_becomes_degrees(import_for, tmp_path):
    run, (ticks, poses) = import_for("so101"), wandering()
    assert "--dataset-calibration" in run(normalised(ticks), "--assume-success")
    steps = run(normalised(ticks), "--assume-success", "--dataset-calibration", CALIBRATION)
    assert steps[-1].observation["joints"] == pytest.approx(poses[-1], abs=1e-3)
    assert steps[-1].observation["tip"] == pytest.approx(SO101.tip(np.radians(poses[-1])), abs=1e-5)
    wrapped = tmp_path / "wrapped.json"
    wrapped.write_text(CALIBRATION.read_text().replace("943", "3").replace("3151", "4092"))
    flags = ("--assume-success", "--dataset-calibration", wrapped)
    assert "elbow_flex a travel of 359" in run(recording(turning(9)), *flags)


def test_a_dynamixel_arm_counts_from_the_middle_of_a_turn(
    import_for, open_robot, emulate, tmp_path
):
    names = open_robot(emulate("dynamixel"), baud=1_000_000).hardware.joints.names
    run, file = import_for("dynamixel", "--baud", 1_000_000), tmp_path / "koch.json"
    servo = {"homing_offset": 0, "range_min": 1536, "range_max": 3072}
    file.write_text(json.dumps({name: servo | {"id": n} for n, name in enumerate(names)}))
    episode = recording(np.full((9, len(names)), 50))
    info = {"names": [f"{name}.pos" for name in names], "robot_type": "koch_follower"}
    assert "middle of a turn" in run(episode, *DEGREES, **info)
    steps = run(episode, "--assume-success", "--dataset-calibration", file, **info)
    assert column(steps, "joints") == pytest.approx((2688 - 2048) * 360 / 4096)


def test_an_arm_asks_for_the_rate_that_minari_does_not_state(cli, emulate, tmp_path):
    space, poses = gym.spaces.Box(-180, 180, (6,)), np.float32(turning(13))
    source = minari_set(
        tmp_path / "set", space, space, {"observations": poses, "actions": poses[1:]}
    )
    arm = ("--robot", "so101", "--port", emulate("so101").port, "--from-positions", "--resample")
    assert "--fps" in cli("data", "import", source, tmp_path / "new", *arm)[2]
    assert cli("data", "import", source, tmp_path / "new", *arm, "--fps", 30)[0] == 0
    assert applied(next(read_episodes(Run(tmp_path / "new"))))[:, 0] == pytest.approx([1.2] * 10)
