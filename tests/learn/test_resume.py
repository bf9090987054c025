"""A run resumes correctly after its robot, its reward or its disk has changed."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from robots import Aim
from support import free_endpoint, status, stored_steps, wait_for

from robolearn import RobolearnError
from robolearn.core.process import Shutdown
from robolearn.data import experience, journal
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.run import Run
from robolearn.learn.ingest import await_spec
from robolearn.wire import codec
from robolearn.wire.endpoint import Endpoint
from robolearn.wire.sockets import Dealer, Router
from robolearn.wire.v1 import learner_pb2 as pb

FLAGS = ("--pace", "lockstep", "--warmup-steps", 40, "--batch-size", 8, "--width", 16)


@pytest.mark.slow
def test_a_run_outlasts_a_new_camera_size_a_new_colour_and_a_damaged_log(
    processes, train_here, tmp_path, cli
):
    run, once = Run(tmp_path / "run"), ("--steps", 60, "--keep-checkpoints", 1)
    grey, absent = ("--colour", 90, 90, 90), ("--colour", 250, 250, 0)
    train_here(run, "--robot", "robots:Dot", *FLAGS, *grey, *once)
    assert np.mean([step.reward for step in stored_steps(run.path) if step.index]) > 0

    said = train_here(run, "--resume", "--robot", "robots:LargeDot", *absent, *once)
    assert "rewarded anew" in said
    saved = Checkpoint.load(run.newest_checkpoint())
    assert (saved.manifest.steps, saved.manifest.spec.cameras["camera"].shape) == (120, (12, 16, 3))
    read = experience.read_steps(run.experience, saved.manifest.spec)
    rewards = [step.reward for *_, step in read if step.index]
    assert len(rewards) == 120 and max(rewards) <= 1e-9
    assert saved.tensors["rewards.mean"] == pytest.approx(np.mean(rewards), abs=0.01)

    assert cli("data", "drop", run, 1, 7)[0] == 0
    learner = processes.start("learn", run, "--listen", free_endpoint())
    assert learner.says("with 100 of the 120 stored steps")
    learner.interrupt()

    refused = train_here(run, "--resume", "--env-arg", "zoom=3", *once, code=2)
    assert "--env-arg zoom is 3" in refused and "--accept-changes reward" in refused

    path = journal.files_in(run.experience)[-1]
    data, third = path.read_bytes(), path.stat().st_size // 3
    path.write_bytes(data[:third] + bytes(third) + data[2 * third :])
    accepting = ("--env-arg", "zoom=3", "--accept-changes", "reward", "--steps", 10)
    said = train_here(run, "--resume", *accepting)
    assert run.newest_checkpoint().name == "step-000000130.safetensors" and "000000130" in said
    assert status(run.path)["stored_steps"] == 130 > experience.on_disk(run.experience).steps
    provenance = Checkpoint.load(run.newest_checkpoint()).manifest.spec.provenance
    assert json.loads(provenance.reward["env_arg.zoom"]) == 3


@pytest.mark.slow
def test_a_learner_takes_no_other_runs_steps_and_knows_when_hardware_joins(processes, tmp_path):
    learner, ours, theirs = (free_endpoint() for _ in range(3))
    processes.start("learn", "ours", "--listen", learner, *FLAGS[2:])
    processes.start("serve", "ours", "--listen", ours, "--learner", learner)
    processes.start("serve", "theirs", "--listen", theirs, "--learner", learner)
    robot, log = ("robot", "--robot", "robots:Counter", "--server"), tmp_path / "ours/experience"
    processes.start(*robot, ours)
    assert wait_for(lambda: experience.read_spec(log)).simulated
    assert "belongs to another run" in processes.run(*robot, theirs, code=2)
    processes.start(*robot, ours, "--hardware")
    wait_for(lambda: not experience.read_spec(log).simulated)
    assert len({record.source for _, record in experience.read(log)}) == 1


@pytest.mark.parametrize(("host", "is_taken"), [("here", False), ("behind a tunnel", True)])
def test_a_new_learner_takes_its_spec_from_no_other_run_of_its_machine(monkeypatch, host, is_taken):
    monkeypatch.setattr("socket.gethostname", lambda: "here")
    spec, shutdown, offers = codec.encode_spec(Aim.spec), Shutdown(), []
    opening = pb.ToLearner(open=pb.Open(protocol_version=1, spec=spec, host=host, run_id="theirs"))
    endpoint = Endpoint.parse(free_endpoint())
    with closing(Router(endpoint)) as router, closing(Dealer(endpoint)) as dealer:
        thread = shutdown.spawn(lambda: offers.append(await_spec(router, "ours", shutdown)))
        while thread.is_alive() and not dealer.receive(0.02):
            dealer.send(opening)
        shutdown.request()
        thread.join()
    assert (offers[0] is not None) == is_taken


def test_a_nearly_full_disk_is_noticed_while_steps_still_fit(tmp_path, monkeypatch):
    log, disk = experience.ExperienceLog(tmp_path / "log", Aim.spec, None), shutil.disk_usage("/")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk._replace(total=10**11, free=2 * 10**9))
    log.check_room()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk._replace(total=10**11, free=9 * 10**8))
    with pytest.raises(RobolearnError, match=r"nearly full, with 900 MB left.*--resume"):
        log.check_room()
