"""Headless Chromium on the dashboard of real runs."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from browser import PHONE, visiting
from playwright.sync_api import expect
from support import status, stored_steps, wait_for

from robolearn.core.step import Source
from robolearn.data.announcement import dashboard_link
from robolearn.data.episodes import read_episodes
from robolearn.data.run import Run

pytestmark = pytest.mark.slow
GOLDEN = Path(__file__).parent / "golden"
NAME = "<img src=x onerror=alert(1)> & co"


def click(page, name):
    page.get_by_role("button", name=name).first.click()


def changes(page, locator, attribute):
    expect(locator).to_have_attribute(attribute, re.compile("."))
    expect(locator).not_to_have_attribute(attribute, locator.get_attribute(attribute))


def test_a_training_run(processes, tmp_path):
    flags = ("--robot", "sim-reach", "--episode-steps", 25, "--warmup-steps", 50, "--key-reward")
    train, run = processes.start("train", NAME, *flags), Run(tmp_path / NAME)
    with visiting(wait_for(lambda: dashboard_link(run))) as page:
        expect(page.locator("h1")).to_have_text(NAME)
        changes(page, page.locator("#cameras img").first, "src")
        expect(page.locator("#cameras .seen i")).to_have_count(16)
        changes(page, page.locator("[data-chart=return] .uplot"), "data-points")
        expect(page.locator("[data-chart=temperature]")).to_be_visible()

        click(page, "Emergency stop")
        expect(page.locator("#state")).to_have_text("emergency stop")
        steps = status(run.path)["steps"]
        page.keyboard.press("ArrowUp", delay=300)
        page.keyboard.press("Enter")
        click(page, "Pause")
        page.wait_for_timeout(1500)
        assert status(run.path)["steps"] == steps
        expect(page.locator("#state")).to_have_text("emergency stop")
        click(page, "Arm")
        expect(page.locator("#state")).to_have_text("running")

        page.select_option("#policies", label="step 0")
        click(page, "Load")
        expect(page.locator("#driving")).to_contain_text("Pinned: step-000000000")
        assert status(run.path)["pinned"]
        click(page, "Roll back")
        expect(page.locator("#driving")).to_contain_text("Pinned: the learner's policy")
        click(page, "Follow")
        expect(page.locator("#driving")).to_contain_text("Following")
        click(page, "Pin")
        expect(page.locator("#driving")).to_contain_text("Pinned")

        page.keyboard.down("ArrowRight")
        expect(page.locator("#source")).to_contain_text("a person steers")
        page.keyboard.up("ArrowRight")
        expect(page.locator("#source")).to_contain_text("the policy drives")
        wait_for(lambda: click(page, "Success") or any(s.success for s in stored_steps(run.path)))
        click(page, "Take over")
        expect(page.locator("#source")).to_contain_text("a person steers")
    steps = status(run.path)["steps"]  # the browser is gone, and with it the takeover
    wait_for(lambda: status(run.path)["stored_steps"] > steps + 30)
    train.interrupt()
    stored = [step for step in stored_steps(run.path) if step.index]
    steered = {
        tuple(np.frombuffer(s.applied.data, "f4")) for s in stored if s.source == Source.HUMAN
    }
    assert (
        steered == {(0, np.float32(-0.3), 0, 0, 0), (0,) * 5} and stored[-1].source != Source.HUMAN
    )


def test_recording_from_a_phone(processes, tmp_path):
    flags = ("--robot", "robots:Park", "--episodes", 1, "--period", 1)
    recorder, run = processes.start("record", "demos", *flags), Run(tmp_path / "demos")
    with visiting(wait_for(lambda: dashboard_link(run)), PHONE) as page:
        page.get_by_role("button", name="↑").hover()
        page.mouse.down()
        expect(page.locator("#source")).to_contain_text("a person steers")
        page.mouse.up()
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        page.mouse.wheel(0, 2000)
        expect(page.locator("#estop")).to_be_in_viewport()
        click(page, "Success")
        recorder.finish()
    [steps] = read_episodes(run)
    assert (steps[1].source, steps[1].applied[0], steps[-1].success) == (Source.HUMAN, 1, True)


def test_watching_a_finished_run_without_the_token(processes, tmp_path):
    run = Run(shutil.copytree(GOLDEN / "recording-1", tmp_path / "run"))
    watch = processes.start("watch", "run")
    with visiting(wait_for(lambda: status(run.path)["dashboard"])) as page:
        expect(page.locator("#state")).to_have_text("not running")
        expect(page.locator("#estop")).to_be_disabled()
        click(page, "Play")
        expect(page.locator("#moment")).to_contain_text("human, return 1")
        expect(page.locator("#film img")).to_be_visible()
    watch.interrupt()
