import json

import pytest

from robolearn.data.run import Run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "would never end"),
        (("--steps", 1, "--vary", "discount=0.9,7"), "'discount' cannot be 7"),
        (("--steps", 1, "--vary", "seed=1,2"), "Give --seeds"),
        (("--steps", 1, "--seeds", 1, 1), "is taken"),
    ],
)
def test_a_sweep_is_checked_whole_before_it_starts(cli, tmp_path, flags, message):
    code, _, error = cli("sweep", tmp_path, "--robot", "sim-reach", *flags)
    assert code == 2 and message in error


@pytest.mark.slow
def test_a_sweep_runs_every_combination_and_draws_them(processes, tmp_path):
    flags = ("--robot", "robots:Aim", "--pace", "lockstep", "--steps", 50, "--seeds", 4, "--json")
    output = processes.run("sweep", "sweep", *flags, "--vary", "algo=ppo,acer", code=1)
    result = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    fits, does_not = result["runs"]
    assert (fits["setting"], fits["steps"], fits["failure"]) == ("algo=ppo", 50, None)
    assert "one that fits" in does_not["failure"] and (tmp_path / result["picture"]).exists()
    assert Run(fits["run"]).settings()["seed"] == 4
