"""What is pinned goes on driving when its server is started again."""

import os
import shutil
import signal
from contextlib import closing

import pytest
from server_client import Client, action_of, save, serving
from support import GOLDEN, free_endpoint, status, wait_for

from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown
from robolearn.data import experience
from robolearn.data.run import Run
from robolearn.serve.pins import Pin, PolicyCommands
from robolearn.serve.service import run_server
from robolearn.serve.settings import ServeSettings


@pytest.fixture
def crashing(monkeypatch):
    """Servers end without noting it, as they do when killed."""
    monkeypatch.setattr(PolicyCommands, "end", lambda self: None)


@pytest.mark.slow
def test_a_killed_server_is_followed_by_the_same_policy(processes, tmp_path, cli):
    endpoint, first, second = free_endpoint(), save(tmp_path, 1), save(tmp_path, 2)
    command = ("serve", "run", "--checkpoint", first, "--listen", endpoint)
    expected, server = (2, action_of(second)), processes.start(*command)
    with closing(Client(endpoint)) as robot:
        robot.hello()
    assert cli("policy", "load", tmp_path / "run", second)[0] == 0
    server.kill()
    server.wait()
    first.unlink()
    second.unlink()
    processes.start(*command)
    with closing(Client(endpoint)) as robot:
        assert robot.hello().HasField("welcome") and robot.act() == expected
        assert status(tmp_path / "run")["policy"] == str(second)
        assert cli("policy", "rollback", tmp_path / "run")[0] == 0 and robot.act()[0] == 1


def test_rollbacks_and_watched_files_outlast_a_restart(tmp_path, cli, crashing):
    first, drop = save(tmp_path, 1), tmp_path / "drop"
    with serving(tmp_path, first, watch=str(drop)) as robot:
        save(drop, 2)
        wait_for(lambda: robot.act()[0] == 2)
    with serving(tmp_path, first, watch=str(drop)) as robot:
        assert robot.act()[0] == 2
        assert cli("policy", "rollback", tmp_path / "run")[0] == 0
    with serving(tmp_path, first, watch=str(drop)) as robot:
        assert robot.act()[0] == 1
    save(drop, 3)  # while no server is there to see it
    with serving(tmp_path, first, watch=str(drop)) as robot:
        wait_for(lambda: robot.act()[0] == 3)
        assert cli("policy", "rollback", tmp_path / "run")[0] == 0 and robot.act()[0] == 1
    with serving(tmp_path, save(tmp_path, 4)) as robot:  # another --checkpoint is a new beginning
        assert robot.act()[0] == 4
    assert len(list((tmp_path / "run/live").glob("pin-*"))) == 1


def test_a_clean_end_drops_the_pin_unless_something_restarts_the_server(tmp_path, cli):
    def restarted(**settings):
        with serving(tmp_path, first, **settings) as robot:
            version = robot.act()[0]
            assert cli("policy", "load", tmp_path / "run", second)[0] == 0
        return version

    first, second = save(tmp_path, 1), save(tmp_path, 2)
    assert [restarted(), restarted(), restarted(keep_pin=True)] == [1, 1, 2]
    for _ in range(2):
        with Run(tmp_path / "run").claim("train"):
            assert [restarted(), restarted()] == [1, 2]
    for version in (1, 3):  # with nothing loaded since, a service reads its checkpoint anew
        shutil.copy(save(tmp_path, version), service := tmp_path / "service.safetensors")
        with serving(tmp_path, service, keep_pin=True) as robot:
            assert robot.act()[0] == version


def test_no_other_policy_drives_for_a_pin_that_is_lost(tmp_path):
    run, settings = Run(tmp_path), ServeSettings(checkpoint="runs/a", listen=free_endpoint())
    run.live.mkdir()
    shutil.copy(GOLDEN / "pin-1.json", run.live / "pin.json")
    assert Pin.left_for(run, settings).policies == [("runs/a", "pin-0123456789abcdef.safetensors")]
    with pytest.raises(InputError, match="cannot be restored"):
        run_server(run, settings, Shutdown())


@pytest.mark.slow
def test_the_learners_policy_stays_pinned_when_the_supervisor_restarts(processes, tmp_path, cli):
    run = tmp_path / "run"
    flags = ("--robot", "robots:Counter", "--width", 16, "--batch-size", 8, "--warmup-steps", 10)
    train = processes.start("train", run, *flags)
    wait_for(lambda: status(run)["policy_version"] > 1)
    assert cli("policy", "pin", run)[0] == 0
    pinned = status(run)
    wait_for(lambda: status(run)["updates"] > pinned["updates"] + 20)
    os.kill(pinned["pids"]["serve"][0], signal.SIGKILL)
    wait_for(lambda: status(run)["pids"]["serve"] not in ([], pinned["pids"]["serve"]))
    stored = status(run)["stored_steps"]
    wait_for(lambda: status(run)["stored_steps"] > stored + 50)
    assert status(run)["pinned"]
    train.interrupt()
    versions = [record.policy_version for _, record in experience.read(Run(run).experience)]
    assert max(versions) == max(versions[-30:]) == pinned["policy_version"]
