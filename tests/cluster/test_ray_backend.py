"""Topologies on Ray. The slow tests start real clusters, on loopback."""

import json
import os
import signal
import sys
import time
from collections import defaultdict
from contextlib import closing, suppress
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from stored_runs import add_events
from support import ROOT, free_endpoint, is_alive, status, wait_for

from robolearn.cluster.ray_actor import NodeActor, Part, RayService
from robolearn.cluster.ray_backend import FAN_OUT, FleetStatus, route
from robolearn.data import experience
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.run import Run
from robolearn.data.status import last_report
from robolearn.telemetry.events import EventWriter
from robolearn.wire import control
from robolearn.wire.v1.control_pb2 import Outcome

FLEET = """
run = "run"
[ray]
address = "{address}"
[[robot]]
robot = "robots:Counter"
period = 0.05
replicas = 2
resources = {{ Arm = 1 }}
[learn]
algo = "ddpg"
width = 8
batch_size = 8
warmup_steps = 20
checkpoint_seconds = 1
replicas = 2
resources = {{ brain = 1 }}
"""


def topology(folder, text=FLEET, address="local"):
    (folder / "fleet.toml").write_text(text.format(address=address))
    return folder / "fleet.toml"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("period = 0.05", "server = 'tcp://127.0.0.1:1'", "'server' is chosen for you"),
        ("replicas = 2\nresources = {{ Arm", "resources = {{ Arm", "2 learners would share 1"),
        ("Arm = 1", "Arm = -1", "[robot]: The setting 'resources' cannot be"),
        ("address", "adress", "did you mean 'address'"),
        ("{address}", "the moon", "not the address of a Ray cluster"),
        ("{address}", free_endpoint().removeprefix("tcp://"), "No Ray cluster answers"),
    ],
    ids=range(6),
)
def test_a_mistake_is_named_before_anything_starts(cli, tmp_path, monkeypatch, old, new, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    code, _, error = cli("up", topology(tmp_path, FLEET.replace(old, new, 1)))
    assert code == 2 and message in error and not (tmp_path / "run").exists()


def test_without_ray_it_says_how_to_get_it(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    sweep = ("sweep", tmp_path, "--robot", "sim-reach", "--steps", 1)
    for command in (("up", topology(tmp_path)), sweep):
        code, _, error = cli(*command)
        assert code == 2 and "pip install -e '.[ray]'" in error


def test_however_many_servers_there_are_nobody_sends_weights_to_more_than_a_few():
    learner = SimpleNamespace(is_running=True, status={"endpoint": "learner"})
    stations = [SimpleNamespace(is_running=n != 2, status={"relay": str(n)}) for n in range(250)]
    route(learner, stations)
    sources = {n: each.route.split()[-1] for n, each in enumerate(stations) if each.is_running}
    assert max(map(list(sources.values()).count, sources.values())) == FAN_OUT
    for station in sources:
        for _ in range(3):
            station = sources[station]
            if station == "learner":
                break
            station = int(station)
        else:
            assert sources[station] == "learner"


def station_that_reported(run, **report):
    """Return a station whose node has answered one poll."""
    ray = Mock()
    ray.wait.return_value = ["ready"], []
    ray.get.return_value = json.dumps({"node": "10.0.0.2", "clock": 1.0, **report}), b""
    station = RayService(ray, Part("left", run, 0, {"robot": {}, "serve": {}}, {}), {})
    station.poll()
    station.poll()
    return station


@pytest.mark.parametrize(("age", "state"), [(0.1, "running"), (5.0, "silent")])
def test_a_hung_station_is_noticed_whatever_its_clock_says(tmp_path, age, state):
    run, server = Run(tmp_path), {"time": 7.0, "robots": [{"name": "arm", "state": "running"}]}
    station = station_that_reported(run, status=server, status_age=age)
    with closing(EventWriter(run.events)) as events:
        [(_, _, robot)] = FleetStatus([station], events, {}).robots()
    assert (robot["name"], robot["state"]) == ("left, arm", state)


@pytest.mark.parametrize(("age", "is_late"), [(0, False), (10, True), (-10, True), (None, True)])
def test_a_node_refuses_an_arm_that_was_held_up_but_never_a_stop(
    tmp_path, monkeypatch, age, is_late
):
    monkeypatch.setitem(sys.modules, "ray", Mock())
    actor = NodeActor(json.dumps({"run": str(tmp_path), "tables": {}, "folder": "."}))
    clock = None if age is None else time.monotonic() - age
    arm, stop = (Outcome.FromString(actor.tell_robots(verb, clock)) for verb in ("arm", "estop"))
    assert ("too late" in arm.text, stop.exit_code) == (is_late, 0)


def test_a_resumed_fleet_goes_on_from_its_episodes(tmp_path):
    add_events(run := Run(tmp_path), 30)
    with closing(EventWriter(run.events)) as events:
        assert FleetStatus([], events, {"episodes": 30}).report()["mean_return"] == 25.5


@pytest.fixture
def cluster(monkeypatch):
    """A head node, and `grow()` to add one. Each has room for one station and one learner."""
    for name in ("USAGE_STATS_ENABLED", "ENABLE_WINDOWS_OR_OSX_CLUSTER", "worker_niceness"):
        monkeypatch.setenv(f"RAY_{name}", "0")  # the second keeps it on loopback
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "resources": {"Arm": 1, "brain": 1}, "object_store_memory": 2**27}
    node |= {"node_ip_address": "127.0.0.1"}
    checks = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
    head = node | {"include_dashboard": False, "_system_config": checks}
    started = Cluster(initialize_head=True, head_node_args=head)
    started.grow = lambda: started.add_node(**node)
    yield started
    started.shutdown()


def descendants(first):
    tree = [first]
    for pid in tree:
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            with suppress(OSError):
                tree += map(int, children.read_text().split())
    return tree


def kill_node(node):
    """Kill a node and all that runs on it at once, so that nothing gets to save."""
    [raylet] = node.all_processes["raylet"]
    pids = descendants(raylet.process.pid)
    send(signal.SIGSTOP, pids)
    send(signal.SIGKILL, pids)


def send(sign, pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, sign)


def records(shard):
    return [record.SerializeToString(deterministic=True) for record in read(shard)]


def read(shard):
    return [record for _, record in experience.read(shard.experience)]


@pytest.mark.slow
def test_a_fleet_trains_loses_a_node_and_goes_on_with_every_stored_step(
    cluster, processes, tmp_path, cli
):
    run, node = tmp_path / "run", cluster.grow()
    shards = [Run(run), Run(run / "shards/2")]
    for asked, refusal in [("Arm = 2", "No node has what station 1"), ("brain = 1", "in all")]:
        greedy = topology(tmp_path, FLEET.replace("Arm = 1", asked), cluster.address)
        assert refusal in processes.run("up", greedy, code=2)
    up = processes.start("up", topology(tmp_path, address=cluster.address))

    def trains():
        wait_for(lambda: [each["state"] for each in status(run)["parts"]] == ["running"] * 4, 180)
        before = [last_report(shard, "learn") for shard in shards]
        for shard, then in zip(shards, before, strict=True):
            for key in ("updates", "stored_steps"):
                least = then.get(key, 0) + 40
                wait_for(lambda s=shard, k=key, n=least: last_report(s, "learn").get(k, 0) > n, 180)

    trains()
    assert "station 2, robots:Counter: emergency stop" in cli("estop", run)[1]
    wait_for(lambda: {each["state"] for each in status(run)["robots"]} == {"emergency stop"})
    assert cli("arm", run)[0] == cli("policy", "load", run, f"{run}@best")[0] == 0
    wait_for(lambda: status(run)["pinned"])
    assert cli("policy", "follow", run)[0] == 0

    supervisor = Run(run / "stations/1").lock("train").holder
    os.kill(killed := supervisor(), signal.SIGKILL)
    assert up.says("station 1 was killed by signal 9; starting it again")
    wait_for(lambda: supervisor() not in (None, killed))
    trains()

    stored = [last_report(shard, "learn")["stored_steps"] for shard in shards]
    earlier = list(map(records, shards))
    kill_node(node)
    assert up.says("is lost")
    cluster.grow()
    trains()
    up.interrupt()

    for shard, before, count in zip(shards, earlier, stored, strict=True):
        assert len(before) >= count > 0 and records(shard)[: len(before)] == before
        sequences = defaultdict(list)
        for record in read(shard):
            sequences[record.source].append(record.sequence)
        assert all(each == list(range(1, len(each) + 1)) for each in sequences.values())
    steps = sum(record.step.index > 0 for shard in shards for record in read(shard))
    assert status(run)["stored_steps"] == steps
    first, second = (Checkpoint.load(shard.newest_checkpoint()) for shard in shards)
    assert first.manifest.updates == second.manifest.updates
    weights = [name for name in first.tensors if name.startswith(("policy.actor", "critic."))]
    assert weights and all(np.array_equal(first.tensors[k], second.tensors[k]) for k in weights)


@pytest.mark.slow
def test_the_example_stays_on_loopback_and_stops_and_saves_when_up_is_killed(processes, tmp_path):
    up, run = processes.start("up", ROOT / "launch/cluster.toml"), tmp_path / "runs/cluster"
    wait_for(lambda: sum(each["steps"] > 0 for each in status(run)["robots"]) == 4, 180)
    tree = descendants(up.pid)
    assert len(hosts := listening_on(tree)) > 4 and all(each.is_loopback for each in hosts)
    ours = [pid for pid in tree if "\0robolearn\0" in Path(f"/proc/{pid}/cmdline").read_text()]
    up.kill()
    wait_for(lambda: not any(map(is_alive, ours)))
    send(signal.SIGKILL, tree)  # Ray's agents take over a minute to notice
    logs = list(run.glob("stations/*/logs/robot-*.log"))
    assert len(logs) == 4 and all("stopped after" in log.read_text() for log in logs)
    assert Checkpoint.load(Run(run).newest_checkpoint()).manifest.steps > 0


@pytest.mark.slow
def test_a_fleets_hardware_stops_when_up_stands_still(processes, tmp_path, cli):
    text = FLEET.replace("Counter", "Hardware").replace("replicas = 2\nresources", "# resources")
    up = processes.start("up", topology(tmp_path, text), process_group=0)
    wait_for(lambda: [each["state"] for each in status(tmp_path / "run")["robots"]], 180)
    [robot] = set(control.robot_sockets()) - {control.robot_socket(up.pid)}
    for number in (signal.SIGSTOP, signal.SIGTSTP):
        wait_for(lambda: cli("arm", tmp_path / "run")[0] == 0)
        assert "running" in control.ask_one(robot, "state", "", 20)
        up.send_signal(number)
        wait_for(lambda: "supervisor did not respond" in control.ask_one(robot, "state", "", 20))
        wait_for(lambda: ") T " in Path(f"/proc/{up.pid}/stat").read_text())
        up.send_signal(signal.SIGCONT)
    up.interrupt()


def listening_on(pids):
    sockets, hosts = set(), []
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").glob("*")):
        with suppress(OSError):
            sockets.add(link.readlink().name)
    for table in Path("/proc/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in sockets:
                words = np.frombuffer(bytes.fromhex(row[1].partition(":")[0]), ">u4")
                host = ip_address(words.astype("=u4").tobytes())
                hosts.append(getattr(host, "ipv4_mapped", None) or host)
    return hosts
