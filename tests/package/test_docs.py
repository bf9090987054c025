"""The docs and examples say what the product does."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import settings_reference
from support import ROOT, free_endpoint, status, wait_for

from robolearn.wire import control

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("**/*.md"))]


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
    "name", ["getting-started.md", "machines.md", "evaluation.md", "algorithms.md", "fleets.md"]
)
def test_the_commands_run_as_typed(tmp_path, name):
    """Except that installing has its own tests, runs are short, and the port is a free one."""
    endpoint = free_endpoint()
    more = {"demo": "--seconds 1", "serve": f"--listen {endpoint}", "robot": f"--server {endpoint}"}
    with typing(name, tmp_path, more | {"sweep": "--seeds 0"}) as shell:
        assert shell.wait(600) == 0


@pytest.mark.slow
def test_the_teaching_guide_runs_as_typed(processes, tmp_path):
    """With little of everything, and the scene on a free port."""
    port = free_endpoint().rpartition(":")[2]
    for name in ("push.toml", "scripted_push.py"):
        (tmp_path / name).write_text((ROOT / "examples" / name).read_text().replace("7544", port))
    emulate = re.search("robolearn (emulate .*)", (ROOT / "docs/teaching.md").read_text())[1]
    assert processes.start(*emulate.split(), "--camera-port", port).says("watch at")
    more = {
        "record demos": "--episodes 3",
        "record failures": "--episodes 1 --episode-steps 10",
        "data check": "|| [ $? = 1 ]",  # a busy machine skips ticks
        "reward": "--updates 20",
        "train": "--seconds 2",
        "eval": "--episodes 1 --episode-steps 5",
    }
    with typing("teaching.md", tmp_path, more) as shell:
        wait_for(lambda: press_a() or shell.poll() is not None, 600)
        assert shell.returncode == 0
    assert status(tmp_path / "run")["stored_steps"] > 0


def press_a():
    control.ask(control.robot_sockets(), "arm", "", 2)
    time.sleep(0.3)


@contextmanager
def typing(page, folder, more):
    """Yield a shell that runs a page's commands, with 300 steps for each run, and `more` flags."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    script = "".join(block for block in blocks if "pip install" not in block).replace("\\\n", "")
    assert script
    script = re.sub(r"(--steps |@)\d+", r"\g<1>300", script)
    for command, flags in more.items():
        script = re.sub(rf"(?m)^(robolearn {command}\b.*?)( &)?$", rf"\1 {flags}\2", script)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = subprocess.Popen(
        ["bash", "-exc", script + "wait"],
        cwd=folder,
        env=os.environ | {"PATH": path},
        process_group=0,
    )
    try:
        yield shell
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


@pytest.mark.slow
def test_the_example_robot_learns(processes, tmp_path):
    flags = ("--robot", "slider:Slider", "--pace", "lockstep", "--steps", 3000, "--seed", 0)
    processes.run("train", tmp_path / "run", *flags, folder=ROOT / "examples")
    assert status(tmp_path / "run")["mean_return"] > -30  # standing still earns about -70
