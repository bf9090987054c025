"""Headless Chromium on the dashboard of real runs."""

import os
import re
import shutil
import signal
import time
from contextlib import ExitStack
from statistics import fmean
from urllib.parse import urlsplit

import numpy as np
import pytest
from browser import PHONE, chromium, visiting
from playwright.sync_api import expect
from robots import Counter
from stored_runs import add_events, cut_run
from support import GOLDEN, make_checkpoint, status, stored_steps, wait_for

from robolearn.core.errors import RobolearnError
from robolearn.core.step import Source
from robolearn.data.episodes import read_episodes, set_dropped, stored_episodes
from robolearn.data.run import Run
from robolearn.data.status import dashboard_link, write_report
from robolearn.telemetry.dashboard.server import DashboardSettings, dashboard
from robolearn.telemetry.events import Tail

pytestmark = pytest.mark.slow
NAME = "<img src=x onerror=alert(1)> & co"
ANY_PORT = DashboardSettings(dashboard=0)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def button(page, name):
    return page.get_by_role("button", name=name).first


def click(page, name):
    button(page, name).click()


def shows(page, **texts):
    for name, text in texts.items():
        expect(page.locator(f"#{name}")).to_contain_text(text)


def state_is(page, text):
    expect(page.locator("#state")).to_have_text(text)


def changes(page, locator, attribute):
    expect(locator).to_have_attribute(attribute, re.compile("."))
    expect(locator).not_to_have_attribute(attribute, locator.get_attribute(attribute))


def await_refresh(page):
    """Wait for a status that the page has requested from now on."""
    with page.expect_request("**/api/status*") as request:
        pass
    request.value.response().body()


def arm(page):
    click(page, "Arm")
    state_is(page, "running")


def test_a_training_run(browser, processes, tmp_path):
    flags = ("--robot", "sim-reach", "--episode-steps", 25, "--warmup-steps", 50, "--key-reward")
    flags += ("--width", 16, "--batch-size", 8, "--updates-per-step", 0.2)  # leave Chromium a core
    train, run = processes.start("train", NAME, *flags, "--dashboard", 0), Run(tmp_path / NAME)
    link = wait_for(lambda: dashboard_link(run))
    with visiting(browser, link) as page:
        expect(page.locator("h1")).to_have_text(NAME)
        wait_for(lambda: status(run.path)["updates"], 180)
        changes(page, page.locator("#cameras img").first, "src")
        expect(page.locator("#cameras .seen i")).to_have_count(11)
        expect(page.locator("#cameras .attention")).to_be_visible()
        changes(page, page.locator("[data-chart=return] .uplot"), "data-points")
        expect(page.locator("[data-chart=temperature]")).to_be_visible()
        a_stop_latches(page, run)
        keys_work_wherever_the_focus_is(page)
        policies_are_switched_once(page, run)
        the_robot_is_shown_without_its_server(page, run)
        a_suspended_dashboard_is_out_of_date(page, train)
        wait_for(lambda: click(page, "Success") or any(s.success for s in stored_steps(run.path)))
        click(page, "Take over")
        shows(page, source="a person teleoperates")
    steps = status(run.path)["steps"]  # the page is gone, and with it the intervention
    wait_for(lambda: status(run.path)["stored_steps"] > steps + 30)

    with visiting(browser, link) as page:
        shows(page, source="the policy drives")
        page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")  # in a back tab
        train.interrupt()
        state_is(page, "ended")
        shows(page, alert="The run has ended", services="server: not running")
        assert "drives" not in page.text_content("#source")
        expect(page.locator("#episodes option")).to_have_count(len(list(read_episodes(run))))
    stored = [step for step in stored_steps(run.path) if step.index]
    interventions = {
        tuple(np.frombuffer(s.applied.data, "f4")) for s in stored if s.source == Source.HUMAN
    }
    assert (
        interventions == {(0, np.float32(-0.3), 0, 0, 0), (0,) * 5}
        and stored[-1].source != Source.HUMAN
    )


def a_stop_latches(page, run):
    click(page, "Emergency stop")
    state_is(page, "emergency stop")
    shows(page, source="emergency stop; last seen at step")
    wait_for(lambda: status(run.path)["state"] == "emergency stop")
    steps = status(run.path)["steps"]
    page.keyboard.press("ArrowUp", delay=300)
    page.keyboard.press("Enter")
    with page.expect_response(lambda reply: "pause" in (reply.request.post_data or "")):
        click(page, "Pause")
    await_refresh(page)
    await_refresh(page)
    assert status(run.path)["steps"] == steps
    state_is(page, "emergency stop")
    arm(page)


