"""A run as format 1 stored it must open whole for ever. Never regenerate tests/golden/run-1.

It took 40 steps of robots:Dot. The last 15 were taken while its learner was away.
"""

import json
import shutil
from pathlib import Path

import pytest
from support import status, stored_steps

from robolearn.data.checkpoint import Checkpoint
from robolearn.data.run import Run, resolve

GOLDEN = Path(__file__).parent / "golden" / "run-1"


def test_its_checkpoint_acts_as_it_did(cli):
    flags = ("--robot", "robots:Dot", "--pace", "lockstep", "--episodes", 2, "--json")
    assert json.loads(cli("eval", GOLDEN, *flags)[1])["returns"] == pytest.approx(
        [-3.14177, -3.09538], abs=1e-4
    )


def test_it_resumes_with_its_settings_experience_and_outbox(processes, tmp_path):
    run = shutil.copytree(GOLDEN, tmp_path / "run")
    assert "with 25 of the 25 stored steps" in processes.run("train", run, "--resume", "--steps", 5)
    assert status(run)["stored_steps"] == sum(step.index > 0 for step in stored_steps(run)) == 45
    assert Checkpoint.load(resolve(str(run))).manifest.settings["width"] == 4
    assert not list(Run(run).outbox.iterdir())
