"""`make demo` leaves the development tools out."""

import re
import shutil
import subprocess

import pytest
from support import ROOT


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_the_demo_installs_no_tools_and_the_tests_add_them(tmp_path):
    def planned(target):
        return subprocess.check_output(["make", "-n", target], cwd=tmp_path, text=True)

    for name in ("Makefile", "setup.cfg"):
        shutil.copy(ROOT / name, tmp_path)
    assert re.search(r"--editable \. torch==\d", planned("demo")) and "[dev]" not in planned("demo")
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/runtime").touch()
    assert "pip" not in planned("demo") and "[dev]" in planned("test")