def keys_work_wherever_the_focus_is(page):
    for focused in ("#position", "#episodes", "#policies"):
        page.click(focused)
        page.keyboard.down("ArrowRight")
        shows(page, source="a person teleoperates")
        page.keyboard.up("ArrowRight")
        shows(page, source="the policy drives")
        page.keyboard.press("Escape")
        state_is(page, "emergency stop")
        arm(page)
    for focused, state in (("Emergency stop", "emergency stop"), ("Arm", "paused")):
        button(page, focused).focus()
        page.keyboard.press("Space")
        state_is(page, state)
        arm(page)


def policies_are_switched_once(page, run):
    page.select_option("#policies", label="step 0")
    button(page, "Load").dblclick()
    shows(page, driving="Pinned: step-000000000")
    assert status(run.path)["pinned"]
    click(page, "Roll back")
    shows(page, driving="Pinned: the learner's policy")
    click(page, "Follow")
    shows(page, driving="Following")
    click(page, "Pin")
    shows(page, driving="Pinned")

    def verbs():
        return [event["verb"] for event in Tail(run.events).events() if event["kind"] == "policy"]

    wait_for(lambda: "pin" in verbs())
    assert verbs() == ["load", "rollback", "follow", "pin"]
    click(page, "Follow")


def the_robot_is_shown_without_its_server(page, run):
    [server] = status(run.path)["pids"]["serve"]
    os.kill(server, signal.SIGSTOP)
    page.keyboard.press("Escape")
    state_is(page, "emergency stop")
    shows(page, services="server: not responding", source="emergency stop", when="last reported")
    os.kill(server, signal.SIGKILL)
    wait_for(lambda: status(run.path)["pids"]["serve"] not in ([], [server]))
    before = wait_for(lambda: (now := status(run.path))["robots"] and now)["episodes"]
    state_is(page, "emergency stop")
    arm(page)
    wait_for(lambda: status(run.path)["episodes"] > before)
    click(page, "Pause")
    wait_for(lambda: status(run.path)["state"] == "paused")
    mean = fmean(event["return"] for event in Tail(run.events).episodes()[-10:])
    assert status(run.path)["mean_return"] == pytest.approx(mean)
    expect(page.locator("#figures dd").first).to_have_text(f"{mean:.3g}")


def a_suspended_dashboard_is_out_of_date(page, train):
    """An Arm that was queued meanwhile must not take effect when the dashboard resumes."""
    os.kill(train.pid, signal.SIGSTOP)
    click(page, "Arm")
    state_is(page, "no connection")
    shows(page, alert="cannot stop the robot", source="out of date", when="Out of date")
    os.kill(train.pid, signal.SIGCONT)
    state_is(page, "paused")
    await_refresh(page)
    state_is(page, "paused")
    expect(page.locator("#alert")).to_be_hidden()
    arm(page)


def test_robots_and_findings_outlive_a_server_that_stays_dead(browser, processes, tmp_path):
    run, constant = Run(tmp_path / "run"), {"kind": "constant_reward", "text": "It never changes"}
    (policy := tmp_path / "policy.safetensors").write_bytes(
        make_checkpoint(Counter.spec).to_bytes()
    )
    with run.claim("serve"):
        write_report(run, "serve", {"findings": [constant]})
    server = processes.start("serve", run, "--checkpoint", policy, "--listen", "tcp://127.0.0.1:0")
    wait_for(lambda: status(run.path)["server"])
    flags = ("robot", "--robot", "robots:Counter", "--run", run, "--period", 0.5, "--name")
    processes.start(*flags, "second")
    with dashboard(run, ANY_PORT) as link, visiting(browser, link) as page:
        shows(page, source="the policy drives", findings="It never changes")
        processes.start(*flags, "first")
        expect(page.locator("#which option")).to_have_text(["first", "second"])
        page.select_option("#which", label="second")
        server.kill()
        page.keyboard.press("Escape")
        state_is(page, "emergency stop")
        shows(page, services="server: not running", source="emergency stop")
        expect(page.locator("#which option:checked")).to_have_text("second")


