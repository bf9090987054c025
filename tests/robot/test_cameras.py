import json
from collections import Counter
from contextlib import closing

import cv2
import numpy as np
import pytest
from harness import lapse
from support import wait_for

from robolearn.core.errors import Fault, InputError
from robolearn.robot.cameras import Camera
from robolearn.robot.settings import TaskSettings


def test_frames_are_rgb_cropped_and_resized(emulate, open_robot, video):
    frame = np.zeros((240, 320, 3), np.uint8)
    frame[:, 160:], frame[120:, 160:] = (200, 20, 10), (10, 20, 200)
    cameras = {"whole": video(frame), "Corner": video(frame)}
    settings = {"camera": cameras, "camera_crop": {"corner": [160, 0, 160, 60]}}
    seen = open_robot(emulate("serial"), **settings).read().observation
    assert (seen["whole"] == frame[::2, ::2]).all()
    assert seen["corner"].shape == (60, 160, 3) and (seen["corner"] == (200, 20, 10)).all()
    small = open_robot(robot="robots:Counter", camera=cameras["whole"], camera_size=[8, 4])
    assert small.reset(0).observation["camera"].shape == (4, 8, 3)


def test_a_slow_reader_gets_the_newest_frame(emulate, open_robot, webcam):
    robot = open_robot(emulate("serial"), camera=0)
    wait_for(lambda: webcam.number > 10)
    newest, reading = webcam.number, robot.read()
    assert reading.observation["camera"].max() >= newest - 1 and 0 < reading.age < 0.12


@pytest.mark.parametrize("state", ["frozen", "lost"])
def test_a_dead_camera_holds_the_robot_and_cuts_the_episode(emulate, harness, webcam, state):
    emulator = emulate("serial")
    running = harness(emulator, 10.0, camera="wrist=0").arm(5)
    webcam.state = state
    wait_for(lambda: not emulator.device.is_armed)
    assert running.loop.latch.held_by is None  # It stops well before the fault is reported.
    assert running.held() == f"stopped: the camera 'wrist' is {state}"
    wait_for(lambda: webcam.opened > 1)
    lapse(emulator, 0.02)
    assert not any(motor.speed for motor in emulator.device.motors)
    webcam.state = "live"
    running.arm(5)
    assert [step.episode for step in running.steps if step.index == 0] == [1, 2]
    assert not any(step.terminated for step in running.steps)
    uses = Counter(step.observation["wrist"].max() for step in running.steps)
    assert max(uses.values()) <= 4  # within 0.12 s of its capture


def test_a_brief_freeze_holds_the_robot_and_costs_no_episode(emulate, harness, webcam):
    emulator = emulate("serial")
    running = harness(emulator, 10.0, camera=0, max_sensor_age=2).arm()
    webcam.state = "frozen"
    wait_for(lambda: not emulator.device.is_armed)
    webcam.state = "live"
    running.run(5)
    assert running.steps[-1].episode == 1 and running.steps[-1].applied.tolist() == [10, 10]


def test_doctor_tells_a_cameras_true_rate(emulate, cli, webcam):
    webcam.rate = 16
    flags = ("--robot", "serial", "--port", emulate("serial").port, "--camera", "0", "--json")
    code, output, error = cli("doctor", *flags, "--seconds", 2)
    result = json.loads(output)
    assert result["cameras"]["camera"] == {"rate": pytest.approx(16, abs=1.5), "claimed_rate": 30}
    assert any("claims 30" in finding["text"] for finding in result["findings"])
    assert code == 1 and "25 Hz is more than" in error and result["recommended_rate"] <= 15


def test_bad_cameras_are_explained(open_robot, video, tmp_path):
    film = video(np.zeros((48, 64, 3), np.uint8))
    (tmp_path / "notes.txt").write_text("no video")
    for settings, message in [
        ({"camera": str(tmp_path / "gone.avi")}, "no such file"),
        ({"camera": str(tmp_path / "notes.txt")}, "Give a video"),
        ({"camera": [film, film]}, "Two cameras are named"),
        ({"camera": {f"c{n}": film for n in range(9)}}, "limit of 8"),
        ({"camera": film, "camera_crop": "camera=[0,0,65,48]"}, "inside its 64x48 pixels"),
        ({"camera": film, "camera_crop": "camara=[0,0,1,1]"}, "did you mean 'camera'"),
    ]:
        with pytest.raises(InputError, match=message):
            open_robot(robot="robots:Counter", **settings)


def fail(monkeypatch, owner, name, outcome):
    """Have a method raise or return `outcome` for as many calls as are put in the list."""
    real, turns = getattr(owner, name), []

    def failing(*arguments):
        if not turns:
            return real(*arguments)
        turns.pop()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(owner, name, failing)
    return turns


@pytest.mark.parametrize(
    "outcome",
    [cv2.error("!buf.empty()"), ValueError(), (False, None), (True, np.zeros(0, np.uint8))],
    ids=["raises", "raises-another", "none", "empty"],
)
def test_one_bad_frame_is_skipped(webcam, monkeypatch, outcome):
    webcam.rate = 200
    turns = fail(monkeypatch, webcam, "read", outcome)
    turns += [1] * (not isinstance(outcome, ValueError))  # the very first one too
    with closing(Camera("wrist", "0", None, TaskSettings())) as camera:
        turns.append(1)
        wait_for(lambda: not turns)
        number = camera.newest.number
        wait_for(lambda: camera.newest.number > number + 1, 10)
    assert webcam.opened == 1


@pytest.mark.parametrize("failing", ["read", "_prepare"])
def test_lasting_errors_are_a_fault_that_passes(webcam, monkeypatch, failing):
    with closing(Camera("wrist", "0", None, TaskSettings())) as camera:
        reopening = fail(monkeypatch, cv2, "VideoCapture", RuntimeError())
        turns = fail(monkeypatch, webcam if failing == "read" else camera, failing, cv2.error())
        reopening.append(1)
        turns += [1] * 1000
        wait_for(lambda: not reopening, 10)
        with pytest.raises(Fault, match=r"'wrist' (is lost|gives frames that cannot be read)"):
            camera.await_fresh(0)
        turns.clear()
        camera.await_fresh(10)
