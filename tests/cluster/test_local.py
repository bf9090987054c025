"""A service as a child process on this machine."""

from pathlib import Path

import pytest
from support import wait_for

from robolearn.cluster.local import Child
from robolearn.core.errors import RobolearnError


def test_a_childs_settings_are_not_on_its_command_line(tmp_path):
    settings = {"robot": "robots:Counter", "camera": ["rtsp://me:hunter2@127.0.0.1:1/"], "typo": 1}
    child = Child(["robot"], settings, tmp_path / "log")
    shown = wait_for(Path(f"/proc/{child.pid}/cmdline").read_text)  # empty during the exec
    child.wait()
    assert "robolearn" in shown and "hunter2" not in shown
    with pytest.raises(RobolearnError, match="typo"):
        child.check()
