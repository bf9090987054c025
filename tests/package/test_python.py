"""Live tuning, the Python API, plug-ins and curves."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import PIL.Image
import pytest
from documented import parse
from support import ROOT, status, wait_for
from tensorboardX.proto.event_pb2 import Event

import robolearn
from robolearn.algos.sac_rad import SacRadConfig
from robolearn.data.checkpoint import read_manifest
from robolearn.data.policy_store import resolve
from robolearn.data.run import Run
from robolearn.learn.settings import Tuner
from robolearn.telemetry.events import EventWriter, Tail

EXAMPLES = ROOT / "examples"
AIM = {"robot": "robots:Aim", "pace": "lockstep", "seed": 0}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"width": 3}, "'width' cannot change while the learner runs"),
        ({"actor_rat": 1}, "did you mean 'actor_rate'"),
        ({"critic_rate": -1}, "'critic_rate' cannot be -1"),
        ({"freeze_actor": "maybe"}, "'freeze_actor' cannot be 'maybe'"),
    ],
)
def test_one_bad_change_stops_them_all(tmp_path, changes, cause):
    run, trainer = Run(tmp_path), SimpleNamespace(config=SacRadConfig())
    with pytest.raises(robolearn.InputError, match=cause):
        Tuner(run, trainer, None)("set", json.dumps({"actor_rate": 0.5} | changes))
    assert trainer.config == SacRadConfig() and run.settings() == {}


def test_set_needs_a_running_learner(cli, tmp_path):
    Run(tmp_path).save_settings({})
    code, _, errors = cli("set", tmp_path, "actor_rate=1")
    assert code == 2 and "No learner is running" in errors


@pytest.mark.slow
def test_set_takes_effect_is_logged_and_outlasts_a_crash(processes, cli, tmp_path):
    run = tmp_path / "run"
    flags = ("--robot", "robots:Aim", "--pace", "lockstep", "--algo", "ddpg", "--warmup-steps", 20)
    training = processes.start("train", run, *flags, "--actor-rate", 0.01, "--updates-per-step", 1)
    wait_for(lambda: status(run)["updates"] > 0)
    code, output, _ = cli(
        "set", run, "Actor-Rate=1e-4", "updates_per_step=0.02", "freeze_critic=on"
    )
    assert code == 0 and "actor_rate from 0.01 to 0.0001" in output

    def ratio():
        before = wait_for(lambda: (now := status(run))["updates_per_second"] and now)
        wait_for(lambda: status(run)["steps"] > before["steps"] + 1000)
        return (status(run)["updates"] - before["updates"]) / 1000

    assert ratio() < 0.2
    os.kill(status(run)["pids"]["learn"][0], signal.SIGKILL)
    assert training.says("resumed from step") and ratio() < 0.2
    assert "set " in training.interrupt()
    [event] = (event for event in Tail(Run(run).events).events() if event["kind"] == "set")
    changes = {"actor_rate": 1e-4, "updates_per_step": 0.02, "freeze_critic": True}
    assert event["settings"] == changes and event["before"]["actor_rate"] == 0.01
    assert read_manifest(resolve(str(run))).settings.items() > changes.items()
    assert Run(run).settings().items() > changes.items()


@pytest.mark.slow
def test_the_example_trains_with_callbacks(tmp_path):
    command = [sys.executable, EXAMPLES / "callbacks.py", tmp_path / "run"]
    said = subprocess.run(command, check=True, capture_output=True, text=True, timeout=600)
    steps, *_, earned = said.stdout.splitlines()[-1].split()
    assert int(steps) < 100_000 and float(earned) > 150  # at random it earns 22
    assert read_manifest(resolve(str(tmp_path / "run"))).settings["actor_rate"] == 2e-4


@pytest.mark.slow
def test_a_callback_that_raises_ends_the_run_with_all_saved(tmp_path, capsys):
    def fail(event):
        return event["kind"] == "episode" and event["steps"] > 100 and 1 / 0

    with pytest.raises(ZeroDivisionError):
        robolearn.train(tmp_path / "run", algo="a3c", callbacks=[fail], quiet=True, **AIM)
    final = status(tmp_path / "run")
    assert not final["running"] and capsys.readouterr() == ("", "")
    assert final["steps"] == read_manifest(Path(final["checkpoint"])).steps > 100


def test_a_misspelt_argument_is_refused_before_anything_starts(tmp_path):
    with pytest.raises(robolearn.InputError, match="did you mean 'rollout_steps'"):
        robolearn.train(tmp_path / "run", algo="ppo", rollout_step=5, **AIM)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_an_algorithm_and_a_robot_plug_in_by_entry_point(tmp_path, monkeypatch):
    (about := tmp_path / "site" / "mine-1.0.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text(
        "[robolearn.algorithms]\nreinforce = reinforce:Reinforce\n"
        "[robolearn.robots]\npicker = robots:Pick\n"
    )
    for folder in (about.parent, EXAMPLES):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    robot, run = {"robot": "picker", "pace": "lockstep"}, tmp_path / "run"
    tuning = {"rollout_steps": 50, "discount": 0.1, "actor_rate": 3e-3}
    final = robolearn.train(run, algo="reinforce", steps=2000, seed=0, **robot, **tuning)
    assert final["updates"] == 36 and robolearn.evaluate(run, **robot)["mean_return"] > -1


def test_an_algorithm_by_module_and_class_brings_its_flags(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    assert "--rollout-steps" in parse(["train", "RUN", "--algo", "reinforce:Reinforce"])


@pytest.fixture
def runs(tmp_path):
    for name, gain in (("slow", 1), ("fast", 3)):
        (run := Run(tmp_path / name)).save_settings({})
        with closing(EventWriter(run.events)) as events:
            for steps in range(100, 1100, 100):
                events.emit(
                    "episode",
                    seconds=steps / 25,
                    steps=steps,
                    length=100,
                    **{"return": gain * steps},
                )
                events.emit("update", steps=steps, updates=steps, entropy=0.5, loss=None)
    return tmp_path / "slow", tmp_path / "fast"


@pytest.mark.parametrize("flags", [(), ("--metric", "entropy", "--against", "seconds")])
def test_plot_draws_each_run(cli, runs, tmp_path, flags):
    picture = tmp_path / "both.png"
    assert cli("plot", *runs, "--output", picture, *flags)[0] == 0
    colours = {
        colour: count for count, colour in PIL.Image.open(picture).convert("RGB").getcolors(2**20)
    }
    blue, orange = (0x1F, 0x77, 0xB4), (0xFF, 0x7F, 0x0E)  # matplotlib's first two
    assert colours[orange] > 300 and (flags or colours[blue] > 300)


def test_plot_names_the_figures_that_there_are(cli, runs):
    code, _, errors = cli("plot", *runs, "--metric", "loss")
    assert code == 2 and "one of: entropy, length, return, updates" in errors


def test_tensorboard_gets_every_point_once(cli, runs):
    for _ in range(2):
        assert cli("plot", runs[1], "--tensorboard")[0] == 0
    [path], points = Run(runs[1]).tensorboard.iterdir(), []
    data = path.read_bytes()
    while data:  # a length, its checksum, a message, and that one's checksum
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12:end]), data[end + 4 :]
        points += [
            (event.step, v.simple_value) for v in event.summary.value if v.tag == "episode/return"
        ]
    assert points == [(steps, 3 * steps) for steps in range(100, 1100, 100)]


def test_a_missing_extra_says_how_to_get_it(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    code, _, errors = cli("train", tmp_path / "run", "--robot", "sim-reach", "--tensorboard")
    assert code == 2 and "pip install -e '.[tensorboard]'" in errors and not any(tmp_path.iterdir())
