"""The dashboard's routes, and who may use them. test_browser.py drives the page."""

import itertools
import json
import os
import shutil
import signal
import socket
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families
from stored_runs import SPEC, add_events, cut_run, episode, write_run
from support import GOLDEN, status, wait_for

from robolearn.core.errors import InputError
from robolearn.data.experience import ExperienceLog
from robolearn.data.run import Run
from robolearn.data.status import dashboard_link
from robolearn.telemetry.dashboard.history import History
from robolearn.telemetry.dashboard.server import Access, DashboardSettings, Forbidden, dashboard
from robolearn.tools.review import list_episodes
from robolearn.wire import codec
from robolearn.wire.v1.learner_pb2 import Record

ANY_PORT = DashboardSettings(dashboard=0)


def ask(link, path, command=None, **headers):
    """Send a request with the page's usual headers. A header of None is left out."""
    url = urlsplit(link)
    usual = {
        "Authorization": url.fragment.replace("token=", "Bearer "),
        "Origin": f"http://{url.netloc}",
    }
    connection = HTTPConnection(url.netloc, timeout=30)
    sent = {name: value for name, value in (usual | headers).items() if value}
    connection.request(
        "GET" if command is None else "POST", path, command and json.dumps(command), sent
    )
    with connection.getresponse() as reply:
        is_json = reply.getheader("Content-Type") == "application/json"
        return reply.status, json.load(reply) if is_json else reply.read().decode()


@pytest.fixture
def run(tmp_path):
    return Run(shutil.copytree(GOLDEN / "recording-1", tmp_path / "run"))


@pytest.fixture
def link(run):
    with dashboard(run, ANY_PORT) as link:
        yield link


def test_a_finished_run_has_curves_and_episodes_to_play(link):
    history = ask(link, "/api/history")[1]
    assert history["charts"]["success, % of ten"]["unassisted"] == [0, 0]
    assert history["charts"]["success, % of ten"]["with interventions"] == [100, 100]
    steps = ask(link, "/api/episode/2")[1]["steps"]
    assert len(steps) == history["episodes"][1]["length"] + 1
    assert (steps[-1]["return"], steps[-1]["source"], steps[-1]["episode"]) == (1, "human", 2)
    assert ask(link, "/api/live/0") == (200, {})
    assert "not in this run's experience" in ask(link, "/api/episode/3")[1]["cause"]
    assert "No robot" in ask(link, "/api/control", {"verb": "estop"})[1]["cause"]
    assert "No policy server" in ask(link, "/api/control", {"verb": "pin"})[1]["cause"]


def test_metrics_are_prometheus_text(link):
    families = text_string_to_metric_families(ask(link, "/metrics", Authorization=None)[1])
    found = {sample.name: sample.value for family in families for sample in family.samples}
    assert (found["robolearn_episodes_total"], found["robolearn_running"]) == (2, 0)


@pytest.mark.parametrize(
    "headers",
    [
        {"Authorization": None},
        {"Authorization": "Bearer é"},
        {"Origin": None},
        {"Origin": "http://localhost:1"},
    ],
)
def test_controls_need_the_token_and_the_same_origin(link, headers):
    assert ask(link, "/api/control", {"verb": "arm"}, **headers)[0] == 403


@pytest.mark.parametrize("route", ["status", "history", "policies", "live/0", "episode/1"])
def test_all_of_a_run_needs_the_token(link, route):
    assert ask(link, f"/api/{route}", Authorization=None)[0] == 403


def test_metrics_need_the_token_under_another_name_or_beyond_loopback(link):
    assert ask(link, "/metrics", Host="other.example", Authorization=None)[0] == 403
    assert ask(link, "/metrics", Host="other.example")[0] == 200
    with pytest.raises(Forbidden):
        Access("0.0.0.0").check_metrics(type("Request", (), {"headers": {"Host": "localhost"}}))


def test_a_delayed_command_is_ignored_unless_it_is_a_stop(link):
    late = ask(link, "/api/status")[1]["clock"] - 5
    assert "too late" in ask(link, "/api/control", {"verb": "arm", "clock": late})[1]["cause"]
    assert "No robot" in ask(link, "/api/control", {"verb": "estop", "clock": late})[1]["cause"]


def listed(history, *keys):
    return [tuple(each[key] for key in keys) for each in history.report()["episodes"]]


def test_cut_episodes_are_listed_and_played_with_the_numbers_of_data_list(tmp_path, cli):
    run = cut_run(tmp_path)
    assert cli("data", "drop", run, 3)[0] == 0
    history = History(run)
    assert listed(history, "length", "outcome", "end_reason", "dropped") == [
        (4, "success", "goal <b>reached", False),
        (3, "cut", "paused", False),
        (5, "cut", "unfinished", True),
        (6, "unmarked", "time limit", False),
        (2, "cut", "unfinished", False),
    ]
    for each in json.loads(cli("data", "list", run, "--json")[1]):
        steps = history.playback(each["number"])["steps"]
        assert (len(steps) - 1, steps[-1]["episode"]) == (each["steps"], each["episode"])


