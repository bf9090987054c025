"""A camera's password shows nowhere that another user, or a bug report, could take it from."""

import base64
import io
import json
import os
import shutil
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import GOLDEN, status, wait_for

from robolearn.cli.flags import Parser
from robolearn.core.process import SETTINGS_VARIABLE
from robolearn.core.redaction import redact
from robolearn.data.run import Run
from robolearn.wire.endpoint import ListenerSettings

PASSWORD = "hun@ter2"


@pytest.mark.parametrize(
    "password", ["hunter2", "p@ss", "a/b", "12/34@x", "100%", "a:b#c?d", "it's", "two words@1", "7"]
)
@pytest.mark.parametrize("user", ["admin", "me@example.org", ""])
def test_a_password_is_hidden_whatever_it_holds(user, password):
    text = "Cannot open 'top=rtsp://{}:{}@10.0.0.2:554/live': timed out"
    hidden = redact(text.format(user, password))
    assert hidden == text.format(user, "***") == redact(hidden)


@pytest.mark.parametrize(
    "text",
    [
        "http://cam/video.cgi?user=admin&pwd={}&rate=5",
        "Cannot open http://cam/v?Password={}.",
        "['https://cam/v?access_token={0}', 'https://cam/v?api-key={0}']",
        '{{"a":"http://cam?auth={0}","b":"rtsp://u:{0}@cam","c":1}}',
        "rtsp://cam:554/user=admin_password={}",
        "srt://cam:9000?passphrase={}",
        "https://{}@cam/video",
    ],
)
def test_tokens_and_keys_are_hidden(text):
    assert redact(text.format("s3-c.r%t")) == text.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "tcp://127.0.0.1:5555 did not answer me@example.org",
        "tcp://[::1]:5555 and ipc:///run/user@1000/serve",
        "rtsp://cam:554/live?channel=1 with key=value",
        "dashboard at http://127.0.0.1:7540/#token=abc",
    ],
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text


def test_a_service_takes_its_settings_out_of_the_environment(monkeypatch):
    monkeypatch.setenv(SETTINGS_VARIABLE, json.dumps({"keys": "given", "insecure": True}))
    parser = Parser("serve")
    parser.add_settings(ListenerSettings)
    parsed = parser.parse_args(["--keys", "typed"])
    assert parser.values(parsed) == parser.values(parsed) == {"keys": "typed", "insecure": True}
    assert SETTINGS_VARIABLE not in os.environ


@pytest.mark.parametrize(
    "flags",
    [("--camera-size", "{}", 1), ("--camra", "{}"), ("--env-arg", "{}"), ("--server", "{}")],
)
def test_an_error_does_not_echo_a_password(cli, flags):
    url = f"rtsp://admin:{PASSWORD}@camera.invalid/live"
    flags = [str(flag).format(url) for flag in flags]
    code, _, error = cli("robot", "--robot", "robots:Counter", *flags)
    assert code == 2 and "rtsp://admin:***@camera.invalid" in error


def test_others_tracebacks_do_not_show_a_password(processes):
    script = (
        "import sys; from robolearn.cli.main import main; sys.argv[1:] = ['--version']; main();"
        "raise ValueError('rtsp:' + '//a:' + 'HUNTER'.lower() + '@cam')"
    )
    failed = processes.python(script)
    assert failed.wait() == 1 and "ValueError: rtsp://a:***@cam" in failed.output


def test_a_password_is_resumed_from_its_own_file_or_asked_for(tmp_path, cli):
    run = shutil.copytree(GOLDEN / "secrets-1", tmp_path / "run")
    assert Run(run).settings()["camera"] == ["top=rtsp://admin:example@camera.invalid/live"]
    (run / "secrets.json").unlink()
    code, _, error = cli("train", run, "--resume")
    assert code == 2 and "secrets.json" in error and "give --camera again" in error


def test_an_older_run_is_cleaned_of_its_password(tmp_path):
    url, run = f"rtsp://admin:{PASSWORD}@camera.invalid", Run(tmp_path)
    settings = {"robot": "so101", "camera": [url], "env_arg": [f"url={url!r}"]}
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "settings": settings}))
    run.logs.mkdir()
    (run.logs / "robot-0.log").write_text(f"error: no picture from {url}\n")
    assert run.settings() == settings
    with run.claim("train"):
        assert run.settings() == settings and files_with_password(tmp_path) == ["secrets.json"]
    assert (tmp_path / "secrets.json").stat().st_mode & 0o077 == 0
    run.save_settings({"robot": "so101"})
    assert files_with_password(tmp_path) == []


def files_with_password(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if PASSWORD.encode() in path.read_bytes()]


class NetworkCamera(BaseHTTPRequestHandler):
    def do_GET(self):
        wanted = "Basic " + base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
        is_known = self.headers["Authorization"] == wanted
        self.send_response_only(200 if is_known else 401)
        self.send_header("WWW-Authenticate", 'Basic realm="camera"')
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        with suppress(OSError):
            while is_known:
                noise, jpeg = np.random.default_rng().integers(0, 255, (24, 32, 3)), io.BytesIO()
                Image.fromarray(noise.astype(np.uint8)).save(jpeg, "JPEG")
                self.wfile.write(
                    b"--frame\r\nContent-Type: image/jpeg\r\n\r\n%b\r\n" % jpeg.getvalue()
                )
                time.sleep(0.02)


@pytest.mark.slow
def test_a_run_shows_its_cameras_password_nowhere_and_resumes(processes, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENCV_LOG_LEVEL", "DEBUG")
    monkeypatch.setenv("OPENCV_VIDEOIO_DEBUG", "1")
    with ThreadingHTTPServer(("127.0.0.1", 0), NetworkCamera) as camera:
        threading.Thread(target=camera.serve_forever, daemon=True).start()
        run, url = tmp_path / "run", f"http://admin:{PASSWORD}@127.0.0.1:{camera.server_port}/video"
        flags = ("--robot", "robots:Counter", "--camera", f"top={url}", "--max-sensor-age", 5)
        train = processes.start("train", run, *flags, "--width", 16, "--replay-size", 2000)
        wait_for(lambda: status(run)["stored_steps"])
        for pid in (train.pid, *(pids[0] for pids in status(run)["pids"].values())):
            command = Path(f"/proc/{pid}/cmdline").read_text()
            assert "robolearn" in command and PASSWORD not in command
        train.interrupt()
        stored = status(run)["stored_steps"]
        processes.run("train", run, "--resume", "--steps", 3)
        camera.shutdown()
    assert status(run)["stored_steps"] > stored
    assert files_with_password(tmp_path) == ["secrets.json"]
