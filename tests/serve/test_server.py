"""A real server in a thread, asked over a real socket by a client written from robot.proto."""

import os
import shutil
import threading
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
from fuzz import hostile_messages
from server_client import SPEC, Client, action_of, save, serving
from support import status, wait_for

from robolearn import Box, Image
from robolearn.core.process import Shutdown
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.run import Run
from robolearn.policy.network_policy import NetworkPolicy
from robolearn.serve import server as server_module
from robolearn.serve.hot_loading import FolderWatch
from robolearn.wire.v1 import robot_pb2 as pb


@pytest.fixture
def robot(tmp_path):
    with serving(tmp_path, save(tmp_path, 1), watch=str(tmp_path / "drop")) as client:
        yield client


def test_a_checkpoint_alone_drives_deterministically(robot, tmp_path):
    assert robot.act() == robot.act() == (1, action_of(tmp_path / "v1.safetensors"))


def test_load_rollback_and_follow(robot, tmp_path, cli):
    run = tmp_path / "run"
    assert "no earlier policy" in cli("policy", "rollback", run)[2]
    for version, tuning in ((2, {"frame_stack": 3}), (3, {"width": 8, "image_size": 8})):
        assert cli("policy", "load", run, path := save(tmp_path, version, **tuning))[0] == 0
        assert (status(run)["policy_version"], status(run)["pinned"]) == (version, True)
        assert robot.act() == (version, action_of(path))
    for version in (2, 1):
        assert cli("policy", "rollback", run)[0] == 0
        assert robot.act()[0] == version
    code, _, error = cli("policy", "follow", run)
    assert code == 2 and "No learner" in error


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


def poison(path):
    checkpoint = Checkpoint.load(path)
    nan = {"policy.actor.layers.biases.2": np.full((1, 1, 2), np.nan, np.float32)}
    replace(checkpoint, tensors={**checkpoint.tensors, **nan}).save(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "hash does not match"),
        (lambda path: os.truncate(path, path.stat().st_size - 1000), "half copied"),
        (lambda path: path.write_text("hello"), "not a checkpoint"),
        (poison, "NaN"),
        (lambda path: save(path.parent, 2, replace(SPEC, action=Box([-1], [2]))), "action.high"),
        (lambda path: save(path.parent, 2, replace(SPEC, period=0.01)), "period"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_the_old_one_drives_on(
    robot, tmp_path, cli, damage, message
):
    before = robot.act()
    damage(path := save(tmp_path, 2))
    code, _, error = cli("policy", "load", tmp_path / "run", path)
    assert code == 2 and message in error and path.name in error
    assert robot.act() == before


def test_each_action_comes_from_one_whole_version_while_swapping(robot, tmp_path, cli):
    paths = {version: save(tmp_path, version) for version in (1, 2, 3)}
    expected = {(version, action_of(path)) for version, path in paths.items()}
    answers, done = set(), Shutdown()

    def drive():
        while not done.requested:
            answers.add(robot.act())

    driver = done.spawn(drive)
    for swap in range(30):
        assert cli("policy", "load", tmp_path / "run", paths[swap % 3 + 1])[0] == 0
    done.request()
    driver.join()
    done.check()
    assert answers == expected


def test_the_watched_folder_loads_and_overwriting_the_file_changes_nothing(robot, tmp_path):
    expected = (2, action_of(save(tmp_path, 2)))
    dropped = shutil.copy(tmp_path / "v2.safetensors", tmp_path / "drop" / "new.SafeTensors")
    wait_for(lambda: robot.act() == expected)
    os.truncate(dropped, 10)
    assert robot.act() == expected


def test_a_paused_copy_is_refused_once_and_loaded_when_whole(tmp_path, caplog):
    data, loaded = save(tmp_path, 2).read_bytes(), []
    watch = FolderWatch(tmp_path / "drop", lambda path: loaded.append(Checkpoint.load(path)))
    for content, count in ((data[:-9], 0), (data, 1)):
        (tmp_path / "drop" / "slow.safetensors").write_bytes(content)
        for _ in range(4):
            watch.poll()
        assert (len(loaded), caplog.text.count("slow.safetensors is damaged")) == (count, 1)


def test_the_frame_stack_restarts_with_each_episode(tmp_path):
    with serving(tmp_path, save(tmp_path, 1, frame_stack=3, keypoints="softmax")) as robot:
        alone = robot.act(fill=0)
        robot.act(fill=200)
        assert robot.act(fill=0) != alone
        robot.index = 0
        assert robot.act(fill=0, episode=2) == alone


@contextmanager
def stalled_inference(monkeypatch):
    """Yields the sizes of the batches acted on. The first waits until the block ends."""
    act, release, sizes = NetworkPolicy.act, threading.Event(), []

    def stalling(self, memories, rng):
        sizes.append(len(memories))
        release.wait(20)
        return act(self, memories, rng)

    monkeypatch.setattr(NetworkPolicy, "act", stalling)
    try:
        yield sizes
    finally:
        release.set()


def test_robots_that_ask_together_are_one_batch_and_status_lives_on(robot, tmp_path, monkeypatch):
    monkeypatch.setattr(server_module, "_TURN", 10)
    others = [Client(robot.endpoint, session) for session in (2, 3, 4)]
    for other in others:
        other.hello()
    with stalled_inference(monkeypatch) as sizes:
        robot.send_step()
        wait_for(lambda: sizes)
        for other in others:
            other.send_step(fill=other.session)
        report = Run(tmp_path / "run").live / "serve.json"
        for _ in range(2):
            wait_for(lambda before=report.read_text(): report.read_text() != before)  # noqa: B008
    for other in others:
        [action] = np.frombuffer(other.receive().action.action.data, "<f4")
        assert action == pytest.approx(
            action_of(tmp_path / "v1.safetensors", other.session), abs=1e-6
        )
        other.close()
    assert sizes[:2] == [1, 3]


def test_a_robot_that_cannot_join_is_told_why(robot, monkeypatch):
    with closing(Client(robot.endpoint, 2)) as other:
        assert other.ask(step=pb.Step()).refusal.code == pb.Refusal.CODE_UNKNOWN_SESSION
        assert "protocol_version is 2" in other.hello(version=2).refusal.cause
        refusal = other.hello(
            replace(SPEC, observations={**SPEC.observations, "eye": Image(9, 9)})
        ).refusal
        assert refusal.code == pb.Refusal.CODE_INCOMPATIBLE
        assert "observations.eye.shape is (9, 9, 3), not (12, 12, 3)" in refusal.cause
        other.session = robot.session
        assert "same session" in other.hello().wait.reason
        for other.session in range(2, 257):
            assert other.hello().HasField("welcome")
        other.session = 257
        assert "at most 256 robots" in other.hello().refusal.cause
    assert robot.act()[0] == 1


def test_oversized_and_multipart_messages_are_refused_by_name(robot):
    robot.socket.send(bytes(16 * 2**20 + 1))
    assert "16 MiB" in robot.receive().refusal.cause
    robot.socket.send_multipart([b"", b"x"])
    assert "2 frames" in robot.receive().refusal.cause
    assert robot.act()[0] == 1


def test_junk_is_refused_and_counted_while_a_healthy_robot_is_served(robot, tmp_path):
    expected = robot.act()
    with closing(Client(robot.endpoint, 99)) as vandal:
        for count, frames in enumerate(hostile_messages(SPEC, 5000, seed=0)):
            vandal.socket.send_multipart(frames)
            if count % 50 == 0:
                assert robot.act() == expected
        wait_for(lambda: status(tmp_path / "run")["refused_messages"] > 3500)
    assert robot.act() == expected
