"""The files in launch/ and services/, changed only in their addresses."""

import shutil
import subprocess

import pytest
from support import ROOT, free_endpoint, status, stored_steps, wait_for

from robolearn.cluster.topology import Topology
from robolearn.core.errors import InputError
from robolearn.core.settings import read_toml
from robolearn.wire.v1.robot_pb2 import Tensor


def example(name, folder):
    text = (ROOT / "launch" / name).read_text().replace("WORKSTATION", "127.0.0.1")
    for port in (7541, 7542):
        text = text.replace(f"tcp://127.0.0.1:{port}", free_endpoint())
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.slow
def test_one_machine_then_deploy(processes, tmp_path):
    for name in ("one-machine", "deploy"):
        up = processes.start("up", example(f"{name}.toml", tmp_path))
        wait_for(lambda name=name: status(tmp_path / "runs" / name)["steps"] > 20)
        up.interrupt()
    assert status(tmp_path / "runs/one-machine")["stored_steps"] > 20
    assert status(tmp_path / "runs/deploy")["stored_steps"] == 0


@pytest.mark.slow
def test_a_robot_computer_and_a_workstation(processes, tmp_path, cli):
    path = example("workstation.toml", tmp_path)
    cli("keys", tmp_path / "keys")
    ups = []
    for machine, roles in (("robot", ["robot", "serve"]), ("workstation", ["learn"])):
        for role in roles:
            shutil.copytree(tmp_path / "keys" / role, tmp_path / machine / "keys" / role)
        ups.append(processes.start("up", path, "--machine", machine, folder=tmp_path / machine))
    here, there = (tmp_path / machine / "runs/workstation" for machine in ("robot", "workstation"))
    wait_for(lambda: status(there)["stored_steps"] > 20)
    for up in ups:
        up.interrupt()
    assert status(here)["steps"] == status(there)["stored_steps"]
    assert stored_steps(there)[-1].observation["image"].encoding == Tensor.ENCODING_JPEG


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[robot]\nrobot = "sim-reach"', "names no run"),
        ('run = "r"\n[robots]\nrobot = "sim-reach"', "did you mean 'robot'"),
        ('run = "r"\n[serve]\nlisen = "x"', r"\[serve\].*did you mean 'listen'"),
        ('run = "r"\n[learn]\nbatch_size = 0', r"\[learn\].*'batch_size' cannot be 0"),
        ('run = "r"\n[serve]\nmachine = "pi"', "nothing for the machine 'here'.*pi"),
    ],
)
def test_a_mistake_in_a_topology_is_named(tmp_path, text, message):
    (tmp_path / "up.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Topology("up.toml", read_toml(tmp_path / "up.toml")).plan("here")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_the_systemd_units_verify():
    units = sorted((ROOT / "services").glob("*.service"))
    result = subprocess.run(
        ["systemd-analyze", "verify", *units], capture_output=True, text=True, check=False
    )
    assert (len(units), result.returncode) == (3, 0)
    assert "robolearn" not in result.stdout + result.stderr


SERIAL = 'robot = "serial"\nport = "/dev/ttyLATE0"'


@pytest.mark.parametrize(
    ("role", "config", "message", "is_tried_again"),
    [
        ("robot", SERIAL, "There is no port", True),
        ("robot", 'robot = "robots:Counter"\ncamera = "/dev/video99"', "gives no picture", True),
        ("serve", 'listen = "tcp://192.0.2.1:7541"\ninsecure = true', "Cannot listen", True),
        ("robot", SERIAL + "\nperiod = -1", "cannot be", False),
        ("serve", 'listen = "tcp://192.0.2.1:7541"', "anyone on the network", False),
        ("learn", "listen = ", "not valid TOML", False),
    ],
)
def test_a_unit_waits_for_what_is_late_and_gives_up_on_wrong_settings(
    role, config, message, is_tried_again, tmp_path, monkeypatch, cli
):
    lines = (ROOT / f"services/robolearn-{role}.service").read_text().splitlines()
    pairs = [line.split("=", 1) for line in lines if "=" in line and line[0] != "#"]
    for variable in " ".join(value for key, value in pairs if key == "Environment").split():
        monkeypatch.setenv(*variable.split("="))
    unit = dict(pairs)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.toml").write_text(config)
    code, _, error = cli(*unit["ExecStart"].split()[2:-1], "config.toml")
    assert code and message in error and unit["Restart"] == "on-failure"
    assert (str(code) not in unit["RestartPreventExitStatus"].split()) == is_tried_again
    assert unit["StartLimitIntervalSec"] == "0" and float(unit["RestartSec"]) >= 1
