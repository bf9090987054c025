"""The scripts in benchmarks/ take minutes or hours, so these tests only start them."""

import runpy
import sys

import pytest
from support import ROOT

FILES = sorted(ROOT.glob("benchmarks/*.py"))
SCRIPTS = [path for path in FILES if '"__main__"' in path.read_text()]


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.name)
def test_a_script_is_imported_and_shows_its_help(path, monkeypatch, capsys):
    if path.name == "sb3_baseline.py":
        pytest.importorskip("stable_baselines3")
    monkeypatch.setattr(sys, "argv", [path.name, "--help"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(path), run_name="__main__")
    assert ended.value.code == 0 and "usage:" in capsys.readouterr().out


def test_the_referee_of_the_teaching_benchmark_is_imported(monkeypatch):
    """The other modules there are imported by the scripts, or by test_sim.py."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    assert callable(runpy.run_path(str(ROOT / "benchmarks/push_referee.py"))["watch"])
