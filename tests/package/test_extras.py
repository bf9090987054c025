"""Each extra is asked for when it is missing, and is enough on its own. Run by `make extras`."""

import configparser
import os
import shutil
import sys

import pytest
from support import GOLDEN, ROOT
from support import run_outside as run

pytestmark = pytest.mark.skipif("ROBOLEARN_TEST_EXTRAS" not in os.environ, reason="`make extras`")
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")
EXTRAS = SETUP["options.extras_require"]
VIDEO = GOLDEN / "exported-1/lerobot/videos/observation.images.eye/chunk-000/file-000.mp4"
EVAL = "eval {} --robot robots:Dot --pace lockstep --episodes 1"
TRAIN = "train new --robot robots:Dot --pace lockstep --steps 5"
USES = {  # commands, and what the last one says if it cannot succeed here
    "cameras": ([f"{TRAIN} --camera film={VIDEO} --camera-repeats"], ""),
    "scene": (["emulate so101 --scene --model missing.xml"], "is not a model of the arm"),
    "ur": (["check --robot ur --host 127.0.0.1 --min-position 0 --max-position 1"], ""),
    "tensorboard": (["plot run --tensorboard"], ""),
    "video": ([EVAL.format("run") + " --video film.mp4"], ""),
    "gamepad": (["robot --robot robots:Dot --teleop gamepad"], "No gamepad is plugged in"),
    "pretrained": ([f"{TRAIN} --pretrained timm/resnet18.a1_in1k"], ""),
    "lerobot": (["data export run out --format lerobot", "data import out back"], ""),
    "minari": (["data export run out-v0 --format minari", "data import out-v0 back"], ""),
    "mcap": (["data export run out.mcap"], ""),
    "ray": (["sweep many --robot robots:Dot --pace lockstep --steps 20 --seeds 0"], ""),
}


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    """The packages of a plain install. torch is pinned only to spare downloading CUDA."""
    folder = tmp_path_factory.mktemp("core")
    run(sys.executable, "-m", "venv", "env", folder=folder)
    run("env/bin/pip", "install", "--no-compile", "torch==2.13.0", ROOT, folder=folder)
    return next(folder.glob("env/lib/*/site-packages"))


def test_none_is_left_out():
    assert set(EXTRAS) == {*USES, "dev"}


@pytest.mark.parametrize("extra", USES)
def test_it_is_asked_for_and_then_suffices(core, tmp_path, processes, monkeypatch, extra):
    monkeypatch.delenv("PYTHONPATH")
    shutil.copytree(GOLDEN / "run-1", tmp_path / "run")
    shutil.copy(ROOT / "tests/robots.py", tmp_path)
    run(sys.executable, "-m", "venv", "--without-pip", "env", folder=tmp_path)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "core.pth").write_text(str(core))
    (commands, refusal), python = USES[extra], tmp_path / "env/bin/python"
    assert f"'.[{extra}]'" in processes.run(*commands[0].split(), python=python, code=2)
    run(python, "-m", "pip", "install", "--no-compile", *EXTRAS[extra].split(), folder=tmp_path)
    if extra == "ur":  # with the library, its command would look for a real controller
        run(python, "-c", "import rtde_control, rtde_receive", folder=tmp_path)
        return
    for command in commands:
        process = processes.start(*command.split(), python=python)
        assert bool(process.wait(300)) == bool(refusal), process.output
        assert refusal in process.output and "pip install" not in process.output
