"""The docs and examples say what the product does."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import settings_reference
from support import free_endpoint, status

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("**/*.md"))]


def test_the_settings_reference_is_current():
    assert settings_reference.PAGE.read_text() == settings_reference.page(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["getting-started.md", "machines.md", "evaluation.md", "algorithms.md"]
)
def test_the_commands_run_as_typed(tmp_path, name):
    """Except that installing has its own tests, the demo is short, and the port is a free one."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)
    script, endpoint = (
        "".join(block for block in blocks if "pip install" not in block),
        free_endpoint(),
    )
    for command, more in [
        ("demo", "--seconds 1"),
        ("serve", f"--listen {endpoint}"),
        ("robot", f"--server {endpoint}"),
    ]:
        script = script.replace(f"robolearn {command}", f"robolearn {command} {more}")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = subprocess.Popen(
        ["bash", "-exc", script + "wait"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        process_group=0,
    )
    try:
        assert script and shell.wait(600) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


@pytest.mark.slow
def test_the_example_robot_learns(processes, tmp_path):
    flags = ("--robot", "slider:Slider", "--pace", "lockstep", "--steps", 3000, "--seed", 0)
    processes.run("train", tmp_path / "run", *flags, folder=ROOT / "examples")
    assert status(tmp_path / "run")["mean_return"] > -30  # standing still earns about -70
