"""Installed as users install it, away from the checkout."""

import json
import shutil
import sys
import sysconfig

import pytest
from support import ROOT, free_endpoint, make_checkpoint
from support import run_outside as run

from robolearn.robot.simulators import Reach

pytestmark = pytest.mark.slow


@pytest.fixture
def source(tmp_path):
    """A repository of the files that git would take from this checkout."""
    names = run("git", "ls-files", "-z", "-co", "--exclude-standard", folder=ROOT).split("\0")
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "source" / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, folder=tmp_path / "source")
    run(sys.executable, "-m", "venv", "--without-pip", "env", folder=tmp_path)
    return tmp_path / "source"


def install(*arguments, folder):
    pip = (sys.executable, "-m", "pip", "--python", "env/bin/python")
    run(*pip, "install", "--no-compile", *arguments, folder=folder)


def test_the_wheel_and_git_install_the_same_files_and_the_demo_runs(tmp_path, source):
    def installed(target):
        install("--no-deps", "--force-reinstall", target, folder=tmp_path)
        files = [tmp_path / "env/bin/robolearn", *packages.glob("robolearn/**/*")]
        return {path: path.read_bytes() for path in files if path.is_file()}

    [packages] = tmp_path.glob("env/lib/*/site-packages")
    run(sys.executable, "-m", "build", folder=source)  # by way of the source distribution
    assert installed(f"git+{source.as_uri()}") == installed(*source.glob("dist/*.whl"))
    shutil.rmtree(source)
    # Borrow the dependencies, to save installing torch again. That folder's own .pth files, and
    # so the editable robolearn, stay out of reach.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert "before-and-after.gif" in run(
        "env/bin/robolearn", "demo", "--seconds", 2, folder=tmp_path
    )
    paper = ("train", "run", "--robot", "sim-reach", "--preset", "paper", "--steps", 5)
    assert "warm-up 1000 steps" in run("env/bin/robolearn", *paper, folder=tmp_path)


def test_a_robot_computer_needs_no_torch(tmp_path, source, processes):
    install("-r", source / "requirements-robot.txt", folder=tmp_path)
    install("--no-deps", source, folder=tmp_path)
    assert "No module named 'torch'" in run(
        "env/bin/python", "-c", "import torch", folder=tmp_path, code=1
    )
    make_checkpoint(Reach.spec).save(tmp_path / "policy.safetensors")
    server = free_endpoint()
    serve = ("serve", "run", "--listen", server, "--checkpoint", "policy.safetensors")
    processes.start(*serve, python=tmp_path / "env/bin/python")
    robot = ("robot", "--robot", "sim-reach", "--server", server, "--steps", 20, "--jpeg", 90)
    assert "stopped after 20 steps" in run("env/bin/robolearn", *robot, folder=tmp_path)
    evaluate = ("eval", "policy.safetensors", "--robot", "sim-reach", "--pace", "lockstep")
    assert "mean return" in run("env/bin/robolearn", *evaluate, folder=tmp_path)
    status = run("env/bin/robolearn", "status", "run", "--json", folder=tmp_path)
    assert json.loads(status)["running"]
    assert "No robot" in run("env/bin/robolearn", "estop", folder=tmp_path, code=2)
    assert "needs torch" in run("env/bin/robolearn", "learn", "other", folder=tmp_path, code=2)

    processes.run("export", "policy.safetensors", "--output", "policy.onnx")
    exported = ("eval", "policy.onnx", *evaluate[2:], "--episodes", 1)
    assert "mean return" in run("env/bin/robolearn", *exported, folder=tmp_path)
