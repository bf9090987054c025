"""Plots show a user's text literally, and matplotlib is imported only to draw one."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from robolearn.core.errors import RobolearnError
from robolearn.telemetry.plots import draw_curves, draw_rows

EVENTS = [{"seconds": n, "return": n % 3} for n in range(30)]
NAMES = [r"costs $5 or \oops{ $6", "_first"]  # invalid mathtext, and a name that legends hide


@pytest.fixture
def texts(monkeypatch):
    """Collect the texts of every figure that is saved."""
    found, save = set(), Figure.savefig

    def save_and_collect(figure, path):
        save(figure, path)
        found.update(text.get_text() for text in figure.findobj(Text))

    monkeypatch.setattr(Figure, "savefig", save_and_collect)
    return found


def test_run_names_stay_text(tmp_path, texts):
    draw_curves(tmp_path / "a.png", NAMES[0], dict.fromkeys([*NAMES, "a\udcff"], EVENTS), 2)
    assert {*NAMES, "a ", "goal"} <= texts
    assert Image.open(tmp_path / "a.png").size == (800, 450)


def test_a_run_without_episodes_is_still_named(tmp_path, texts):
    draw_curves(tmp_path / "a.png", "", {"empty": [], "short": EVENTS[:1]}, None)
    assert {"empty", "short"} <= texts and "goal" not in texts


def test_rows_show_each_camera_of_each_cell(tmp_path, texts):
    frames = [np.full((9, 16, 3), (0, 0, 255), np.uint8), np.full((8, 8, 1), 77, np.uint8)]
    draw_rows(tmp_path / "a.png", {"none": [], "some": [(frames, name, True) for name in NAMES]})
    assert {"none", "some", *NAMES} <= texts
    colours = Image.open(tmp_path / "a.png").convert("RGB").getcolors(2**16)
    assert {colour for count, colour in colours if count > 20_000} == {
        (0, 0, 255),
        (77, 77, 77),
        (255, 255, 255),
    }


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(RobolearnError, match="Cannot write"):
        draw_curves(tmp_path / "missing/a.png", "", {"run": EVENTS}, None)


def test_importing_the_module_does_not_import_matplotlib(processes):
    script = "import sys, robolearn.telemetry.plots; print('matplotlib' in sys.modules)"
    assert processes.python(script).finish() == "False\n"
