"""An SO-101 recording of LeRobot's, for an arm that is set up in another way."""

from pathlib import Path

import lerobot_side
import numpy as np
import pytest

from robolearn.data.episodes import read_episodes
from robolearn.data.run import Run
from robolearn.robot.drivers.kinematics import SO101

LEROBOT = Path(__file__).parents[1] / "golden" / "lerobot-3"


def test_positions_become_the_arms_own_observations_and_moves(cli, emulate, tmp_path):
    arm = ("--robot", "so101", "--port", emulate("so101").port, "--period", 0.1)
    arm += ("--joints", "shoulder_lift", "shoulder_pan")
    command = ("data", "import", LEROBOT, tmp_path / "new", *arm, "--assume-success", "--resample")
    assert "--from-positions" in cli(*command, "--reorder")[2]
    assert "Raise --max-speed" in cli(*command, "--from-positions", "--max-speed", 10)[2]
    assert cli(*command, "--from-positions")[0] == 0
    step = next(read_episodes(Run(tmp_path / "new")))[2]
    assert step.applied.tolist() == [1.5, 3]
    assert step.observation["joints"].tolist() == [-27, 6]
    assert step.observation["speeds"].tolist() == [15, 30]
    assert step.observation["tip"] == pytest.approx(SO101.tip(np.radians(lerobot_side.pose(0, 6))))