@pytest.mark.parametrize("name", ["run-1", "recording-1", "fleet-1"])
def test_released_runs_list_what_is_stored(name):
    stored = [(e["number"], e["steps"]) for e in list_episodes(Run(GOLDEN / name))]
    assert stored and listed(History(Run(GOLDEN / name)), "number", "length") == stored


def test_the_list_follows_two_robots_in_a_log_that_grows_and_loses_files(tmp_path):
    run, sequences = Run(tmp_path), itertools.count(1)
    history, log = History(run), ExperienceLog(run.experience, SPEC, 40_000)
    robots = {
        session: itertools.chain(*(episode(n, length, truncated=True) for n in range(1, 40)))
        for session, length in ((1, 7), (2, 23))
    }
    for _ in range(8):
        for _, (session, steps) in itertools.product(range(25), robots.items()):
            step = codec.encode_step(next(steps))
            record = Record(source=1, sequence=next(sequences), session=session, step=step)
            log.append(record, record.SerializeToString())
        log.sync()
        stored = [(each["number"], each["steps"]) for each in list_episodes(run)]
        assert listed(history, "number", "length") == stored
    log.close()
    assert history.report()["disk"]["deleted_steps"] > 0
    assert [len(history.playback(n)["steps"]) - 1 for n, _ in stored] == [n for _, n in stored]


def test_older_episodes_can_be_listed(tmp_path):
    run = write_run(tmp_path, [s for n in range(1, 251) for s in episode(n, 1, truncated=True)])
    for up_to, ends in ((0, [51, 250]), (60, [1, 60]), (999, [51, 250])):
        first, *_, last = History(run).report(up_to)["episodes"]
        assert [first["number"], last["number"]] == ends


def test_a_new_run_in_the_same_folder_is_not_mixed_with_the_old(run):
    history = History(run)
    assert history.report()["charts"]["return"]["each"] == [1, 1]
    shutil.rmtree(run.experience)
    add_events(run, 3)
    assert history.report()["charts"]["return"]["each"] == [1, 2, 3]
    assert listed(history, "number", "stored") == [(1, False), (2, False), (3, False)]


@pytest.mark.parametrize("command", [[1], {"verb": "steer"}, {"verb": "set"}, {"verb": ["arm"]}])
def test_a_malformed_command_is_refused(link, command):
    assert ask(link, "/api/control", command)[0] == 400


def test_only_its_own_files_are_served(link):
    assert ask(link, "/")[0] == ask(link, "/vendor/uPlot.min.css")[0] == 200
    assert ask(link, "/../server.py")[0] == ask(link, "/api/live/-1")[0] == 404


def test_status_tells_where_it_is_and_the_run_never_holds_the_token(cli, run):
    with (
        dashboard(run, DashboardSettings()) as first,
        dashboard(run, DashboardSettings()) as second,
    ):
        url, _, token = first.partition("#token=")
        assert url.startswith("http://127.0.0.1:") and not second.startswith(url)
        assert status(run.path)["dashboard"] == url and first in cli("status", run)[1]
        assert not any(token.encode() in f.read_bytes() for f in run.path.rglob("*") if f.is_file())
        with pytest.raises(InputError, match="Cannot listen"):
            dashboard(run, DashboardSettings(dashboard=urlsplit(url).port)).__enter__()
    assert status(run.path)["dashboard"] is None
    assert "not PORT, HOST:PORT or off" in cli("watch", run, "--dashboard", "yes")[2]


def test_the_stop_works_while_the_server_hangs_and_clients_stall(processes, tmp_path):
    train, run = (
        processes.start("train", "run", "--robot", "robots:Dot", "--period", 0.05),
        Run(tmp_path / "run"),
    )
    wait_for(lambda: status(run.path)["steps"] > 3)
    link = dashboard_link(run)
    assert train.says(link)
    inputs = wait_for(lambda: ask(link, "/api/live/0")[1].get("network_inputs"))
    assert len(inputs["camera"]["keypoints"]) == 15  # three reward maps and twelve landmarks
    assert ask(link, "/api/live/0")[1]["step"]["attention"]["camera"].startswith("data:image/png")
    stalled = [socket.create_connection(("127.0.0.1", urlsplit(link).port)) for _ in range(20)]
    [server] = status(run.path)["pids"]["serve"]
    os.kill(server, signal.SIGSTOP)
    assert ask(link, "/api/control", {"verb": "estop"})[1]["text"].endswith("emergency stop")
    assert ask(link, "/api/live/0") == (200, {})
    os.kill(server, signal.SIGCONT)
    for client in stalled:
        client.close()
    train.interrupt()