def test_recording_from_a_phone(browser, processes, tmp_path):
    flags = ("--robot", "robots:Park", "--episodes", 1, "--period", 1, "--dashboard", 0)
    recorder, run = processes.start("record", "demos", *flags), Run(tmp_path / "demos")
    with visiting(browser, wait_for(lambda: dashboard_link(run)), PHONE) as page:
        page.get_by_role("button", name="↑").hover()
        page.mouse.down()
        shows(page, source="a person teleoperates")
        page.mouse.up()
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        page.mouse.wheel(0, 2000)
        expect(page.locator("#estop")).to_be_in_viewport()
        click(page, "Success")
        recorder.finish()
        state_is(page, "ended")
    [steps] = read_episodes(run)
    assert (steps[1].source, steps[1].applied[0], steps[-1].success) == (Source.HUMAN, 1, True)


def test_watching_a_finished_run_needs_the_token(browser, processes, tmp_path):
    run = Run(shutil.copytree(GOLDEN / "recording-1", tmp_path / "run"))
    watch = processes.start("watch", "run", "--dashboard", 0)
    with visiting(browser, wait_for(lambda: status(run.path)["dashboard"])) as page:
        shows(page, alert="needs this dashboard's token")
        expect(page.locator("#estop")).to_be_disabled()
        expect(page.locator("main")).to_be_hidden()
        page.goto(dashboard_link(run))
        state_is(page, "not running")
        click(page, "Play")
        shows(page, moment="human, return 1")
        expect(page.locator("#film img")).to_be_visible()
    watch.interrupt()


def test_cut_episodes_play_under_their_own_labels(browser, tmp_path):
    run = cut_run(tmp_path)
    set_dropped(run, [each.id for each in stored_episodes(run) if each.number == 4], True)
    with dashboard(run, ANY_PORT) as link, visiting(browser, link) as page:
        labels = [
            "5: return 2, 2 steps, cut",
            "4: dropped, return 6, 6 steps, ended by time limit",
            "3: return 5, 5 steps, cut",
            "2: return 3, 3 steps, cut, ended by paused",
            "1: return 4, 4 steps, success, ended by goal <b>reached",
        ]
        expect(page.locator("#episodes option")).to_have_text(labels)
        page.select_option("#episodes", label=labels[2])
        click(page, "Play")
        shows(page, showing=labels[2], moment="step 5, policy, return 5")
        page.select_option("#episodes", label=labels[3])
        expect(page.locator("#film img")).to_have_count(0)

        waiting = []  # the episode arrives after another one has been chosen
        page.route("**/api/episode/*", lambda route: waiting.append(route))
        click(page, "Play")
        page.select_option("#episodes", label=labels[0])
        with page.expect_request_finished(lambda request: "episode/" in request.url):
            wait_for(lambda: page.wait_for_timeout(10) or waiting)[0].continue_()
        await_refresh(page)
        assert (page.text_content("#showing"), page.locator("#film img").count()) == ("", 0)


def test_a_tab_left_open_keeps_to_its_run(browser, tmp_path):
    first = cut_run(tmp_path / "first")
    second = Run(shutil.copytree(GOLDEN / "recording-1", tmp_path / "second"))
    with ExitStack() as stack:
        link = stack.enter_context(dashboard(first, ANY_PORT))
        with visiting(browser, link) as page:
            shows(page, count="5 stored")
            failure = RobolearnError("The disk is full", "Free some")
            stack.__exit__(RobolearnError, failure, None)
            state_is(page, "failed")
            shows(page, alert="The disk is full")
            with dashboard(second, DashboardSettings(dashboard=urlsplit(link).port)) as newer:
                shows(page, alert="This page can no longer stop the robot", state="another run")
                expect(page.locator("#estop")).to_be_disabled()
                page.keyboard.press("Escape")
                shows(page, news="can no longer stop", name="first", count="5 stored")
                page.goto(newer)
                shows(page, name="second", count="2 stored")
                shutil.rmtree(tmp_path / "second")  # `watch` outlives a run that is begun afresh
                first.path.rename(tmp_path / "second")
                shows(page, count="5 stored", disk="20 steps are on disk")
                expect(page.locator("[data-chart^=success]")).to_be_hidden()


def test_a_long_history_costs_the_process_with_the_stop_keys_nothing(browser, tmp_path):
    """Its processor time is compared with that of merely parsing the events."""
    run = cut_run(tmp_path)
    add_events(run, 200_000)
    with dashboard(run, ANY_PORT) as link:
        began = time.process_time()
        Tail(run.events).events(2**22)
        parsing = (time.process_time() - began) * run.events.stat().st_size / 2**22
        with visiting(browser, link) as page:
            began = time.process_time()
            shows(page, charts="2,000,000")
            assert time.process_time() - began < parsing / 2
