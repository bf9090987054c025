"""A run's folder is private, can be renamed while in use, and is never half made again."""

import os
import shutil
import signal
import stat
from contextlib import closing

import pytest
from support import status, wait_for

from robolearn.core.errors import RobolearnError
from robolearn.core.files import write_atomically
from robolearn.data import experience
from robolearn.data.run import Run
from robolearn.telemetry.events import EventWriter, Tail


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("moved", ["runs/old", "runs"])
def test_paths_and_the_id_follow_a_rename(tmp_path, moved):
    run = Run(tmp_path / "runs/old")
    tail, checkpoint = Tail(run.events), run.checkpoint_path(1)
    with run.claim("serve"):
        before, idle = run.id, Run(tmp_path / "runs/old")
        shutil.copytree(tmp_path / "runs/old", tmp_path / "copy")
        (tmp_path / moved).rename(tmp_path / "new")
        new = tmp_path / "runs/old".replace(moved, "new")
        with closing(EventWriter(run.events)) as events:
            events.emit("episode")
        write_atomically(checkpoint, b"")
        assert not (tmp_path / moved).exists()
        assert len(tail.episodes()) == 1 and list(Run(new).checkpoints()) == [1]
        assert str(run) == str(new) and run.id == idle.id == Run(new).id == before
        other = Run(tmp_path / "runs/old")
        with other.claim("serve"):
            assert len({before, other.id, Run(tmp_path / "copy").id, Run(tmp_path / "no").id}) == 4
            assert not other.checkpoints() and run.checkpoints()


@pytest.mark.parametrize("deleted", ["run", "run/live"])
def test_a_deleted_run_is_not_made_again(tmp_path, deleted):
    run = Run(tmp_path / "run")
    with pytest.raises(RobolearnError, match="run was deleted"), run.claim("learn"):
        shutil.rmtree(tmp_path / deleted)
        write_atomically(run.live / "learn.json", b"{}")
    assert not (tmp_path / deleted).exists()


def test_looking_at_runs_leaks_no_descriptors(tmp_path):
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    for _ in range(50):
        status(tmp_path)
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


def test_other_users_are_kept_from_a_runs_pictures(tmp_path):
    (tmp_path / "older/experience").mkdir(parents=True)
    (tmp_path / "older/experience").chmod(0o777)
    new, older = Run(tmp_path / "runs/new"), Run(tmp_path / "older")
    with new.claim("serve"), older.claim("serve"):
        write_atomically(older.outbox / "00000001.log", b"")
    assert {mode(new.path), mode(older.experience), mode(older.outbox)} == {0o700}
    assert mode(tmp_path / "runs") == mode(tmp_path / "older")  # neither is ours to change


@pytest.mark.slow
def test_a_live_run_goes_on_in_its_renamed_folder_and_ends_when_deleted(processes, tmp_path, cli):
    old, new = tmp_path / "old", tmp_path / "new"
    flags = ("--robot", "robots:Counter", "--watch", "old/drop", "--width", 16)
    train = processes.start("train", old, *flags)
    wait_for(lambda: status(old)["pids"]["robot"])  # the services have hardly begun to import
    old.rename(tmp_path / "between")
    wait_for(lambda: status(tmp_path / "between")["stored_steps"])
    (tmp_path / "between").rename(new)
    for role in ("serve", "learn"):
        os.kill(status(new)["pids"][role][0], signal.SIGKILL)
    assert train.says("resumed from step")
    assert cli("arm", new)[0] == 0
    stored = experience.tally(Run(new).experience).steps
    wait_for(lambda: experience.tally(Run(new).experience).steps > stored + 20)
    assert cli("policy", "pin", new)[0] == 0 and status(new)["dashboard"]
    code, said, _ = cli("estop", new)
    assert code == 0 and "robots:Counter" in said
    assert not old.exists() and not (tmp_path / "between").exists()

    shutil.rmtree(new, ignore_errors=True)
    assert f"error: The folder {new} was deleted" in train.finish(code=1)
    assert not old.exists() and not list(tmp_path.glob("new*/checkpoints"))
