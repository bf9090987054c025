"""init, calibrate, doctor, emulate and the keys, as a user meets them."""

import json
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import ROOT, Terminal, status

from robolearn.robot.drivers.calibration import read_calibration
from robolearn.tools import init

GOLDEN = ROOT / "tests/golden" / "calibration-1.json"
CONFIG = ("--config", "robot.toml")


@pytest.fixture(autouse=True)
def adapters(tmp_path, monkeypatch):
    """A computer with nothing plugged in, whatever the real one has."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_LEROBOT_CALIBRATION", str(tmp_path / "lerobot"))
    monkeypatch.setattr("robolearn.core.platform.DEVICES", tmp_path / "dev")
    monkeypatch.setattr("robolearn.core.platform.SYSTEM", tmp_path / "sys")
    monkeypatch.setattr(init, "comports", lambda: ports)
    monkeypatch.setattr("robolearn.testing.devices.servos._SWEEP_SECONDS", 0.25)
    ports = []
    return ports


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("name", ["so101", "dynamixel", "create2", "serial"])
def test_init_writes_a_config_that_works(emulate, cli, name):
    emulator = emulate(name, uncalibrated=True)
    assert cli("init")[0] == 0
    if name in ("so101", "dynamixel"):
        assert "robolearn calibrate" in cli("doctor", *CONFIG)[2]
        assert cli("calibrate", *CONFIG)[0] == 0
    code, output, _ = cli("doctor", *CONFIG, "--seconds", 0.3, "--period", 0.1, "--json")
    figures = json.loads(output)
    assert code == 0 and figures["policy_ms"]["median"] > 0 and 0 < figures["replay_mb"] < 100
    assert name == "create2" or figures["read_ms"]["median"] > 0.5
    assert not any(servo.motor.powered for servo in getattr(emulator.device, "servos", {}).values())
    assert "exists already" in cli("init")[2]
    if name == "so101":
        found, truth = (read_calibration(path) for path in ("robot.calibration.json", GOLDEN))
        for joint, servo in truth.items():
            assert found[joint].model_dump() == pytest.approx(servo.model_dump(), abs=1)


def test_init_finds_adapters_and_cameras_by_their_stable_paths(cli, adapters, webcam, tmp_path):
    assert "no USB serial port" in cli("init")[2]
    for name, index in (("video0", 0), ("video1", 1)):
        put(tmp_path / "sys/class/video4linux" / name / "index", f"{index}\n")
        put(tmp_path / "sys/class/video4linux" / name / "name", "Webcam\n")
    link, device = tmp_path / 'dev/serial/by-id/usb-"FTDI"', tmp_path / "dev/ttyUSB0"
    link.parent.mkdir(parents=True)
    link.symlink_to(device)
    adapters.append(SimpleNamespace(device=str(device), vid=0x1234, pid=1, description="UART"))
    assert "Give --robot" in cli("init")[2]
    adapters[0].vid, adapters[0].pid = 0x0403, 0x6015
    code, output, _ = cli("init")
    config = tomllib.loads(Path("robot.toml").read_text())
    assert code == 0 and "Webcam, 64x48" in output and "video1" not in output
    assert (config["robot"], config["port"]) == ("create2", str(link))
    assert config["camera"] == {"main": str(tmp_path / "dev/video0")}


def test_lerobots_calibration_is_found_and_left_alone(emulate, cli, tmp_path):
    emulator, theirs = emulate("so101"), tmp_path / "lerobot/robots/so_follower/mine.json"
    put(theirs, text := json.dumps(json.loads(GOLDEN.read_text())["joints"]))
    put(theirs.with_name("another.json"), text.replace("-147", "-148"))
    assert f"--keep-ranges   # they are those of {theirs}" in cli("init")[1]
    assert "left as it is" in cli("calibrate", *CONFIG, "--calibration", theirs)[2]
    kept = [servo.table[:40] for servo in emulator.device.servos.values()]
    assert cli("calibrate", *CONFIG, "--keep-ranges")[0] == 0
    assert kept == [servo.table[:40] for servo in emulator.device.servos.values()]
    assert read_calibration("robot.calibration.json") == read_calibration(GOLDEN)
    assert theirs.read_text() == text


def test_doctor_explains_a_slow_and_noisy_adapter(emulate, cli, tmp_path):
    emulator = emulate("so101", latency=0.016, corrupt=0.02)
    put(
        tmp_path / "sys/bus/usb-serial/devices" / emulator.port.resolve().name / "latency_timer",
        "16",
    )
    code, output, _ = cli("doctor", "--robot", "so101", "--port", emulator.port, "--seconds", 1)
    assert code == 1 and "sudo tee" in output and "Reseat the cables" in output


@pytest.mark.slow
def test_a_person_calibrates_and_can_give_up(
    emulate, stack, tmp_path, private_sockets, monkeypatch
):
    emulator = emulate("so101", uncalibrated=True)
    servos, flags = emulator.device.servos.values(), ("--robot", "so101", "--calibration", "c.json")
    monkeypatch.setenv("ROBOLEARN_RUNTIME_DIR", str(private_sockets / "elsewhere"))
    for gives_up in (True, False):
        kept = [servo.table[:40] for servo in servos]
        terminal = stack.enter_context(Terminal("calibrate", *flags, "--port", emulator.port))
        terminal.answer("about to go limp", "\n")
        terminal.answer("Move every joint", "\n")
        terminal.answer("Move shoulder_pan, shoulder_lift", "\x03" * gives_up)
        if gives_up:
            assert terminal.wait(30) == 1 and kept == [servo.table[:40] for servo in servos]
    emulator.switch(hand=True)
    terminal.until(lambda: not emulator.device.switches.hand)
    terminal.answer("gripper 110°", "\n")
    terminal.answer("start from", "\n")
    assert terminal.wait(30) == 0
    assert read_calibration(tmp_path / "c.json")["elbow_flex"].home == pytest.approx(2161, abs=1)


@pytest.mark.slow
def test_from_plugging_in_to_training_with_the_keys(processes, cli, stack, tmp_path):
    emulator = processes.start("emulate", "so101", "--scene", "--camera-port", 0, "--uncalibrated")
    assert emulator.says("watch at") and emulator.output.startswith("/dev/pts/")
    for command in (["init"], ["calibrate", *CONFIG]):
        code, _, error = cli(*command)
        assert code == 0, error
    cli("doctor", *CONFIG, "--picture", "view.png")
    assert Path("view.png").exists()
    flags = ("--key-reward", "--warmup-steps", 30)
    terminal = stack.enter_context(Terminal("train", "run", *CONFIG, *flags))
    terminal.answer("waiting for `robolearn arm`", "\x1b[A")  # an arrow key is no "a"
    time.sleep(0.5)
    assert (
        status("run")["robots"][0]["state"] == "not armed yet" and b": armed" not in terminal.shown
    )
    terminal.answer("keys: a arms", "a")
    terminal.until(lambda: status("run")["steps"] > 30)
    terminal.answer("armed", "s")
    terminal.answer("marked as a success", "")
    for fault, cure, reason in (
        ("frozen=true", "frozen=false", "camera 'main' is frozen"),
        ("unplugged=true", "unplugged=false", "is unplugged"),
    ):
        assert cli("emulate", "set", fault)[0] == 0
        terminal.answer(reason, "")
        assert cli("emulate", "set", cure)[0] == 0
        steps = status("run")["steps"]
        terminal.answer(reason, "a")
        terminal.until(lambda steps=steps: status("run")["steps"] > steps + 20)
    assert cli("mark", "failure")[0] == 0
    terminal.answer("", "e")
    terminal.answer("emergency stop;", "\x03")
    terminal.until(lambda: terminal.poll() is not None)
    final = status("run")
    assert terminal.returncode == 0 and final["stored_steps"] == final["steps"]
    assert final["updates"] > 0
    emulator.interrupt()
