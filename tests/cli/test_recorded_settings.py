"""`eval RUN`, `serve RUN` and `train RUN --resume` take their settings from the run."""

import json
import os
import shutil

import pytest
from support import GOLDEN

import robolearn
from robolearn.core.process import SETTINGS_VARIABLE
from robolearn.data.run import Run

RETURNS = pytest.approx([-3.14177, -3.09538], abs=1e-4)  # of the golden run, from seed 0


class Started(Exception):
    """Carries the arguments with which a command would have started its work."""


@pytest.fixture
def run(tmp_path):
    """A run that the release made, on robots:Dot in lockstep."""
    return shutil.copytree(GOLDEN / "run-1", tmp_path / "run")


def record(path, **settings):
    Run(path).save_settings(Run(path).settings() | settings)


@pytest.fixture
def started(cli, monkeypatch):
    """Return the settings that a command arrives at, and the run or the policy that it is for."""

    def stop(*arguments):
        raise Started(*arguments)

    for function in ("cli.evaluate.evaluate", "serve.service.run_server", "cli.train.train"):
        monkeypatch.setattr(f"robolearn.{function}", stop)

    def start(command, *arguments):
        with pytest.raises(Started) as caught:
            print(cli(command, *arguments))
        target, settings = caught.value.args[command == "eval" :][:2]
        values = settings if command == "train" else settings.model_dump(exclude_unset=True)
        return values, str(target)

    return start


@pytest.mark.parametrize("which", ["", "@best", "@25"])
def test_eval_needs_only_the_run(cli, run, which):
    code, output, errors = cli("eval", f"{run}{which}", "--episodes", 2, "--json")
    assert code == 0 and json.loads(output)["returns"] == RETURNS
    assert "importing 'robots'" in errors and "using the run's --robot, --pace" in errors


def test_python_needs_only_the_run_too(run):
    assert robolearn.evaluate(run, episodes=2)["returns"] == RETURNS


def test_eval_keeps_the_limits_but_not_the_seed_the_teleoperator_or_a_consent(started, run):
    limits = {"max_speed": [2.0], "hardware": True, "pace": "realtime"}
    record(run, **limits, seed=9, teleop="leader", accept_changes=["joints"], follow=True)
    assert started("eval", run)[0] == {"robot": "robots:Dot", **limits}
    assert started("eval", run, "--robot", "robots:Dot")[0]["max_speed"] == [2]


def test_flags_win_over_the_file_and_the_file_over_the_run(started, run, tmp_path):
    record(run, max_speed=[1], period=1, episode_steps=1)
    (config := tmp_path / "c.toml").write_text("period = 2\nepisode_steps = 2\nbatch_size = 8")
    values, _ = started("eval", run, "--config", config, "--episode-steps", 3)
    assert (values["max_speed"], values["period"], values["episode_steps"]) == ([1], 2, 3)


def test_another_robot_gets_none_of_the_runs_settings(started, run):
    record(run, port="elsewhere")
    assert started("eval", run, "--robot", "sim-reach")[0] == {"robot": "sim-reach"}


def test_a_checkpoint_file_names_no_robot(cli, run):
    code, _, errors = cli("eval", Run(run).newest_checkpoint())
    assert code == 2 and "Give --robot" in errors and "importing" not in errors
    assert "no checkpoint or run" in cli("eval", run / "nothing")[2]


def test_eval_refuses_a_camera_whose_password_was_left_behind(cli, run):
    shutil.copy(GOLDEN / "secrets-1/run.json", run)
    code, _, errors = cli("eval", run)
    assert code == 2 and "give --camera again in full" in errors


@pytest.mark.parametrize("which", ["", "@best"])
def test_serve_needs_only_the_run(started, run, which):
    record(run, watch="incoming", listen="ipc://elsewhere", insecure=True)
    expected = {"checkpoint": f"{run}{which}", "watch": "incoming"}
    assert started("serve", f"{run}{which}") == (expected, str(run))


def test_serve_refuses_two_policies(cli, run):
    code, _, errors = cli("serve", f"{run}@best", "--checkpoint", f"{run}@25")
    assert code == 2 and "Both" in errors


def test_a_server_that_is_meant_for_a_learner_still_follows_it(started, run, monkeypatch):
    assert started("serve", run, "--learner", "ipc://a")[0] == {"learner": "ipc://a"}
    with Run(run).claim("learn"):
        assert started("serve", run)[0] == {}
    monkeypatch.setenv(SETTINGS_VARIABLE, "{}")  # as under `up`
    assert started("serve", run)[0] == {}
    Run(run).save_settings({})  # as `learn` leaves it
    assert started("serve", run)[0] == {}


def test_resuming_needs_only_the_run_and_carries_no_consent_over(started, run):
    recorded = Run(run).settings()
    record(run, accept_changes=["joints"], dashboard="7540")
    values, _ = started("train", run, "--resume", "--batch-size", 8)
    assert values == recorded | {"resume": True, "batch_size": 8}


def test_resuming_takes_the_flags_of_the_recorded_algorithm(started, tmp_path):
    run = shutil.copytree(GOLDEN / "run-1-rollouts", tmp_path / "run")
    assert started("train", run, "--resume", "--epochs", 2)[0]["epochs"] == 2


def test_only_the_newest_checkpoint_is_resumed(cli, run):
    code, _, errors = cli("train", f"{run}@best", "--resume")
    assert code == 2 and f"robolearn train {run} --resume" in errors


@pytest.mark.parametrize("command", [("eval",), ("train", "--resume")])
def test_another_users_run_imports_only_what_is_named(cli, started, run, monkeypatch, command):
    monkeypatch.setattr(os, "getuid", lambda: run.stat().st_uid + 1)
    code, _, errors = cli(*command, run)
    assert code == 2 and "another user" in errors and "--robot 'robots:Dot'" in errors
    assert started(*command, run, "--robot", "robots:Dot")[0]["pace"] == "lockstep"
    record(run, robot="gym:Pendulum-v1")
    assert started(*command, run)[0]["robot"] == "gym:Pendulum-v1"


@pytest.mark.parametrize(
    ("key", "value", "folder"),
    [
        ("robot", "shipped:Robot", "run"),
        ("robot", "GYM:run.shipped:Thing-v0", "."),
        ("reward_function", "run.missing:reward", "."),
        ("algo", "run.shipped:Algorithm", "."),
    ],
)
def test_code_that_came_with_the_run_is_not_imported(cli, run, monkeypatch, key, value, folder):
    for name in ("shipped.py", "__init__.py"):
        (run / name).write_text(f"open({str(run / 'imported')!r}, 'w').close()")
    record(run, **{key: value})
    monkeypatch.chdir(run.parent / folder)
    code, _, errors = cli("train", run, "--resume", "--batch-size", 8)
    assert code == 2 and "inside the run's folder" in errors and not (run / "imported").exists()
    with pytest.raises(robolearn.InputError, match="inside the run's folder"):
        robolearn.train(run, resume=True)
